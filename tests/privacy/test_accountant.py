import csv
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from fastkl import privacy
from fastkl.privacy import loss_distribution
from fastkl.privacy.accountant import Release, total_epsilon

# Add/remove values on which two independent accountants agree within 7e-4.
with (Path(__file__).parent / "epsilon_table.csv").open() as file:
    TABLE = [tuple(map(float, row)) for row in list(csv.reader(file))[1:]]


@pytest.mark.parametrize(("noise", "rate", "rounds", "delta", "expected"), TABLE)
def test_epsilon_matches_the_table(noise, rate, rounds, delta, expected):
    found = privacy.epsilon(noise, int(rounds), delta, sampling_rate=rate)
    assert expected - 1e-3 <= found <= 1.002 * expected


# From dp-accounting 0.6.0, by `python -m benchmarks.accountant grid`.
GRID = [
    json.loads(line)
    for line in (Path(__file__).parent / "dp_accounting.jsonl").read_text().splitlines()
]
# An ε of 2e-6, for which dp-accounting's rounding errors leave no grid that is fine enough.
UNRESOLVED = [[1000, 1e-5, 200_000]], 1e-6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rows", [GRID[::7], pytest.param(GRID, marks=pytest.mark.slow)], ids=["a seventh", "all"]
)
def test_epsilon_agrees_with_dp_accounting_at_the_extremes(rows):
    for row in rows:
        counts = [(Release(noise, rate), count) for noise, rate, count in row["releases"]]
        found = total_epsilon(counts, row["delta"])
        if (row["releases"], row["delta"]) == UNRESOLVED:
            assert found < row["epsilon"]
        else:
            assert found == pytest.approx(row["epsilon"], rel=0.05), row


def test_huge_noise_over_many_steps_meets_the_central_limit():
    [(noise, rate, rounds)], delta = UNRESOLVED
    limit = privacy.epsilon(noise / rate, rounds, delta)
    assert limit <= privacy.epsilon(noise, rounds, delta, sampling_rate=rate) <= 1.002 * limit


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "delta", "theirs"),
    [(0.6, 0.2, 500, 1e-5, 109.2), (1, 0.01, 1000, 1e-14, 4.98)],
)
def test_low_noise_and_a_tiny_delta_keep_what_sampling_gains(noise, rate, rounds, delta, theirs):
    found = privacy.epsilon(noise, rounds, delta, sampling_rate=rate)
    assert delta_of_the_largest_output(found, noise, rate, rounds) <= delta
    assert found <= 1.001 * theirs


def random_releases(seed):
    rng = random.Random(seed)
    noise, rate = 10 ** rng.uniform(-1.3, 2.5), 10 ** rng.uniform(-6, 0)
    return noise, rate, int(10 ** rng.uniform(0, 4)), 10 ** rng.uniform(-20, -2)


def delta_of_the_largest_output(epsilon, noise, rate, rounds):
    """What an attacker gets by comparing the largest output with a threshold: a lower bound.

    For one release there is no better attack.
    """
    thresholds = np.linspace(0, 12 + 1 / noise, 20_001)
    without = special.ndtr(-thresholds)
    within = (1 - rate) * without + rate * special.ndtr(1 / noise - thresholds)
    with np.errstate(divide="ignore"):
        within, without = (-np.expm1(rounds * np.log1p(-each)) for each in (within, without))
        return (within - np.exp(np.minimum(epsilon + np.log(without), 1))).max()


@pytest.mark.filterwarnings("error")
def test_the_grid_bounds_the_exact_epsilon_of_unsampled_releases_closely():
    for noise, _, rounds, delta in map(random_releases, range(40)):
        exact = privacy.epsilon(noise, rounds, delta)
        found = loss_distribution.epsilon([loss_distribution.Releases(noise, 1, rounds)], delta)
        assert exact <= found <= 1.002 * exact


@pytest.mark.filterwarnings("error")
def test_no_attack_on_the_largest_output_beats_the_bound_and_one_release_meets_it():
    for noise, rate, rounds, delta in map(random_releases, range(40)):
        found = privacy.epsilon(noise, rounds, delta, sampling_rate=rate)
        assert delta_of_the_largest_output(found, noise, rate, rounds) <= delta
        found = privacy.epsilon(noise, 1, delta, sampling_rate=rate)
        assert delta_of_the_largest_output(found, noise, rate, 1) <= delta
        # Below this δ, the allowance for rounding can add more.
        if found and delta >= 1e-14:
            assert delta_of_the_largest_output(0.99 * found, noise, rate, 1) > delta


