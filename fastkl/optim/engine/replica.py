"""All that an optimizer does because its network's members can change."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from fastkl.comm import Peer
from fastkl.comm.elastic import ElasticPeer
from fastkl.ops import PreparedStep
from fastkl.optim.engine.checkpoint import Owner
from fastkl.optim.engine.flat_state import FlatState
from fastkl.optim.engine.relay import Relay
from fastkl.optim.engine.rounds import Progress, ResumeState, Rounds

_OWN_GRADIENTS = "unsent", "bank"
"""State that holds a site's gradients until its round ends. A copy would count them twice."""
_STAYS_BEHIND = (
    "its scheduler would stay behind: give that to Checkpoints, or call "
    "peer.catch_up(scheduler=scheduler)"
)


class Replicated(Protocol):
    """What a replica uses of its optimizer. Most of it is what a checkpoint uses."""

    param_groups: list[dict[str, Any]]
    state: Any
    _flat_state: FlatState | None
    _rounds: Rounds | None
    _grad_weight: float

    @property
    def steps(self) -> int: ...
    @property
    def bytes_sent(self) -> int: ...
    def _stepped(self) -> Any: ...
    def _checkpoint_owner(self) -> Owner: ...
    def _use(self, state: FlatState) -> None: ...
    def _begin(self, state: ResumeState) -> None: ...
    def _take_place(self, peer: Peer) -> None: ...
    def _current_step(self) -> PreparedStep: ...
    def _step_in_network(self, prepared: PreparedStep) -> None: ...


def replica_of(optimizer: Replicated, peer: Peer | None) -> "OptimizerReplica | None":
    """None if the members are fixed."""
    if not isinstance(peer, ElasticPeer):
        return None
    peer.replica = replica = OptimizerReplica(optimizer, peer)
    return replica


class OptimizerReplica:
    """A `Replica`, which also takes the optimizer's steps."""

    def __init__(self, optimizer: Replicated, peer: ElasticPeer) -> None:
        self._optimizer, self._peer = optimizer, peer

    def step(self) -> None:
        optimizer, peer = self._optimizer, self._peer
        assert optimizer._rounds is not None
        optimizer._rounds.require_ready()
        while True:
            peer.start_step()
            optimizer._step_in_network(optimizer._current_step())
            if peer.should_commit():
                return

    @property
    def steps(self) -> int:
        return self._optimizer.steps

    @property
    def relays(self) -> bool:
        return isinstance(self._optimizer._rounds, Relay)

    @property
    def overflows(self) -> bool:
        return bool(getattr(self._optimizer, "found_inf", None))

    def run_config(self) -> dict[str, Any]:
        owner = self._optimizer._checkpoint_owner()
        return {
            **owner.run_config,
            "model": [list(shape) for shape in owner.params.layout.shapes],
            "parameter groups": [len(group["params"]) for group in self._optimizer.param_groups],
            "message dtype": str(owner.message_dtype),
        }

    def check_objects(self, objects: Mapping[str, Any]) -> None:
        if self._lacks_scheduler(objects):
            message = f"a site that has been away will not be able to return, since {_STAYS_BEHIND}"
            warnings.warn(message, stacklevel=2)

    def own_objects(self) -> dict[str, Any]:
        stepped = self._optimizer._stepped()
        return {} if stepped is self._optimizer else {"the wrapped optimizer": stepped}

    def snapshot(self) -> dict[str, Any]:
        optimizer = self._optimizer
        owner = optimizer._checkpoint_owner()
        params, shared = owner.params.params, {"step", "residual", *owner.state_names}
        shared -= {*_OWN_GRADIENTS, *self._reset_names()}
        states = (optimizer.state.get(param, {}) for param in params)
        return {
            "steps": optimizer.steps,
            "params": [param.detach() for param in params],
            "state": [{name: state[name] for name in shared & state.keys()} for state in states],
            "groups": [
                {name: value for name, value in group.items() if _is_numeric(value)}
                for group in optimizer.param_groups
            ],
        }

    @torch.no_grad()
    def adopt(self, snapshot: Mapping[str, Any], objects: Mapping[str, Any]) -> bool:
        optimizer = self._optimizer
        if snapshot["steps"] != optimizer.steps and self._lacks_scheduler(objects):
            raise ValueError(
                f"this site must go on from step {snapshot['steps']}, but {_STAYS_BEHIND}"
            )
        owner = optimizer._checkpoint_owner()
        params = owner.params
        pairs = list(zip(params.params, snapshot["params"], strict=True))
        stale = not all(torch.equal(param, value.to(param)) for param, value in pairs)
        for param, value in pairs:
            param.copy_(value)
            if stale and param.grad is not None:
                param.grad.zero_()
        state = dict(zip(params.params, snapshot["state"], strict=True))
        optimizer._use(FlatState(owner.state_names, params, params.trainable, state))
        # In place, since the training loop may hold a group, or a learning rate's tensor.
        for group, values in zip(optimizer.param_groups, snapshot["groups"], strict=True):
            for name, value in values.items():
                if isinstance(group.get(name), Tensor):
                    group[name].copy_(torch.as_tensor(value))
                else:
                    group[name] = value
        optimizer._begin(ResumeState(Progress(snapshot["steps"], optimizer.bytes_sent)))
        return stale

    def follow_members(self, drops_gradients: bool) -> None:
        optimizer, reset = self._optimizer, self._reset_names()
        # Asking for the owner also fits the state to the parameters as they are now.
        old, old_weight = optimizer._checkpoint_owner().rounds, optimizer._grad_weight
        # The new progress has no message pending, and a push-sum mass of 1.
        resumed = ResumeState(Progress(optimizer.steps, optimizer.bytes_sent))
        if isinstance(old, Relay) and not drops_gradients:
            resumed.with_gradient = old.with_gradient
        optimizer._take_place(self._peer)
        optimizer._begin(resumed)
        assert optimizer._flat_state is not None
        vectors = optimizer._flat_state.flat.vectors
        for name in reset:
            vectors[name].zero_()
        if isinstance(optimizer._rounds, Relay) and drops_gradients:
            optimizer._rounds.leaves_out_gradient = True
            vectors["unsent"].zero_()
        elif "unsent" in vectors and old_weight:
            vectors["unsent"].mul_(optimizer._grad_weight / old_weight)

    def _reset_names(self) -> tuple[str, ...]:
        rule = type(self._optimizer)
        # A subclass with phases of its own is a new rule, whatever its base class declares.
        nearest = next(c for c in rule.__mro__ if {"phases", "reset_on_change"} & vars(c).keys())
        names = vars(nearest).get("reset_on_change")
        if names is None and self.steps:
            raise ValueError(
                f"{rule.__name__} does not say how to go on after a change of members: set its "
                "reset_on_change to the state that must start again from zero, or to ()"
            )
        return names or ()

    def _lacks_scheduler(self, objects: Mapping[str, Any]) -> bool:
        """torch's schedulers leave `initial_lr` in the groups."""
        groups = self._optimizer._stepped().param_groups
        scheduled = [getattr(each, "optimizer", None) for each in objects.values()]
        given = any(getattr(each, "param_groups", None) is groups for each in scheduled)
        return not given and any("initial_lr" in group for group in groups)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, numbers.Real | Tensor)
