"""What a process knows of the federation: the global model, and what came with it."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fastkl.federated.methods import Memory
from fastkl.federated.plan import Plan, Settings
from fastkl.federated.trainer import Loss, Trainer


class Round(NamedTuple):
    number: int
    """Rounds completed, counting this one."""
    clients: list[int] | None
    """Who took part. None where that is secret."""
    loss: float | None
    """Their mean training loss. None under privacy, since no ε would cover it."""


class Site:
    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        settings: Settings,
        folder: Path | None,
    ) -> None:
        self.model, self.settings, self.folder = model, settings, folder
        self.trainer = Trainer(model, loss, settings.autocast)
        self._plan: Plan | None = None
        self.round = 0
        self.shared: Memory = {"roster": 0}
        """The method's, and `roster`, which counts the changes in who is present."""
        self.spent: dict[str, list[Any]] = {}
        """What each ledger has been charged, by its keeper."""
        self.outcome: tuple[list[int] | None, float | None] = None, None
        self._published: dict[str, Any] | None = None

    @property
    def plan(self) -> Plan:
        assert self._plan is not None, "the clients' sizes are not known yet"
        return self._plan

    def make_plan(self, sizes: list[int]) -> None:
        self._plan = self._plan or Plan(self.settings, sizes)

    def note_spent(self, keeper: int | str, charged: list[Any] | None) -> None:
        if charged is not None:
            self.spent[str(keeper)] = charged

    def terms(self) -> dict[str, Any]:
        shapes = [list(tensor.shape) for tensor in self.model.state_dict().values()]
        trained = [param.requires_grad for param in self.model.parameters()]
        return {**self.settings.terms(), "model": shapes, "trained parameters": trained}

    def publish(self) -> dict[str, Any]:
        self._published = {
            "round": self.round,
            "model": dict(self.model.state_dict()),
            "shared": self.shared,
            "spent": self.spent,
            "outcome": self.outcome,
        }
        return self._published

    def adopt(self, state: dict[str, Any]) -> None:
        """In the server's own process there is nothing to copy."""
        if state is not self._published:
            self.model.load_state_dict(state["model"])
            self.round, self.shared, self.spent = state["round"], state["shared"], state["spent"]
            self.outcome = state["outcome"]
