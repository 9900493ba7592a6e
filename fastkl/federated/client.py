"""A client's replies to the server's requests. Nothing leaves it but what these return."""

import logging
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function

from fastkl import privacy
from fastkl.federated import lazy
from fastkl.federated.alignment import Alignment, labels
from fastkl.federated.alignment.kinds import kind_of
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.local_data import LocalData
from fastkl.federated.methods import FedSGD, contract
from fastkl.federated.methods.base import Memory, RoundContext
from fastkl.federated.methods.statistics import StatisticsMethod, StatsContext
from fastkl.federated.modes import PrivacyMode
from fastkl.federated.modes.base import Charged, WeightedSum
from fastkl.federated.plan import Plan, restore_plan
from fastkl.federated.protocol import Protocol
from fastkl.federated.randomness import Draw, torch_stream
from fastkl.federated.screening import FAULTS, Screen
from fastkl.federated.state import RunState
from fastkl.nn.batchnorm import live_batchnorm
from fastkl.nn.tensors import require_initialised
from fastkl.privacy.secure import SCALE

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class _Trained(NamedTuple):
    """A round's result at a client, until the server commits it."""

    situation: tuple[Any, ...]
    attempt: int
    memory: Memory | None
    """To keep if that attempt is committed. It is None if nothing changed."""
    vector: Tensor | None
    """To send again if the round is repeated in the same situation, where the mode allows it."""
    fault: str | None
    """Why the vector is zero, if it is."""


