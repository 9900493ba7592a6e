"""Sharing a data set out to clients."""

from fastkl.data.partition import dirichlet_partition

__all__ = ["dirichlet_partition"]
