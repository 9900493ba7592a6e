"""Names the Gaussian noise that a weighted sum is to get."""

from collections.abc import Sequence
from typing import NamedTuple


class Noise(NamedTuple):
    """Stream `first_stream + j` of `key`, times `deviations[j]`, for each j."""

    key: tuple[int, ...] = (0,) * 8
    """ChaCha20's key, as eight 32-bit words."""
    first_stream: int = 0
    deviations: Sequence[float] = ()
    hardened: bool = False