@pytest.mark.parametrize(
    ("budget", "rounds", "rate", "noise"),
    [
        (1, 50, 0.1, 2.958221664243405),
        (8, 3000, 0.01, 0.6886261054562839),
        (0.3, 400, 0.02, 4.681822944428732),
        (3, 20, 0.5, 3.3576274166863835),
        (20, 200, 0.05, 0.5455874477092464),
        (2, 10, 0.003, 0.5296219937836371),
    ],
)
def test_the_noise_that_release_0_1_0_calibrated_is_still_affordable(budget, rounds, rate, noise):
    assert privacy.epsilon(noise, rounds, 1e-5, sampling_rate=rate) <= budget


@pytest.mark.parametrize(
    ("budget", "rounds", "rate"),
    [
        (1, 100, 1),
        (1e-3, 1, 1),
        (900, 3, 1),
        (1, 50, 0.1),
        (40, 20, 0.05),
        (0.01, 10**5, 1e-5),
        (1, 1, 1e-3),
        (500, 100, 0.5),
    ],
)
def test_calibration_spends_the_budget_and_no_more(budget, rounds, rate):
    noise = privacy.calibrate(budget, rounds, 1e-5, sampling_rate=rate)
    assert 0.99 * budget <= privacy.epsilon(noise, rounds, 1e-5, sampling_rate=rate) <= budget


def test_the_extremes():
    assert privacy.epsilon(1, 0, 1e-5) == 0
    assert privacy.epsilon(1e9, 1, 1e-5) == 0
    assert privacy.epsilon(1e-200, 1, 1e-5) == math.inf
    assert (
        100 < privacy.epsilon(0.02, 10, 1e-5, sampling_rate=0.5) <= privacy.epsilon(0.02, 10, 1e-5)
    )


def test_what_the_papers_formula_gives():
    """It is written for replacing a client, which halves the multiplier."""
    assert privacy.epsilon(privacy.paper_noise_multiplier(20, 1e-5) / 2, 1, 1e-5) == pytest.approx(
        25.4, abs=0.05
    )
    assert privacy.epsilon(privacy.paper_noise_multiplier(1, 1e-5) / 2, 100, 1e-5) == pytest.approx(
        10.4, abs=0.05
    )


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
def test_senseless_numbers_are_refused(value):
    calls = {
        "noise_multiplier": lambda: privacy.epsilon(value, 1, 1e-5),
        "delta": lambda: privacy.epsilon(1, 0, value),
        "sampling_rate": lambda: privacy.epsilon(1, 1, 1e-5, sampling_rate=value),
        "epsilon": lambda: privacy.calibrate(value, 1, 1e-5),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=name):
            call()


def test_a_ledger_composes_and_stops_at_its_budget():
    ledger = privacy.Ledger(2, 1e-5)
    ledger.charge(20, 2)
    noise = ledger.calibrate(10)
    for _ in range(10):
        ledger.charge(noise)
    assert ledger.epsilon == pytest.approx(
        privacy.epsilon((2 / 400 + 10 / noise**2) ** -0.5, 1, 1e-5)
    )
    with pytest.raises(privacy.BudgetSpent, match="ε = 2 of 2 is spent"):
        ledger.charge(noise)
    assert ledger.releases == 12


def test_sampled_and_full_releases_compose():
    ledger = privacy.Ledger(None, 1e-5)
    ledger.charge(3.7306)
    ledger.charge(1.5, 500, sampling_rate=0.1)
    assert 8.3716 + 0.05 < ledger.epsilon < 8.3716 + 1


def test_neither_a_checkpoint_nor_a_crash_refunds(tmp_path):
    ledger = privacy.Ledger(5, 1e-5, file=tmp_path / "ledger.pt")
    ledger.charge(4)
    earlier = ledger.state_dict()
    ledger.charge(4)
    ledger.load_state_dict(earlier)
    assert ledger.releases == privacy.Ledger(5, 1e-5, file=tmp_path / "ledger.pt").releases == 2
    with pytest.raises(ValueError, match="count must be at least 1"):
        ledger.load_state_dict({"format": 1, "charged": [[4, 1, -2]]})
    (tmp_path / "ledger.pt").write_bytes(b"")
    with pytest.raises(ValueError, match="what has been spent is unknown"):
        privacy.Ledger(5, 1e-5, file=tmp_path / "ledger.pt")
