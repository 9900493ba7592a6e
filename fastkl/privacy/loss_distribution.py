"""Bounds the ε of sampled Gaussian releases, by composing their privacy loss distributions.

A release's loss is put on a grid in a way that can only raise ε (Doroshenko et al. 2022, "Connect
the Dots"), and the releases' losses are added up by FFT (Koskela et al. 2020). dp-accounting does
the same on a grid that its caller chooses, and takes too long to calibrate many sites. Here the
grid follows the answer, so an ε of 0.001 is as precise as one of 1,000.

Whatever is cut off or rounded is charged to δ. A poor grid therefore loosens the bound, and never
breaks it.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastkl import extras

Floats = NDArray[np.float64]

_PRECISION = 4e-4
"""The share of ε that the grid is meant to add."""
_TAILS = 1e-4
"""The share of δ that is spent on cutting off the releases' tails."""
_ROUNDING = 4e-15
"""The mass that rounding may misplace, for each release."""
_OUTSIDE = 1e-14
"""The mass that may lie on either side of the FFT's window."""
_MOST_POINTS = 1 << 20


class Releases(NamedTuple):
    """`count` Gaussian releases, each on a Poisson sample."""

    noise_multiplier: float
    sampling_rate: float
    count: int  # type: ignore[assignment]


class _Loss(NamedTuple):
    """A release's loss is `spacing * points[i]` with the chance `exp(log_masses[i])`."""

    points: NDArray[np.int64]
    log_masses: Floats
    infinite: float
    """The chance of a loss past the grid, which counts as infinite."""


def epsilon(kinds: Sequence[Releases], delta: float) -> float:
    """An upper bound on ε, for whichever is worse of removing a unit and adding one."""
    # Less noise and a higher rate only raise ε, and these limits keep the sums within float64.
    kinds = [Releases(min(noise, 1e7), max(rate, 1e-12), count) for noise, rate, count in kinds]
    if min(kind.noise_multiplier for kind in kinds) < 1e-6 or delta < 1e-250:
        return math.inf
    removing = _refined(kinds, delta, True, enough=0.0)
    return max(removing, _refined(kinds, delta, False, enough=removing))


def _refined(kinds: Sequence[Releases], delta: float, removing: bool, enough: float) -> float:
    """Makes the grid finer until it adds little to ε, or ε is no more than `enough`."""
    counts = [kind.count for kind in kinds]
    tail = _TAILS * delta / sum(counts)
    ranges = [_loss_range(kind, tail, removing) for kind in kinds]
    widest = max(high - low for low, high in ranges)
    spacing, finest, best = widest / 32, widest / _MOST_POINTS, math.inf

    def wanted(order: float) -> float:
        # The grid adds spacing² / 6 to the variance of each loss, and half as much to its mean.
        precise = math.sqrt(12 * _PRECISION * best / (sum(counts) * (1 + order)))
        return max(min(precise, best / 200), finest)

    while True:
        losses = [
            _on_grid(kind, *ends, spacing, removing)
            for kind, ends in zip(kinds, ranges, strict=True)
        ]
        total = _TotalLoss(losses, counts, spacing, delta)
        best = min(best, total.renyi_epsilon)
        if best > enough and spacing < 1.5 * wanted(total.order):
            window = total.window()
            finest = max(finest, spacing * len(window) / _MOST_POINTS)
            if spacing < finest / 2:
                spacing = finest
                continue
            best = min(best, total.epsilon(window))
        if best <= enough or spacing < 1.5 * wanted(total.order):
            return best
        spacing = max(wanted(total.order), spacing / 30)


def _loss_range(kind: Releases, tail: float, removing: bool) -> tuple[float, float]:
    """The losses beyond which a release has at most the chance `tail`, on either side."""
    noise, rate, _ = kind
    ndtri = extras.require("scipy.special").ndtri
    # Outputs are in deviations: about 0 without the unit, and about 1 / noise with it.
    reach, shift = -ndtri(tail / 2), 1 / noise
    top = max(reach, shift - ndtri(min(0.5, tail / 2 / rate))) if removing else reach
    low, high = (_removal_loss(shift * (output - shift / 2), rate) for output in (-reach, top))
    # Zero stays inside, so that the range keeps a width where nearly every loss is the same.
    low, high = min(low, 0.0), max(high, 0.0)
    return (low, high) if removing else (-high, -low)


