"""Training through a server: FedAlign, its baselines, and their privacy."""

from fastkl.federated.alignment import Alignment
from fastkl.federated.diagnostics import Decomposition, Disparity, decompose, disparity
from fastkl.federated.federation import Federation
from fastkl.federated.input_methods import FedAlign, FedRDN
from fastkl.federated.methods import SCAFFOLD, FedAvg, FedNova, FedProx
from fastkl.federated.moments import Moments
from fastkl.federated.protection import Guarantee, PaperPrivacy, Privacy
from fastkl.federated.site import Round

__all__ = [
    "SCAFFOLD",
    "Alignment",
    "Decomposition",
    "Disparity",
    "FedAlign",
    "FedAvg",
    "FedNova",
    "FedProx",
    "FedRDN",
    "Federation",
    "Guarantee",
    "Moments",
    "PaperPrivacy",
    "Privacy",
    "Round",
    "decompose",
    "disparity",
]
