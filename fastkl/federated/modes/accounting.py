"""What the private modes share: their ledgers, the division of the budget, and the guarantee."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import nn

from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.local_data import LocalData
from fastkl.federated.methods import contract
from fastkl.federated.methods.base import Memory
from fastkl.federated.modes.base import Charged, LoadBatch, PrivacyMode
from fastkl.federated.plan import Plan, modes_of
from fastkl.federated.protection import Guarantee, Privacy, Protection
from fastkl.federated.randomness import TorchStream
from fastkl.federated.state import RunState
from fastkl.federated.trainer import Trainer
from fastkl.nn.batchnorm import live_batchnorm
from fastkl.privacy import Ledger, accountant
from fastkl.privacy.accountant import Release
from fastkl.privacy.ledger_file import as_counts

STATISTICS_SHARE = 0.35
"""Statistics get the noise with which they alone would spend at most this share of ε."""
_FORMAT_1_SHARE = 0.1
_SAME_NOISE = 0.02
"""By how much two versions of the accountant may differ on one calibration."""

Owner = int | str
"""Of a ledger: a client, or "server"."""

_calibrate = functools.lru_cache(maxsize=4096)(accountant.calibrate_rest)


class Calibration(NamedTuple):
    """The two kinds of release that an owner makes."""

    statistics: Release | None
    training: Release


class AccountedMode(PrivacyMode):
    """A mode in which each client keeps a ledger, and charges it before anything leaves."""

    trusted = "nobody outside the site"
    """Who must be trusted, in the words of the guarantee."""
    calibrated_to_rounds = True

    def __init__(self, state: RunState, privacy: Protection) -> None:
        super().__init__(state)
        self._statistics = contract.declared_statistics(state.settings.method, privacy)
        self._privacy = privacy
        self._ledgers: dict[Owner, Ledger] = {}
        self._calibrations: dict[Owner, Calibration] = {}
        self._rehearsed: dict[int, Trainer] = {}
        self._format_1 = False
        """Whether the run began under release 0.1.0, whose choices it then keeps."""
        if state.own_plan is not None:
            self.check_plan(state.plan)

    def check_plan(self, plan: Plan) -> None:
        with modes_of(self._state.model, plan):
            _refuse_batch_statistics(self._state.model)

    def plan_statistics(self, gathered: bool) -> None:
        declared = contract.declared_statistics(self._state.method, self._privacy)
        self._statistics = declared if gathered else ()

    def statistics_in(self, memory: Memory) -> Memory:
        return {name: memory[name] for name in self._statistics if name in memory}

    def guarantee(self) -> Guarantee:
        """From what the ledgers were charged. No report can take it below this process's own."""
        privacy, unit = self._privacy, self._privacy.unit
        ledgers = [*map(self._charged, self._ledgers), *self._state.spent.values()]
        spent = (
            accountant.total_epsilon(as_counts(each).items(), privacy.delta) for each in ledgers
        )
        return Guarantee(
            max(spent, default=0.0),
            privacy.delta,
            unit,
            f"one {unit}'s data is added or removed, and the clients' sizes are public",
            self.trusted,
            privacy.seed is None,
            self._state.folder is not None,
        )

    def start_server(self, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        self._format_1 = checkpoints.legacy

    def start_client(self, client: int, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        self._format_1 = checkpoints.legacy
        self._open_ledger(client, checkpoints, resumed)

    def recall_spent(self, client: int, earlier: Charged) -> None:
        """It can only raise the ledger, which may have come back from a backup, or not at all."""
        ledger, told = self._ledgers[client], as_counts(earlier)
        if told <= (own := as_counts(self._charged(client))):
            return
        kinds = [each for each in self._calibrated(client, told) if each is not None]
        if not all(each in own or _nearest(each, kinds) for each in told):
            raise ValueError("it reports a release that these settings would never make")
        if not self._within_limit(own | told):
            raise ValueError("it reports more releases than these settings allow")
        ledger.load_state_dict({**ledger.state_dict(), "charged": earlier})
        self._calibrations.pop(client, None)

    def report_spent(self, client: int) -> Charged | None:
        return self._charged(client)

    def rehearse(self, client: int, data: LocalData, load: LoadBatch) -> None:
        """Once for each plan. Nothing of the result is kept."""
        trainer = self._state.trainer
        if self._rehearsed.get(client) is not trainer:
            with trainer.local_model(), TorchStream(0, trainer.device):
                self._rehearse_step(trainer, load(np.zeros(2, int)))
            self._rehearsed[client] = trainer

    def _rehearse_step(self, trainer: Trainer, batch: tuple[object, object]) -> None:
        trainer.gradients(*batch)

    def _share_noise(self, colluding: int, quorum: int = 1) -> None:
        """The shares of all but `colluding` clients are to add up to the noise that a sum needs."""
        self._colluding, self.fewest_clients = colluding, max(2, colluding + 1, quorum)
        server = "the server to follow the protocol"
        if self._state.networked:
            server = f"the network's authority to vouch for the masking keys, {server} otherwise"
        self.trusted = f"{server}, and all but {colluding} of the other clients"

    def _planned(self, owner: Owner) -> tuple[int, float]:
        """How many releases the owner's training makes in the whole run, and at what rate."""
        raise NotImplementedError

    def _statistics_epsilon(self, owner: Owner, most: float) -> float:
        """What the owner's statistics would spend alone."""
        return most

    def _calibration(self, owner: Owner) -> Calibration:
        if owner not in self._calibrations:
            self._calibrations[owner] = self._calibrated(owner)
        return self._calibrations[owner]

    def _calibrated(self, owner: Owner, told: Iterable[Release] = ()) -> Calibration:
        """The noise that spends ε. Once the ledger holds a kind of release, its noise stays."""
        privacy, saved = self._privacy, list(as_counts(self._charged(owner)))
        assert isinstance(privacy, Privacy)
        statistics = None
        others: tuple[tuple[Release, int], ...] = ()
        if declared := len(self._statistics):
            most = privacy.epsilon * (_FORMAT_1_SHARE if self._format_1 else STATISTICS_SHARE)
            fresh, earlier = (
                Release(accountant.calibrate(epsilon, declared, privacy.delta))
                for epsilon in (self._statistics_epsilon(owner, most), most)
            )
            # A run that began under release 0.2.0 has spent the most.
            if not _nearest(fresh, known := [*saved, *told]) and _nearest(earlier, known):
                fresh = earlier
            statistics = _nearest(fresh, saved) or fresh
            others = ((statistics, declared),)
        count, rate = self._planned(owner)
        kept = [each for each in saved if each != statistics and each.sampling_rate == rate]
        training = max(kept, default=None) or Release(
            _calibrate(privacy.epsilon, count, privacy.delta, rate, others), rate
        )
        return Calibration(statistics, training)

    def _open_ledger(self, owner: Owner, checkpoints: RoundCheckpoints, must_exist: bool) -> None:
        if owner not in self._ledgers:
            privacy = self._privacy
            budget = privacy.epsilon if isinstance(privacy, Privacy) else None
            self._ledgers[owner] = checkpoints.ledger(budget, privacy.delta, must_exist=must_exist)

    def _within_limit(self, charged: Counter[Release]) -> bool:
        assert isinstance(self._privacy, Privacy)
        spent = accountant.total_epsilon(charged.items(), self._privacy.delta)
        return spent <= self._privacy.epsilon

    def _affords_training(self, owner: Owner, count: int) -> bool:
        ledger, (noise, rate) = self._ledgers[owner], self._calibration(owner).training
        # Checking all that is planned at once spares the accountant a run for each charge.
        left = self._planned(owner)[0] - ledger.charged(noise, sampling_rate=rate)
        if left > count and ledger.can_afford(noise, left, sampling_rate=rate):
            return True
        return ledger.can_afford(noise, count, sampling_rate=rate)

    def _charge(self, owner: Owner, release: Release, count: int = 1) -> None:
        """Raises BudgetSpent if the budget does not cover it."""
        noise, rate = release
        self._ledgers[owner].charge(noise, count, sampling_rate=rate)

    def _charged(self, owner: Owner) -> Charged:
        return self._ledgers[owner].state_dict()["charged"]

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


def _nearest(release: Release, others: Iterable[Release]) -> Release | None:
    """The one that stands for the same calibration, if any does."""

    def distance(other: Release) -> float:
        return abs(math.log(other.noise_multiplier / release.noise_multiplier))

    alike = (other for other in others if other.sampling_rate == release.sampling_rate)
    return min((each for each in alike if distance(each) < _SAME_NOISE), key=distance, default=None)
