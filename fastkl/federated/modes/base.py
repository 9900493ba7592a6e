"""The points of a round at which a privacy mode can act, and what happens there if it does not."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastkl import privacy
from fastkl.federated.alignment import release
from fastkl.federated.alignment.inputs import Images
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.methods.base import Memory
from fastkl.federated.methods.statistics import StatisticsMethod, StatsContext
from fastkl.federated.plan import Plan
from fastkl.federated.protection import Guarantee
from fastkl.federated.randomness import Draw, torch_stream
from fastkl.federated.state import RunState

LoadBatch = Callable[[np.ndarray], tuple[Any, Any]]
"""Takes the indices of a client's samples, and returns their inputs and targets."""
LocalGradients = Iterator[tuple[list[Tensor], Tensor | float]]
"""The gradients and the loss of each local step, computed when they are asked for."""


class Charge(NamedTuple):
    """A sum that the server's ledger has paid for."""

    clip: float
    noise_multiplier: float


class WeightedSum(NamedTuple):
    """Σ (nₖ / divisor)·uploadₖ over `clients`, which the server is about to collect."""

    clients: list[int]
    candidates: list[int]
    """The clients that an observer would count as being in the sum."""
    divisor: float
    charge: Charge | None


class PrivacyMode:
    """One object serves the server and all the clients in a process."""

    sends_loss_and_buffers = False
    """Whether exact training losses and the model's buffers may leave a client."""
    repeats_statistics = False
    """Whether statistics are gathered in every round, and not only before the first."""
    secret_cohort = False
    """Whether nobody may learn which clients took part in a round."""
    calibrated_to_rounds = False
    """Whether the noise depends on the number of rounds, which then can't grow in a resume."""

    def __init__(self, state: RunState) -> None:
        self._state, self._settings = state, state.settings
        self.fewest_clients = 2 if state.settings.secure else 1
        """In one sum."""

    def guarantee(self) -> Guarantee | None:
        return None

    def check_plan(self, plan: Plan) -> None:
        """Raises if the mode does not cover the model, in the modes in which it is to train."""

    def skip_statistics(self) -> None:
        """The method will gather none, so all of the budget is for training."""

    def statistics_in(self, memory: Memory) -> Memory:
        """The part of a client's memory that has been paid for, and so must never be dropped."""
        return {}

    # At the server.

    def start_server(self, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        """Opens the server's ledger, if it keeps one."""

    def charge_statistics(self, channels: int) -> Charge | None:
        """Pays for a sum of statistics, or raises BudgetSpent."""
        return None

    def charge_round(self) -> Charge | None:
        """Pays for a sum of uploads, or raises BudgetSpent."""
        return None

    def cohort(self, absent: Collection[int]) -> list[int]:
        return self._state.schedule.cohort(self._state.round, absent)

    def round_sum(self, clients: list[int], charge: Charge | None) -> WeightedSum:
        """How a round's uploads are weighted."""
        sizes = self._state.schedule.sizes
        return WeightedSum(clients, clients, sum(sizes[client] for client in clients), charge)

    def upload_options(self, planned: WeightedSum, client: int) -> dict[str, Any]:
        """What the server sends to a client as the arguments of `protect_upload`."""
        return {"weight": self._state.schedule.sizes[client] / planned.divisor}

    def protect_sum(self, planned: WeightedSum, total: Tensor | None) -> Tensor | None:
        """What the method may see of the sum. `total` is None if nothing was sent."""
        return total

    # At a client.

    def start_client(self, client: int, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        """Opens the client's ledger, if it keeps one."""

    def rehearse(self, client: int, load: LoadBatch) -> None:
        """Raises, before anything is charged, if the client could not take a step."""

    def join(self, client: int, training: bool) -> bool:
        """Pays for the client's part in a round, and says whether it could."""
        return True

    def report_spent(self, client: int) -> list[Any] | None:
        """What the client's ledger has been charged, if it keeps one."""
        return None

    def stats_context(self, client: int, images: Images, memory: Memory) -> StatsContext:
        """What the method may see of the client's inputs."""
        schedule, method = self._state.schedule, self._settings.method
        assert isinstance(method, StatisticsMethod)

        def exact_mean(statistic: release.Statistic, value_range: release.Range) -> Tensor:
            if method.resplit or statistic.name not in memory:
                release.warn_if_clamped(client, images, value_range)
                count = schedule.part_sizes(client)[0]
                memory[statistic.name] = statistic.mean(images, value_range, count)
            return memory[statistic.name].cpu()

        return StatsContext(client, schedule.sizes, self._settings.privacy, exact_mean, images)

    def check_statistics(self, statistics: Tensor | None) -> None:
        """Raises if what a client is about to send is not what the method declared."""

    def check_fitted(self, memory: Memory) -> None:
        """Raises if a client that has fitted its map has not released what the method declared."""

    def gradients(self, client: int, load: LoadBatch) -> LocalGradients:
        """Ordinary minibatches, shuffled anew for each epoch."""
        state, size = self._state, self._settings.batch_size
        rng = state.schedule.rng(Draw.TRAINING, state.round, client)
        stream = torch_stream(rng, state.trainer.device)
        indices = state.schedule.parts(client, state.round)[1]
        steps = state.schedule.steps(state.round, client)
        batches: list[np.ndarray] = []
        while len(batches) < steps:
            batches += np.split(rng.permutation(indices), range(size, len(indices), size))
        for batch in batches[:steps]:
            with stream:
                found = state.trainer.gradients(*load(batch))
            yield found

    def protect_upload(self, client: int, vector: Tensor, options: dict[str, Any]) -> Tensor:
        """The client's term of the sum, before any mask."""
        return privacy.weighted_sum([vector], [options["weight"]])


class NoPrivacy(PrivacyMode):
    """Nothing is clipped, noised or charged, and there is no guarantee."""

    sends_loss_and_buffers = True
