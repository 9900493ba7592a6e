"""A privacy budget, and every release that has been charged to it."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastkl import checks, files
from fastkl.privacy import accountant
from fastkl.privacy.accountant import Release

FORMAT_VERSION = 1


class BudgetSpent(RuntimeError):
    """A release was refused, since it would take ε past the budget."""


class Ledger:
    """Charge each release before making it. Its noise and rate must not depend on the data.

    Args:
        epsilon: the budget. None counts without a limit.
        file: is read if it exists, and written before each charge returns, so that no crash
            gives budget back.
    """

    def __init__(
        self, epsilon: float | None, delta: float, *, file: str | os.PathLike[str] | None = None
    ) -> None:
        self.budget = None if epsilon is None else checks.positive("epsilon", epsilon)
        self.delta = checks.fraction("delta", delta)
        self._charged: Counter[Release] = Counter()
        self._affordable: Counter[Release] = Counter()
        self._file = None if file is None else Path(file)
        if self._file is not None and self._file.exists():
            advice = "without it, what has been spent is unknown"
            self._merge(files.load(self._file, FORMAT_VERSION, advice))

    @property
    def epsilon(self) -> float:
        """What has been spent, at `delta`."""
        return accountant.total_epsilon(self._charged.items(), self.delta)

    @property
    def releases(self) -> int:
        return self._charged.total()

    def charged(self, noise_multiplier: float, *, sampling_rate: float = 1.0) -> int:
        """How many such releases have been charged."""
        return self._charged[Release(noise_multiplier, sampling_rate)]

    def calibrate(self, rounds: int, *, sampling_rate: float = 1.0) -> float:
        """The noise multiplier with which `rounds` more releases use up the budget."""
        if self.budget is None:
            raise ValueError("this ledger has no budget to calibrate to")
        charged = self._charged.items()
        noise = accountant.calibrate_rest(self.budget, rounds, self.delta, sampling_rate, charged)
        self.can_afford(noise, rounds, sampling_rate=sampling_rate)
        return noise

    def can_afford(
        self, noise_multiplier: float, rounds: int = 1, *, sampling_rate: float = 1.0
    ) -> bool:
        """A yes is remembered, so that the charges that it covers need no more accounting."""
        after = self._after(noise_multiplier, rounds, sampling_rate)
        if self.budget is None or after <= self._affordable:
            return True
        if accountant.total_epsilon(after.items(), self.delta) > self.budget:
            return False
        self._affordable = after
        return True

    def charge(
        self, noise_multiplier: float, rounds: int = 1, *, sampling_rate: float = 1.0
    ) -> None:
        """Raises BudgetSpent, and charges nothing, if the budget does not cover it."""
        if not self.can_afford(noise_multiplier, rounds, sampling_rate=sampling_rate):
            raise BudgetSpent(
                f"ε = {self.epsilon:.4g} of {self.budget:g} is spent, which leaves too little for "
                f"{rounds} more at noise multiplier {noise_multiplier:.4g}"
            )
        self._charged = self._after(noise_multiplier, rounds, sampling_rate)
        self._write()

    def state_dict(self) -> dict[str, Any]:
        charged = [[*release, count] for release, count in self._charged.items()]
        return {"format": FORMAT_VERSION, "charged": charged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Keeps whatever has been charged since `state` was saved."""
        files.require_format("the ledger", state, FORMAT_VERSION)
        self._merge(state)
        self._write()

    def _merge(self, state: Mapping[str, Any]) -> None:
        saved: Counter[Release] = Counter()
        for noise, rate, count in state["charged"]:
            saved[accountant.checked_release(noise, rate)] += checks.integer("a count", count)
        self._charged |= saved

    def _after(self, noise: float, rounds: int, rate: float) -> Counter[Release]:
        release = accountant.checked_release(noise, rate)
        return self._charged + Counter({release: checks.integer("rounds", rounds, 0)})

    def _write(self) -> None:
        if self._file is not None:
            files.save(self._file, FORMAT_VERSION, self.state_dict())
