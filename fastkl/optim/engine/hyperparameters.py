"""Checks a parameter group's hyperparameters, and reads them for a step."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastkl.ops import GroupScalars

Group = Mapping[str, Any]
Betas = tuple[float, float] | tuple[Tensor, Tensor]


def check(group: Group) -> None:
    """The messages are worded as torch.optim's are, since callers match on them."""
    for key, label in (("lr", "learning rate"), ("eps", "epsilon value")):
        if key in group and not 0 <= _number(key, group[key]) < math.inf:
            raise ValueError(f"Invalid {label}: {group[key]} ({key} must be finite and at least 0)")
    if "lr" not in group:
        raise ValueError("a rule's defaults must hold lr")
    if not 0 <= _number("weight_decay", group.get("weight_decay", 0)) < math.inf:
        raise ValueError(f"Invalid weight_decay value: {group['weight_decay']}")
    if not isinstance(group["maximize"], bool):
        raise TypeError(f"maximize must be True or False, not {group['maximize']!r}")
    _read_decays(group)


def read(group: Group, gradient_weight: float, *rule_scalars: float) -> GroupScalars:
    """`rule_scalars` are the fields that follow `grad_scale`."""
    lr = group["lr"]
    if not isinstance(lr, Tensor) or lr.is_cpu:
        lr = float(lr)
        if not math.isfinite(lr):
            raise ValueError(f"Invalid learning rate: {lr}")
    return GroupScalars(
        lr,
        *_read_decays(group),
        float(group.get("eps", 0)),
        float(group.get("weight_decay", 0)),
        -gradient_weight if group["maximize"] else gradient_weight,
        *rule_scalars,
    )


def _read_decays(group: Group) -> tuple[float, float]:
    if "betas" not in group:
        if not 0 <= (momentum := _number("momentum", group.get("momentum", 0))) < 1:
            raise ValueError(f"Invalid momentum value: {momentum} (it must lie in [0, 1))")
        return momentum, 0.0
    try:
        first, second = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas must be a pair of numbers, not {group['betas']!r}") from None
    if isinstance(first, Tensor) != isinstance(second, Tensor):
        raise ValueError("betas must be either both floats or both Tensors")
    betas = _number("betas[0]", first), _number("betas[1]", second)
    for index, beta in enumerate(betas):
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta} (not in [0, 1))")
    return betas


def _number(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element")
    if isinstance(value, Tensor):
        return float(value.item())
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)
