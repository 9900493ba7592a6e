"""CorrectedAdam's constants, derived from the graph so that disagreement cannot grow."""

import functools
from typing import NamedTuple

import numpy as np

FASTEST_MODE = 4 / 3
"""I − W is scaled to have this as its greatest eigenvalue, as an even ring's has by itself."""

HIGHEST_RATE = 0.25
MARGIN = 1.3
"""The rate could be this much higher and still be stable."""


class Constants(NamedTuple):
    """Named as in `GroupScalars`. docs/algorithms.md calls them k, c, ρ, κ, μ and a."""

    mixing: float = 0.2
    correction: float = 0.4
    retention: float = 0.999
    acceleration: float = 1.4
    persistence: float = 0.7
    rate: float = HIGHEST_RATE


@functools.cache
def derive(slowest: float, fastest: float) -> Constants:
    """The constants for a graph, given the extreme positive eigenvalues of its I − W."""
    scale, base = FASTEST_MODE / fastest, Constants()
    scaled = base._replace(
        mixing=base.mixing * scale,
        correction=base.correction * scale,
        acceleration=base.acceleration * scale,
    )
    modes = np.geomspace(slowest, fastest, 64)
    for rate in HIGHEST_RATE * 0.95 ** np.arange(400):
        # Stability is worst at β₁ = 1, so this holds whatever a scheduler does to β₁.
        if growth(scaled._replace(rate=MARGIN * rate), modes, beta1=1.0) < 1:
            return scaled._replace(rate=float(rate))
    return scaled._replace(rate=0.0)


def growth(constants: Constants, modes: np.ndarray, beta1: float) -> float:
    """The greatest factor by which a round without gradients multiplies disagreement."""
    x, m, y, d = np.eye(4)
    published = x - beta1 * m - y - d
    excess = modes[:, None] * published
    mixed = published - constants.mixing * excess
    rows = (
        mixed,
        m + constants.rate * (x - mixed - m),
        constants.retention * y + constants.correction * excess,
        constants.persistence * d + constants.acceleration * excess,
    )
    return float(abs(np.linalg.eigvals(np.stack(rows, axis=1))).max())
