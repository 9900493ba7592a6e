"""Label-aware alignment: moments for each class, and the target that a site's classes imply.

All of it is in standard units, in which the pooled target has mean 0 and variance 1. A class is
described by its offsets: how far the means of its first four powers are from the pooled target's.
Powers mix linearly, so a site's target is offset by the mean of its classes' offsets.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastkl.federated.alignment import inputs, labels, release
from fastkl.federated.alignment.maps import Alignment, Order
from fastkl.federated.alignment.moments import Moments, powers

_BINS, _REACH = 128, 3.0
"""Bins are even in asinh, out to ten deviations."""
_LEAST_VARIANCE, _LEAST_NOISED_VARIANCE = 1e-3, 0.25
"""Of a site's target, so that no error in the offsets can flatten its inputs."""
_DENSITY_SPREAD, _OFFSET_SPREAD = 0.3, 0.25
"""How much classes are expected to differ. What noise would drown is shrunk to no difference."""
_GAIN = 1 / _OFFSET_SPREAD
_BLANK_ROWS = 16
_DRAWS, _DOUBT = 64, 8.0
"""A map is dropped if its mean squared move is under so many times what noise alone would give."""


class ClassTargets(NamedTuple):
    """What the server sends to the sites."""

    pooled: Moments
    """The target of a site that has the classes in their pooled shares."""
    offsets: Tensor
    """[classes, 4, channels]. It has no classes before the sites have sent any."""

    @classmethod
    def read(cls, statistics: Tensor) -> Self:
        return cls(Moments(*statistics[:4]), statistics[4:].reshape(-1, 4, statistics.shape[1]))

    @classmethod
    def centred(cls, pooled: Moments, offsets: Tensor, shares: Tensor) -> Self:
        """The pooled shares then imply the pooled target, which would otherwise drift."""
        centre = torch.tensordot(shares / shares.sum().clamp(min=1e-12), offsets, 1)
        return cls(pooled, torch.where(shares[:, None, None] > 0, offsets - centre, 0))

    def stacked(self) -> Tensor:
        pooled = self.pooled.stacked().expand(4, self.offsets.shape[2])
        return torch.cat([pooled, self.offsets.flatten(0, 1)])

    def refined(self, mean: Tensor) -> Self:
        """From the average of the sites' `SiteClasses.sums`."""
        shares = mean[:, 0, 0]
        offsets = mean[:, 1:] / shares.clamp(min=1e-12)[:, None, None]
        return self.centred(self.pooled, offsets, shares)

    def offset_for(self, shares: Tensor) -> Tensor:
        if not len(self.offsets):
            return self.offsets.sum(0)
        return torch.tensordot(shares, self.offsets, 1)

    def standard_target(self, shares: Tensor, noised: bool) -> Moments:
        first, second, third, fourth = self.offset_for(shares)
        second, third, fourth = (
            second + 1,
            third + self.pooled.skewness,
            fourth + self.pooled.kurtosis,
        )
        least = _LEAST_NOISED_VARIANCE if noised else _LEAST_VARIANCE
        variance = (second - first**2).clamp(min=least)
        return Moments(
            first,
            variance,
            (third - 3 * first * second + 2 * first**3) / variance**1.5,
            (fourth - 4 * first * third + 6 * first**2 * second - 3 * first**4) / variance**2,
        )

    def target(self, shares: Tensor, noised: bool) -> Moments:
        """In the inputs' own units."""
        pooled, standard = self.pooled, self.standard_target(shares, noised)
        mean = pooled.mean + standard.mean * pooled.variance.sqrt()
        variance = standard.variance * pooled.variance
        return Moments(mean, variance, standard.skewness, standard.kurtosis)


