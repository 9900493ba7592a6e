"""The three modes that protect all of a client's data. They differ in who adds the noise.

Clients train without noise. Whatever one sends, be it statistics or a method's upload, is clipped
as a single vector, and its own ledger is charged once for it.
"""

import math
import warnings
from collections import Counter
from collections.abc import Collection

from torch import Tensor

from fastkl import privacy
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.methods.statistics import StatisticsMethod
from fastkl.federated.modes.accounting import AccountedMode, Calibration, Owner
from fastkl.federated.modes.base import Charged, WeightedSum
from fastkl.federated.protection import PaperPrivacy, Privacy
from fastkl.federated.randomness import Secrets
from fastkl.federated.state import RunState
from fastkl.privacy.accountant import Release
from fastkl.privacy.ledger_file import as_counts

_FEW_CLIENTS = 100


class ClientLevel(AccountedMode):
    """The weights, the clipping and the charging, which the three modes share."""

    def weight(self, client: int) -> float:
        """The noise must hide the heaviest client, so none counts for more than the mean size."""
        schedule = self._state.schedule
        size = schedule.sizes[client]
        return size if self._format_1 else min(size, schedule.mean_size)

    def start_server(self, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        super().start_server(checkpoints, resumed)
        if self._format_1:
            # Release 0.1.0 kept the only ledger there. The clients take up what it holds.
            self._open_ledger("server", checkpoints, must_exist=True)
            self._state.record_spent("server", self._charged("server"))
        if (clients := len(self._state.schedule.members)) < _FEW_CLIENTS:
            warnings.warn(
                f"with {clients} clients, the noise that hides one leaves little to learn from: "
                'consider unit="record"',
                stacklevel=2,
            )

    def start_client(self, client: int, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        super().start_client(client, checkpoints, resumed and not checkpoints.legacy)

    def check_statistics(self, statistics: Tensor | None) -> None:
        # Statistics that were not declared would have no share of the budget.
        if (statistics is not None) != bool(self._statistics):
            raise self._misdeclared("sends none" if statistics is None else "sends some")

    def can_afford(self, client: Owner, training: bool) -> bool:
        if training:
            return self._affords_training(client, 1)
        release = self._calibration(client).statistics
        return release is None or self._ledgers[client].can_afford(release.noise_multiplier)

    def charge(self, client: Owner, training: bool) -> None:
        self._charge(client, self._release(client, training))

    def protect_upload(self, client: int, vector: Tensor, planned: WeightedSum) -> Tensor:
        weight = self.weight(client) / planned.divisor
        return privacy.noisy_aggregate(
            [vector],
            [weight],
            clip=self._clip(planned),
            noise_std=self._client_noise(client, planned, weight),
            seed=self._secrets(client, "upload").noise_seed(),
            hardened=self._privacy.hardened,
        )

    def _client_noise(self, client: int, planned: WeightedSum, weight: float) -> float:
        """The standard deviation of what a client adds to its weighted upload."""
        raise NotImplementedError

    def _sum_noise(self, owner: Owner, planned: WeightedSum) -> float:
        """The standard deviation that hides the heaviest client that could be in the sum."""
        multiplier = self._release(owner, planned.channels is None).noise_multiplier
        return self._clip(planned) * multiplier * planned.largest / planned.divisor

    def _clip(self, planned: WeightedSum) -> float:
        if planned.channels is None:
            return self._privacy.clip
        assert isinstance(self._state.method, StatisticsMethod)
        return self._state.method.statistics_bound(planned.channels)

    def _release(self, owner: Owner, training: bool) -> Release:
        calibration = self._calibration(owner)
        release = calibration.training if training else calibration.statistics
        assert release is not None
        return release

    def _planned(self, owner: Owner) -> tuple[int, float]:
        return self._settings.rounds, self._settings.participation if self.secret_cohort else 1.0

    def _secrets(self, owner: Owner, purpose: str) -> Secrets:
        """For the owner's next release."""
        context = () if owner == "server" else (owner,)
        return Secrets(self._privacy, purpose, *context, self._ledgers[owner].releases + 1)


class TrustedServer(ClientLevel):
    """`Privacy("client", ...)`: the server sees each clipped upload, and noises their sum.

    The server's ledger counts the sums. A client's own limits how many uploads it gives.
    """

    trusted = "the server, and the network that leads to it"

    def __init__(self, state: RunState, privacy: Privacy) -> None:
        super().__init__(state, privacy)
        # Sampling amplifies privacy only if whoever sees the sum can't know who is in it.
        self.secret_cohort = state.settings.participation < 1
        state.trusts_server = True

    def start_server(self, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        super().start_server(checkpoints, resumed)
        self._open_ledger("server", checkpoints, resumed)
        self._state.record_spent("server", self._charged("server"))

    def check_budget(self, training: bool) -> None:
        if not self.can_afford("server", training):
            raise privacy.BudgetSpent

    def cohort(self, absent: Collection[int]) -> list[int]:
        if not self.secret_cohort:
            return super().cohort(absent)
        draw = self._secrets("server", "cohort").random.random
        rate = self._settings.participation
        return [k for k in self._state.schedule.members if draw() < rate and k not in absent]

    def protect_sum(self, planned: WeightedSum, total: Tensor | None) -> Tensor | None:
        training = planned.channels is None
        if not training and not self._statistics:
            return total
        if total is None:  # An empty cohort must look like any other.
            trainer = self._state.trainer
            total = trainer.zeros(self._settings.method.upload_length(trainer.length))
        seed, hardened = self._secrets("server", "noise").noise_seed(), self._privacy.hardened
        deviation = self._sum_noise("server", planned)
        self.charge("server", training)
        self._state.record_spent("server", self._charged("server"))
        noised = privacy.add_noise(total.flatten(), deviation, seed=seed, hardened=hardened)
        return noised.view_as(total)

    def recall_spent(self, client: int, earlier: Charged) -> None:
        """The server's own ledger is the one that counts."""

    def report_spent(self, client: int) -> None:
        """Nothing, since the counts would tell who was in the secret cohorts."""

    def protect_upload(self, client: int, vector: Tensor, planned: WeightedSum) -> Tensor:
        weight = self.weight(client) / planned.divisor
        return privacy.weighted_sum([vector], [weight], clip=self._clip(planned))


class SharedNoise(ClientLevel):
    """`Privacy("client", ...)` with `secure=True`: each client adds a share of the noise.

    The masks hide every single upload. The shares of all but `colluding` clients add up to the
    noise that the sum needs.
    """

    def __init__(self, state: RunState, privacy: Privacy) -> None:
        super().__init__(state, privacy)
        self._share_noise(privacy.colluding)

    def _client_noise(self, client: int, planned: WeightedSum, weight: float) -> float:
        honest = len(planned.candidates) - self._colluding
        return self._sum_noise(client, planned) / math.sqrt(honest)


class PaperNoise(ClientLevel):
    """`PaperPrivacy`: each client adds all the noise of eq. 44.

    There is no budget. A client makes up to twice the planned releases, which allows for repeats.
    """

    calibrated_to_rounds = False

    def __init__(self, state: RunState, setting: PaperPrivacy) -> None:
        super().__init__(state, setting)
        noise = Release(privacy.paper_noise_multiplier(setting.epsilon_per_release, setting.delta))
        self._noise = Calibration(noise, noise)
        self.repeats_statistics = True

    def weight(self, client: int) -> float:
        return self._state.schedule.sizes[client]

    def can_afford(self, client: Owner, training: bool) -> bool:
        return self._within_limit(
            as_counts(self._charged(client)) + Counter([self._noise.training])
        )

    def _within_limit(self, charged: Counter[Release]) -> bool:
        return charged.total() <= 2 * self._settings.rounds * (1 + len(self._statistics))

    def _calibration(self, owner: Owner) -> Calibration:
        return self._calibrations.setdefault(owner, self._noise)

    def _client_noise(self, client: int, planned: WeightedSum, weight: float) -> float:
        return weight * (self._clip(planned) * self._noise.training.noise_multiplier)
