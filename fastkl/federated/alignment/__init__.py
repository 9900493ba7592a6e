"""The moments of a site's inputs, the maps that align them, and their private release."""

from fastkl.federated.alignment.maps import Alignment
from fastkl.federated.alignment.moments import Moments

__all__ = ["Alignment", "Moments"]