class SiteClasses(NamedTuple):
    """How a site's values are distributed, and how each class differs from that."""

    points: Tensor
    """[channels, points], with mean 0 and variance 1."""
    masses: Tensor
    """[channels, points]."""
    shares: Tensor
    """[classes]."""
    excess: Tensor
    """[classes, channels, points]: a class's masses, less its share of everyone's."""

    @classmethod
    def measured(cls, images: inputs.Images, classes: int) -> Self:
        """Exactly, but for the width of a bin."""
        own = Moments.of(images)
        counts, sums = torch.zeros(2, len(own.mean), _BINS, dtype=torch.float64)
        joint, sizes, seen = counts.new_zeros(classes, *counts.shape), counts.new_zeros(classes), 0
        for piece, members in inputs.labelled_pieces(images, classes):
            for values, rows in zip(piece.split(64), members.split(64), strict=True):
                values = _standardised(values, own)
                place = values.asinh().mul_(_BINS / (2 * _REACH)).add_(_BINS / 2)
                bins = place.clamp_(0, _BINS - 1).long()
                each = values.new_zeros(len(values), *counts.shape)
                each.scatter_add_(2, bins, torch.ones_like(values))
                sums.scatter_add_(
                    1, bins.transpose(0, 1).flatten(1), values.transpose(0, 1).flatten(1)
                )
                counts += each.sum(0)
                joint += torch.tensordot(rows.T, each, 1)
            sizes, seen = sizes + members.sum(0), seen + len(piece)
        labels.warn_if_unlabelled(float(sizes.sum()) / seen, classes)
        total = counts.sum(1, keepdim=True)
        masses, joint = counts / total, joint / total
        shares = joint[:, 0].sum(1)
        return cls(
            sums / counts.clamp(min=1), masses, shares, joint - shares[:, None, None] * masses
        )

    @classmethod
    def noised(cls, histogram: Tensor, by_class: Tensor, sites: int) -> Self:
        """From the two released histograms alone, which have the same noise."""
        channels, nodes = histogram.shape
        joint = by_class.view(channels, -1, nodes).transpose(0, 1)
        noise = _noise(histogram, by_class)
        points, masses = release.distribution_from(histogram, (-1, 1))
        shares = _denoised_shares(joint.sum(2).mean(1), noise * nodes / channels)
        expected = shares[:, None, None] * masses
        signal = (_DENSITY_SPREAD * expected).square()
        # The server averages the sites, and so their noise.
        kept = signal / (signal + noise / sites).clamp(min=1e-300)
        points = _standardised(points, Moments.of_distribution(points, masses))
        return cls(points, masses, shares, kept * (joint - expected))

    def sums(self, targets: ClassTargets, order: Order, noised: bool) -> Tensor:
        """[classes, 5, channels]: each class's share, and that times its offsets once aligned."""
        target = targets.standard_target(self.shares, noised)
        alignment = Alignment.fit_distribution(
            self.points, self.masses, target, order if order in (3, 4) else 2
        )
        # About the site's own target, so that what its map can't reach is blamed on no class.
        shares = self.shares[:, None, None]
        found = self._deviations(alignment(self.points[None])[0])
        found = found + shares * targets.offset_for(self.shares)
        return torch.cat([shares.expand(-1, 1, len(self.points)), found], 1)

    def bounded_sums(self) -> Tensor:
        """For the one sum at client level, as [rows, channels]. No column is longer than √2.

        The last rows are zeros, which cost nothing, and show the server how large the noise is.
        """
        channels = len(self.points)
        found = _GAIN * self._deviations(self.points)[:, :2].flatten(0, 1)
        found = found / found.norm(dim=0).clamp(min=1)
        shares = self.shares[:, None].expand(-1, channels)
        return torch.cat([shares, found, found.new_zeros(_BLANK_ROWS, channels)])

    def _deviations(self, mapped: Tensor) -> Tensor:
        """Each class's share, times how far its mean powers are from the site's."""
        each = powers(mapped)
        centred = each - (each * self.masses).sum(2, keepdim=True)
        return torch.einsum("kcj,pcj->kpc", self.excess, centred)


def from_bounded_sums(pooled: Moments, mean: Tensor) -> ClassTargets:
    """From the noised average of `SiteClasses.bounded_sums`. Only two powers get offsets."""
    classes, channels = (len(mean) - _BLANK_ROWS) // 3, mean.shape[1]
    counts, found, blank = mean.split([classes, 2 * classes, _BLANK_ROWS])
    noise = blank.square().mean()
    shares = _denoised_shares(counts.mean(1), noise / channels)
    factor = shares / (shares.square() + noise).clamp(min=1e-300) / _GAIN
    offsets = found.view(classes, 2, channels) * factor[:, None, None]
    return ClassTargets.centred(pooled, torch.cat([offsets, torch.zeros_like(offsets)], 1), shares)


def shrink(
    alignment: Alignment, histogram: Tensor, by_class: Tensor, value_range: release.Range
) -> None:
    """Draws a map towards the identity, as far as the noise in its histogram could explain it.

    Sites whose images are alike would otherwise be made to differ.
    """
    points, masses = release.distribution_from(histogram, value_range)
    moved = (masses * (alignment(points[None])[0] - points).square()).sum()
    # Not a secret: these draws only simulate the noise, to see how far it moves a map.
    draws = torch.randn(_DRAWS, *histogram.shape, generator=torch.Generator().manual_seed(0))
    again = histogram + _noise(histogram, by_class).sqrt() * draws
    found = Moments.of_distribution(*release.distribution_from(again.flatten(0, 1), value_range))
    by_noise = torch.stack([found.mean, found.variance.sqrt()]).view(2, _DRAWS, -1).var(1).sum()
    kept = 1 - (_DOUBT * by_noise / moved.clamp(min=1e-300)).clamp(max=1).square()
    places = torch.arange(alignment.knots.shape[1])
    identity = alignment.start[:, None] + alignment.width[:, None] * places
    alignment.knots.copy_(identity.lerp(alignment.knots, float(kept)))


def _noise(histogram: Tensor, by_class: Tensor) -> Tensor:
    """Its variance. Only by their noise do the classes' histograms not add up to the other."""
    joint = by_class.view(len(histogram), -1, histogram.shape[1])
    return (joint.sum(1) - histogram).square().mean() / (joint.shape[1] + 1)


def _denoised_shares(noised: Tensor, noise: Tensor) -> Tensor:
    """Shrunk towards equal shares, as far as a noise of that variance asks."""
    equal = 1 / len(noised)
    shares = (equal + (noised - equal) * equal**2 / (equal**2 + noise)).clamp(min=0)
    return shares / shares.sum().clamp(min=1)


def _standardised(values: Tensor, own: Moments) -> Tensor:
    deviation = torch.where(own.variance > 0, own.variance.sqrt(), torch.inf)
    return (values - own.mean[:, None]) / deviation[:, None]
