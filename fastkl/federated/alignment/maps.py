"""A frozen, monotone map that gives a site's inputs the target's moments."""

from collections.abc import Callable, Iterator
from typing import Literal, Self, get_args

import torch
from torch import Tensor, nn

from fastkl import checks
from fastkl.federated.alignment import inputs
from fastkl.federated.alignment.moments import Moments
from fastkl.federated.alignment.spline import SEGMENTS, fit_channels

Order = Literal[1, "variance", 2, 3, 4]
ORDERS = get_args(Order)
_BINS = 1024
_BEND_RANGE = 4
"""The spline bends within this many standard deviations of the mean."""
_NEARLY_CONSTANT = 1e-4
"""A channel whose deviation is under this share of the target's, or of its mean, only shifts."""


class Alignment(nn.Module):
    """A fixed, increasing, piecewise-linear map for each channel of a site's inputs.

    Make one with `fit`, and put it before the model in training and at test. It has no parameters,
    and is saved in the model's `state_dict`. `Alignment(channels)` is the identity, ready for
    `load_state_dict`.

    Args:
        channels: The size of the inputs' dimension 1.

    Attributes:
        start: For each channel, the input at which the first segment starts.
        width: For each channel, the width of a segment.
        knots: For each channel, the outputs at the ends of the segments.
        target_moments: `target`, as a tensor of shape [4, channels].

    Raises:
        ValueError: If `channels` is less than 1.

    Examples:
        >>> from fastkl.federated import Alignment, Moments
        >>> images = torch.rand(50, 3, 8, 8) ** 2
        >>> alignment = Alignment.fit(images, Moments(0.5, 0.04, 0, 2))
        >>> round(alignment(images).mean().item(), 3), round(alignment(images).var().item(), 3)
        (0.5, 0.04)
    """

    start: Tensor
    width: Tensor
    knots: Tensor
    target_moments: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        channels = checks.integer("channels", channels)
        self.register_buffer("start", torch.zeros(channels))
        self.register_buffer("width", torch.ones(channels))
        self.register_buffer("knots", torch.arange(SEGMENTS + 1.0).repeat(channels, 1))
        self.register_buffer("target_moments", Moments(*_standard(channels)).stacked().float())

    @property
    def target(self) -> Moments:
        """The moments that it was fitted to, and so those that a new site should fit its own to."""
        return Moments(*self.target_moments)

    def forward(self, images: Tensor) -> Tensor:
        """Maps each value. The first and last segments extend without end.

        Args:
            images: A tensor of shape [N, channels, ...].

        Returns:
            A tensor of the same shape, and of the same dtype if that is floating-point.

        Raises:
            ValueError: If the number of channels is wrong.
        """
        channels = len(self.start)
        if images.dim() < 2 or images.shape[1] != channels:
            raise ValueError(f"expected the shape [N, {channels}, ...], not {list(images.shape)}")
        shape = (channels, *[1] * (images.dim() - 2))
        position = (images - self.start.view(shape)) / self.width.view(shape)
        segment = position.detach().nan_to_num().clamp_(0, SEGMENTS - 1).floor_()
        first = torch.arange(0, self.knots.numel(), SEGMENTS + 1, device=images.device)
        index, knots = segment.long().add_(first.view(shape)), self.knots.to(position.dtype)
        aligned = torch.lerp(knots.take(index), knots.take(index + 1), position - segment)
        return aligned.to(images.dtype) if images.is_floating_point() else aligned

    @classmethod
    def fit(cls, images: inputs.Images, target: Moments, order: Order = 4) -> Self:
        """Fits a map that gives the images the target's moments. It needs no labels.

        The map holds exact statistics of the images, so it is not private.

        Args:
            images: A tensor of shape [N, C, ...], a Dataset, or a loader. Labels are ignored.
            target: The moments to reach. A target with one channel serves for all channels.
            order: 1 matches the mean, "variance" the variance, and 2 both. 3 also comes as near to
                the skewness as a smooth increasing map can, and 4 to the kurtosis too.

        Returns:
            The map, on the CPU.

        Raises:
            ValueError: If there are no images, a value is not finite, the channels differ from the
                target's, or `order` is none of those above.
            TypeError: If `images` can be read only once, or `target` is not a `Moments`.
        """
        checks.choice("order", order, ORDERS)
        own = Moments.of(images)
        if order not in (3, 4):
            return cls._straight(own)._matched(own, own, target, order)
        points, masses, extremes = _histogram(images, own)
        return cls._bent(
            points, masses, extremes, target, order, lambda map: Moments.of(_Mapped(map, images))
        )

    @classmethod
    def fit_distribution(
        cls, points: Tensor, masses: Tensor, target: Moments, order: Order = 4
    ) -> Self:
        """Fits a map as `fit` does, but to a histogram, such as one that has been noised.

        Args:
            points: The values, of shape [channels, points].
            masses: Their probabilities, of the same shape. Each channel's add up to 1.
            target: The moments to reach.
            order: Which moments are matched, as in `fit`.

        Returns:
            The map, on the CPU.

        Raises:
            ValueError: If the channels differ from the target's, or `order` is unknown.
            TypeError: If `target` is not a `Moments`.
        """
        own = Moments.of_distribution(points, masses)
        if checks.choice("order", order, ORDERS) not in (3, 4):
            return cls._straight(own)._matched(own, own, target, order)

        def measure(map: nn.Module) -> Moments:
            return Moments.of_distribution(map(points[None])[0], masses)

        return cls._bent(points, masses, points.aminmax(dim=1), target, order, measure)

    @classmethod
    def _straight(cls, own: Moments) -> Self:
        """The identity, with its knots across the data."""
        deviation = own.variance.sqrt().maximum(_NEARLY_CONSTANT * own.mean.abs())
        deviation = torch.where(deviation > 0, deviation, 1)
        return cls._between(own.mean - _BEND_RANGE * deviation, own.mean + _BEND_RANGE * deviation)

    @classmethod
    def _between(cls, low: Tensor, high: Tensor) -> Self:
        map = cls(len(low))
        map.start.copy_(low)
        map.width.copy_((high - low) / SEGMENTS)
        map.knots.mul_(map.width[:, None]).add_(map.start[:, None])
        return map

    @classmethod
    def _bent(
        cls,
        points: Tensor,
        masses: Tensor,
        extremes: tuple[Tensor, Tensor],
        target: Moments,
        order: Order,
        measure: Callable[[nn.Module], Moments],
    ) -> Self:
        own = Moments.of_distribution(points, masses)
        target, straight = _per_channel(target, own), cls._straight(own)
        varies = _varies(own, target)
        low, high = straight.knots[:, 0].double(), straight.knots[:, -1].double()
        map = cls._between(
            torch.where(varies, low.maximum(extremes[0]), low),
            torch.where(varies, high.minimum(extremes[1]), high),
        )
        slopes = fit_channels(
            ((points - map.start[:, None]) / map.width[:, None])[varies],
            masses[varies],
            target.skewness[varies],
            target.kurtosis[varies] if order == 4 else None,
        )
        map.knots[varies] = nn.functional.pad(slopes.cumsum(1), (1, 0)).to(map.knots)
        return map._matched(own, measure(map), target, order)

    def _matched(self, own: Moments, mapped: Moments, target: Moments, order: Order) -> Self:
        """The affine step, which makes the mean and the variance exact."""
        target = _per_channel(target, own)
        scales = _varies(own, target) & (order != 1)
        scale = torch.where(scales, (target.variance / mapped.variance).sqrt(), 1)
        mean = own.mean if order == "variance" else target.mean
        self.knots.copy_((self.knots - mapped.mean[:, None]) * scale[:, None] + mean[:, None])
        self.target_moments.copy_(target.stacked())
        return self