class Client:
    """One site's data and its state between rounds. `answer` is the server's only way in."""

    def __init__(
        self, index: int, dataset: Any, state: RunState, mode: PrivacyMode, remote: bool
    ) -> None:
        """A client is `remote` if the server, and so the server's model, is in another process."""
        self._index, self._state, self._mode = index, state, mode
        self._settings, self._method = state.settings, state.settings.method
        self._data = LocalData(index, dataset, state.settings.privacy)
        self._protocol = Protocol(index, self._data, state, mode, remote)
        self._checkpoints = RoundCheckpoints(state.folder, f"client-{index}")
        self._alignment: Alignment | None = None
        self._memory: Memory = {}
        self._screen = Screen(state.max_grad_ratio)
        self._trained: _Trained | None = None
        self._ready: tuple[Tensor, _Trained, bool] | None = None
        """An upload that has not left, its round, and whether that is still to be paid for."""
        self._masker: privacy.Masker | None = None
        self._attempt, self._remote, self._aligns = 0, remote, False
        self._restarts = 0
        """The run's `restarts` when the memory was last emptied."""
        self._channels: int | None = None
        self._classes: int | None = None
        self._scratch: dict[str, Any] = {}

    def answer(self, request: str, arguments: dict[str, Any]) -> Any:
        """Replies, or raises PeerError if the request is not one that these settings foresee."""
        self._protocol.fitted = self._alignment is not None
        self._protocol.check(request, arguments)
        return getattr(self, f"_{request}")(**arguments)

    def model(self) -> nn.Module:
        model = self._state.model
        return model if self._alignment is None else nn.Sequential(self._alignment, model)

    def _blank_inputs(self) -> Any:
        """Zeros in the shape of a batch, for a lazy model. None if this client has no data."""
        return lazy.blank(self._data.fetch([0, 0], _CPU)[0]) if len(self._data) else None

    def _initialise(self, inputs: Any) -> None:
        lazy.initialise(self._state.model, inputs)
        self._state.read_model()

    def _hello(self) -> dict[str, Any]:
        """The public facts about this client, and the settings that it was given."""
        if (own_plan := self._state.own_plan) is None:
            require_initialised(self._state.model)
        assert own_plan is not None
        size, kind, classifies = len(self._data), None, False
        if size and isinstance(self._method, StatisticsMethod):
            inputs, targets = self._data.fetch([0], _CPU)
            kind = kind_of(inputs, self._state.model)
            self._channels = None if kind == "other" else inputs.shape[1]
            if self._state.label_aware is None and kind in self._method._input_kinds:
                classifies = labels.is_classification(self._state.model, inputs, targets)
        return {
            "size": size,
            "kind": kind,
            "channels": self._channels,
            "classifies": classifies,
            # As the model was built: a resume in this process may have set another plan.
            "run_config": {**self._state.run_config(), "trained parameters": own_plan.trained},
            "lr_schedule": list(self._settings.lr_schedule.items()) if self._remote else [],
        }

    def _start(
        self,
        run: str,
        sizes: list[int],
        global_state: dict[str, Any],
        restored: list[Any] | None,
        aligns: bool,
        label_aware: bool,
        spent: Charged | None,
    ) -> Charged | None:
        """Takes the server's model, and loads this client's last checkpoint up to that round."""
        state, self._aligns = self._state, aligns
        saved = self._checkpoints.resume(run=run, until=global_state["round"])
        if saved is None and global_state["round"] and state.folder and not state.networked:
            raise FileNotFoundError(f"client {self._index} has no checkpoint in {state.folder}")
        state.set_sizes(sizes)
        state.settle(label_aware)
        self._method = state.method
        self._mode.plan_statistics(aligns)
        if aligns and isinstance(self._method, StatisticsMethod) and len(self._data):
            self._classes = self._method.count_classes(state.model, *self._data.fetch([0], _CPU))
        if restored is not None and self._remote:
            restore_plan(state.model, Plan(*restored))
        state.load_state_dict(global_state)
        self._mode.start_client(self._index, self._checkpoints, saved is not None)
        if spent is not None and len(self._data):
            try:
                self._mode.recall_spent(self._index, spent)
            except (TypeError, ValueError) as error:
                raise self._protocol.refusal("start", error) from error
        if self._trained is not None:
            self._trained = self._trained._replace(attempt=0)  # The server counts anew.
        if saved is None:
            self._save()
        else:
            self._restore(saved)
        # A client that was away may have missed the statistics, or newer ones.
        stale = self._alignment is None or (state.networked and self._mode.repeats_statistics)
        if stale and state.statistics is not None and aligns:
            self._fit_alignment(state.statistics)
        return self._mode.report_spent(self._index)

    def _restore(self, saved: dict[str, Any]) -> None:
        self._memory, self._restarts = saved["memory"], saved.get("restarts", 0)
        if self._aligns and saved["alignment"] is not None:
            self._alignment = Alignment(len(saved["alignment"]["start"]))
            self._alignment.load_state_dict(saved["alignment"])
            self._alignment.to(self._state.trainer.device)

    def _join(
        self,
        attempt: int,
        roster: int,
        sizes: list[int],
        spent: Charged | None,
        training: bool,
        plan: list[Any],
        restarts: int,
    ) -> dict[str, Any]:
        """Says whether it can pay for the next sum, and makes a key. Nothing is charged yet."""
        self._attempt, self._state.roster, self._ready = attempt, roster, None
        if self._remote:
            self._state.set_sizes(sizes)
            self._state.follow_server(Plan(*plan), restarts)
            self._mode.check_plan(self._state.plan)
        if self._restarts != restarts:
            # The method's vectors are laid out for other parameters.
            self._memory, self._restarts = self._mode.statistics_in(self._memory), restarts
            self._screen = Screen(self._state.max_grad_ratio)
            self._save()
        self._mode.rehearse(self._index, self._data, self._rehearsal_batch)
        if not (training and self._kept()) and not self._mode.can_afford(self._index, training):
            return {"joins": False, "key": None}
        self._masker = privacy.Masker() if self._state.needs_keys(training) else None
        key = None if self._masker is None else self._masker.public_key
        self._protocol.allow_upload(training, key)
        published = key and self._state.masking_keys.published(key, self._state.occasion)
        return {"joins": True, "key": published}

    def _statistics(
        self, previous: Tensor | None, clients: list[int], keys: list[Any] | None
    ) -> dict[str, Any]:
        """This client's term of one pass's average. `previous` is the last pass's result."""
        assert isinstance(self._method, StatisticsMethod)
        if previous is None:
            self._scratch = {}
        with record_function("fastkl.client_statistics"):
            found = self._method.client_statistics(self._stats_context(previous))
        self._mode.check_statistics(found)
        self._save()
        if found is None:
            return self._reply(None)
        planned = self._mode.sum_of(clients, self._channels)
        upload = self._protected(found.flatten(), planned).view(found.shape)
        if self._state.sums_classes(previous) and upload.is_floating_point():
            upload = (upload * SCALE).round() / SCALE  # The bits that a masked sum would give.
        self._mode.charge(self._index, training=False)
        return self._reply(upload)

    def _fit(self, statistics: Tensor) -> Charged | None:
        self._state.statistics = statistics
        self._fit_alignment(statistics)
        if len(self._data):
            self._mode.check_fitted(self._memory)
        return self._mode.report_spent(self._index)

    def _fit_alignment(self, statistics: Tensor) -> None:
        assert isinstance(self._method, StatisticsMethod)
        if len(self._data):
            with record_function("fastkl.fit_alignment"):
                alignment = self._method.fit(self._stats_context(), statistics)
            self._scratch = {}
            self._alignment = alignment.to(self._state.trainer.device)
            self._save()

    def _prepare(
        self, mean_effective_steps: float, clients: list[int] | None, keys: list[Any] | None
    ) -> None:
        """Computes this client's term of the round's sum. Nothing leaves, so nothing is charged."""
        planned = self._mode.sum_of(clients)
        if kept := self._kept():
            assert kept.vector is not None
            vector, trained = kept.vector, kept._replace(attempt=self._attempt)
        else:
            self._trained = None
            context = self._round_context(mean_effective_steps)
            vector, memory, fault = self._local_round(context, planned)
            again = vector if self._mode.resends and self._state.networked else None
            trained = _Trained(self._situation(), self._attempt, memory, again, fault)
            if self._state.networked and self._settings.privacy is not None:
                # A charge that failed after the others had paid would cost them the round.
                self._checkpoints.require_room()
        self._ready = self._protected(vector, planned), trained, not kept

    def _train(self, **arguments: Any) -> dict[str, Any]:
        """Sends that term. It is charged last, when nothing else can fail."""
        if self._ready is None:
            self._prepare(**arguments)
        assert self._ready is not None
        (upload, trained, due), self._ready = self._ready, None
        if due:
            self._mode.charge(self._index, training=True)
        self._trained = trained
        # A fault depends on the data, so under privacy no ε would cover the news of it.
        told = {"fault": trained.fault} if trained.fault and self._settings.privacy is None else {}
        return self._reply(upload) | told

    def _commit(self, attempt: int, global_state: dict[str, Any]) -> None:
        """Takes the new global model, and keeps the memory of the attempt that led to it."""
        self._state.load_state_dict(global_state)
        trained, self._trained = self._trained, None
        if trained is not None and trained.attempt == attempt and trained.memory is not None:
            self._memory = trained.memory
            self._save()

    def _finish(
        self, attendance: dict[str, int] | None = None, epochs: float | None = None
    ) -> None:
        """A coordinator tells each site its own part of the record."""
        if attendance is not None:
            self._state.attendance, self._state.epochs = {self._index: attendance}, epochs

    def _situation(self) -> tuple[Any, ...]:
        state = self._state
        return state.round, state.roster, state.restarts, state.plan, state.sizes

    def _kept(self) -> _Trained | None:
        trained = self._trained
        same = trained and trained.vector is not None and trained.situation == self._situation()
        return trained if same else None

    def _local_round(
        self, context: RoundContext, planned: WeightedSum
    ) -> tuple[Tensor, Memory | None, str | None]:
        """Trains from the global model. Returns the vector to send, a new memory, and any fault."""
        trainer = self._state.trainer
        self._screen.begin_round(self._state.model)
        rng = self._state.schedule.rng(Draw.CLIENT_HOOKS, context.round, self._index)
        stream = torch_stream(rng, trainer.device)
        with record_function("fastkl.local_training"), stream, trainer.local_model():
            self._state.live_batchnorm = live_batchnorm(self._state.model)
            if isinstance(self._method, FedSGD):
                vector, loss = self._mode.sampled_gradient(
                    self._index, self._data, self._load_batch, planned
                )
                self._screen.zero_if_wild([vector])
            else:
                loss = self._take_steps(context, planned)
                with torch.no_grad():
                    vector = self._method.upload(context, trainer.weights().sub_(context.start))
            with torch.no_grad():
                buffers = trainer.buffer_changes() if self._mode.sends_loss_and_buffers else []
            trainer.warn_of_lost_state()
        length = self._method.upload_length(trainer.length)
        vector = contract.checked_vector(self._method, "upload", vector, length).to(context.start)
        self._state.check_method_unchanged()
        if self._mode.sends_loss_and_buffers:
            # The final 1 weighs the loss, and is lost with it if the vector is not finite.
            vector = torch.cat([vector, *buffers, vector.new_tensor([loss, 1])])
        elif self._state.tally is not None:
            vector = torch.cat([vector, self._mode.tallied()])
        memory = contract.copied("context.memory", context.memory, trainer.device)
        masked_among = len(planned.candidates) if self._settings.secure else None
        if fault := self._screen.end_round(vector, masked_among):
            message = f"client {self._index}'s update is {FAULTS[fault]}, and counts as zero"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return torch.zeros_like(vector), None, fault
        return vector, None if contract.same(memory, self._memory) else memory, None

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

    def _take_steps(self, context: RoundContext, planned: WeightedSum) -> float:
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
        batches = self._mode.gradients(self._index, self._data, self._load_batch, planned)
        for gradients, loss in batches:
            total += loss * self._screen.zero_if_wild(gradients)
            if correct is not None:
                with torch.no_grad():
                    returned = correct(gradients, trainer.params)
                contract.check_in_place(self._method, returned, gradients)
            trainer.step(gradients, context.lr, settings.momentum, settings.weight_decay)
        return float(total) / steps

    def _load_batch(self, indices: np.ndarray) -> tuple[Any, Any]:
        inputs, targets = self._data.fetch(indices, self._state.trainer.device)
        state = self._state
        if isinstance(self._method, StatisticsMethod) and state.statistics is not None:
            assert self._alignment is not None
            inputs = self._method.training_inputs(inputs, self._alignment, state.statistics)
        if state.live_batchnorm and not self._remote and state.skew.wants(self._index):
            state.skew.observe(self._index, inputs, targets)
        return inputs, targets

    def _rehearsal_batch(self, indices: np.ndarray) -> tuple[Any, Any]:
        """As training will have it, although the map of the inputs may not be fitted yet."""
        inputs, targets = self._data.fetch(indices, self._state.trainer.device)
        if self._aligns and not inputs.is_floating_point():
            inputs = inputs.float()
        return inputs, targets

    def _stats_context(self, previous: Tensor | None = None) -> StatsContext:
        context = self._mode.stats_context(self._index, self._data, self._memory)
        return replace(context, previous=previous, classes=self._classes, scratch=self._scratch)

    def _protected(self, vector: Tensor, planned: WeightedSum) -> Tensor:
        """Weighted, clipped and noised as the privacy mode has it, and then masked."""
        vector = self._mode.protect_upload(self._index, vector, planned)
        if self._masker is None or not self._protocol.keys:
            return vector
        return self._masker.mask(vector, self._protocol.keys)

    def _reply(self, upload: Tensor | None) -> dict[str, Any]:
        return {"upload": upload, "spent": self._mode.report_spent(self._index)}

    def _save(self) -> None:
        alignment = None if self._alignment is None else self._alignment.state_dict()
        content = {"memory": self._memory, "alignment": alignment, "restarts": self._restarts}
        self._checkpoints.save(self._state.round, content)