def _removal_loss(unsampled: float, rate: float) -> float:
    if rate == 1:
        return unsampled
    if unsampled < 700:
        return math.log1p(rate * math.expm1(unsampled))
    return unsampled + math.log(rate)


def _on_grid(kind: Releases, low: float, high: float, spacing: float, removing: bool) -> _Loss:
    """Splits each cell's mass between its ends, keeping its chance under both data sets."""
    noise, rate, _ = kind
    points = np.arange(math.floor(low / spacing), math.floor(high / spacing) + 2)
    # Adding a unit has the opposite loss of removing it, under the other data set's outputs.
    edges = spacing * (points if removing else -points[::-1])
    with np.errstate(all="ignore"):
        # exp(edge) = 1 - rate + rate * ratio, where ratio is that of the two Gaussians' densities.
        excess = np.expm1(edges) / rate
        large = edges - math.log(rate) + np.log1p((rate - 1) * np.exp(-edges))
        log_ratio = np.where(edges > 30, large, np.log1p(np.maximum(excess, -1)))
        log_ratio = edges if rate == 1 else log_ratio
        outputs = noise * log_ratio + 0.5 / noise
        log_without, log_with = _log_cells(outputs), _log_cells(outputs - 1 / noise)
        masses, inner = np.exp(log_without), slice(1, -1)
        if removing:
            scaled = np.exp(log_ratio[:-1] + log_without[inner])
            # The first edge may lie below every possible loss.
            scaled = np.where(excess[:-1] < -1, (1 + excess[:-1]) * masses[inner], scaled)
            upper = rate * (np.exp(log_with[inner]) - scaled)
            masses = (1 - rate) * masses + rate * np.exp(log_with)
        else:
            scaled = np.exp(log_ratio[1:] - edges[1:] + log_without[inner])
            upper = rate * (scaled - np.exp(log_with[inner] - edges[1:]))
            masses, upper = masses[::-1], upper[::-1]
        upper = np.clip(upper / -math.expm1(-spacing), 0, masses[inner])
    # Losses below the grid are raised to its first point.
    split = np.append(masses[0], upper) + np.append(masses[inner] - upper, 0)
    kept = split != 0
    return _Loss(points[kept], np.log(split[kept]), float(masses[-1]))


def _log_cells(edges: Floats) -> Floats:
    """The logarithms of a standard normal's mass below, between and above ascending edges."""
    edges = np.concatenate([[-np.inf], edges, [np.inf]])
    # From the nearer tail, where small masses keep their precision.
    tails = extras.require("scipy.special").log_ndtr(-np.abs(edges))
    larger, smaller = np.maximum(tails[:-1], tails[1:]), np.minimum(tails[:-1], tails[1:])
    cells: Floats = np.where(larger > -np.inf, larger + np.log(-np.expm1(smaller - larger)), larger)
    middle = np.searchsorted(edges, 0) - 1
    cells[middle] = np.log1p(-np.exp(tails[middle : middle + 2]).sum())
    return cells


