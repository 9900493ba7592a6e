"""A paper's claim, and the two ways to judge one: by a fitted slope, or against a bound."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

SLOPE_TOLERANCE = 0.1
"""A share of the claimed slope."""
_ROUNDING = 1e-6


class Claim(NamedTuple):
    """What a statement says of y against x."""

    statement: str
    y: str
    x: str
    log_y: bool = True
    log_x: bool = True

    def slope(
        self, case: str, x: ArrayLike, y: ArrayLike, relation: Literal["≤", "=", "≥"], slope: float
    ) -> "Finding":
        """Fits a line, on the claim's axes. An O(·) limits the slope on one side only."""
        x, y = np.asarray(x, float), np.asarray(y, float)
        across, up = np.log(x) if self.log_x else x, np.log(y) if self.log_y else y
        fitted = float(np.polyfit(across, up, 1)[0])
        excess = {"≤": fitted - slope, "=": abs(fitted - slope), "≥": slope - fitted}[relation]
        line = up[0] + slope * (across - across[0])
        claimed = np.exp(line) if self.log_y else line
        holds = excess <= SLOPE_TOLERANCE * abs(slope)
        return Finding(self, case, x, y, claimed, f"slope {relation} {slope:g}", fitted, holds)

    def bound(self, case: str, x: ArrayLike, y: ArrayLike, bound: ArrayLike) -> "Finding":
        """Finds the largest ratio of y to its bound."""
        x, y, bound = (np.asarray(each, float) for each in (x, y, bound))
        ratio = float((y / bound).max())
        return Finding(self, case, x, y, bound, "ratio to bound ≤ 1", ratio, ratio <= 1 + _ROUNDING)


class Finding(NamedTuple):
    """How a claim fared in one case."""

    claim: Claim
    case: str
    x: np.ndarray
    y: np.ndarray
    claimed: np.ndarray
    """The bound, or a line with the claimed slope through the first point."""
    criterion: str
    measured: float
    holds: bool
