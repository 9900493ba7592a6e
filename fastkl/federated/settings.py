"""A run's settings, and their description, by which processes and checkpoints are compared."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from fastkl import checks
from fastkl.federated.methods import FedSGD, Method
from fastkl.federated.protection import Balanced, Protection

_SAMPLED_ROUNDS = 1000


class Default(float):
    """A default that can be told from the same number given by the caller. FedSGD has others."""


class DefaultInt(int):
    """As `Default`."""


def or_default(value: Any, other: Any = None) -> Any:
    """What the caller gave. If that was nothing: `other`, or else the default as a plain number."""
    if not isinstance(value, Default | DefaultInt):
        return value
    return +value if other is None else other


@dataclass(frozen=True)
class Settings:
    """The arguments of `Federation` that all parties share. Checkpoints hold the fields' names."""

    method: Method
    rounds: int
    local_epochs: int
    batch_size: int
    lr: float | Callable[[int], float]
    momentum: float
    weight_decay: float
    participation: float
    delay: float
    privacy: Protection | None
    secure: bool
    autocast: torch.dtype | None
    seed: int
    class_weights: Sequence[float] | Balanced | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            raise TypeError(f"method must be such as FedAlign() or FedAvg(), not {self.method!r}")
        if not isinstance(self.privacy, Protection | None):
            raise TypeError(f"privacy must be a Privacy or a PaperPrivacy, not {self.privacy!r}")
        for name in ("rounds", "local_epochs", "batch_size"):
            checks.integer(name, getattr(self, name))
        checks.integer("seed", self.seed, 0)
        checks.non_negative("weight_decay", self.weight_decay)
        checks.fraction("momentum", self.momentum, zero=True)
        checks.fraction("participation", self.participation, one=True)
        checks.fraction("delay", self.delay, zero=True, one=True)
        checks.choice("secure", self.secure, (True, False))
        checks.choice("autocast", self.autocast, (None, torch.bfloat16))
        self.lr_in(0)
        if self.class_weights is not None:
            self._check_class_weights(self.class_weights)
        if isinstance(self.method, FedSGD):
            for name, only in (("local_epochs", 1), ("participation", 1), ("delay", 0)):
                if getattr(self, name) != only:
                    raise ValueError(
                        f"FedSGD takes one gradient from every client in a round, so {name} must "
                        f"be {only}: its sampling_rate says how much data a round uses"
                    )

    def _check_class_weights(self, weights: Sequence[float] | Balanced) -> None:
        if self.privacy is None or self.privacy.unit == "client":
            raise ValueError(
                "class_weights is for record and patient privacy, whose clipping cancels a loss's "
                "weights. Here, weight the classes in the loss"
            )
        if isinstance(weights, Balanced):
            return
        if isinstance(weights, str) or not isinstance(weights, Sequence) or len(weights) < 2:
            raise TypeError("class_weights must be Balanced(classes), or a number for each class")
        for weight in weights:
            checks.positive("a class's weight", weight)

    def lr_in(self, round: int) -> float:
        return checks.non_negative("lr", self.lr(round) if callable(self.lr) else self.lr)

    @functools.cached_property
    def lr_schedule(self) -> dict[int, float]:
        """If `lr` is a function, its values in the first rounds and in some later ones."""
        if not callable(self.lr):
            return {}
        spread = range(0, self.rounds, math.ceil(self.rounds / _SAMPLED_ROUNDS))
        rounds = sorted({*range(min(self.rounds, _SAMPLED_ROUNDS)), *spread})
        return {round: float(self.lr(round)) for round in rounds}

    def lr_difference(self, other: list[list[float]]) -> str | None:
        """Says where `lr_schedule` first differs from these pairs of a round and a rate."""
        for round, theirs in other:
            own = self.lr_schedule.get(int(round), theirs)
            # Two machines may round a cosine differently.
            if not math.isclose(own, theirs, rel_tol=1e-9, abs_tol=1e-15):
                return f"the learning-rate schedule: in round {round}, {own:g} against {theirs:g}"
        return None

    def run_config(self) -> dict[str, Any]:
        """What all parties, and a resumed run, must agree on."""
        return {field.name: described(getattr(self, field.name)) for field in fields(self)}


def described(value: Any) -> Any:
    """As JSON values, which compare alike in every process and version."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Method) or is_dataclass(type(value)):
        names = [field.name for field in fields(value)] if is_dataclass(value) else []
        if isinstance(value, Method):
            names += vars(value)
        # A run that was saved before a field was added must still be the same run.
        for field in fields(value) if is_dataclass(value) else ():
            earlier = field.metadata.get("earlier", field.default)
            if field.metadata.get("added") and getattr(value, field.name) == earlier:
                names = [name for name in names if name != field.name]
        return {type(value).__name__: {name: described(getattr(value, name)) for name in names}}
    if isinstance(value, tuple | list):
        return [described(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(described, value), key=str)
    if isinstance(value, dict):
        return {str(key): described(item) for key, item in value.items()}
    if callable(value):
        return "a function"
    # Python's default text holds an address, which differs between processes.
    return f"a {type(value).__name__}" if " at 0x" in str(value) else str(value)
