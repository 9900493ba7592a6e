"""Refuses an image of which a window leaves nothing to see."""

import numpy as np

LEAST = 0.1
"""Of the range from black to white, that an image must span."""
_HALF_A_LEVEL = 0.5 / 255
_MOST_WHITE = 0.9
"""Of the pixels that are not black."""


def require(values: np.ndarray, shown: np.ndarray, window: str, most_white: float = 1) -> None:
    """`shown` is what the window made of `values`. `most_white` is a share of all the pixels.

    What was blank, or all of one value where it is now white, has lost nothing.
    """
    low, high = values.min(), values.max()
    if low == high:
        return
    white = shown > 1 - _HALF_A_LEVEL
    count, visible = white.sum(), (shown > shown.min() + _HALF_A_LEVEL).sum()
    if count > min(_MOST_WHITE * visible, most_white * white.size) and np.ptp(values[white]):
        fault = f"turns {count / white.size:.0%} of it white"
    elif np.ptp(shown) < LEAST:
        fault = "leaves it under a tenth of the range from black to white"
    else:
        return
    raise ValueError(f"its values run from {low:g} to {high:g}, and {window} {fault}")
