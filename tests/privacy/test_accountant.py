import csv
import math
from pathlib import Path

import pytest

from fastkl import privacy

# Add/remove values on which two independent accountants agree within 7e-4.
with (Path(__file__).parent / "epsilon_table.csv").open() as file:
    TABLE = [tuple(map(float, row)) for row in list(csv.reader(file))[1:]]


@pytest.mark.parametrize(("noise", "rate", "rounds", "delta", "expected"), TABLE)
def test_epsilon_matches_the_table(noise, rate, rounds, delta, expected):
    found = privacy.epsilon(noise, int(rounds), delta, sampling_rate=rate)
    assert expected - 1e-3 <= found <= 1.02 * expected


@pytest.mark.parametrize(
    ("budget", "rounds", "rate"),
    [(1, 100, 1), (1e-3, 1, 1), (900, 3, 1), (1, 50, 0.1), (40, 20, 0.05)],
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
