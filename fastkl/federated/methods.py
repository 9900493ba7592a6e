"""The hooks through which a method changes FedAvg, and the methods that change its updates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkl import checks
from fastkl.federated.alignment import Alignment
from fastkl.federated.inputs import Images
from fastkl.federated.protection import Protection

Memory = dict[str, Any]
"""What a method keeps between rounds, at a client or at the server. It is checkpointed."""
Correction = Callable[[list[Tensor], list[Tensor]], None]
"""Changes the gradients in place, given them and the parameters."""


class Survey(NamedTuple):
    """A client's view when it is asked for statistics."""

    client: int
    sizes: tuple[int, ...]
    images: Images
    samples: int
    privacy: Protection | None
    noised: Callable[[Tensor, float], Tensor]
    """At record level: charges for a statistic of the given sensitivity, and adds its noise."""
    memory: Memory


class Turn(NamedTuple):
    """A client's view of one round. Vectors cover the trainable parameters."""

    start: Tensor
    split: Callable[[Tensor], list[Tensor]]
    """Views of a vector, in the parameters' shapes."""
    lr: float
    effective_steps: float
    mean_effective_steps: float
    memory: Memory
    """Changes count only if the round is completed."""
    shared: Memory


class Method:
    """FedAvg, unless a hook is overridden."""

    rho: float | None = None

    def check(self, privacy: Protection) -> None:
        """Raises if the accountant does not cover the method."""

    def releases(self, privacy: Protection) -> int:
        """How many releases one survey is charged as."""
        return 0

    def surveys(self) -> bool:
        """Whether it reads the clients' inputs before training."""
        return False

    def summarise(self, survey: Survey) -> Tensor | None:
        """What the server is to average with weights nₖ/N."""
        return None

    def summary_bound(self, channels: int) -> float:
        """On a summary's norm, at client level."""
        raise NotImplementedError

    def conclude(self, mean: Tensor | None, privacy: Protection | None) -> Tensor:
        """The server's answer to the survey."""
        raise NotImplementedError

    def fit(self, survey: Survey, conclusion: Tensor) -> Alignment:
        """The client's map of its inputs."""
        raise NotImplementedError

    def training_inputs(self, inputs: Any, alignment: Alignment | None, shared: Memory) -> Any:
        return inputs if alignment is None else alignment(inputs)

    def correction(self, turn: Turn) -> Correction | None:
        return None

    def upload(self, turn: Turn, change: Tensor) -> Tensor:
        """Starts with what is averaged into the parameters."""
        return change

    def upload_length(self, parameters: int) -> int:
        return parameters

    def absorb(self, shared: Memory, rest: Tensor, cohort_share: float) -> None:
        """The server takes what follows the parameters in the mean upload."""


@dataclass(frozen=True)
class FedAvg(Method):
    """McMahan et al. (2017): the mean of the clients' changes, weighted by their sizes."""


@dataclass(frozen=True)
class FedProx(Method):
    """Li et al. (2020): adds μ·(x − x_global) to each local gradient."""

    mu: float = 0.01

    def __post_init__(self) -> None:
        checks.non_negative("mu", self.mu)

    def correction(self, turn: Turn) -> Correction:
        anchors = turn.split(turn.start)

        def pull(gradients: list[Tensor], params: list[Tensor]) -> None:
            torch._foreach_add_(gradients, torch._foreach_sub(params, anchors), alpha=self.mu)

        return pull


@dataclass(frozen=True)
class FedNova(Method):
    """Wang et al. (2020): a client that takes more steps gets no more say."""

    def upload(self, turn: Turn, change: Tensor) -> Tensor:
        return change * (turn.mean_effective_steps / turn.effective_steps)


@dataclass(frozen=True)
class SCAFFOLD(Method):
    """Karimireddy et al. (2020), option II: control variates cancel each client's drift.

    It sends twice the bytes. The variates start again when a client leaves or comes back.
    """

    def check(self, privacy: Protection) -> None:
        if privacy.unit == "client":
            raise ValueError(
                "SCAFFOLD's control variates don't survive the clipping of uploads: "
                'use unit="record", or another method'
            )

    def correction(self, turn: Turn) -> Correction:
        own, common = self._controls(turn)
        offsets = turn.split(common - own)
        return lambda gradients, params: torch._foreach_add_(gradients, offsets)

    def upload(self, turn: Turn, change: Tensor) -> Tensor:
        own, common = self._controls(turn)
        shift = torch.zeros_like(own)
        if turn.lr and change.isfinite().all():
            shift = -common - change / (turn.lr * turn.effective_steps)
        turn.memory.update(control=own + shift, roster=turn.shared["roster"])
        return torch.cat([change, shift])

    def upload_length(self, parameters: int) -> int:
        return 2 * parameters

    def absorb(self, shared: Memory, rest: Tensor, cohort_share: float) -> None:
        current = shared.get("control roster") == shared["roster"]
        shared["control"] = cohort_share * rest + (shared["control"].to(rest) if current else 0)
        shared["control roster"] = shared["roster"]

    def _controls(self, turn: Turn) -> tuple[Tensor, Tensor]:
        """An absent client's variate would stay in the mean, and push the model for ever."""
        zero, roster = torch.zeros_like(turn.start), turn.shared["roster"]
        own = turn.memory["control"] if turn.memory.get("roster") == roster else zero
        common = turn.shared["control"] if turn.shared.get("control roster") == roster else zero
        return own.to(zero), common.to(zero)
