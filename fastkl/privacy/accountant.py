"""The ε of a series of Gaussian releases, for adding or removing one unit, and its inverse."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from fastkl import checks, extras
from fastkl.privacy import loss_distribution
from fastkl.privacy.loss_distribution import Releases

_SLACK = 0.01
"""The share of a budget that calibration may leave unspent."""
_MARGIN = 0.001
"""The share that it must leave, so that the grid's error takes no part of a run past the budget."""


class Release(NamedTuple):
    """Gaussian noise of `noise_multiplier` sensitivities, on a secret Poisson sample."""

    noise_multiplier: float
    sampling_rate: float = 1.0


Counts = Iterable[tuple[Release, int]]


def epsilon(
    noise_multiplier: float, rounds: int, delta: float, *, sampling_rate: float = 1.0
) -> float:
    """Computes the ε that a series of Gaussian releases spends, for adding or removing one unit.

    Args:
        noise_multiplier: The noise's standard deviation divided by the sensitivity, which is the
            most that one unit of data can move a release.
        rounds: The number of releases.
        delta: The δ at which ε is wanted.
        sampling_rate: Each unit's chance to be in a release, drawn independently and in secret.

    Returns:
        An upper bound on ε. Without sampling it is exact.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        >>> round(fastkl.privacy.epsilon(10, rounds=100, delta=1e-5), 2)
        4.38
    """
    release = checked_release(noise_multiplier, sampling_rate)
    return total_epsilon([(release, checks.integer("rounds", rounds, 0))], delta)


def calibrate(epsilon: float, rounds: int, delta: float, *, sampling_rate: float = 1.0) -> float:
    """Finds the noise with which a series of releases spends a budget. It inverts `epsilon`.

    Args:
        epsilon: The budget.
        rounds: The number of releases.
        delta: The δ at which the budget holds.
        sampling_rate: Each unit's chance to be in a release, drawn independently and in secret.

    Returns:
        A noise multiplier with which the releases spend `epsilon`, or up to 1% less.

    Raises:
        ValueError: If an argument is outside its range, or no noise spends that budget.

    Examples:
        >>> round(fastkl.privacy.calibrate(4.38, rounds=100, delta=1e-5), 1)
        10.0
    """
    return calibrate_rest(epsilon, rounds, delta, sampling_rate, ())


def paper_noise_multiplier(epsilon: float, delta: float) -> float:
    """Gives the noise of the FedAlign paper's eq. 44, σ² = 8C²·ln(1.25/δ)/ε².

    The formula is for one release and a small ε. `epsilon` says what this noise really gives.

    Args:
        epsilon: The ε in the formula.
        delta: The δ in the formula.

    Returns:
        σ/C, where C is the clipping bound.

    Raises:
        ValueError: If an argument is outside its range.
    """
    logarithm = math.log(1.25 / checks.fraction("delta", delta))
    return math.sqrt(8 * logarithm) / checks.positive("epsilon", epsilon)


def checked_release(noise_multiplier: float, sampling_rate: float) -> Release:
    return Release(
        checks.positive("noise_multiplier", noise_multiplier),
        checks.fraction("sampling_rate", sampling_rate, one=True),
    )


def total_epsilon(counts: Counts, delta: float) -> float:
    """The ε of releases of several kinds, each given with its count."""
    made = tuple(sorted((release, count) for release, count in counts if count))
    return _total_epsilon(made, checks.fraction("delta", delta))


