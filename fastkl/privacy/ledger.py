"""A privacy budget, and every release that has been charged to it."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastkl import checks, files
from fastkl.privacy import accountant
from fastkl.privacy.accountant import Release

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class BudgetSpent(RuntimeError):
    """A release was refused, since it would take ε past the budget."""


class Ledger:
    """Counts Gaussian releases against a privacy budget, and refuses one that would exceed it.

    Charge for each release before making it. Its noise and its sampling rate must not depend on the
    data.

    Args:
        epsilon: The budget. None counts without a limit.
        delta: The δ at which ε is computed.
        file: Is read if it exists, and is written before each charge returns, so that a crash gives
            no budget back. Only one ledger at a time may use a file.

    Attributes:
        budget: The `epsilon` that it was given.
        delta: The δ at which ε is computed.

    Raises:
        ValueError: If an argument is outside its range, or the file is damaged or too new.

    Examples:
        >>> ledger = fastkl.privacy.Ledger(epsilon=3, delta=1e-5)
        >>> noise = ledger.calibrate(rounds=10)
        >>> ledger.charge(noise, rounds=10)
        >>> round(ledger.epsilon, 2), ledger.can_afford(noise)
        (3.0, False)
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
            logger.info("%s holds %d earlier releases", self._file, self.releases)

    @property
    def epsilon(self) -> float:
        """The ε that has been spent, at `delta`."""
        return accountant.total_epsilon(self._charged.items(), self.delta)

    @property
    def releases(self) -> int:
        """How many releases have been charged, of all kinds."""
        return self._charged.total()

    def charged(self, noise_multiplier: float, *, sampling_rate: float = 1.0) -> int:
        """Counts the releases of one kind.

        Args:
            noise_multiplier: The noise's standard deviation divided by the sensitivity.
            sampling_rate: Each unit's chance to be in a release, drawn independently and in secret.

        Returns:
            How many releases have been charged with exactly these values.
        """
        return self._charged[Release(noise_multiplier, sampling_rate)]

    def calibrate(self, rounds: int, *, sampling_rate: float = 1.0) -> float:
        """Finds the noise with which more releases use up what is left of the budget.

        Args:
            rounds: The number of releases still to be made.
            sampling_rate: Each unit's chance to be in a release, drawn independently and in secret.

        Returns:
            Their noise multiplier.

        Raises:
            ValueError: If there is no budget, or none of it is left.
        """
        if self.budget is None:
            raise ValueError("this ledger has no budget to calibrate to")
        charged = self._charged.items()
        noise = accountant.calibrate_rest(self.budget, rounds, self.delta, sampling_rate, charged)
        self.can_afford(noise, rounds, sampling_rate=sampling_rate)
        return noise

    def can_afford(
        self, noise_multiplier: float, rounds: int = 1, *, sampling_rate: float = 1.0
    ) -> bool:
        """Says whether the budget covers more releases. It charges nothing.

        A yes is remembered, so that the charges that it covers need no more accounting.

        Args:
            noise_multiplier: The noise's standard deviation divided by the sensitivity.
            rounds: The number of releases.
            sampling_rate: Each unit's chance to be in a release, drawn independently and in secret.

        Returns:
            Whether `charge` would accept them.

        Raises:
            ValueError: If an argument is outside its range.
        """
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
        """Records releases that are about to be made.

        Args:
            noise_multiplier: The noise's standard deviation divided by the sensitivity.
            rounds: The number of releases.
            sampling_rate: Each unit's chance to be in a release, drawn independently and in secret.

        Raises:
            BudgetSpent: If the budget does not cover them. Nothing is charged then.
            ValueError: If an argument is outside its range.
        """
        if not self.can_afford(noise_multiplier, rounds, sampling_rate=sampling_rate):
            raise BudgetSpent(
                f"ε = {self.epsilon:.4g} of {self.budget:g} is spent, which leaves too little for "
                f"{rounds} more at noise multiplier {noise_multiplier:.4g}"
            )
        self._charged = self._after(noise_multiplier, rounds, sampling_rate)
        self._write()
        logger.debug("charged %d releases at noise multiplier %.4g", rounds, noise_multiplier)

    def state_dict(self) -> dict[str, Any]:
        """Gives what has been charged, for a checkpoint.

        Returns:
            The format version, and under "charged" a list of [noise multiplier, rate, count].
        """
        charged = [[*release, count] for release, count in self._charged.items()]
        return {"format": FORMAT_VERSION, "charged": charged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Merges in a saved state, keeping the larger count of each kind of release.

        Loading an earlier state therefore gives no budget back.

        Args:
            state: A result of `state_dict`.

        Raises:
            ValueError: If it is not a ledger's state, or is of a later format.
        """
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
