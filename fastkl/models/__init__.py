"""Networks for experiments."""

from fastkl.models.small import SmallCNN, mlp

__all__ = ["SmallCNN", "mlp"]
