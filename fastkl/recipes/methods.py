"""The methods and graphs that a run can name."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import fastkl
from fastkl import topology
from fastkl.graph import Graph


class Rule(NamedTuple):
    optimizer: Callable[..., Any]
    lr: float


DECENTRALIZED = {
    "CorrectedAdam": Rule(fastkl.CorrectedAdam, 0.01),
    "KLAdam": Rule(fastkl.KLAdam, 0.01),
    "KLAdam-natural": Rule(partial(fastkl.KLAdam, geometry="natural"), 0.01),
    "EuclideanAdam": Rule(fastkl.EuclideanAdam, 0.005),
    "QGM": Rule(fastkl.QGM, 0.1),
    "GradientTracking": Rule(fastkl.GradientTracking, 0.05),
    "GossipSGD": Rule(fastkl.GossipSGD, 0.05),
    "SGP": Rule(fastkl.SGP, 0.05),
}
# On a graph of one client with all the data, these are torch's SGD and AdamW.
CENTRALIZED = {
    "CentralizedSGD": Rule(fastkl.GossipSGD, 0.05),
    "CentralizedAdam": Rule(fastkl.EuclideanAdam, 0.005),
}
FEDERATED = "FedAlign", "FedAvg", "FedProx", "FedNova", "FedRDN", "SCAFFOLD"
NAMES = *DECENTRALIZED, *CENTRALIZED, *FEDERATED

GRAPHS: dict[str, Callable[[int], Graph]] = {
    name: getattr(topology, name)
    for name in ("ring", "two_rings", "tree", "star", "complete", "exponential")
}
ORDERS: dict[str, int | str] = {"mean": 1, "variance": "variance", "both": 2, "three": 3, "four": 4}
