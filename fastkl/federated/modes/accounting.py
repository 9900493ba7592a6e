"""What the private modes share: their ledgers, the division of the budget, and the guarantee."""

import functools
from typing import Any

from torch import nn

from fastkl.batchnorm import live_batchnorm
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.methods import contract
from fastkl.federated.methods.base import Memory
from fastkl.federated.modes.base import PrivacyMode
from fastkl.federated.plan import Plan, modes_of
from fastkl.federated.protection import Guarantee, Privacy, Protection
from fastkl.federated.state import RunState
from fastkl.privacy import Ledger, accountant
from fastkl.privacy.accountant import Release

STATISTICS_SHARE = 0.1
"""Statistics get the noise with which they alone would spend this share of ε."""

_calibrate = functools.lru_cache(maxsize=4096)(accountant.calibrate_rest)


class AccountedMode(PrivacyMode):
    """A mode in which every release is charged to a ledger before it is made."""

    trusted: str
    """Who must be trusted, in the words of the guarantee."""
    calibrated_to_rounds = True

    def __init__(self, state: RunState, privacy: Protection) -> None:
        super().__init__(state)
        self._statistics = contract.declared_statistics(state.settings.method, privacy)
        self._privacy = privacy
        self._ledgers: dict[int | str, Ledger] = {}
        if state.own_plan is not None:
            self.check_plan(state.plan)

    def check_plan(self, plan: Plan) -> None:
        with modes_of(self._state.model, plan):
            _refuse_batch_statistics(self._state.model)

    def skip_statistics(self) -> None:
        self._statistics = ()

    def statistics_in(self, memory: Memory) -> Memory:
        return {name: memory[name] for name in self._statistics if name in memory}

    def guarantee(self) -> Guarantee:
        """From what the ledgers were charged, and never from what was planned."""
        privacy, unit = self._privacy, self._privacy.unit
        ledgers = [
            [(Release(noise, rate), count) for noise, rate, count in charged]
            for charged in self._state.spent.values()
        ]
        return Guarantee(
            max((accountant.total_epsilon(each, privacy.delta) for each in ledgers), default=0.0),
            privacy.delta,
            unit,
            f"one {unit}'s data is added or removed, and the clients' sizes are public",
            self.trusted,
            privacy.seed is None,
        )

    def _statistics_release(self) -> Release:
        privacy = self._privacy
        assert isinstance(privacy, Privacy)
        budget = STATISTICS_SHARE * privacy.epsilon
        return Release(accountant.calibrate(budget, len(self._statistics), privacy.delta))

    def _training_release(self, count: int, rate: float) -> Release:
        """With its noise, `count` releases spend what the declared statistics leave of ε."""
        privacy, statistics = self._privacy, len(self._statistics)
        assert isinstance(privacy, Privacy)
        others = ((self._statistics_release(), statistics),) if statistics else ()
        return Release(_calibrate(privacy.epsilon, count, privacy.delta, rate, others), rate)

    def _open_ledger(self, owner: int | str, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        file, privacy = checkpoints.ledger_file, self._privacy
        if file is not None and resumed and not file.exists():
            raise FileNotFoundError(f"{file} is missing, so what has been spent is unknown")
        budget = privacy.epsilon if isinstance(privacy, Privacy) else None
        ledger = self._ledgers[owner] = Ledger(budget, privacy.delta, file=file)
        ledger.load_state_dict(ledger.state_dict())  # Creates the file.
        self._record_spent(owner)

    def _charge(self, owner: int | str, release: Release, count: int, planned: int) -> None:
        """Pays for `count` of the `planned` releases, or raises BudgetSpent."""
        ledger, (noise, rate) = self._ledgers[owner], release
        # Checking all that is planned at once spares the accountant a run for each charge.
        left = max(0, planned - ledger.charged(noise, sampling_rate=rate))
        ledger.can_afford(noise, left, sampling_rate=rate)
        ledger.charge(noise, count, sampling_rate=rate)
        self._record_spent(owner)

    def _record_spent(self, owner: int | str) -> list[Any]:
        """In this process too, so that its guarantee is true even if the server is gone."""
        charged = self._ledgers[owner].state_dict()["charged"]
        self._state.record_spent(owner, charged)
        return charged

    def _misdeclared(self, what: str) -> ValueError:
        return ValueError(
            f"{type(self._settings.method).__name__} declares the statistics "
            f"{list(self._statistics)}, but {what}"
        )


def _refuse_batch_statistics(model: nn.Module) -> None:
    live = live_batchnorm(model)
    for name, module in model.named_modules():
        if name in live:
            advice = "freeze it with fastkl.freeze_batchnorm, or use GroupNorm or LayerNorm"
        elif module.training and getattr(module, "track_running_stats", False):
            advice = "put it in evaluation mode, or use GroupNorm or LayerNorm"
        else:
            continue
        raise ValueError(
            f"{name or 'the model'} is a {type(module).__name__} that is live, and no noise covers "
            f"its statistics. With privacy, {advice}"
        )
