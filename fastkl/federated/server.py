"""The server's side of a run: who takes part, the sums, and the global model."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.profiler import record_function

from fastkl import privacy
from fastkl.comm.peer import PeerError, require_same_config
from fastkl.comm.server_channel import Answer, ServerChannel
from fastkl.federated import lazy
from fastkl.federated.attempts import begin_attempt
from fastkl.federated.attendance import COUNTED, Attendance
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.inputs import aligned_channels
from fastkl.federated.methods.statistics import StatisticsMethod
from fastkl.federated.modes.base import PrivacyMode
from fastkl.federated.plan import Plan, restore_plan, resumed_plan
from fastkl.federated.server_optimizer import OptimizerFactory
from fastkl.federated.server_update import ServerUpdate
from fastkl.federated.settings import described
from fastkl.federated.state import Round, RunState

logger = logging.getLogger(__name__)

WITHOUT_MASKS = ". With secure set to false, the server would read each update"

Keys = dict[int, Any]
"""The clients that have joined a sum, each with its public key under secure aggregation."""


class Server:
    """Drives the run by calling the clients. `handle` replies for those in this process."""

    _title = "the server"
    _not_compared: tuple[str, ...] = ("autocast",)  # It follows the hardware.
    """The settings in which a client may differ."""

    def __init__(
        self,
        state: RunState,
        mode: PrivacyMode,
        channel: ServerChannel,
        clients: int,
        handle: Answer,
        optimizer: OptimizerFactory | None,
        default_method: bool,
    ) -> None:
        self._state, self._mode, self._channel, self._handle = state, mode, channel, handle
        self._settings, self._everyone = state.settings, range(clients)
        self._checkpoints = RoundCheckpoints(state.folder, "server")
        self._default_method = default_method
        self._prepares = self._settings.privacy is not None and len(channel.local_clients) < 2
        """Whether nobody pays for an upload until all have theirs ready, so that a client that
        can't train costs nothing. Clients that share a process would have to hold them all."""
        if state.own_plan is None:
            self._initialise_lazy_model()
        self._update = ServerUpdate(state, mode, optimizer)
        self._first_plan = state.plan
        """The one with which the run began, also before a resume."""
        self._exhausted: set[int] = set()
        """The clients that have spent their privacy budgets."""
        self._absent: list[int] = []
        self._attendance = Attendance(clients)
        self._faults: dict[int, str] = {}
        """Of the last sum's uploads that count as zero, as far as their clients have said."""
        self._attempt = 0
        self._spent_out = False
        """Whether the run has ended for want of budget."""
        self._channels: int | None = None
        """Of the inputs, if the method maps them."""

    def start(self) -> None:
        """Checks that all parties agree, resumes if it can, and sends out the global model."""
        state, built = self._state, self._state.plan
        self._config = state.run_config()
        saved = self._checkpoints.resume()
        wanted = None if saved is None else self._resume(saved)
        hellos = self._first_hellos([] if saved is None else saved["terms"]["clients' sizes"])
        with self._ending_for_all():
            self._channels = aligned_channels(state, hellos, self._default_method)
        classified = all(hello["classifies"] for hello in hellos.values() if hello["size"])
        state.settle(classified and self._channels is not None)
        self._mode.plan_statistics(self._channels is not None)
        if self._channels is None:
            state.statistics = None
        restored = None
        if wanted is not None and (plan := resumed_plan(built, self._first_plan, wanted)) != built:
            restore_plan(state.model, plan)
            restored = plan
        self._mode.start_server(self._checkpoints, saved is not None)
        if saved is None or list(state.sizes) != saved["terms"]["clients' sizes"]:
            self._save()
        self._publish_attendance()
        self._start_clients(hellos, restored)
        logger.info(
            "%s %s with %d clients after round %d of %d, in the privacy mode %s",
            type(self._settings.method).__name__,
            "starts" if saved is None else "resumes",
            len(self._everyone),
            state.round,
            self._settings.rounds,
            type(self._mode).__name__,
        )

    def rounds(self) -> Iterator[Round]:
        """Runs the rounds that are left. One that can't do without a lost client is repeated."""
        state = self._state
        while not self._is_over():
            self._prepare_round()
            lost = len(self._channel.lost)
            try:
                if not self._run_round():
                    continue
            except PeerError:
                if len(self._channel.lost) == lost:
                    raise
                gone = sorted(self._channel.lost)
                logger.info("round %d is repeated without clients %s", state.round + 1, gone)
                continue
            except privacy.BudgetSpent:
                message = f"the privacy budget is spent after {state.round} rounds, so the run ends"
                warnings.warn(message, stacklevel=3)
                self._spent_out = True
                self._save()
                break
            self._broadcast("commit", attempt=self._attempt, global_state=self._committed())
            # A client that missed the commit has not kept its memory of the round.
            self._note_absent()
            self._save()
            logger.debug("round %d of %d is complete", state.round, self._settings.rounds)
            yield state.last_round()
        self.remember_plan()
        self._finish()
        logger.info("the run has finished after %d rounds", state.round)

    def evaluate(self) -> dict[int, Any]:
        return self._broadcast("evaluate")

    def _ending_for_all(self) -> contextlib.AbstractContextManager[None]:
        """Marks the checks whose failure no restart of the server would mend."""
        return contextlib.nullcontext()

    def _first_hellos(self, saved_sizes: list[int]) -> dict[int, Any]:
        """Greets the clients with which the run starts or resumes, and takes their sizes."""
        state, fewest = self._state, self._mode.fewest_clients
        hellos = dict(self._call("hello", self._everyone))
        for client, hello in hellos.items():
            self._require_agreement(f"client {client}", hello)
        sizes = [hello["size"] for hello in hellos.values()]
        if saved_sizes:
            own, saved = ({"clients' sizes": list(each)} for each in (sizes, saved_sizes))
            require_same_config("this run", own, f"the run in {state.folder}", saved)
        state.set_sizes(sizes)
        if state.schedule.cohort_size < fewest:
            raise ValueError(
                f"secure aggregation needs {fewest} clients with data in a round, "
                f"but there would be {state.schedule.cohort_size}{WITHOUT_MASKS}"
            )
        return hellos

    def _require_agreement(self, party: str, hello: dict[str, Any]) -> None:
        own, theirs = (
            {name: value for name, value in config.items() if name not in self._not_compared}
            for config in (self._config, hello["run_config"])
        )
        require_same_config(self._title, own, party, theirs)
        if difference := self._settings.lr_difference(hello["lr_schedule"]):
            raise ValueError(f"{self._title} and {party} disagree on {difference}")

    def _start_clients(self, clients: Iterable[int], restored: Plan | None) -> None:
        state = self._state
        common = {
            "run": self._checkpoints.run,
            "sizes": state.sizes,
            "global_state": state.state_dict(),
            "restored": None if restored is None else list(restored),
            "aligns": self._channels is not None,
            "label_aware": state.label_aware,
        }
        # Release 0.1.0 kept one ledger at client level, at the server.
        requests = {
            client: {**common, "spent": state.spent.get(str(client), state.spent.get("server"))}
            for client in clients
        }
        for client, spent in self._call_each("start", requests):
            state.record_spent(client, spent)

    def _committed(self) -> dict[str, Any]:
        return self._state.state_dict()

    def _is_over(self) -> bool:
        return self._spent_out or self._state.round >= self._settings.rounds

    def _prepare_round(self) -> None:
        """Refuses a round that can't be completed, before anything is charged for it."""
        if not self._has_enough():
            fewest, left = self._mode.fewest_clients, len(self._members_present())
            raise PeerError(f"a round needs {fewest} of the clients, and there remain {left}")

    def _has_enough(self) -> bool:
        return len(self._members_present()) >= self._mode.fewest_clients

    def _finish(self) -> None:
        self._broadcast("finish")

    def _follow_model(self) -> None:
        """Takes up the layers that were frozen or unfrozen, and the modes that were changed."""
        state, before = self._state, self._state.plan
        self._mode.check_plan(plan := state.read_plan())
        state.follow(plan)
        if state.plan.trained != before.trained:
            self._update.follow_trainer()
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

    def _broadcast(
        self, request: str, clients: list[int] | None = None, **arguments: Any
    ) -> dict[int, Any]:
        """Calls these clients, or all that are present. Losing one here costs no round."""
        replies, called = {}, self._present() if clients is None else clients
        with contextlib.suppress(PeerError):
            for client, reply in self._call(request, called, **arguments):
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

    def _run_round(self) -> bool:
        """Returns False if it must begin again, with other clients in place of exhausted ones."""
        state, mode, method = self._state, self._mode, self._settings.method
        self._checkpoints.claim()
        begin_attempt(state)
        self._follow_model()
        self._note_absent()
        present = [client for client in state.schedule.members if client not in self._absent]
        due = state.statistics is None or mode.repeats_statistics
        aligns = isinstance(method, StatisticsMethod) and self._channels is not None
        if aligns and due and not self._gather_statistics(present):
            return False
        keys = self._join(mode.cohort(self._absent), training=True)
        if len(keys) < mode.fewest_clients and not mode.secret_cohort:
            return False
        counted = state.schedule.members if mode.secret_cohort else list(keys)
        steps = sum(
            state.sizes[client] * state.schedule.effective_steps(state.round, client)
            for client in counted
        ) / self._samples(counted)
        total, clients = self._collect("train", keys, mean_effective_steps=steps)
        assert total is not None
        share = self._settings.participation
        if clients is not None:
            share = self._samples(clients) / self._samples(present)
        with record_function("fastkl.server_update"):
            loss = self._update.apply(total, share)
        state.round += 1
        state.outcome = clients, loss
        if clients is not None:
            self._attendance.add(self._outcomes(clients))
            self._publish_attendance()
        state.skew.warn_if_skewed(state.live_batchnorm)
        return True

    def _outcomes(self, summed: list[int]) -> dict[int, str]:
        """What became of each client in the round that has just ended. A later reason wins."""
        return {
            **dict.fromkeys(self._everyone, "not_called"),
            **dict.fromkeys(self._channel.lost, "absent"),
            **dict.fromkeys(self._late() & self._channel.lost, "late"),
            **dict.fromkeys(self._exhausted, "out_of_budget"),
            **{client: self._faults.get(client, COUNTED) for client in summed},
        }

    def _late(self) -> set[int]:
        """The clients that are known to have been dropped for slowness since the last round."""
        return set()

    def _publish_attendance(self) -> None:
        if not self._mode.secret_cohort:
            self._state.attendance = {k: self._attendance.of(k) for k in self._everyone}
            self._state.epochs = self._attendance.epochs(self._state)

    def _note_absent(self) -> None:
        if self._absent != (absent := sorted(self._channel.lost | self._exhausted)):
            self._absent = absent
            self._state.roster += 1

    def _gather_statistics(self, present: list[int]) -> bool:
        state, method, found = self._state, self._state.method, None
        assert isinstance(method, StatisticsMethod)
        # A client that is alone has the pooled mix of classes, and no masks could hide it.
        alone = state.label_aware and len(present) < 2
        for _ in range(1 if alone else method.passes(self._settings.privacy)):
            keys = self._join(present, training=False)
            if len(keys) < self._mode.fewest_clients:
                return False
            mean, _clients = self._collect("statistics", keys, previous=found)
            if found is None:
                found = method.aggregate_statistics(mean, self._settings.privacy)
            else:
                assert mean is not None
                found = method.refine_statistics(found, mean, self._settings.privacy)
        state.statistics = found
        self._save()
        for client, spent in self._call("fit", self._present(), statistics=state.statistics):
            state.record_spent(client, spent)
        logger.debug("%d clients have fitted the maps of their inputs", len(present))
        return True

    def _join(self, cohort: Sequence[int], training: bool) -> Keys:
        """Starts an attempt at a sum. Returns the clients that can afford to take part."""
        state, keys = self._state, {}
        self._mode.check_budget(training)
        self._attempt += 1
        news = {
            "attempt": self._attempt,
            "roster": state.roster,
            "sizes": state.sizes,
            "spent": state.spent.get("server"),
            "plan": list(state.plan),
            "restarts": state.restarts,
        }
        for client, reply in self._call("join", cohort, training=training, **news):
            if reply["joins"]:
                keys[client] = reply["key"]
            else:
                self._exhausted.add(client)
                logger.info("client %d has spent its privacy budget, and trains no more", client)
        able = set(self._members_present()) - self._exhausted
        if len(able) < self._mode.fewest_clients and self._has_enough():
            raise privacy.BudgetSpent
        return keys

    def _collect(
        self, request: str, keys: Keys, **arguments: Any
    ) -> tuple[Tensor | None, list[int] | None]:
        """Adds up the uploads one at a time. Returns their mean, and whose it is unless secret."""
        mode, secure, training = self._mode, self._settings.secure, request == "train"
        if not training:
            secure = self._state.masks_statistics(arguments["previous"], len(keys))
        channels = None if training else self._channels
        called = None if training and mode.secret_cohort else list(keys)
        arguments |= {"clients": called, "keys": list(keys.values()) if secure else None}
        heard: list[int] = []
        self._faults = {}
        if training and self._prepares:
            list(self._call("prepare", keys, **arguments))
            arguments = {}

        def uploads() -> Iterator[Tensor]:
            try:
                for client, reply in self._call(request, keys, **arguments):
                    self._state.record_spent(client, reply["spent"])
                    heard.append(client)
                    if training and (fault := reply.get("fault")):
                        self._faults[client] = fault
                    if reply["upload"] is not None:
                        yield reply["upload"]
            except PeerError:
                # The others' uploads are paid for, and without masks they still add up.
                if secure or not training or not heard or not self._has_enough():
                    raise

        total = _add_up(uploads(), len(keys), secure)
        planned = mode.sum_of(called, channels)
        if called is not None and heard != called:
            divisor, planned, called = planned.divisor, mode.sum_of(heard), heard
            assert total is not None
            total *= divisor / planned.divisor
        with record_function("fastkl.aggregate"):
            return mode.protect_sum(planned, total), called

    def _samples(self, clients: Iterable[int]) -> int:
        return sum(self._state.schedule.sizes[client] for client in clients)

    def _present(self) -> list[int]:
        return [client for client in self._everyone if client not in self._channel.lost]

    def _members_present(self) -> list[int]:
        return [k for k in self._state.schedule.members if k not in self._channel.lost]

    def _call(self, request: str, clients: Iterable[int], /, **arguments: Any) -> Iterator[Any]:
        return self._call_each(request, dict.fromkeys(clients, arguments))

    def _call_each(self, request: str, arguments: dict[int, dict[str, Any]]) -> Iterator[Any]:
        return self._channel.call(request, arguments, self._handle)

    def _resume_config(self) -> dict[str, Any]:
        """What a resumed run must share with the saved one, besides the sizes and the optimizer."""
        config = self._state.run_config() | {"method": described(self._state.method)}
        del config["autocast"]
        if not self._mode.calibrated_to_rounds:
            del config["rounds"]
        return config

    def _save(self) -> None:
        state = self._state
        if state.folder is None:
            return
        sizes = {"clients' sizes": list(state.sizes)}
        content = {
            "terms": {**self._resume_config(), **sizes, **self._update.optimizer.run_config()},
            "lr schedule": [self._settings.rounds, list(self._settings.lr_schedule.items())],
            "absent": self._absent,
            "attendance": self._attendance.state_dict(),
            "spent out": self._spent_out,
            "plans": {"first": list(self._first_plan), "last": list(state.plan)},
            "state": {**state.state_dict(), "spent": state.spent},
            "memory": self._update.memory,
            "server_optimizer": self._update.optimizer.state_dict(),
        }
        self._checkpoints.save(state.round, content)

    def _resume(self, saved: dict[str, Any]) -> Plan:
        """Returns the plan with which the saved run was to go on."""
        state, origin = self._state, f"the run in {self._state.folder}"
        others = "clients' sizes", "autocast"  # Earlier releases saved the second.
        terms = {name: value for name, value in saved["terms"].items() if name not in others}
        state.settle(terms["method"].get("FedAlign", {}).get("label_aware", False))
        config = self._resume_config()
        terms.setdefault("class_weights", config["class_weights"])  # Earlier releases had none.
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
        self._update.follow_trainer()
        optimizer_config, saved_config = self._update.optimizer.comparable(terms)
        config = {**self._resume_config(), **optimizer_config}
        require_same_config("this run", config, origin, saved_config)
        rounds, schedule = saved.get("lr schedule", (None, []))
        if difference := self._settings.lr_difference(schedule):
            message = f"this run and {origin} disagree on {difference}"
            if rounds == self._settings.rounds:
                raise ValueError(message)
            # A schedule that decays over the run is stretched when the run is made longer.
            warnings.warn(f"{message}. The new schedule holds from here on", stacklevel=4)
        state.load_state_dict(saved["state"])
        state.spent = dict(saved["state"]["spent"])
        self._attendance.load_state_dict(saved.get("attendance"), state.round)
        # Without a budget for the whole run, more rounds bring more releases.
        self._spent_out = saved.get("spent out", False) and rounds == self._settings.rounds
        # Release 0.1.0 saved neither a memory nor an optimizer for the server.
        self._absent, self._update.memory = saved["absent"], saved.get("memory", {})
        self._update.optimizer.load_state_dict(saved.get("server_optimizer"))
        return Plan(*saved.get("next plan", plans["last"]))


def _add_up(uploads: Iterator[Tensor], count: int, masked: bool) -> Tensor | None:
    """The sum of the uploads, or None if there are none. Masks cancel only among all `count`."""
    first = next(uploads, None)
    if first is None:
        return None
    shape, device = first.shape, first.device
    uploads = itertools.chain([first], uploads)
    del first

    def vectors() -> Iterator[Tensor]:
        # The range is open while the consumer adds a vector, and not while a client trains.
        for upload in uploads:
            with record_function("fastkl.aggregate"):
                yield upload.flatten().to(device)

    if masked:
        return privacy.unmask(vectors(), count).view(shape)
    each = vectors()
    total = next(each).clone()
    for vector in each:
        total += vector
    return total.view(shape)
