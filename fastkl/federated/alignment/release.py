"""Statistics of bounded sensitivity, and the distributions that their noised values stand for.

Each is a mean over images of a vector whose norm is bounded, whatever the image holds.
"""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastkl import extras
from fastkl.federated.alignment import inputs
from fastkl.federated.alignment.moments import Moments

Range = tuple[float, float]
_GRID = 129
_NODES = 17
_MOST_OUTSIDE = 0.05


class Statistic(NamedTuple):
    """A vector that is computed from each image, and the bound on its norm in each channel."""

    name: str
    """As a method declares it, and as a client's checkpoint holds it."""
    of_values: Callable[[Tensor], Tensor]
    """Takes [images, channels, values] in [−1, 1], and gives [images, channels, features]."""
    channel_norm: float

    def bound(self, channels: int) -> float:
        """On the norm of one image's vector, and so of the mean."""
        return self.channel_norm * math.sqrt(channels)

    def mean(self, images: inputs.Images, value_range: Range, count: int) -> Tensor:
        """[channels, features]. `count` is public: one image moves this by bound / count."""
        low, high = value_range
        total = torch.zeros((), dtype=torch.float64)
        for piece in inputs.pieces(images):
            scaled = ((piece - low) * (2 / (high - low)) - 1).nan_to_num_().clamp_(-1, 1)
            total = total + self.of_values(scaled).sum(0)
        return total / count


def warn_if_clamped(client: int, images: inputs.Images, value_range: Range) -> None:
    """Looks only at the first few images."""
    piece = next(inputs.pieces(images))
    if (piece != piece.clamp(*value_range)).double().mean() > _MOST_OUTSIDE:
        warnings.warn(
            f"many of client {client}'s inputs lie outside value_range={value_range}, and its "
            "statistics are clamped to it",
            stacklevel=2,
        )


def _chebyshev(values: Tensor) -> Tensor:
    second = 2 * values.square() - 1
    polynomials = values, second, values * (2 * second - 1), 2 * second.square() - 1
    return torch.stack([polynomial.mean(-1) for polynomial in polynomials], -1)


def _hats(values: Tensor) -> Tensor:
    """Each value shares its mass between the two nodes beside it."""
    place = (values + 1) * ((_NODES - 1) / 2)
    below = place.floor().clamp_(max=_NODES - 2)
    masses = values.new_zeros(*values.shape[:-1], _NODES)
    masses.scatter_add_(-1, below.long(), 1 - (place - below))
    masses.scatter_add_(-1, below.long() + 1, place - below)
    return masses / values.shape[-1]


CHEBYSHEV = Statistic("chebyshev", _chebyshev, 2.0)
HISTOGRAM = Statistic("histogram", _hats, 1.0)


def moments_from(chebyshev: Tensor, value_range: Range) -> Moments:
    """Those of the nearest distribution on a grid, so that they are always feasible."""
    nnls = extras.require("scipy.optimize").nnls
    features = _chebyshev(torch.linspace(-1, 1, _GRID, dtype=torch.float64)[:, None]).T.numpy()
    rows = []
    for noised in chebyshev.numpy():
        # With the offsets scaled to the same size as the last row, this solves the problem under
        # the constraint that the masses add up to 1, up to a factor.
        offsets = features - noised[:, None]
        system = np.vstack([offsets / np.abs(offsets).max(), np.ones(_GRID)])
        masses = nnls(system, np.array([0.0, 0, 0, 0, 1]), maxiter=100 * _GRID)[0]
        rows.append(masses / masses.sum())
    masses = torch.from_numpy(np.stack(rows))
    return Moments.of_distribution(_points(value_range, masses), masses)


def distribution_from(histogram: Tensor, value_range: Range) -> tuple[Tensor, Tensor]:
    """The nodes, and the nearest masses that are not negative and add up to 1."""
    ordered = histogram.sort(descending=True).values
    level = ((ordered.cumsum(1) - 1) / torch.arange(1, _NODES + 1)).amax(1, keepdim=True)
    masses = (histogram - level).clamp(min=0)
    return _points(value_range, masses), masses / masses.sum(1, keepdim=True)


def _points(value_range: Range, masses: Tensor) -> Tensor:
    return torch.linspace(*value_range, masses.shape[1], dtype=torch.float64).expand_as(masses)
