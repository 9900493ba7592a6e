"""What a process knows of the run: the global model, and what the server sends with it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastkl.federated.masking_keys import MaskingKeys, Occasion
from fastkl.federated.methods import FedAlign
from fastkl.federated.methods.base import Memory
from fastkl.federated.plan import Plan, read_plan
from fastkl.federated.schedule import Schedule
from fastkl.federated.settings import Settings, described
from fastkl.federated.trainer import Loss, Trainer
from fastkl.nn.copying import require_own_functions
from fastkl.nn.skew import SkewWatch
from fastkl.nn.tensors import lazy_tensors
from fastkl.privacy.ledger_file import as_counts, as_rows

RESERVED_KEYS = "roster", "conclusion"
"""A checkpoint keeps the roster and the statistics under these, beside a method's shared state."""


class Round(NamedTuple):
    """What `Federation.run` yields after a round.

    Attributes:
        number: How many rounds are complete, counting this one.
        clients: The clients that took part, or None where that is secret.
        loss: Their mean training loss. It is None under privacy, since no ε would cover it.
    """

    number: int
    clients: list[int] | None
    loss: float | None


class RunState:
    """The one copy of the global state that the server and the clients in a process share."""

    def __init__(
        self, model: nn.Module, loss: Loss, settings: Settings, folder: Path | None
    ) -> None:
        self.model, self.settings, self.folder = model, settings, folder
        self.method = settings.method
        """As the settings have it, until `settle` has decided what they leave open."""
        self.simulated = False
        """Whether the server and all the clients are in this process."""
        self.networked = False
        """Whether sites come and go, and the server may restart without them."""
        self.quorum = 1
        """The fewest sites with which a network trains, if its settings name a number."""
        self.max_grad_ratio: float | None = None
        """It is no setting that parties compare, since each client applies its own."""
        self.masking_keys = MaskingKeys()
        require_own_functions(model)
        self.loss = loss
        self.own_plan: Plan | None = None
        """What this process's model last asked for. It is None while the model is lazy."""
        self.restarts = 0
        """Counts the changes in which parameters are trained. Each restarts the method's state."""
        self.skew = SkewWatch()
        self.live_batchnorm: list[str] = []
        """As the last client to train had it."""
        if not lazy_tensors(model):
            self.read_model()
        self.round = 0
        self.roster = 0
        """Counts the changes in who is present."""
        self.statistics: Tensor | None = None
        """The result of the method's `aggregate_statistics`."""
        self.shared: Memory = {}
        """The method's state that the server sends to the clients."""
        self.tally: list[float] | None = None
        """What has been released of the classes' shares, if the run balances them."""
        self.spent: dict[str, list[Any]] = {}
        """What the ledgers' owners have reported. A client in its own process hears of none,
        unless it `trusts_server`."""
        self.trusts_server = False
        self.outcome: tuple[list[int] | None, float | None] = None, None
        """The last round's clients and loss."""
        self.attendance: dict[int, dict[str, int]] | None = None
        self.epochs: float | None = None
        """This and the last are as the server has counted them, and None where that is secret."""
        self._schedule: Schedule | None = None
        self._published: dict[str, Any] | None = None
        self._compared = False
        self._method_config = described(settings.method)

    @property
    def label_aware(self) -> bool | None:
        """None while that is open."""
        return self.method.label_aware if isinstance(self.method, FedAlign) else False

    def settle(self, label_aware: bool) -> None:
        """Only the first answer counts, and none does against the user's."""
        if isinstance(self.method, FedAlign) and self.label_aware is None:
            self.method = replace(self.method, label_aware=label_aware)

    def sums_classes(self, previous: Tensor | None) -> bool:
        """Whether the pass of statistics that follows `previous` holds a client's class shares."""
        privacy = self.settings.privacy
        only_pass = privacy is not None and privacy.unit == "client"
        return bool(self.label_aware) and (previous is not None or only_pass)

    def needs_keys(self, training: bool) -> bool:
        """Whether the next sum may be masked."""
        return self.settings.secure or bool(self.label_aware and not (training or self.simulated))

    def masks_statistics(self, previous: Tensor | None, clients: int) -> bool:
        """Class shares cross between processes only under masks, whatever `secure` says."""
        hidden = self.sums_classes(previous) and not self.simulated and clients > 1
        return self.settings.secure or hidden

    def read_model(self) -> None:
        """Once its tensors have their shapes."""
        if self.own_plan is None:
            self._tensors = _described_parameters(self.model)
            self.plan = self.own_plan = read_plan(self.model, None)
            self.trainer = Trainer(self.model, self.loss, self.settings.autocast, self.plan)

    def read_plan(self) -> Plan:
        """What this process's model asks for now. Raises if it has become another model."""
        now = _described_parameters(self.model)
        for name in (*self._tensors, *now):
            if now.get(name) != self._tensors.get(name):
                raise RuntimeError(
                    f"the parameter {name} was added, removed, replaced or converted after the "
                    "Federation was built: build a new one"
                )
        self.own_plan = read_plan(self.model, self.own_plan)
        return self.own_plan

    def follow(self, plan: Plan) -> None:
        """Trains by this plan from now on."""
        if plan != self.plan:
            self.trainer = Trainer(self.model, self.loss, self.settings.autocast, plan)
            self.plan = plan
        self.trainer.forget_snapshot()

    def follow_server(self, plan: Plan, restarts: int) -> None:
        """In a client's own process."""
        before, own = self.own_plan, self.read_plan()
        if own[:2] != plan[:2] and (own != before or not self._compared):
            warnings.warn(
                "this client's model differs from the server's in which layers are frozen or in "
                "evaluation mode. The server's choice holds, so make the change there too",
                stacklevel=2,
            )
        self._compared = True
        self.follow(plan)
        if restarts != self.restarts:
            self.restarts, self.shared = restarts, {}

    @property
    def schedule(self) -> Schedule:
        assert self._schedule is not None, "the clients' sizes are not known yet"
        return self._schedule

    @property
    def sizes(self) -> tuple[int, ...]:
        """Empty until the clients have told them."""
        return () if self._schedule is None else self._schedule.sizes

    @property
    def occasion(self) -> Occasion:
        return self.round, self.sizes

    def set_sizes(self, sizes: Sequence[int]) -> None:
        if sizes is not self.sizes and tuple(sizes) != self.sizes:
            self._schedule = Schedule(self.settings, sizes)

    def last_round(self) -> Round:
        return Round(self.round, *self.outcome)

    def record_spent(self, owner: int | str, charged: list[Any] | None) -> None:
        if charged is not None:
            self.spent[str(owner)] = charged

    def hear_of_server(self, charged: list[Any] | None) -> None:
        """At a client in its own process. Like any report, it can only add to what is known."""
        if self.trusts_server and charged is not None:
            known = as_counts(self.spent.get("server", [])) | as_counts(charged)
            self.spent["server"] = as_rows(known)

    def run_config(self) -> dict[str, Any]:
        values = self.model.state_dict().values()
        shapes = [list(value.shape) for value in values if isinstance(value, Tensor)]
        return {**self.settings.run_config(), "model": shapes, "trained parameters": self.plan[0]}

    def check_method_unchanged(self) -> None:
        """State on the method would be shared in a simulation, and lost in a resume."""
        method = self.settings.method
        if described(method) != self._method_config:
            raise RuntimeError(
                f"{type(method).__name__}'s attributes changed during the run, and no checkpoint "
                "would hold them: keep state in context.memory"
            )

    def state_dict(self) -> dict[str, Any]:
        """What the server saves, and sends to the clients, who hear nothing of each other's ε."""
        shared = {"roster": self.roster, **self.shared}
        if self.statistics is not None:
            shared["conclusion"] = self.statistics
        self._published = {
            "round": self.round,
            "model": dict(self.model.state_dict()),
            "shared": shared,
            "spent": {"server": self.spent.get("server")},
            "outcome": self.outcome,
            "restarts": self.restarts,
            "tally": self.tally,
        }
        return self._published

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In the server's own process there is nothing to copy.
        if state is not self._published:
            _load(self.model, state["model"])
            self.round, self.outcome = state["round"], state["outcome"]
            self.shared = dict(state["shared"])
            self.roster = self.shared.pop("roster")
            self.statistics = self.shared.pop("conclusion", None)
            self.restarts = state.get("restarts", 0)
            self.tally = state.get("tally")


def _load(model: nn.Module, values: dict[str, Any]) -> None:
    """With this model's versions of its layers, without which some would load an older layout."""
    own = model.state_dict()
    own.clear()
    own.update(values)
    model.load_state_dict(own)


def _described_parameters(model: nn.Module) -> dict[str, tuple[Any, ...]]:
    return {name: (id(p), p.shape, p.dtype, p.device) for name, p in model.named_parameters()}
