"""`Privacy("record", ...)`: each client runs DP-SGD, and keeps its own ledger.

A client releases its noised gradients, and each statistic that the method declares. The method
sees nothing else of the data, so whatever it uploads is post-processing.
"""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fastkl import privacy
from fastkl.federated.alignment import release
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.local_data import LocalData
from fastkl.federated.methods import FedSGD
from fastkl.federated.methods.base import Memory
from fastkl.federated.methods.statistics import StatsContext
from fastkl.federated.modes.accounting import AccountedMode, Owner
from fastkl.federated.modes.base import LoadBatch, LocalGradients, WeightedSum
from fastkl.federated.modes.class_weights import TALLY_SHARE, ClassWeights, with_round
from fastkl.federated.protection import Balanced, Privacy
from fastkl.federated.randomness import Secrets, TorchStream
from fastkl.federated.separable import require_separable
from fastkl.federated.state import RunState
from fastkl.federated.trainer import Trainer

_GRADIENT_ELEMENTS = 1 << 26
"""How many elements of per-sample gradients are held at a time."""
_ENOUGH_FOR_STATISTICS = 2500
"""ε times the units that are measured. More would sharpen a map little, and noise each step."""


class RecordLevel(AccountedMode):
    """Protects each sample. The server sees only values that the client has already noised."""

    resends = True

    def __init__(self, state: RunState, privacy: Privacy) -> None:
        super().__init__(state, privacy)
        self._separable: Trainer | None = None
        _warn_of_weights_in(state.loss)

    def start_server(self, checkpoints: RoundCheckpoints, resumed: bool) -> None:
        super().start_server(checkpoints, resumed)
        if isinstance(asked := self._settings.class_weights, Balanced) and not self._state.tally:
            self._state.tally = [0.0] * (asked.classes + 1)

    def add_to_tally(self, mean: Tensor) -> None:
        if self._state.tally is not None:
            self._state.tally = with_round(self._state.tally, mean)

    def tallied(self) -> Tensor:
        return self._tallied

    def can_afford(self, client: int, training: bool) -> bool:
        return not training or self._affords_training(client, self._steps(client))

    def charge(self, client: int, training: bool) -> None:
        """Statistics were paid for when they were noised."""
        if training:
            self._charge(client, self._calibration(client).training, self._steps(client))

    def gradients(
        self, client: int, data: LocalData, load: LoadBatch, planned: WeightedSum
    ) -> LocalGradients:
        for gradient in self._noised_gradients(client, data, load, planned):
            yield self._state.trainer.split(gradient), 0.0  # The loss is secret.

    def sampled_gradient(
        self, client: int, data: LocalData, load: LoadBatch, planned: WeightedSum
    ) -> tuple[Tensor, float]:
        (gradient,) = self._noised_gradients(client, data, load, planned)
        return gradient, 0.0

    def _noised_gradients(
        self, client: int, data: LocalData, load: LoadBatch, planned: WeightedSum
    ) -> Iterator[Tensor]:
        """Each step noises the sum of clipped gradients of a secret Poisson sample.

        With a tally, the sample's count of each class is in the same vector, `count` times over.
        """
        state, steps, hardened = self._state, self._steps(client), self._privacy.hardened
        multiplier, rate = self._calibration(client).training
        weights, share = self._class_weights(), 0 if state.tally is None else TALLY_SHARE
        gradient = self._privacy.clip * (1 if weights is None else weights.largest)
        sensitivity = gradient / math.sqrt(1 - share)
        count = sensitivity * math.sqrt(share)  # So that gradient² + count² = sensitivity².
        deviation = multiplier * sensitivity * self._noise_share(planned)
        units = state.schedule.parts(client, state.round)[1]
        secrets = self._secrets("steps", client, ahead=steps)
        # Dropout's masks follow a sample's place in the batch, so they too must be secret, and the
        # method's hooks must not draw from this stream.
        stream = TorchStream(secrets.random.getrandbits(63), state.trainer.device)
        length, shares = state.trainer.length, []
        for _ in range(steps):
            draws = np.frombuffer(secrets.random.randbytes(8 * len(units)), np.uint64)
            batch = units[draws <= np.uint64(max(0, int(rate * 2**64) - 1))]
            with stream:
                total, classes = self._clipped_sum(data, load, batch, weights)
            if state.tally is not None:
                counts = sum(classes, torch.zeros(len(state.tally) - 1))
                total = torch.cat([total, count * counts.to(total)])
            total = privacy.add_noise(
                total, deviation, seed=secrets.noise_seed(), hardened=hardened
            )
            # The true size of the batch is secret.
            total.div_(rate * len(units))
            shares.append(total[length:].clone())
            yield total[:length]
        if state.tally is not None:
            variance = (deviation / (count * rate * len(units))) ** 2 / steps
            # The sum weights it once more, which gives the variance of the weighted mean.
            variance *= self.weight(client) / planned.divisor
            mean = torch.stack(shares).mean(0) / count
            self._tallied = torch.cat([mean, mean.new_tensor([variance])])

    def _class_weights(self) -> ClassWeights | None:
        asked = self._settings.class_weights
        return None if asked is None else ClassWeights(asked, self._state.tally)

    def _noise_share(self, planned: WeightedSum) -> float:
        """The part of a step's standard deviation that this client adds."""
        return 1.0

    def _clipped_sum(
        self, data: LocalData, load: LoadBatch, units: np.ndarray, weights: ClassWeights | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Of the units' gradients. Also the terms of their count by class, if there are weights."""
        trainer, clip = self._state.trainer, self._privacy.clip
        total, classes = trainer.zeros(), []
        for samples in self._loads(units):
            batch, own = load(samples), None
            if weights is not None:
                own, parts = weights.of(batch[1])
                classes.append(parts.sum(0))
            total += clipped_sum(trainer, batch, clip, own)
        return total, classes

    def _loads(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        """FedSGD's batch may not fit in memory. Another method's is near `batch_size`."""
        one_step = isinstance(self._settings.method, FedSGD)
        size = self._settings.batch_size if one_step else max(256, 2 * self._settings.batch_size)
        return (samples[first : first + size] for first in range(0, len(samples), size))

    def stats_context(self, client: int, data: LocalData, memory: Memory) -> StatsContext:
        """The method gets no images, but only the noised means that it has declared."""
        schedule = self._state.schedule
        units = schedule.parts(client, self._state.round)[0]
        images = data.subset(units)

        def noised_mean(statistic: release.Statistic, value_range: release.Range) -> Tensor:
            if statistic.name not in self._statistics:
                raise self._misdeclared(f"asks for {statistic.name!r}")
            if statistic.name not in memory:
                release.warn_if_clamped(client, images, value_range)
                count, noise = len(units), self._calibration(client).statistics
                assert noise is not None
                mean = statistic.mean(images, value_range, count, data.groups_of(units))
                self._charge(client, noise)
                deviation = noise.noise_multiplier * (statistic.bound(len(mean)) / count)
                seed = self._secrets("statistics", client).noise_seed()
                noised = privacy.add_noise(mean.flatten(), deviation, seed=seed)
                memory[statistic.name] = noised.view_as(mean)
            return memory[statistic.name].cpu()

        return StatsContext(client, schedule.sizes, self._privacy, noised_mean, None)

    def check_fitted(self, memory: Memory) -> None:
        if unused := [name for name in self._statistics if name not in memory]:
            raise self._misdeclared(f"never releases {unused}")

    def _rehearse_step(self, trainer: Trainer, batch: tuple[Any, Any]) -> None:
        trainer.rehearse_per_sample(batch)
        if (weights := self._class_weights()) is not None:
            weights.of(batch[1])
        if self._separable is not trainer:
            require_separable(self._state.model, trainer, batch)
            self._separable = trainer

    def _steps(self, client: int) -> int:
        return self._state.schedule.steps(self._state.round, client)

    def _statistics_epsilon(self, owner: Owner, most: float) -> float:
        measured = self._state.schedule.part_sizes(int(owner))[0]
        return min(most, _ENOUGH_FOR_STATISTICS / measured)

    def _planned(self, owner: Owner) -> tuple[int, float]:
        client, schedule, method = int(owner), self._state.schedule, self._settings.method
        if isinstance(method, FedSGD):
            return self._settings.rounds, float(method.sampling_rate)
        rate = min(1.0, self._settings.batch_size / schedule.part_sizes(client)[1])
        return schedule.total_steps(client), rate

    def _secrets(self, purpose: str, client: int, ahead: int = 0) -> Secrets:
        """Seeded noise follows the ledger's count, as it is once the release has been charged."""
        return Secrets(self._privacy, purpose, client, self._ledgers[client].releases + ahead)


def per_sample_rows(trainer: Trainer, batch: tuple[Any, Any]) -> Iterator[Tensor]:
    """The samples' gradients in order, as many at a time as memory allows."""
    size = max(1, _GRADIENT_ELEMENTS // trainer.length)
    for first in range(0, len(tree_leaves(batch)[0]), size):
        yield trainer.per_sample(_sliced(batch, slice(first, first + size)))


def clipped_sum(
    trainer: Trainer, batch: tuple[Any, Any], clip: float, weights: Tensor | None = None
) -> Tensor:
    """The sum of the samples' clipped gradients. One moves it by at most `clip` × its weight."""
    total, done = trainer.zeros(), 0
    for rows in per_sample_rows(trainer, batch):
        own = [1.0] * len(rows) if weights is None else weights[done : done + len(rows)].tolist()
        total += privacy.weighted_sum(rows, own, clip=clip)
        done += len(rows)
    return total


def _warn_of_weights_in(loss: Any) -> None:
    """Those of torch's losses can be seen, in a module or in a partial function."""
    options = {**getattr(loss, "_buffers", {}), **getattr(loss, "keywords", {})}
    if any(options.get(name) is not None for name in ("weight", "pos_weight")):
        warnings.warn(
            "clipping each sample's gradient cancels the weights that the loss gives to its class: "
            "pass them to the Federation as class_weights",
            stacklevel=2,
        )


def _sliced(batch: Any, part: slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[part], batch)