class _TotalLoss:
    """The sum of all the releases' losses on one grid.

    An FFT's rounding errors would swamp a tail as small as δ. So each mass is first *tilted*, or
    multiplied by exp(tilt · loss), which moves the bulk of the sum towards ε.
    """

    def __init__(
        self, losses: Sequence[_Loss], counts: Sequence[int], spacing: float, delta: float
    ) -> None:
        self._parts, self._spacing = list(zip(losses, counts, strict=True)), spacing
        self._delta = delta - sum(count * loss.infinite for loss, count in self._parts)
        self.order, bound = self._minimum(self._renyi_bound)
        self.renyi_epsilon = max(0.0, bound)
        # The whole order would lift rare large losses so far that the window grew severalfold.
        self._tilt = 0.7 * self.order
        self._log_scale = self._log_moment(self._tilt)

    def window(self) -> range:
        """The points that hold nearly all of the tilted sum."""
        low, high = -self._reach(-1) / self._spacing, self._reach(1) / self._spacing
        return range(math.floor(low), math.ceil(high) + 2)

    def epsilon(self, window: range) -> float:
        """The least ε in the window at which the sum's δ is small enough, or infinity."""
        masses, spacing, tilt = self._tilted_masses(window), self._spacing, self._tilt
        gaps = spacing * np.arange(len(masses))
        weights = np.exp(-tilt * gaps) * -np.expm1(-gaps)
        misplaced = 2 * _OUTSIDE + _ROUNDING * sum(count + 8 for _, count in self._parts)
        allowance = misplaced * math.exp(_log_largest_weight(tilt))

        def delta_at(index: int) -> float:
            tilted = float((masses[index:] * weights[: len(masses) - index]).sum()) + allowance
            exponent = self._log_scale - tilt * spacing * (window.start + index)
            return math.exp(min(700.0, exponent + math.log(tilted)))

        index = bisect.bisect(range(len(masses)), False, key=lambda i: delta_at(i) <= self._delta)
        if index == len(masses):
            return math.inf
        found = spacing * (window.start + index)
        if index:
            # Between two points, δ is linear in exp(ε).
            before, after = delta_at(index - 1), delta_at(index)
            found += math.log1p((self._delta - after) / (before - after) * math.expm1(-spacing))
        return max(0.0, found)

    def _tilted_masses(self, window: range) -> Floats:
        """From the window's start. What lies outside it wraps around, and only adds."""
        fft = extras.require("scipy.fft")
        size = fft.next_fast_len(len(window), real=True)
        spectrum = np.ones(size // 2 + 1, complex)
        for loss, count in self._parts:
            exponents = loss.log_masses + self._tilt * self._spacing * loss.points
            masses = np.exp(exponents - exponents.max())
            own = fft.rfft(np.bincount(loss.points % size, masses / masses.sum(), size))
            # Most frequencies vanish in a high power, and powers are slow.
            left = np.abs(own) > 1e-30 ** (1 / count)
            spectrum[left] *= own[left] ** count
            spectrum[~left] = 0
        return np.roll(np.maximum(fft.irfft(spectrum, size), 0), -(window.start % size))

    def _log_moment(self, order: float) -> float:
        """log E exp(order · sum)."""
        total = 0.0
        for loss, count in self._parts:
            exponents = loss.log_masses + order * self._spacing * loss.points
            largest = float(exponents.max())
            total += count * (largest + math.log(np.exp(exponents - largest).sum()))
        return total

    def _renyi_bound(self, order: float) -> float:
        """The ε that one moment gives (Canonne, Kamath and Steinke 2020)."""
        rounding = _ROUNDING * sum(count for _, count in self._parts)
        moment = self._log_moment(order) + rounding
        return (moment + _log_largest_weight(order) - math.log(self._delta)) / order

    def _reach(self, sign: int) -> float:
        """Chernoff's bound on `sign` times the tilted sum, but for the chance `_OUTSIDE`."""

        def bound(order: float) -> float:
            moment = self._log_moment(self._tilt + sign * order) - self._log_scale
            return (moment - math.log(_OUTSIDE)) / order

        return self._minimum(bound)[1]

    def _minimum(self, bound: Callable[[float], float]) -> tuple[float, float]:
        """A good order and its bound. Every order gives a true one, so the search can be rough."""
        spacing = self._spacing
        found = extras.require("scipy.optimize").minimize_scalar(
            lambda logarithm: math.asinh(bound(math.exp(logarithm) / spacing) / spacing),
            bounds=(math.log(1e-8), math.log(10)),
            options={"xatol": 0.1},
        )
        order = math.exp(found.x) / spacing
        return order, bound(order)


def _log_largest_weight(order: float) -> float:
    """The logarithm of the largest value of exp(-order · x) · (1 - exp(-x))."""
    return -math.log1p(order) - order * math.log1p(1 / order)
