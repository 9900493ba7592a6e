"""The three modes that protect all of a client's data. They differ in who adds the noise.

Clients train without noise. Whatever one sends, be it statistics or a method's upload, is clipped
as a single vector, and the server's ledger is charged once for each sum. A client takes its clip
and its noise from the server's request, so every mode here trusts the server to ask for the right
ones.
"""

import math
import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor

from fastkl import privacy
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.methods.statistics import StatisticsMethod
from fastkl.federated.modes.accounting import AccountedMode
from fastkl.federated.modes.base import Charge, WeightedSum
from fastkl.federated.protection import PaperPrivacy, Privacy
from fastkl.federated.randomness import Secrets
from fastkl.federated.state import RunState
from fastkl.privacy.accountant import Release

_FEW_CLIENTS = 100


class ClientLevel(AccountedMode):
    """The clipping and the charging, which the three modes share."""

    def start_server(self, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        self._open_ledger("server", checkpoints, resumed)
        if (clients := len(self._state.schedule.members)) < _FEW_CLIENTS:
            warnings.warn(
                f"with {clients} clients, the noise that hides one leaves little to learn from: "
                'consider unit="record"',
                stacklevel=2,
            )

    def charge_statistics(self, channels: int) -> Charge | None:
        if not self._statistics:
            return None
        method, release = self._settings.method, self._statistics_release()
        assert isinstance(method, StatisticsMethod)
        bound = method.statistics_bound(channels)
        self._charge("server", release, 1, 1)
        return Charge(bound, release.noise_multiplier)

    def check_statistics(self, statistics: Tensor | None) -> None:
        # Statistics that were not declared would be sent without a charge, and so without noise.
        if (statistics is not None) != bool(self._statistics):
            raise self._misdeclared("sends none" if statistics is None else "sends some")

    def charge_round(self) -> Charge:
        rounds = self._settings.rounds
        rate = self._settings.participation if self.secret_cohort else 1.0
        release = self._training_release(rounds, rate)
        self._charge("server", release, 1, rounds)
        return Charge(self._privacy.clip, release.noise_multiplier)

    def upload_options(self, planned: WeightedSum, client: int) -> dict[str, Any]:
        options = super().upload_options(planned, client)
        if planned.charge is not None:
            options["clip"] = planned.charge.clip
            options["noise_std"] = self._client_noise(planned, options["weight"])
            options["release"] = self._ledgers["server"].releases
        return options

    def protect_upload(self, client: int, vector: Tensor, options: dict[str, Any]) -> Tensor:
        weights, clip, noise_std = [options["weight"]], options["clip"], options["noise_std"]
        if noise_std is None:
            return privacy.weighted_sum([vector], weights, clip=clip)
        seed = Secrets(self._privacy, "upload", client, options["release"]).noise_seed()
        hardened = self._privacy.hardened
        return privacy.noisy_aggregate(
            [vector], weights, clip=clip, noise_std=noise_std, seed=seed, hardened=hardened
        )

    def _client_noise(self, planned: WeightedSum, weight: float) -> float | None:
        """The standard deviation of what a client adds to its weighted upload, if anything."""
        raise NotImplementedError

    def _sum_noise(self, planned: WeightedSum) -> float:
        """The standard deviation that hides the largest client that could be in the sum."""
        assert planned.charge is not None
        largest = max(self._state.schedule.sizes[client] for client in planned.candidates)
        return planned.charge.clip * planned.charge.noise_multiplier * largest / planned.divisor


class TrustedServer(ClientLevel):
    """`Privacy("client", ...)`: the server sees each clipped upload, and noises their sum."""

    trusted = "the server, and the network that leads to it"

    def __init__(self, state: RunState, privacy: Privacy) -> None:
        super().__init__(state, privacy)
        # Sampling amplifies privacy only if whoever sees the sum can't know who is in it.
        self.secret_cohort = state.settings.participation < 1

    def cohort(self, absent: Collection[int]) -> list[int]:
        if not self.secret_cohort:
            return super().cohort(absent)
        draw, rate = self._secrets("cohort").random.random, self._settings.participation
        return [k for k in self._state.schedule.members if draw() < rate and k not in absent]

    def round_sum(self, clients: list[int], charge: Charge | None) -> WeightedSum:
        """Nothing but the sum may depend on a secret cohort, so its expected size divides it."""
        if not self.secret_cohort:
            return super().round_sum(clients, charge)
        schedule = self._state.schedule
        expected = sum(schedule.sizes) * self._settings.participation
        return WeightedSum(clients, schedule.members, expected, charge)

    def protect_sum(self, planned: WeightedSum, total: Tensor | None) -> Tensor | None:
        if planned.charge is None:
            return total
        if total is None:  # An empty cohort must look like any other.
            trainer = self._state.trainer
            length = self._settings.method.upload_length(trainer.length)
            total = trainer.params[0].new_zeros(length, dtype=trainer.dtype)
        seed, hardened = self._secrets("noise").noise_seed(), self._privacy.hardened
        deviation = self._sum_noise(planned)
        noised = privacy.add_noise(total.flatten(), deviation, seed=seed, hardened=hardened)
        return noised.view_as(total)

    def _client_noise(self, planned: WeightedSum, weight: float) -> None:
        return None

    def _secrets(self, purpose: str) -> Secrets:
        return Secrets(self._privacy, purpose, self._ledgers["server"].releases)


class SharedNoise(ClientLevel):
    """`Privacy("client", ...)` with `secure=True`: each client adds a share of the noise.

    The masks hide every single upload. The shares of all but `colluding` clients add up to the
    noise that the sum needs.
    """

    def __init__(self, state: RunState, privacy: Privacy) -> None:
        super().__init__(state, privacy)
        self._colluding = privacy.colluding
        self.fewest_clients = max(2, privacy.colluding + 1)
        self.trusted = (
            f"the server to follow the protocol, and all but {privacy.colluding} of the other "
            "clients"
        )

    def _client_noise(self, planned: WeightedSum, weight: float) -> float:
        return self._sum_noise(planned) / math.sqrt(len(planned.clients) - self._colluding)


class PaperNoise(ClientLevel):
    """`PaperPrivacy`: each client adds all the noise of eq. 44, and the ledger has no limit."""

    trusted = "the server to follow the protocol"
    repeats_statistics = True
    calibrated_to_rounds = False

    def __init__(self, state: RunState, setting: PaperPrivacy) -> None:
        super().__init__(state, setting)
        multiplier = privacy.paper_noise_multiplier(setting.epsilon_per_release, setting.delta)
        self._release = Release(multiplier)

    def _statistics_release(self) -> Release:
        return self._release

    def _training_release(self, count: int, rate: float) -> Release:
        return self._release

    def _client_noise(self, planned: WeightedSum, weight: float) -> float:
        assert planned.charge is not None
        return weight * (planned.charge.clip * planned.charge.noise_multiplier)