def calibrate_rest(
    budget: float, rounds: int, delta: float, sampling_rate: float, others: Counts
) -> float:
    """The noise multiplier for `rounds` releases that share the budget with `others`."""
    budget, rounds = checks.positive("epsilon", budget), checks.integer("rounds", rounds)
    rate, others = checked_release(1, sampling_rate).sampling_rate, list(others)
    room = _mu(budget, checks.fraction("delta", delta)) ** 2 - _limit_mu(others) ** 2
    if total_epsilon(others, delta) >= budget:
        raise ValueError(f"the other releases already spend all of ε = {budget:g}")
    if rate == 1 and room > 0 and all(release.sampling_rate == 1 for release, _ in others):
        return math.sqrt(rounds / room) * (1 + 1e-9)

    # Secants in logarithms, from the central limit's answer, which is near.
    room = max(room, 1e-3 * _mu(budget, delta) ** 2)
    guess = -0.5 * math.log(math.log1p(room / (rounds * rate**2)))
    aim, low, high = math.log(budget * (1 - _SLACK / 2)), -math.inf, math.inf
    slope, last = -2.0, None
    while high - low > 1e-4:
        spent = total_epsilon([*others, (Release(_noise_at(guess), rate), rounds)], delta)
        if budget * (1 - _SLACK) <= spent <= budget * (1 - _MARGIN):
            return _noise_at(guess)
        miss = math.log(max(spent, 1e-12)) - aim
        low, high = (guess, high) if miss > 0 else (low, guess)
        if last is not None:
            slope = min(-0.01, (miss - last[1]) / (guess - last[0]))
        last, guess = (guess, miss), guess + max(-0.7, min(0.7, -miss / slope))
        if not low < guess < high:
            guess = (low + high) / 2
        if abs(guess) > 25:
            raise ValueError(f"no noise multiplier spends ε = {budget:g} at δ = {delta:g}")
    return _noise_at(high)


def _noise_at(logarithm: float) -> float:
    """Rounded, so that machines whose arithmetic differs in the last bits find the same noise."""
    return float(f"{math.exp(logarithm):.6g}")


@functools.lru_cache(maxsize=4096)
def _total_epsilon(counts: tuple[tuple[Release, int], ...], delta: float) -> float:
    mu = math.sqrt(sum(count / r.noise_multiplier / r.noise_multiplier for r, count in counts))
    unsampled = _gaussian_epsilon(mu, delta)
    if unsampled in (0, math.inf) or all(release.sampling_rate == 1 for release, _ in counts):
        return unsampled
    # Releases without sampling add up to one.
    whole = _limit_mu(each for each in counts if each[0].sampling_rate == 1)
    kinds = [Releases(*release, count) for release, count in counts if release.sampling_rate < 1]
    kinds += [Releases(1 / whole, 1.0, 1)] if whole else []
    return min(unsampled, loss_distribution.epsilon(kinds, delta))


def _limit_mu(counts: Counts) -> float:
    """The central limit of Bu, Dong, Long and Su (2020). It is a guess, and never a bound."""
    return math.sqrt(
        sum(
            count * (z**-2 if rate == 1 else rate**2 * math.expm1(min(z**-2, 100)))
            for (z, rate), count in counts
        )
    )


def _gaussian_delta(epsilon: float, mu: float) -> float:
    """Balle and Wang (2018), for a Gaussian release whose sensitivity is μ deviations."""
    log_ndtr = extras.require("scipy.special").log_ndtr
    first, second = log_ndtr(mu / 2 - epsilon / mu), log_ndtr(-mu / 2 - epsilon / mu)
    return -math.exp(first) * math.expm1(min(0.0, epsilon + second - first))


def _gaussian_epsilon(mu: float, delta: float) -> float:
    if mu == 0 or _gaussian_delta(0, mu) <= delta:
        return 0.0
    most = mu * (mu / 2 + math.sqrt(-2 * math.log(delta)))
    if mu > 1e4:
        return most
    brentq = extras.require("scipy.optimize").brentq
    return float(brentq(lambda e: _gaussian_delta(e, mu) - delta, 0, most, xtol=1e-14 * most))


def _mu(epsilon: float, delta: float) -> float:
    brentq = extras.require("scipy.optimize").brentq
    return math.exp(brentq(lambda x: _gaussian_epsilon(math.exp(x), delta) - epsilon, -50, 50))
