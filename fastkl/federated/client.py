"""A client's replies to the server's requests. Nothing leaves it but what these return."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function
from torch.utils.data import IterableDataset, Subset

from fastkl import privacy
from fastkl.batchnorm import live_batchnorm
from fastkl.federated import lazy
from fastkl.federated.alignment import Alignment
from fastkl.federated.alignment.kinds import kind_of
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.methods import contract
from fastkl.federated.methods.base import Memory, RoundContext
from fastkl.federated.methods.statistics import StatisticsMethod, StatsContext
from fastkl.federated.modes import PrivacyMode
from fastkl.federated.plan import Plan, restore_plan
from fastkl.federated.randomness import Draw, torch_stream
from fastkl.federated.state import RunState
from fastkl.federated.trainer import fetch
from fastkl.tensors import require_initialised

logger = logging.getLogger(__name__)

REQUESTS = (
    "blank_inputs", "initialise", "hello", "start", "join", "statistics", "fit", "train", "commit",
    "finish",
)  # fmt: skip
"""The methods of `Client` that the server may call."""


class Client:
    """One site's data and its state between rounds."""

    def __init__(
        self, index: int, dataset: Any, state: RunState, mode: PrivacyMode, remote: bool
    ) -> None:
        """A client is `remote` if the server, and so the server's model, is in another process."""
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
        self._attempt, self._remote, self._aligns = 0, remote, False
        self._restarts = 0
        """The run's `restarts` when the memory was last emptied."""
        self._classes: int | None = None
        self._scratch: dict[str, Any] = {}

    def model(self) -> nn.Module:
        model = self._state.model
        return model if self._alignment is None else nn.Sequential(self._alignment, model)

    def blank_inputs(self) -> Any:
        """Zeros in the shape of a batch, for a lazy model. None if this client has no data."""
        if not len(self._dataset):
            return None
        return lazy.blank(fetch(self._dataset, [0, 0], torch.device("cpu"))[0])

    def initialise(self, inputs: Any) -> None:
        lazy.initialise(self._state.model, inputs)
        self._state.read_model()

    def hello(self) -> dict[str, Any]:
        """The public facts about this client, and the settings that it was given."""
        if self._state.own_plan is None:
            require_initialised(self._state.model)
        size, kind, channels = len(self._dataset), None, None
        if size and isinstance(self._method, StatisticsMethod):
            inputs = fetch(self._dataset, [0], torch.device("cpu"))[0]
            kind = kind_of(inputs, self._state.model)
            channels = None if kind == "other" else inputs.shape[1]
        config = self._state.run_config()
        return {"size": size, "kind": kind, "channels": channels, "run_config": config}

    def start(
        self,
        sizes: list[int],
        global_state: dict[str, Any],
        restored: list[Any] | None,
        aligns: bool,
    ) -> list[Any] | None:
        """Takes the server's model, and loads this client's checkpoint of the same round."""
        state, self._aligns = self._state, aligns
        state.make_schedule(sizes)
        if not aligns:
            self._mode.skip_statistics()
        elif isinstance(self._method, StatisticsMethod) and len(self._dataset):
            sample = fetch(self._dataset, [0], torch.device("cpu"))
            self._classes = self._method.count_classes(state.model, *sample)
        if restored is not None and self._remote:
            restore_plan(state.model, Plan(*restored))
        state.load_state_dict(global_state)
        saved = self._checkpoints.load(state.round)
        if saved is None and state.round:
            raise FileNotFoundError(f"client {self._index} has no checkpoint in {state.folder}")
        self._mode.start_client(self._index, self._checkpoints, saved is not None)
        if saved is None:
            self._save()
        else:
            self._memory, self._restarts = saved["memory"], saved.get("restarts", 0)
            if aligns and saved["alignment"] is not None:
                self._alignment = Alignment(len(saved["alignment"]["start"]))
                self._alignment.load_state_dict(saved["alignment"])
                self._alignment.to(state.trainer.device)
        if self._alignment is None and state.statistics is not None:
            self.fit(state.statistics)
        return self._mode.report_spent(self._index)

    def join(
        self,
        attempt: int,
        roster: int,
        spent: list[Any] | None,
        training: bool,
        plan: list[Any],
        restarts: int,
    ) -> dict[str, Any]:
        """Pays for the next sum if it can, and makes a key. `spent` is the server's ledger."""
        self._state.record_spent("server", spent)
        self._attempt, self._state.roster = attempt, roster
        if self._remote:
            self._state.follow_server(Plan(*plan), restarts)
            self._mode.check_plan(self._state.plan)
        if self._restarts != restarts:
            # The method's vectors are laid out for other parameters.
            self._memory, self._restarts = self._mode.statistics_in(self._memory), restarts
            self._save()
        self._mode.rehearse(self._index, self._rehearsal_batch)
        joins = self._mode.join(self._index, training)
        self._masker = privacy.Masker() if self._settings.secure else None
        key = self._masker and self._masker.public_key.hex()
        return {"joins": joins, "key": key, "spent": self._mode.report_spent(self._index)}

    def statistics(
        self, previous: Tensor | None, options: dict[str, Any], keys: list[str] | None
    ) -> Tensor | None:
        """This client's term of one pass's average. `previous` is the last pass's result."""
        assert isinstance(self._method, StatisticsMethod)
        if previous is None:
            self._scratch = {}
        with record_function("fastkl.client_statistics"):
            found = self._method.client_statistics(self._stats_context(previous))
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
            self._scratch = {}
            self._mode.check_fitted(self._memory)
            self._alignment = alignment.to(self._state.trainer.device)
            self._save()
        return self._mode.report_spent(self._index)

    def train(
        self, mean_effective_steps: float, options: dict[str, Any], keys: list[str] | None
    ) -> Tensor:
        """Trains from the global model, and returns this client's term of the round's sum."""
        trainer = self._state.trainer
        context = self._round_context(mean_effective_steps)
        rng = self._state.schedule.rng(Draw.CLIENT_HOOKS, context.round, self._index)
        stream = torch_stream(rng, trainer.device)
        with record_function("fastkl.local_training"), stream, trainer.local_model():
            self._state.live_batchnorm = live_batchnorm(self._state.model)
            loss = self._take_steps(context)
            with torch.no_grad():
                vector = self._method.upload(context, trainer.weights().sub_(context.start))
                buffers = trainer.buffer_changes() if self._mode.sends_loss_and_buffers else []
            trainer.warn_of_lost_state()
        length = self._method.upload_length(trainer.length)
        vector = contract.checked_vector(self._method, "upload", vector, length).to(context.start)
        self._state.check_method_unchanged()
        if self._mode.sends_loss_and_buffers:
            # The final 1 weighs the loss, and is lost with it if the vector is not finite.
            vector = torch.cat([vector, *buffers, vector.new_tensor([loss, 1])])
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
        state = self._state
        if isinstance(self._method, StatisticsMethod) and state.statistics is not None:
            assert self._alignment is not None
            inputs = self._method.training_inputs(inputs, self._alignment, state.statistics)
        if state.live_batchnorm and not self._remote and state.skew.wants(self._index):
            state.skew.observe(self._index, inputs, targets)
        return inputs, targets

    def _rehearsal_batch(self, indices: np.ndarray) -> tuple[Any, Any]:
        """As training will have it, although the map of the inputs may not be fitted yet."""
        inputs, targets = fetch(self._dataset, indices.tolist(), self._state.trainer.device)
        if self._aligns and not inputs.is_floating_point():
            inputs = inputs.float()
        return inputs, targets

    def _stats_context(self, previous: Tensor | None = None) -> StatsContext:
        held = self._state.schedule.parts(self._index, self._state.round)[0]
        images = Subset(self._dataset, held.tolist())
        context = self._mode.stats_context(self._index, images, self._memory)
        return replace(context, previous=previous, classes=self._classes, scratch=self._scratch)

    def _protected(self, vector: Tensor, options: dict[str, Any], keys: list[str] | None) -> Tensor:
        """Weighted, clipped and noised as the privacy mode has it, and then masked."""
        vector = self._mode.protect_upload(self._index, vector, options)
        if self._masker is None:
            return vector
        return self._masker.mask(vector, map(bytes.fromhex, keys or ()))

    def _save(self) -> None:
        alignment = None if self._alignment is None else self._alignment.state_dict()
        content = {"memory": self._memory, "alignment": alignment, "restarts": self._restarts}
        self._checkpoints.save(self._state.round, content)