class _Mapped:
    """The images after a map, in a form that can be read more than once."""

    def __init__(self, map: nn.Module, images: inputs.Images) -> None:
        self._map, self._images = map, images

    def __iter__(self) -> Iterator[Tensor]:
        return (self._map(piece) for piece in inputs.pieces(self._images))


def _standard(channels: int) -> Tensor:
    return torch.tensor([[0.0], [1], [0], [3]]).expand(4, channels)


def _per_channel(target: Moments, own: Moments) -> Moments:
    """A target with one channel serves for all."""
    if not isinstance(target, Moments):
        raise TypeError(f"target must be a Moments, not a {type(target).__name__}")
    if len(target.mean) not in (1, len(own.mean)):
        raise ValueError(
            f"the target has {len(target.mean)} channels, but the images have {len(own.mean)}"
        )
    return Moments(*target.stacked().expand(4, len(own.mean)))


def _varies(own: Moments, target: Moments) -> Tensor:
    least = _NEARLY_CONSTANT**2 * target.variance.maximum(own.mean.square())
    return own.variance > least


def _histogram(images: inputs.Images, own: Moments) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """Each bin's mean and mass, and the extremes. Bins widen outwards, to take in outliers."""
    mean, deviation = own.mean[:, None], own.variance.sqrt().clamp(min=1e-300)[:, None]
    counts, sums = torch.zeros(2, len(mean), _BINS, dtype=torch.float64)
    low, high = own.mean, own.mean
    for values in inputs.values(images):
        place = ((values - mean) / deviation).asinh_().mul_(_BINS / 12).add_(_BINS / 2)
        bins = place.clamp_(0, _BINS - 1).long()
        counts.scatter_add_(1, bins, torch.ones_like(values))
        sums.scatter_add_(1, bins, values)
        low, high = low.minimum(values.amin(1)), high.maximum(values.amax(1))
    points = torch.where(counts > 0, sums / counts, mean)
    return points, counts / counts.sum(1, keepdim=True), (low, high)
