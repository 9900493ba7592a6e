"""The points of a round at which a privacy mode can act, and what happens there if it does not."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastkl import privacy
from fastkl.federated.alignment import release
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.local_data import LocalData
from fastkl.federated.methods import FedSGD
from fastkl.federated.methods.base import Memory
from fastkl.federated.methods.statistics import StatisticsMethod, StatsContext
from fastkl.federated.plan import Plan
from fastkl.federated.protection import Guarantee
from fastkl.federated.randomness import Draw, torch_stream
from fastkl.federated.state import RunState
from fastkl.nn.tensors import flattened

LoadBatch = Callable[[np.ndarray], tuple[Any, Any]]
"""Takes the indices of a client's samples, and returns their inputs and targets."""
LocalGradients = Iterator[tuple[list[Tensor], Tensor | float]]
"""The gradients and the loss of each local step, computed when they are asked for."""
Charged = list[Any]
"""A ledger's [noise multiplier, sampling rate, count] for each kind of release."""


class WeightedSum(NamedTuple):
    """Σ (weightₖ / divisor)·uploadₖ. Each party works it out for itself, from who is in it."""

    candidates: Sequence[int]
    """The clients that an observer would count as being in the sum."""
    divisor: float
    largest: float
    """The largest weight of a candidate."""
    channels: int | None
    """Of the inputs, in a sum of statistics. It is None in a round's sum."""


class PrivacyMode:
    """One object serves the server and all the clients in a process.

    No hook at a client takes a clip, a noise or a weight from the server.
    """

    sends_loss_and_buffers = False
    """Whether exact training losses and the model's buffers may leave a client."""
    secret_cohort = False
    """Whether nobody may learn which clients took part in a round."""
    calibrated_to_rounds = False
    """Whether the noise depends on the number of rounds, which then can't grow in a resume."""
    resends = False
    """Whether a repeated round can be given the first attempt's vector, at no charge."""

    def __init__(self, state: RunState) -> None:
        self._state, self._settings = state, state.settings
        self.fewest_clients = 2 if state.settings.secure else 1
        """In one sum."""
        method = state.settings.method
        self._resplits = isinstance(method, StatisticsMethod) and method.resplit
        self.repeats_statistics = self._resplits
        """Whether statistics are gathered in every round, and not only before the first."""
        self._last_sum: tuple[Any, WeightedSum] | None = None

    def guarantee(self) -> Guarantee | None:
        return None

    def check_plan(self, plan: Plan) -> None:
        """Raises if the mode does not cover the model, in the modes in which it is to train."""

    def plan_statistics(self, gathered: bool) -> None:
        """Once the method is settled. If none are gathered, all of the budget is for training."""

    def statistics_in(self, memory: Memory) -> Memory:
        """The part of a client's memory that has been paid for, and so must never be dropped."""
        return {}

    def weight(self, client: int) -> float:
        return self._state.schedule.sizes[client]

    def sum_of(self, clients: list[int] | None, channels: int | None = None) -> WeightedSum:
        """How the uploads of these clients are weighted. None stands for a secret cohort."""
        # Every client of a simulation asks the same.
        question = clients, channels, self._state.schedule
        if self._last_sum is None or self._last_sum[0] != question:
            candidates = self._state.schedule.members if clients is None else clients
            weights = [self.weight(client) for client in candidates]
            # Nothing but the sum may depend on a secret cohort, so its expected weight divides it.
            divisor = sum(weights) * (self._settings.participation if clients is None else 1)
            self._last_sum = question, WeightedSum(candidates, divisor, max(weights), channels)
        return self._last_sum[1]

    # At the server.

    def start_server(self, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        """Opens the server's ledger, if it keeps one."""

    def check_budget(self, training: bool) -> None:
        """Raises BudgetSpent if the server could not pay for another sum."""

    def cohort(self, absent: Collection[int]) -> list[int]:
        return self._state.schedule.cohort(self._state.round, absent)

    def protect_sum(self, planned: WeightedSum, total: Tensor | None) -> Tensor | None:
        """What the method may see of the sum. `total` is None if nothing was sent."""
        return total

    def add_to_tally(self, mean: Tensor) -> None:
        """Takes the round's mean of `tallied`, which is empty unless the run keeps a tally."""

    # At a client.

    def start_client(self, client: int, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        """Opens the client's ledger, if it keeps one."""

    def recall_spent(self, client: int, earlier: Charged) -> None:
        """Takes up what the client had told the server. Raises ValueError if it can't be that."""

    def rehearse(self, client: int, data: LocalData, load: LoadBatch) -> None:
        """Raises, before any client is charged, if this one could not take a step."""

    def can_afford(self, client: int, training: bool) -> bool:
        """Whether the client could pay for its part in the next sum."""
        return True

    def charge(self, client: int, training: bool) -> None:
        """Pays for an upload that is ready to leave."""

    def report_spent(self, client: int) -> Charged | None:
        """What the client tells the server of its ledger."""
        return None

    def stats_context(self, client: int, data: LocalData, memory: Memory) -> StatsContext:
        """What the method may see of the client's inputs."""
        schedule = self._state.schedule
        images = data.subset(schedule.parts(client, self._state.round)[0])

        def exact_mean(statistic: release.Statistic, value_range: release.Range) -> Tensor:
            if self._resplits or statistic.name not in memory:
                release.warn_if_clamped(client, images, value_range)
                count = schedule.part_sizes(client)[0]
                memory[statistic.name] = statistic.mean(images, value_range, count)
            return memory[statistic.name].cpu()

        return StatsContext(client, schedule.sizes, self._settings.privacy, exact_mean, images)

    def check_statistics(self, statistics: Tensor | None) -> None:
        """Raises if what a client is about to send is not what the method declared."""

    def check_fitted(self, memory: Memory) -> None:
        """Raises if a client that has fitted its map has not released what the method declared."""

    def gradients(
        self, client: int, data: LocalData, load: LoadBatch, planned: WeightedSum
    ) -> LocalGradients:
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

    def sampled_gradient(
        self, client: int, data: LocalData, load: LoadBatch, planned: WeightedSum
    ) -> tuple[Tensor, float]:
        """FedSGD's mean gradient and loss, of a sample whose size is fixed and so is never 0."""
        state, trainer, method = self._state, self._state.trainer, self._settings.method
        assert isinstance(method, FedSGD)
        rng = state.schedule.rng(Draw.TRAINING, state.round, client)
        count = max(1, round(method.sampling_rate * len(data)))
        sample = np.sort(rng.choice(len(data), count, replace=False))
        mean = trainer.zeros()
        mean_loss = mean.new_zeros(())
        with torch_stream(rng, trainer.device):
            for batch in np.array_split(sample, math.ceil(count / self._settings.batch_size)):
                gradients, loss = trainer.gradients(*load(batch))
                mean.add_(flattened(gradients, trainer.dtype), alpha=len(batch) / count)
                mean_loss += loss * (len(batch) / count)
        return mean, float(mean_loss)

    def tallied(self) -> Tensor:
        """What the steps that were just taken have released of the classes, for the run's tally."""
        raise NotImplementedError

    def protect_upload(self, client: int, vector: Tensor, planned: WeightedSum) -> Tensor:
        """The client's term of the sum, before any mask."""
        return privacy.weighted_sum([vector], [self.weight(client) / planned.divisor])


class NoPrivacy(PrivacyMode):
    """Nothing is clipped, noised or charged, and there is no guarantee."""

    sends_loss_and_buffers = True
    resends = True
