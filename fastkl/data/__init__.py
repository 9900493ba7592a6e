"""Images from standard data sets and from folders, their partition, and their corruption."""

from fastkl.data.corruptions import add_noise, gamma_contrast, jpeg
from fastkl.data.imageset import ImageSet
from fastkl.data.loading import load
from fastkl.data.partition import dirichlet_partition

__all__ = ["ImageSet", "add_noise", "dirichlet_partition", "gamma_contrast", "jpeg", "load"]
