"""The methods and graphs that a run can name."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import fastkl
from fastkl import topology
from fastkl.graph import Graph


class OptimizerChoice(NamedTuple):
    """What a method's name stands for."""

    optimizer: Callable[..., Any]
    default_lr: float


DECENTRALIZED = {
    "RelayAdam": OptimizerChoice(fastkl.RelayAdam, 0.002),
    "CorrectedAdam": OptimizerChoice(fastkl.CorrectedAdam, 0.002),
    "KLAdam": OptimizerChoice(fastkl.KLAdam, 0.01),
    "KLAdam-natural": OptimizerChoice(partial(fastkl.KLAdam, geometry="natural"), 0.01),
    "EuclideanAdam": OptimizerChoice(fastkl.EuclideanAdam, 0.005),
    "QGM": OptimizerChoice(fastkl.QGM, 0.05),
    "GradientTracking": OptimizerChoice(fastkl.GradientTracking, 0.05),
    "GossipSGD": OptimizerChoice(fastkl.GossipSGD, 0.05),
    "SGP": OptimizerChoice(fastkl.SGP, 0.05),
}
# On a graph of one client with all the data, these are torch's SGD and AdamW.
CENTRALIZED = {
    "CentralizedSGD": OptimizerChoice(fastkl.GossipSGD, 0.05),
    "CentralizedAdam": OptimizerChoice(fastkl.EuclideanAdam, 0.005),
}
FEDERATED = "FedAlign", "FedAvg", "FedProx", "FedNova", "FedRDN", "SCAFFOLD"
FORMAT_1_DEFAULT = "CorrectedAdam"
"""The method of a run that names none, if its folder has format 1."""
NAMES = *DECENTRALIZED, *CENTRALIZED, *FEDERATED

GRAPHS: dict[str, Callable[[int], Graph]] = {
    name: getattr(topology, name)
    for name in ("ring", "two_rings", "tree", "star", "complete", "exponential")
}
ORDERS: dict[str, Literal[1, "variance", 2, 3, 4]] = {
    "mean": 1,
    "variance": "variance",
    "both": 2,
    "three": 3,
    "four": 4,
}
