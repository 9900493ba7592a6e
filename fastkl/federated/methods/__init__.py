"""The `Method` base class, and a file for each built-in method."""

from fastkl.federated.methods.base import Method, RoundContext, ServerContext
from fastkl.federated.methods.fedalign import FedAlign
from fastkl.federated.methods.fedavg import FedAvg
from fastkl.federated.methods.fednova import FedNova
from fastkl.federated.methods.fedprox import FedProx
from fastkl.federated.methods.fedrdn import FedRDN
from fastkl.federated.methods.fedsgd import FedSGD
from fastkl.federated.methods.scaffold import SCAFFOLD

__all__ = [
    "SCAFFOLD",
    "FedAlign",
    "FedAvg",
    "FedNova",
    "FedProx",
    "FedRDN",
    "FedSGD",
    "Method",
    "RoundContext",
    "ServerContext",
]
