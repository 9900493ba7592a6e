"""A client's replies to the server's requests. Nothing leaves it but what these return."""

import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function
from torch.utils.data import IterableDataset, Subset

from fastkl import privacy
from fastkl.federated.alignment import Alignment
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.methods import contract
from fastkl.federated.methods.base import Memory, RoundContext
from fastkl.federated.methods.statistics import StatisticsMethod, StatsContext
from fastkl.federated.modes import PrivacyMode
from fastkl.federated.randomness import Draw, torch_stream
from fastkl.federated.state import RunState
from fastkl.federated.trainer import fetch

logger = logging.getLogger(__name__)

REQUESTS = "hello", "start", "join", "statistics", "fit", "train", "commit", "finish"
"""The methods of `Client` that the server may call."""


class Client:
    """One site's data and its state between rounds."""

    def __init__(self, index: int, dataset: Any, state: RunState, mode: PrivacyMode) -> None:
        if callable(dataset) and not hasattr(dataset, "__getitem__"):
            dataset = dataset()
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, IterableDataset) or not indexed:
            raise TypeError(
                f"client {index}'s data is a {type(dataset).__name__}, not a Dataset with a "
                "length. Batches are drawn here, since the accountant covers no other sampler"
            )
        self._index, self._dataset, self._state, self._mode = index, dataset, state, mode
        self._settings, self._method = state.settings, state.settings.method
        self._checkpoints = RoundCheckpoints(state.folder, f"client-{index}")
        self._alignment: Alignment | None = None
        self._memory: Memory = {}
        self._pending: tuple[int, Memory] | None = None
        """An attempt at a round, and the memory to keep if the server commits that attempt."""
        self._masker: privacy.Masker | None = None
        self._attempt = 0

    def model(self) -> nn.Module:
        model = self._state.model
        return model if self._alignment is None else nn.Sequential(self._alignment, model)

    def hello(self) -> dict[str, Any]:
        """The public facts about this client, and the settings that it was given."""
        size, channels = len(self._dataset), None
        if size and isinstance(self._method, StatisticsMethod):
            inputs = fetch(self._dataset, [0], torch.device("cpu"))[0]
            if not isinstance(inputs, Tensor) or inputs.dim() < 2:
                raise TypeError(f"{self._method} needs inputs with a channel dimension")
            channels = inputs.shape[1]
        return {"size": size, "channels": channels, "run_config": self._state.run_config()}

    def start(self, sizes: list[int], global_state: dict[str, Any]) -> list[Any] | None:
        """Takes the server's model, and loads this client's checkpoint of the same round."""
        state = self._state
        state.make_schedule(sizes)
        state.load_state_dict(global_state)
        saved = self._checkpoints.load(state.round)
        if saved is None and state.round:
            raise FileNotFoundError(f"client {self._index} has no checkpoint in {state.folder}")
        self._mode.start_client(self._index, self._checkpoints, saved is not None)
        if saved is None:
            self._save()
        else:
            self._memory = saved["memory"]
            if saved["alignment"] is not None:
                self._alignment = Alignment(len(saved["alignment"]["start"]))
                self._alignment.load_state_dict(saved["alignment"])
                self._alignment.to(state.trainer.device)
        if self._alignment is None and state.statistics is not None:
            self.fit(state.statistics)
        return self._mode.report_spent(self._index)

    def join(
        self, attempt: int, roster: int, spent: list[Any] | None, training: bool
    ) -> dict[str, Any]:
        """Pays for the next sum if it can, and makes a key. `spent` is the server's ledger."""
        self._state.record_spent("server", spent)
        self._attempt, self._state.roster = attempt, roster
        joins = self._mode.join(self._index, training)
        self._masker = privacy.Masker() if self._settings.secure else None
        key = self._masker and self._masker.public_key.hex()
        return {"joins": joins, "key": key, "spent": self._mode.report_spent(self._index)}

    def statistics(self, options: dict[str, Any], keys: list[str] | None) -> Tensor | None:
        """This client's term of the average of the method's statistics."""
        assert isinstance(self._method, StatisticsMethod)
        with record_function("fastkl.client_statistics"):
            found = self._method.client_statistics(self._stats_context())
        self._mode.check_statistics(found)
        self._save()
        if found is None:
            return None
        return self._protected(found.flatten(), options, keys).view(found.shape)

    def fit(self, statistics: Tensor) -> list[Any] | None:
        """Fits the map of this client's inputs."""
        assert isinstance(self._method, StatisticsMethod)
        self._state.statistics = statistics
        if self._state.schedule.sizes[self._index]:
            with record_function("fastkl.fit_alignment"):
                alignment = self._method.fit(self._stats_context(), statistics)
            self._mode.check_fitted(self._memory)
            self._alignment = alignment.to(self._state.trainer.device)
            self._save()
        return self._mode.report_spent(self._index)

    def train(
        self, mean_effective_steps: float, options: dict[str, Any], keys: list[str] | None
    ) -> Tensor:
        """Trains from the global model, and returns this client's term of the round's sum."""
        trainer = self._state.trainer
        trainer.reset()
        context = self._round_context(mean_effective_steps)
        rng = self._state.schedule.rng(Draw.CLIENT_HOOKS, context.round, self._index)
        with record_function("fastkl.local_training"), torch_stream(rng, trainer.device):
            loss = self._take_steps(context)
            with torch.no_grad():
                vector = self._method.upload(context, trainer.weights().sub_(context.start))
        length = self._method.upload_length(trainer.length)
        vector = contract.checked_vector(self._method, "upload", vector, length).to(context.start)
        self._state.check_method_unchanged()
        if self._mode.sends_loss_and_buffers:
            # The final 1 weighs the loss, and is lost with it if the vector is not finite.
            vector = torch.cat([vector, trainer.buffer_change(), vector.new_tensor([loss, 1])])
        memory = contract.copied("context.memory", context.memory, trainer.device)
        if not vector.isfinite().all():
            message = f"client {self._index}'s update is not finite, and counts as zero"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            vector = torch.zeros_like(vector)
        elif not contract.same(memory, self._memory):
            self._pending = self._attempt, memory
        return self._protected(vector, options, keys)

    def commit(self, attempt: int, global_state: dict[str, Any]) -> None:
        """Takes the new global model, and keeps the memory of the attempt that led to it."""
        self._state.load_state_dict(global_state)
        pending, self._pending = self._pending, None
        if pending is not None and pending[0] == attempt:
            self._memory = pending[1]
            self._save()

    def finish(self, spent: dict[str, list[Any]]) -> None:
        self._state.spent = spent

    def _round_context(self, mean_effective_steps: float) -> RoundContext:
        state, trainer = self._state, self._state.trainer
        return RoundContext(
            client=self._index,
            round=state.round,
            start=trainer.weights(),
            split=trainer.split,
            lr=self._settings.lr_in(state.round),
            effective_steps=state.schedule.effective_steps(state.round, self._index),
            mean_effective_steps=mean_effective_steps,
            roster=state.roster,
            memory=contract.copied("context.memory", self._memory, trainer.device),
            shared=contract.copied("context.shared", state.shared, trainer.device),
        )

    def _take_steps(self, context: RoundContext) -> float:
        """Returns the mean loss, or 0 at record level."""
        settings, trainer = self._settings, self._state.trainer
        steps = self._state.schedule.steps(context.round, self._index)
        if not self._mode.secret_cohort:
            logger.debug(
                "client %d takes %d steps in round %d", self._index, steps, context.round + 1
            )
        with torch.no_grad():
            correct = self._method.correction(context)
        total = context.start.new_zeros(())
        for gradients, loss in self._mode.gradients(self._index, self._load_batch):
            if correct is not None:
                with torch.no_grad():
                    returned = correct(gradients, trainer.params)
                contract.check_in_place(self._method, returned, gradients)
            trainer.step(gradients, context.lr, settings.momentum, settings.weight_decay)
            total += loss
        return float(total) / steps

    def _load_batch(self, indices: np.ndarray) -> tuple[Any, Any]:
        inputs, targets = fetch(self._dataset, indices.tolist(), self._state.trainer.device)
        if isinstance(self._method, StatisticsMethod):
            assert self._alignment is not None
            assert self._state.statistics is not None
            inputs = self._method.training_inputs(inputs, self._alignment, self._state.statistics)
        return inputs, targets

    def _stats_context(self) -> StatsContext:
        images = Subset(self._dataset, self._state.schedule.parts(self._index)[0].tolist())
        return self._mode.stats_context(self._index, images, self._memory)

    def _protected(self, vector: Tensor, options: dict[str, Any], keys: list[str] | None) -> Tensor:
        """Weighted, clipped and noised as the privacy mode has it, and then masked."""
        vector = self._mode.protect_upload(self._index, vector, options)
        if self._masker is None:
            return vector
        return self._masker.mask(vector, map(bytes.fromhex, keys or ()))

    def _save(self) -> None:
        alignment = None if self._alignment is None else self._alignment.state_dict()
        self._checkpoints.save(self._state.round, {"memory": self._memory, "alignment": alignment})
