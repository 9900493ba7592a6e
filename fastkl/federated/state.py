"""What a process knows of the run: the global model, and what the server sends with it."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastkl.federated.methods.base import Memory
from fastkl.federated.schedule import Schedule
from fastkl.federated.settings import Settings, described
from fastkl.federated.trainer import Loss, Trainer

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
        self.trainer = Trainer(model, loss, settings.autocast)
        self.round = 0
        self.roster = 0
        """Counts the changes in who is present."""
        self.statistics: Tensor | None = None
        """The result of the method's `aggregate_statistics`."""
        self.shared: Memory = {}
        """The method's state that the server sends to the clients."""
        self.spent: dict[str, list[Any]] = {}
        """What each ledger has been charged, by its owner."""
        self.outcome: tuple[list[int] | None, float | None] = None, None
        """The last round's clients and loss."""
        self._schedule: Schedule | None = None
        self._published: dict[str, Any] | None = None
        self._method_config = described(settings.method)

    @property
    def schedule(self) -> Schedule:
        assert self._schedule is not None, "the clients' sizes are not known yet"
        return self._schedule

    def make_schedule(self, sizes: list[int]) -> None:
        self._schedule = self._schedule or Schedule(self.settings, sizes)

    def last_round(self) -> Round:
        return Round(self.round, *self.outcome)

    def record_spent(self, owner: int | str, charged: list[Any] | None) -> None:
        if charged is not None:
            self.spent[str(owner)] = charged

    def run_config(self) -> dict[str, Any]:
        shapes = [list(tensor.shape) for tensor in self.model.state_dict().values()]
        trained = [param.requires_grad for param in self.model.parameters()]
        return {**self.settings.run_config(), "model": shapes, "trained parameters": trained}

    def check_method_unchanged(self) -> None:
        """State on the method would be shared in a simulation, and lost in a resume."""
        method = self.settings.method
        if described(method) != self._method_config:
            raise RuntimeError(
                f"{type(method).__name__}'s attributes changed during the run, and no checkpoint "
                "would hold them: keep state in context.memory"
            )

    def state_dict(self) -> dict[str, Any]:
        """What the server saves, and sends to the clients."""
        shared = {"roster": self.roster, **self.shared}
        if self.statistics is not None:
            shared["conclusion"] = self.statistics
        self._published = {
            "round": self.round,
            "model": dict(self.model.state_dict()),
            "shared": shared,
            "spent": self.spent,
            "outcome": self.outcome,
        }
        return self._published

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In the server's own process there is nothing to copy.
        if state is not self._published:
            self.model.load_state_dict(state["model"])
            self.round, self.spent, self.outcome = state["round"], state["spent"], state["outcome"]
            self.shared = dict(state["shared"])
            self.roster = self.shared.pop("roster")
            self.statistics = self.shared.pop("conclusion", None)
