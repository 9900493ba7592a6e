"""Statistics of bounded sensitivity, and the distributions that their noised values stand for.

Each is a mean over images of a vector whose norm is bounded, whatever the image holds.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastkl import extras
from fastkl.federated.alignment import inputs, labels
from fastkl.federated.alignment.moments import Moments

Range = tuple[float, float]
_GRID = 129
_NODES = 17
_MOST_OUTSIDE = 0.05
_UNGROUPED = "every image must be in exactly one group"


class Statistic(NamedTuple):
    """A vector that is computed from each image, and the bound on its norm in each channel."""

    name: str
    """As a method declares it, and as a client's checkpoint holds it."""
    of_values: Callable[[Tensor], Tensor]
    """Takes [images, channels, values] in [−1, 1], and gives [images, channels, features]."""
    channel_norm: float
    classes: int | None = None
    """If given, each class has its own features, and an image adds only to its class's."""

    def bound(self, channels: int) -> float:
        """On the norm of one image's vector, and so of the mean."""
        return self.channel_norm * math.sqrt(channels)

    def mean(
        self,
        images: inputs.Images,
        value_range: Range,
        count: int,
        groups: Sequence[np.ndarray] | None = None,
    ) -> Tensor:
        """[channels, features]. `count` is public: one image moves this by bound / count.

        `groups` holds the indices of each patient's images. A patient then adds one term, the mean
        of those images' vectors, and so moves the result by no more than one image would.
        """
        low, high = value_range
        weights = None if groups is None else _group_weights(groups)
        if isinstance(images, Dataset):
            images = inputs.OneByOne(images)
        total, seen, labelled = torch.zeros((), dtype=torch.float64), 0, 0.0
        for piece, members in inputs.labelled_pieces(images, self.classes):
            seen, labelled = seen + len(piece), labelled + float(members.sum())
            if weights is not None:
                if seen > len(weights):
                    break
                members = members * weights[seen - len(piece) : seen, None]
            scaled = ((piece - low) * (2 / (high - low)) - 1).nan_to_num_().clamp_(-1, 1)
            features = self.of_values(scaled)
            total = total + torch.einsum("ik,icf->ckf", members, features).flatten(1)
        if weights is not None and seen != len(weights):
            raise ValueError(_UNGROUPED)
        if self.classes is not None:
            labels.warn_if_unlabelled(labelled / seen, self.classes)
        return total / count


def _group_weights(groups: Sequence[np.ndarray]) -> Tensor:
    """For each image, one over the size of its group."""
    indices, sizes = np.concatenate(groups), np.array([len(group) for group in groups])
    if not np.array_equal(np.sort(indices), np.arange(len(indices))):
        raise ValueError(_UNGROUPED)
    return torch.from_numpy(1 / sizes.repeat(sizes)[np.argsort(indices)])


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
CLASS_HISTOGRAM = Statistic("class histogram", _hats, 1.0)
"""To be given its number of `classes`."""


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
