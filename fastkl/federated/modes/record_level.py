"""`Privacy("record", ...)`: each client runs DP-SGD, and keeps its own ledger.

A client releases its noised gradients, and each statistic that the method declares. The method
sees nothing else of the data, so whatever it uploads is post-processing.
"""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fastkl import privacy
from fastkl.federated.alignment import release
from fastkl.federated.alignment.inputs import Images
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.methods.base import Memory
from fastkl.federated.methods.statistics import StatsContext
from fastkl.federated.modes.accounting import AccountedMode
from fastkl.federated.modes.base import LoadBatch, LocalGradients
from fastkl.federated.protection import Privacy
from fastkl.federated.randomness import Secrets, TorchStream
from fastkl.federated.state import RunState
from fastkl.federated.trainer import Trainer
from fastkl.privacy.accountant import Release

_GRADIENT_ELEMENTS = 1 << 26
"""How many elements of per-sample gradients are held at a time."""


class RecordLevel(AccountedMode):
    """Protects each sample. The server sees only values that the client has already noised."""

    # A client without a folder opens a new ledger whenever the server tells it to start.
    trusted = "the server to follow the protocol"

    def __init__(self, state: RunState, privacy: Privacy) -> None:
        super().__init__(state, privacy)
        self._paid: set[int] = set()
        self._rehearsed: Trainer | None = None

    def start_client(self, client: int, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        self._open_ledger(client, checkpoints, resumed)

    def report_spent(self, client: int) -> list[Any]:
        return self._record_spent(client)

    def rehearse(self, client: int, load: LoadBatch) -> None:
        """Once for each plan in a process. Nothing of the result is kept."""
        trainer = self._state.trainer
        if trainer is not self._rehearsed:
            indices = self._state.schedule.parts(client, self._state.round)[1][[0, 0]]
            with trainer.local_model(), TorchStream(0, trainer.device):
                trainer.rehearse_per_sample(load(indices))
            self._rehearsed = trainer

    def join(self, client: int, training: bool) -> bool:
        """All of a round's steps are paid for before the first is taken."""
        self._paid.discard(client)
        if training:
            schedule = self._state.schedule
            steps, planned = schedule.steps(self._state.round, client), schedule.total_steps(client)
            try:
                self._charge(client, self._step_release(client), steps, planned)
            except privacy.BudgetSpent:
                return False
            self._paid.add(client)
        return True

    def gradients(self, client: int, load: LoadBatch) -> LocalGradients:
        """Each step noises the sum of clipped gradients of a secret Poisson sample."""
        if client not in self._paid:
            raise RuntimeError(f"client {client} was asked for a round it has not paid for")
        self._paid.remove(client)
        state, clip, hardened = self._state, self._privacy.clip, self._privacy.hardened
        multiplier, rate = self._step_release(client)
        indices = state.schedule.parts(client, state.round)[1]
        secrets = self._secrets("steps", client)
        # Dropout's masks follow a sample's place in the batch, so they too must be secret, and the
        # method's hooks must not draw from this stream.
        stream = TorchStream(secrets.random.getrandbits(63), state.trainer.device)
        for _ in range(state.schedule.steps(state.round, client)):
            draws = np.frombuffer(secrets.random.randbytes(8 * len(indices)), np.uint64)
            batch = indices[draws <= np.uint64(max(0, int(rate * 2**64) - 1))]
            with stream:
                total = clipped_sum(state.trainer, load(batch) if len(batch) else None, clip)
            seed = secrets.noise_seed()
            total = privacy.add_noise(total, multiplier * clip, seed=seed, hardened=hardened)
            # The true size of the batch is secret, and so is the loss.
            yield state.trainer.split(total.div_(rate * len(indices))), 0.0

    def stats_context(self, client: int, images: Images, memory: Memory) -> StatsContext:
        """The method gets no images, but only the noised means that it has declared."""
        schedule = self._state.schedule

        def noised_mean(statistic: release.Statistic, value_range: release.Range) -> Tensor:
            if statistic.name not in self._statistics:
                raise self._misdeclared(f"asks for {statistic.name!r}")
            if statistic.name not in memory:
                release.warn_if_clamped(client, images, value_range)
                count, noise = schedule.part_sizes(client)[0], self._statistics_release()
                mean = statistic.mean(images, value_range, count)
                self._charge(client, noise, 1, len(self._statistics))
                deviation = noise.noise_multiplier * (statistic.bound(len(mean)) / count)
                seed = self._secrets("statistics", client).noise_seed()
                noised = privacy.add_noise(mean.flatten(), deviation, seed=seed)
                memory[statistic.name] = noised.view_as(mean)
            return memory[statistic.name].cpu()

        return StatsContext(client, schedule.sizes, self._privacy, noised_mean, None)

    def check_fitted(self, memory: Memory) -> None:
        if unused := [name for name in self._statistics if name not in memory]:
            raise self._misdeclared(f"never releases {unused}")

    def _step_release(self, client: int) -> Release:
        schedule = self._state.schedule
        rate = min(1.0, self._settings.batch_size / schedule.part_sizes(client)[1])
        return self._training_release(schedule.total_steps(client), rate)

    def _secrets(self, purpose: str, client: int) -> Secrets:
        return Secrets(self._privacy, purpose, client, self._ledgers[client].releases)


def clipped_sum(trainer: Trainer, batch: tuple[Any, Any] | None, clip: float) -> Tensor:
    """The sum of each sample's clipped gradient, which one sample moves by at most `clip`."""
    total = trainer.params[0].new_zeros(trainer.length, dtype=trainer.dtype)
    count = 0 if batch is None else len(tree_leaves(batch)[0])
    size = max(1, _GRADIENT_ELEMENTS // trainer.length)
    for first in range(0, count, size):
        rows = trainer.per_sample(_sliced(batch, slice(first, first + size)))
        total += privacy.weighted_sum(rows, [1.0] * len(rows), clip=clip)
    return total


def _sliced(batch: Any, part: slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[part], batch)
