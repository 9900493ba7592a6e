"""Training through a server: FedAlign, its baselines, methods of your own, and their privacy."""

import sys

from fastkl.federated import methods, state
from fastkl.federated.alignment import Alignment, Moments, diagnostics, moments
from fastkl.federated.alignment.diagnostics import Decomposition, Disparity, decompose, disparity
from fastkl.federated.federation import Federation
from fastkl.federated.methods import (
    SCAFFOLD,
    FedAlign,
    FedAvg,
    FedNova,
    FedProx,
    FedRDN,
    FedSGD,
    Method,
    RoundContext,
    ServerContext,
)
from fastkl.federated.protection import Guarantee, PaperPrivacy, Privacy, Protection
from fastkl.federated.state import Round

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
    "FedSGD",
    "Federation",
    "Guarantee",
    "Method",
    "Moments",
    "PaperPrivacy",
    "Privacy",
    "Protection",
    "Round",
    "RoundContext",
    "ServerContext",
    "decompose",
    "disparity",
]

# Release 0.1.0 defined public classes in these modules, so imports and pickles still name them.
input_methods, site = methods, state
sys.modules[f"{__name__}.diagnostics"] = diagnostics
sys.modules[f"{__name__}.input_methods"] = input_methods
sys.modules[f"{__name__}.moments"] = moments
sys.modules[f"{__name__}.site"] = site
