"""The kernels' Python side: optimizer steps and noisy sums, on a back end that suits the device."""

from fastkl.ops.backends import Aggregator, select_aggregator, select_backend
from fastkl.ops.noise import Noise
from fastkl.ops.table import DTYPES
from fastkl.ops.work import Inbox, Pass, Phase, Settings, Tensors

__all__ = [
    "DTYPES",
    "Aggregator",
    "Inbox",
    "Noise",
    "Pass",
    "Phase",
    "Settings",
    "Tensors",
    "select_aggregator",
    "select_backend",
]
