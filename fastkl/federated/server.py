"""The server's side of a run: who takes part, the sums, and the global model."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from fastkl import privacy
from fastkl.comm.peer import PeerError, require_same_config
from fastkl.comm.server_channel import ServerChannel
from fastkl.federated import lazy
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.inputs import aligned_channels
from fastkl.federated.methods import contract
from fastkl.federated.methods.base import Memory, ServerContext
from fastkl.federated.methods.statistics import StatisticsMethod
from fastkl.federated.modes.base import PrivacyMode, WeightedSum
from fastkl.federated.plan import Plan, restore_plan, resumed_plan
from fastkl.federated.randomness import Draw, torch_stream
from fastkl.federated.server_optimizer import OptimizerFactory, ServerOptimizer
from fastkl.federated.state import RESERVED_KEYS, Round, RunState
from fastkl.reparametrisations import settle_spectral_norms

logger = logging.getLogger(__name__)

Keys = dict[int, str | None]
"""The clients that have joined a sum, each with its public key under secure aggregation."""


class Server:
    """Drives the run by calling the clients. `handle` replies for those in this process."""

    def __init__(
        self,
        state: RunState,
        mode: PrivacyMode,
        channel: ServerChannel,
        clients: int,
        handle: Callable[[int, str, dict[str, Any]], Any],
        optimizer: OptimizerFactory | None,
        default_method: bool,
    ) -> None:
        self._state, self._mode, self._channel, self._handle = state, mode, channel, handle
        self._settings, self._everyone = state.settings, range(clients)
        self._checkpoints = RoundCheckpoints(state.folder, "server")
        self._default_method = default_method
        if state.own_plan is None:
            self._initialise_lazy_model()
        self._optimizer = ServerOptimizer(state.trainer.params, state.trainer.dtype, optimizer)
        self._first_plan = state.plan
        """The one with which the run began, also before a resume."""
        self._memory: Memory = {}
        self._exhausted: set[int] = set()
        """The clients that have spent their privacy budgets."""
        self._absent: list[int] = []
        self._attempt = 0
        self._channels: int | None = None
        """Of the inputs, if the method maps them."""

    def start(self) -> None:
        """Checks that all parties agree, resumes if it can, and sends out the global model."""
        state, fewest = self._state, self._mode.fewest_clients
        hellos, config = dict(self._call("hello", self._everyone)), state.run_config()
        for client, hello in hellos.items():
            require_same_config("the server", config, f"client {client}", hello["run_config"])
        state.make_schedule([hello["size"] for hello in hellos.values()])
        if state.schedule.cohort_size < fewest:
            raise ValueError(
                f"secure aggregation needs {fewest} clients with data in a round, "
                f"but there would be {state.schedule.cohort_size}"
            )
        built, wanted = state.plan, self._resume()
        resumed = wanted is not None
        self._channels = aligned_channels(state, hellos, self._default_method)
        if self._channels is None:
            state.statistics = None
            self._mode.skip_statistics()
        restored = None
        if wanted is not None and (plan := resumed_plan(built, self._first_plan, wanted)) != built:
            restore_plan(state.model, plan)
            restored = list(plan)
        self._mode.start_server(self._checkpoints, resumed)
        if not resumed:
            self._save()
        for client, spent in self._call(
            "start",
            self._everyone,
            sizes=state.schedule.sizes,
            global_state=state.state_dict(),
            restored=restored,
            aligns=self._channels is not None,
        ):
            state.record_spent(client, spent)
        logger.info(
            "%s %s with %d clients after round %d of %d, in the privacy mode %s",
            type(self._settings.method).__name__,
            "resumes" if resumed else "starts",
            len(self._everyone),
            state.round,
            self._settings.rounds,
            type(self._mode).__name__,
        )

    def rounds(self) -> Iterator[Round]:
        """Runs the rounds that are left. One that loses a client is repeated without it."""
        state = self._state
        while state.round < self._settings.rounds:
            lost = len(self._channel.lost)
            try:
                self._run_round()
            except PeerError:
                if len(self._channel.lost) == lost:
                    raise
                gone = sorted(self._channel.lost)
                logger.info("round %d is repeated without clients %s", state.round + 1, gone)
                continue
            except privacy.BudgetSpent:
                message = f"the privacy budget is spent after {state.round} rounds, so the run ends"
                warnings.warn(message, stacklevel=3)
                break
            self.broadcast("commit", attempt=self._attempt, global_state=state.state_dict())
            self._save()
            logger.debug("round %d of %d is complete", state.round, self._settings.rounds)
            yield state.last_round()
        self.remember_plan()
        self.broadcast("finish", spent=state.spent)
        logger.info("the run has finished after %d rounds", state.round)

    def _follow_model(self) -> None:
        """Takes up the layers that were frozen or unfrozen, and the modes that were changed."""
        state, before = self._state, self._state.plan
        self._mode.check_plan(plan := state.read_plan())
        state.follow(plan)
        if state.plan.trained != before.trained:
            self._optimizer = self._optimizer.for_params(state.trainer.params, state.trainer.dtype)
            # The method's vectors are laid out for other parameters.
            self._memory, state.shared = {}, {}
            state.restarts += 1
        if state.plan != before:
            self._save()

    def remember_plan(self) -> None:
        """When the caller's loop ends: adds what its last pass froze to the last checkpoint."""
        state = self._state
        if state.folder is None:
            return
        try:
            self._mode.check_plan(plan := state.read_plan())
        except (ValueError, RuntimeError):
            return  # No round could follow that plan, so no resume should.
        if plan != state.plan and any(plan.trained):
            saved = self._checkpoints.load()
            if saved is not None and saved["state"]["round"] == state.round:
                self._checkpoints.save(state.round, {**saved, "next plan": list(plan)})

    def broadcast(self, request: str, **arguments: Any) -> dict[int, Any]:
        """Calls every client that is present. Losing one here costs no round."""
        replies = {}
        with contextlib.suppress(PeerError):
            for client, reply in self._call(request, self._present(), **arguments):
                replies[client] = reply
        return replies

    def _initialise_lazy_model(self) -> None:
        for client in self._everyone:
            if (inputs := dict(self._call("blank_inputs", [client]))[client]) is not None:
                break
        else:
            raise ValueError("no client has any samples")
        lazy.initialise(self._state.model, inputs)
        self._state.read_model()
        list(self._call("initialise", self._everyone, inputs=inputs))

    def _run_round(self) -> None:
        state, mode, schedule = self._state, self._mode, self._state.schedule
        self._check_ready()
        if self._absent != (absent := sorted(self._channel.lost | self._exhausted)):
            self._absent = absent
            state.roster += 1
        present = [client for client in schedule.members if client not in self._absent]
        method = self._settings.method
        if isinstance(method, StatisticsMethod) and self._channels is not None:  # noqa: SIM102
            if state.statistics is None or mode.repeats_statistics or method.resplit:
                self._gather_statistics(method, present, self._channels)
        charge = mode.charge_round()
        keys = self._join(mode.cohort(self._absent), training=True)
        if len(keys) < mode.fewest_clients and not mode.secret_cohort:
            # Some have spent their budgets. Others take their places, if any are left.
            return self._run_round()
        planned = mode.round_sum(list(keys), charge)
        steps = sum(
            schedule.sizes[client] * schedule.effective_steps(state.round, client)
            for client in planned.candidates
        ) / self._samples(planned.candidates)
        total = self._collect("train", planned, keys, mean_effective_steps=steps)
        assert total is not None
        with record_function("fastkl.server_update"):
            loss = self._apply(total, planned.divisor / self._samples(present))
        state.round += 1
        state.outcome = None if mode.secret_cohort else list(keys), loss
        state.skew.warn_if_skewed(state.live_batchnorm)

    def _check_ready(self) -> None:
        """Refuses a round that can't be completed, before anything is charged for it."""
        left = len(set(self._state.schedule.members) - self._channel.lost)
        if left < (fewest := self._mode.fewest_clients):
            raise PeerError(f"a round needs {fewest} of the clients, and there remain {left}")
        self._follow_model()

    def _gather_statistics(
        self, method: StatisticsMethod, present: list[int], channels: int
    ) -> None:
        state = self._state

        def average(previous: Tensor | None) -> Tensor | None:
            charge = self._mode.charge_statistics(channels)
            keys = self._join(present, training=False)
            planned = WeightedSum(list(keys), present, self._samples(keys), charge)
            return self._collect("statistics", planned, keys, previous=previous)

        found = method.aggregate_statistics(average(None), self._settings.privacy)
        for _ in range(1, method.passes(self._settings.privacy)):
            mean = average(found)
            assert mean is not None
            found = method.refine_statistics(found, mean, self._settings.privacy)
        state.statistics = found
        self._save()
        for client, spent in self._call("fit", self._present(), statistics=state.statistics):
            state.record_spent(client, spent)
        logger.debug("%d clients have fitted the maps of their inputs", len(present))

    def _join(self, cohort: Sequence[int], training: bool) -> Keys:
        """Starts an attempt at a sum. Returns the clients that can afford to take part."""
        state, keys = self._state, {}
        self._attempt += 1
        news = {
            "attempt": self._attempt,
            "roster": state.roster,
            "spent": state.spent.get("server"),
            "plan": list(state.plan),
            "restarts": state.restarts,
        }
        for client, reply in self._call("join", cohort, training=training, **news):
            state.record_spent(client, reply["spent"])
            if reply["joins"]:
                keys[client] = reply["key"]
            else:
                self._exhausted.add(client)
                logger.info("client %d has spent its privacy budget, and trains no more", client)
        able = set(state.schedule.members) - self._channel.lost - self._exhausted
        if len(able) < self._mode.fewest_clients:
            raise privacy.BudgetSpent
        return keys

    def _collect(
        self, request: str, planned: WeightedSum, keys: Keys, **arguments: Any
    ) -> Tensor | None:
        """Calls the clients, and adds up their replies one at a time."""
        arguments["keys"] = list(keys.values()) if self._settings.secure else None
        requests = {
            client: {"options": self._mode.upload_options(planned, client), **arguments}
            for client in planned.clients
        }
        replies = self._channel.call(request, requests, self._handle)
        uploads = (upload for _, upload in replies if upload is not None)
        total = _add_up(uploads, len(keys), self._settings.secure)
        with record_function("fastkl.aggregate"):
            return self._mode.protect_sum(planned, total)

    @torch.no_grad()
    def _apply(self, total: Tensor, cohort_share: float) -> float | None:
        """Updates the global model from the mean upload. Returns the loss, if that holds it."""
        trainer = self._state.trainer
        total = total.to(trainer.device, trainer.dtype)
        end = self._settings.method.upload_length(trainer.length)
        rng = self._state.schedule.rng(Draw.SERVER_UPDATE, self._state.round)
        with torch_stream(rng, trainer.device):
            self._optimizer.step(self._method_change(total[:end], cohort_share))
        trainer.forget_snapshot()
        exact = self._mode.sends_loss_and_buffers
        if exact:
            # Buffers are measurements, not weights, so no method or optimizer comes between.
            trainer.update_buffers(total[end:-2])
        settle_spectral_norms(self._state.model, always=not exact)
        return float(total[-2] / total[-1]) if exact else None

    def _method_change(self, mean: Tensor, cohort_share: float) -> Tensor:
        """Calls the method's `update_server_state`, and keeps the state that it leaves."""
        state, method, trainer = self._state, self._settings.method, self._state.trainer
        context = ServerContext(
            round=state.round,
            start=trainer.weights(),
            split=trainer.split,
            lr=self._settings.lr_in(state.round),
            cohort_share=cohort_share,
            roster=state.roster,
            memory=contract.copied("context.memory", self._memory, trainer.device),
            shared=contract.copied("context.shared", state.shared, trainer.device),
        )
        change = method.update_server_state(context, mean)
        change = contract.checked_vector(method, "update_server_state", change, trainer.length)
        source = f"{type(method).__name__}.update_server_state"
        if not change.isfinite().all():
            raise FloatingPointError(f"{source} returned a change that is not finite")
        if reserved := [key for key in RESERVED_KEYS if key in context.shared]:
            raise ValueError(f"{source} put {reserved} in context.shared: those keys are reserved")
        state.check_method_unchanged()
        self._memory = contract.copied("context.memory", context.memory, trainer.device)
        state.shared = contract.copied("context.shared", context.shared, trainer.device)
        return change.to(mean).contiguous()

    def _samples(self, clients: Iterable[int]) -> int:
        return sum(self._state.schedule.sizes[client] for client in clients)

    def _present(self) -> list[int]:
        return [client for client in self._everyone if client not in self._channel.lost]

    def _call(self, request: str, clients: Iterable[int], **arguments: Any) -> Iterator[Any]:
        return self._channel.call(request, dict.fromkeys(clients, arguments), self._handle)

    def _resume_config(self) -> dict[str, Any]:
        """What a resumed run must share with the saved one, apart from the server's optimizer."""
        config = {**self._state.run_config(), "clients' sizes": list(self._state.schedule.sizes)}
        if not self._mode.calibrated_to_rounds:
            del config["rounds"]
        return config

    def _save(self) -> None:
        content = {
            "terms": {**self._resume_config(), **self._optimizer.run_config()},
            "absent": self._absent,
            "plans": {"first": list(self._first_plan), "last": list(self._state.plan)},
            "state": self._state.state_dict(),
            "memory": self._memory,
            "server_optimizer": self._optimizer.state_dict(),
        }
        self._checkpoints.save(self._state.round, content)

    def _resume(self) -> Plan | None:
        """Returns the plan with which the saved run was to go on, or None if there is no run."""
        saved = self._checkpoints.load()
        if saved is None:
            return None
        state, origin = self._state, f"the run in {self._state.folder}"
        terms, config = saved["terms"], self._resume_config()
        # What is trained may change, and the server's optimizer is compared once it follows that.
        fixed = [name for name in config if name != "trained parameters"]
        require_same_config(
            "this run", {n: config[n] for n in fixed}, origin, {n: terms.get(n) for n in fixed}
        )
        if len(terms["trained parameters"]) != len(state.plan.trained):
            raise ValueError(
                f"this run and {origin} have different models: their tied weights differ"
            )
        # Earlier releases saved no plans, since they trained by one, and in training mode.
        only = state.plan._replace(trained=terms["trained parameters"])
        plans = saved.get("plans", {"first": only, "last": only})
        self._first_plan = Plan(*plans["first"])
        state.follow(Plan(*plans["last"]))
        self._optimizer = self._optimizer.for_params(state.trainer.params, state.trainer.dtype)
        optimizer_config, saved_config = self._optimizer.comparable(terms)
        config = {**self._resume_config(), **optimizer_config}
        require_same_config("this run", config, origin, saved_config)
        self._state.load_state_dict(saved["state"])
        # Release 0.1.0 saved neither a memory nor an optimizer for the server.
        self._absent, self._memory = saved["absent"], saved.get("memory", {})
        self._optimizer.load_state_dict(saved.get("server_optimizer"))
        return Plan(*saved.get("next plan", plans["last"]))


def _add_up(uploads: Iterator[Tensor], count: int, masked: bool) -> Tensor | None:
    """The sum of `count` uploads, or None if there are none."""
    first = next(uploads, None)
    if first is None:
        return None

    def vectors() -> Iterator[Tensor]:
        # The range is open while the consumer adds a vector, and not while a client trains.
        for upload in itertools.chain([first], uploads):
            with record_function("fastkl.aggregate"):
                yield upload.flatten().to(first.device)

    if masked:
        return privacy.unmask(vectors(), count).view(first.shape)
    return privacy.weighted_sum(vectors(), [1.0] * count).view(first.shape)
