"""Which requests a client accepts from the server, in which order, and with which values.

A client believes nothing that its own settings can tell it. What passes here can still be a lie
about the model or the other clients, and the privacy modes are sound against those.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastkl import checks
from fastkl.comm import PeerError
from fastkl.federated.attendance import OUTCOMES
from fastkl.federated.local_data import LocalData
from fastkl.federated.methods.statistics import StatisticsMethod
from fastkl.federated.modes import PrivacyMode
from fastkl.federated.plan import Plan
from fastkl.federated.protection import Balanced
from fastkl.federated.state import RunState

_OPENING = frozenset({"blank_inputs", "initialise", "hello"})
_BETWEEN_SUMS = frozenset({"join", "fit", "commit", "finish"})
_AFTER = {
    "blank_inputs": _OPENING - {"blank_inputs"},
    "initialise": frozenset({"hello"}),
    "hello": frozenset({"start"}),
    "prepare": _BETWEEN_SUMS | {"train"},
    "finish": frozenset(),
}


class Protocol:
    """One client's place in the conversation. A method `_<request>` checks each request."""

    def __init__(
        self, client: int, data: LocalData, state: RunState, mode: PrivacyMode, remote: bool
    ) -> None:
        self._client, self._data, self._state, self._mode = client, data, state, mode
        self._settings, self._remote = state.settings, remote
        self._expected = _OPENING
        self._attempt = 0
        self._aligns: bool | None = None
        self._key: bytes | None = None
        self.keys: list[bytes] = []
        """The masking keys of the last sum that passed."""
        self.fitted = False
        """Whether the client has the map of its inputs."""

    def check(self, request: Any, arguments: Any) -> None:
        """Raises PeerError, before anything is computed, unless the client may answer."""
        # Over a network either end may restart, and the two then greet each other again.
        expected = self._expected | {"hello"} if self._state.networked else self._expected
        try:
            if request not in list(expected):
                raise ValueError(f"it expects {' or '.join(sorted(expected)) or 'nothing more'}")
            getattr(self, f"_{request}")(**arguments)
        except (TypeError, ValueError, KeyError) as error:
            raise self.refusal(request, error) from error
        self._expected = _AFTER.get(request, _BETWEEN_SUMS)

    def refusal(self, request: Any, cause: Exception) -> PeerError:
        return PeerError(f"client {self._client} refuses the request {request!r:.40}: {cause}")

    def allow_upload(self, training: bool, key: bytes | None) -> None:
        """The client has joined a sum, to which it will give one upload."""
        self._expected = _BETWEEN_SUMS | ({"prepare", "train"} if training else {"statistics"})
        self._key = key

    def _blank_inputs(self) -> None:
        pass

    def _initialise(self, inputs: Any) -> None:
        pass

    def _hello(self) -> None:
        pass

    def _start(
        self,
        run: Any,
        sizes: Any,
        global_state: Any,
        restored: Any,
        aligns: Any,
        label_aware: Any,
        spent: Any,
    ) -> None:
        self._check_sizes(sizes)
        self._check_state(global_state)
        if restored is not None:
            self._check_plan(restored)
        if aligns and not isinstance(self._settings.method, StatisticsMethod):
            raise ValueError("the method gathers no statistics")
        if not isinstance(aligns, bool) or self._aligns not in (None, aligns):
            raise ValueError("it changes whether the inputs are aligned")
        if not isinstance(label_aware, bool) or self._state.label_aware not in (None, label_aware):
            raise ValueError("it changes whether the alignment is label-aware")
        self._aligns, self._attempt = aligns, 0

    def _join(
        self,
        attempt: Any,
        roster: Any,
        sizes: Any,
        spent: Any,
        training: Any,
        plan: Any,
        restarts: Any,
    ) -> None:
        checks.integer("the attempt", attempt, self._attempt + 1)
        checks.integer("the roster", roster, 0)
        checks.integer("the count of restarts", restarts, 0)
        if self._remote:
            self._check_sizes(sizes)
            self._check_plan(plan)
            self._state.hear_of_server(spent)
        if self._state.round >= self._settings.rounds:
            raise ValueError(f"all {self._settings.rounds} rounds are done")
        if not len(self._data):
            raise ValueError("it has no data")
        if not isinstance(training, bool):
            raise TypeError("a sum is either of training or of statistics")
        if not training:
            self._check_statistics_due()
        elif self._aligns and not self.fitted:
            raise ValueError("it has not been given the statistics")
        self._attempt = attempt

    def _statistics(self, previous: Any, clients: Any, keys: Any) -> None:
        if previous is not None:
            _check_finite("the last pass's statistics", previous)
        self._check_sum(clients, keys, self._state.masks_statistics(previous, len(clients)))

    def _fit(self, statistics: Any) -> None:
        self._check_statistics_due()
        _check_finite("the statistics", statistics)

    def _prepare(self, mean_effective_steps: Any, clients: Any, keys: Any) -> None:
        checks.positive("the mean number of steps", mean_effective_steps)
        if not self._mode.secret_cohort:
            self._check_sum(clients, keys, self._settings.secure)
        elif (clients, keys) != (None, None):
            raise ValueError("it names the clients of a secret cohort")

    def _train(self, **arguments: Any) -> None:
        if "prepare" in self._expected:
            self._prepare(**arguments)
        elif arguments:
            raise ValueError("it describes a sum that has been prepared already")

    def _commit(self, attempt: Any, global_state: Any) -> None:
        checks.integer("the attempt", attempt, self._attempt)
        self._check_state(global_state)
        if self._remote:
            round, due = global_state["round"], self._state.round + 1
            if round != due or round > self._settings.rounds:
                raise ValueError(f"it ends round {round}, when {due - 1} are done")

    def _finish(self, attendance: Any = None, epochs: Any = None) -> None:
        if epochs is not None:
            checks.non_negative("the number of epochs", epochs)
        if attendance is not None:
            if not isinstance(attendance, dict) or not attendance.keys() <= OUTCOMES:
                raise ValueError("its record of this client is malformed")
            counts = [checks.integer("a number of rounds", n, 0) for n in attendance.values()]
            if sum(counts) != self._state.round:
                raise ValueError(f"its record is not of the {self._state.round} rounds done")

    def _check_statistics_due(self) -> None:
        if not self._aligns:
            raise ValueError("this run gathers no statistics")
        if self.fitted and self._state.round and not self._mode.repeats_statistics:
            raise ValueError("statistics are gathered only before the first round")

    def _check_sum(self, clients: Any, keys: Any, masked: bool) -> None:
        if self._remote:
            members = set(self._state.schedule.members)
            named = {checks.integer("a client", client, 0) for client in clients}
            if len(named) != len(clients) or self._client not in named or not named <= members:
                raise ValueError("a sum must be of distinct clients with data, and of this one")
        if len(clients) < (fewest := self._mode.fewest_clients):
            raise ValueError(f"a sum needs {fewest} clients, and this one has {len(clients)}")
        if not masked:
            if keys is not None:
                raise ValueError("it has keys, but the run is not secure")
            self.keys = []
            return
        self.keys = self._state.masking_keys.for_sum(clients, keys, self._state.occasion)
        if self.keys[clients.index(self._client)] != self._key:
            raise ValueError("it lacks this client's key")

    def _check_sizes(self, sizes: Any) -> None:
        """A size of 0 may stand for a client that has not arrived yet."""
        if not self._remote:
            return
        sizes, known = checks.sample_counts(sizes, len(sizes)), self._state.sizes
        if sizes[self._client : self._client + 1] != (len(self._data),):
            raise ValueError(f"it does not give this client's size as {len(self._data)}")
        if self._state.networked:
            pairs = zip(known, sizes, strict=False)
            same = len(sizes) >= len(known) and all(old in (0, new) for old, new in pairs)
        else:
            same = known in ((), sizes)
        if not same:
            raise ValueError("it changes the clients' sizes")

    def _check_plan(self, plan: Any) -> None:
        plan, own = Plan(*plan), self._state.plan
        if any(not isinstance(flag, bool) for part in plan for flag in part):
            raise TypeError("a plan holds only booleans")
        # A wrong number of submodules has a message of its own, where the plan is applied.
        if len(plan.trained) != len(own.trained) or not any(plan.trained):
            raise ValueError("its plan trains other parameters than this model has")

    def _check_state(self, state: Any) -> None:
        if not self._remote:
            return
        checks.integer("the round", state["round"], 0)
        checks.integer("the roster", state["shared"]["roster"], 0)
        checks.integer("the count of restarts", state["restarts"], 0)
        _clients, _loss = state["outcome"]
        if "conclusion" in state["shared"]:
            _check_finite("the statistics", state["shared"]["conclusion"])
        if (tally := state.get("tally")) is not None:
            asked = self._settings.class_weights
            if not isinstance(asked, Balanced) or len(tally) != asked.classes + 1:
                raise ValueError("it counts other classes than this run does")
            _check_finite("the classes' counts", torch.tensor(tally))
            checks.non_negative("their precision", tally[-1])
        own, theirs = self._state.model.state_dict(), dict(state["model"])
        if [*map(_shape, own.values())] != [*map(_shape, theirs.values())]:
            raise ValueError("it holds another model")
        self._state.hear_of_server(state["spent"].get("server") if state["spent"] else None)


def _shape(value: Any) -> Any:
    return value.shape if isinstance(value, Tensor) else None


def _check_finite(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or not math.isfinite(float(value.abs().sum())):
        raise ValueError(f"{name} must be a tensor of finite numbers")
