"""What the optimizers share: torch's interface on one side, phases and rounds on the other."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypedDict, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastkl import checks
from fastkl.comm import Envelope, Peer
from fastkl.graph import Graph
from fastkl.ops import Pass, Phase, Settings, Tensors, select_backend
from fastkl.optim import checkpoint, hyperparameters
from fastkl.optim.gossip import Gossip, Progress
from fastkl.optim.scan import Scanner, check_parameter, forms_of
from fastkl.optim.store import Store
from fastkl.optim.turn import Turn


class Options(TypedDict, total=False):
    """Keyword arguments that every optimizer takes."""

    maximize: bool
    weighting: str
    """"samples" minimises the loss over all samples; "clients" the mean of the clients' losses."""
    gossip_every: int
    """Steps per round of messages."""
    message_dtype: torch.dtype | None
    """torch.bfloat16 halves the traffic. By default messages have the state's dtype."""


class GossipOptimizer(torch.optim.Optimizer):
    """A rule is a list of phases. Messages are exchanged between one phase and the next.

    If the first phase mixes, it mixes what the last phase published in the round before.
    """

    phases: tuple[Phase, ...]
    _sends_moment: ClassVar[bool] = False
    _holds_moment: ClassVar[bool] = False
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        peer: Peer | None,
        backend: str,
        *,
        maximize: bool = False,
        weighting: str = "samples",
        gossip_every: int = 1,
        message_dtype: torch.dtype | None = None,
    ) -> None:
        if peer is not None and not isinstance(peer, Peer):
            raise TypeError(f"peer must be one of simulate()'s peers or connect()'s, not {peer!r}")
        self.peer = peer
        self.weighting = checks.choice("weighting", weighting, ("samples", "clients"))
        self.gossip_every = checks.integer("gossip_every", gossip_every)
        self.message_dtype = checks.choice(
            "message_dtype", message_dtype, (None, torch.float32, torch.bfloat16)
        )
        self._requested_backend = backend
        defaults = {**defaults, "maximize": maximize}
        hyperparameters.check(defaults)
        self._gossip: Gossip | None = None
        if peer is not None:
            self._gossip = Gossip(
                peer,
                self._adopt(peer),
                self.gossip_every,
                sends_moment=self._sends_moment,
                holds_moment=self._holds_moment,
            )
            self._share = self._share_of(peer)
        super().__init__(params, defaults)
        self._start()
        if self._gossip is not None:
            self._gossip.begin(Progress(), None)
            self._gossip.peer.sync_initial_weights(self._refresh().params)

    def _start(self) -> None:
        self._scanner = Scanner()
        self._use(self._new_store(self._scanner.scan(self.param_groups), self.state))

    # What a rule may override.

    def _adopt(self, peer: Peer) -> Graph:
        """Refuses a network that the rule can't serve, and returns the graph to mix with."""
        if not peer.graph.doubly_stochastic:
            raise ValueError(
                f"{type(self).__name__} needs weights whose rows and columns all sum to 1, "
                f"and {peer.graph}'s do not: use SGP, or an undirected graph"
            )
        return peer.graph

    def _share_of(self, peer: Peer) -> float:
        counts = peer.sample_counts
        if counts is None or self.weighting == "clients":
            return 1.0
        return len(counts) * counts[peer.rank] / sum(counts)

    def _check_group(self, group: Mapping[str, Any]) -> None:
        hyperparameters.check(group)

    def _rule_options(self) -> dict[str, Any]:
        """What all clients, and a checkpoint, must have in common."""
        return {}

    def _state_names(self) -> list[str]:
        return list(dict.fromkeys(name for phase in self.phases for name in phase.state))

    def _phases_of_step(self, talks: bool, with_moment: bool) -> Sequence[Phase]:
        return self.phases if talks else [phase for phase in self.phases if phase.updates]

    def _moment_is_due(self, gossip: Gossip) -> bool:
        return False

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        return hyperparameters.read(group, 1.0 if self._gossip is None else self._share)

    def _weigh(self, round: int, letters: Mapping[int, Envelope]) -> dict[int, float]:
        assert self._gossip is not None
        weights = self._gossip.graph.sources(self._gossip.peer.rank, round)
        return {sender: weight for sender, weight in weights.items() if sender in letters}

    # What users read.

    @property
    def backend(self) -> str:
        """The back end that runs: "reference", "cpu" or "triton"."""
        self._refresh()
        return self._backend.name

    @property
    def bytes_sent(self) -> int:
        """The size of every message so far, once for each neighbour that it went to."""
        return 0 if self._gossip is None else self._gossip.progress.bytes_sent

    @property
    def state_bytes(self) -> int:
        """The size of the state vectors."""
        self._refresh()
        return self._store.nbytes

    @property
    def steps(self) -> int:
        """Steps taken in the network, those before a checkpoint included. Alone it is 0."""
        return 0 if self._gossip is None else self._gossip.progress.steps

    @property
    def resumable(self) -> bool:
        """False once an error has made a step end without one of its messages."""
        return self._gossip is None or self._gossip.whole

    # Stepping.

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch._disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        gossip = self._gossip
        if gossip is not None:
            gossip.require_ready()
        tensors = self._refresh()
        if gossip is None:
            for work in self._passes(tensors, self._phases_of_step(False, False)):
                self._backend.run(work)
        else:
            self._turn(gossip, tensors).take()
        return loss

    def _turn(self, gossip: Gossip, tensors: Tensors) -> Turn:
        store, forms = self._store, self._scanner.param_forms
        gossip.prepare(tensors, self._wire_dtype(store), store.device, self._terms)
        talks = gossip.next_step_talks
        with_moment = talks and self._moment_is_due(gossip)
        passes = self._passes(tensors, self._phases_of_step(talks, with_moment))

        def require_unchanged() -> None:
            if self._store is not store or forms_of(tensors.params) != forms:
                raise RuntimeError(
                    "a client's parameters were moved, converted or added to in the middle of a "
                    "round: do that once every client has stepped"
                )

        return Turn(gossip, passes, with_moment, self._backend.run, self._weigh, require_unchanged)

    def _passes(self, tensors: Tensors, phases: Sequence[Phase]) -> list[Pass]:
        """A step's scalars are fixed now, because a scheduler may run before its last phase."""
        store = self._store
        settings = [self._settings(group) for group in self.param_groups]
        for index, setting in enumerate(settings):
            if isinstance(setting.lr, Tensor):
                lr = setting.lr.to(store.device, store.dtype, copy=len(phases) > 1)
                settings[index] = setting._replace(lr=lr)
        # GradScaler sets these two around the step.
        scale, overflow = (
            value if value is None else torch.as_tensor(value)
            for value in (getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        )
        grads = [param.grad for param in tensors.params]
        return [
            Pass(
                phase, tensors, grads, settings, [store.vectors[name] for name in phase.state],
                store.steps, store.residual, loss_scale=scale, overflow=overflow,
            )
            for phase in phases
        ]  # fmt: skip

    def _terms(self) -> dict[str, Any]:
        return {
            "algorithm": type(self).__name__,
            "gossip_every": self.gossip_every,
            "weighting": self.weighting,
            **self._rule_options(),
        }

    # Keeping up with the parameters.

    def _refresh(self) -> Tensors:
        tensors = self._scanner.scan(self.param_groups)
        if not self._store.serves(tensors, self.state):
            self._use(self._new_store(tensors, self.state))
        return tensors

    def _new_store(self, tensors: Tensors, state: Mapping[Tensor, Any]) -> Store:
        store = Store(self._state_names(), tensors, state)
        self._wire_dtype(store)
        return store

    def _use(self, store: Store) -> None:
        self._backend = select_backend(self._requested_backend, store.device)
        self._store = store
        store.show_in(self.state)

    def _wire_dtype(self, store: Store) -> torch.dtype:
        if store.dtype == torch.float64 and self.message_dtype is not None:
            raise TypeError("float64 parameters send float64 messages: leave message_dtype out")
        return self.message_dtype or store.dtype

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
            for index, param in enumerate(param_group["params"]):
                check_parameter(f"parameter {index} of group {len(self.param_groups) - 1}", param)
            if hasattr(self, "_store"):
                self._refresh()
        except Exception:
            self.param_groups.pop()
            raise

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, with this client's last message. It needs no communication."""
        tensors = self._refresh()
        if self._gossip is not None and self._gossip.midway:
            raise RuntimeError("this client's round is half done: save once all have stepped")

        def complete(_: Any, packed: dict[str, Any]) -> dict[str, Any]:
            return checkpoint.pack(packed, self, tensors, self._wire_dtype(self._store))

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint in, or refuses it and changes nothing."""
        tensors = self._refresh()
        loaded: list[checkpoint.Unpacked] = []

        def verify(_: Any, packed: dict[str, Any]) -> dict[str, Any]:
            loaded.append(checkpoint.unpack(packed, self, tensors))
            # torch would cast the state to the parameters' dtype, so it gets the groups alone.
            return {"state": {}, "param_groups": loaded[0].groups}

        def install(_: Any) -> None:
            self._use(loaded[0].store)
            if self._gossip is not None:
                self._gossip.begin(loaded[0].progress, loaded[0].outbox)

        with (
            self.register_load_state_dict_pre_hook(verify),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        derived = "_scanner", "_store", "_backend", "step"
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in derived and not name.endswith("_hooks")
        }
        # A view would drag its whole flat vector along.
        kept["state"] = copy.copy(self.state)
        for param, entries in self.state.items():
            kept["state"][param] = checkpoint.copied(entries)
        return kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_store"):
            self._start()
