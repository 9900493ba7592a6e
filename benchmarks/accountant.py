"""Compares the accountant with Google's dp-accounting, and times the calibration of 100 sites.

python -m benchmarks.accountant grid     # also writes the table that the tests read
python -m benchmarks.accountant time
"""

import itertools
import json
import math
import sys
import time
from pathlib import Path

from fastkl import privacy
from fastkl.privacy.accountant import Release, total_epsilon

TABLE = Path(__file__).parent.parent / "tests" / "privacy" / "dp_accounting.jsonl"
NOISES, RATES = (0.1, 0.5, 1, 4, 1000), (1e-5, 1e-3, 0.03, 0.5, 1)
STEPS, DELTAS = (1, 30, 3000, 200_000), (1e-3, 1e-6, 1e-10)
MIXED = [
    [(30, 1, 2), (1.1, 0.01, 5000)],
    [(1, 1, 1), (5, 1e-4, 100)],
    [(1000, 1, 1), (0.5, 0.2, 300)],
    [(0.6, 1e-5, 100_000), (20, 0.9, 10)],
    [(2, 0.1, 100), (0.8, 0.001, 20_000), (4, 0.5, 7), (10, 1, 3)],
]


def ours(releases, delta):
    return total_epsilon([(Release(noise, rate), n) for noise, rate, n in releases], delta)


def theirs(releases, delta, spacing):
    import dp_accounting as dp

    accountant = dp.pld.PLDAccountant(value_discretization_interval=spacing)
    for noise, rate, count in releases:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), count)
    return float(accountant.get_epsilon(delta))


def spacing_for(releases, delta, epsilon):
    """dp-accounting's default of 1e-4 is too coarse for a tiny ε, and too fine for a huge one."""
    steps = sum(count for *_, count in releases)
    widest = max(math.log1p(rate * math.expm1((10 + 0.5 / z) / z)) for z, rate, _ in releases)
    if epsilon == 0:
        return max(widest / 2e4, delta / 100)
    precise = min(0.003 * epsilon, min(0.05 * epsilon, 0.2 * epsilon**0.5) / steps**0.5)
    # On a finer grid it runs out of memory, or its rounding errors take over.
    return min(1.0, max(precise, widest / (1e6 if epsilon < 0.002 else 4e5), 1e-14 * steps))


def grid():
    cases = [*([each] for each in itertools.product(NOISES, RATES, STEPS)), *MIXED]
    with TABLE.open("w") as file:
        for releases, delta in itertools.product(cases, DELTAS):
            found = ours(releases, delta)
            spacing = float(f"{spacing_for(releases, delta, found):.2g}")
            expected = float(f"{theirs(releases, delta, spacing):.7g}")
            row = {"releases": releases, "delta": delta, "spacing": spacing, "epsilon": expected}
            print(json.dumps(row), file=file, flush=True)
            print(releases, delta, f"{found:.7g} against {expected:.7g}", flush=True)


def calibrate_sites():
    """As at record level: 30 epochs in batches of 32, at sites of 200 to 20,000 samples."""
    for statistics in (0, 2):
        start = time.perf_counter()
        for size in range(200, 20_001, 200):
            ledger, rate, steps = privacy.Ledger(3, 1e-5), 32 / size, 30 * math.ceil(size / 32)
            if statistics:
                ledger.charge(10, statistics)
            ledger.charge(ledger.calibrate(steps, sampling_rate=rate), steps, sampling_rate=rate)
        print(f"after {statistics} unsampled releases: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    {"grid": grid, "time": calibrate_sites}[sys.argv[1]]()
