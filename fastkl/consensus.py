"""Averages the models of clients that share a process, and measures how far apart they are."""

import copy
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def average(models: Iterable[Model], weights: Iterable[float] | None = None) -> Model:
    """Averages the clients' models into a new one. Across processes, use `peer.average`.

    Args:
        models: One model for each client. They are not changed.
        weights: How much each model counts. They need not sum to 1, and are equal by default.

    Returns:
        A new model with the mean of the parameters and buffers. Buffers that are not floating
            point are the first model's.

    Raises:
        TypeError: One of the models is not an `nn.Module`.
        ValueError: There are no models, or their tensors differ in name or shape, or `weights` is
            not one finite, non-negative number for each model with a positive sum.

    Examples:
        >>> models = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
        >>> for model, value in zip(models, (1.0, 3.0)):
        ...     _ = torch.nn.init.constant_(model.weight, value)
        >>> fastkl.average(models).weight.item()
        2.0
        >>> fastkl.average(models, weights=[3, 1]).weight.item()
        1.5
    """
    models = list(models)
    columns = _columns(models, buffers=True)
    shares = normalised(weights, len(models))
    averaged = copy.deepcopy(models[0])
    for tensor, column in zip(named_tensors(averaged).values(), columns, strict=True):
        tensor.grad = None
        if tensor.is_floating_point():
            tensor.copy_(_mean(column, shares))
    return averaged


@torch.no_grad()
def average_buffers(models: Iterable[nn.Module]) -> None:
    """Sets every model's floating-point buffers, such as BatchNorm's statistics, to their mean.

    Args:
        models: One model for each client. Their parameters are not changed.

    Raises:
        TypeError: One of the models is not an `nn.Module`.
        ValueError: There are no models, or their tensors differ in name or shape.

    Examples:
        >>> models = [torch.nn.BatchNorm1d(1) for _ in range(2)]
        >>> models[1].running_mean += 4
        >>> fastkl.average_buffers(models)
        >>> [model.running_mean.item() for model in models]
        [2.0, 2.0]
    """
    models = list(models)
    shares = normalised(None, len(models))
    for column in _columns(models, buffers=True):
        if column[0].is_floating_point() and not isinstance(column[0], nn.Parameter):
            mean = _mean(column, shares)
            for tensor in column:
                tensor.copy_(mean)


@torch.no_grad()
def consensus_error(models: Iterable[nn.Module]) -> float:
    """Measures how far the clients' models are from agreeing.

    Args:
        models: One model for each client.

    Returns:
        The squared distance of a weight from its mean over the clients, averaged over all clients
            and weights. It is 0 when the models are equal.

    Raises:
        TypeError: One of the models is not an `nn.Module`.
        ValueError: There are no models, or their tensors differ in name or shape.

    Examples:
        >>> models = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
        >>> for model, value in zip(models, (1.0, 3.0)):
        ...     _ = torch.nn.init.constant_(model.weight, value)
        >>> fastkl.consensus_error(models)
        1.0
    """
    models = list(models)
    columns = _columns(models, buffers=False)
    shares = normalised(None, len(models))
    total = 0.0
    for column in columns:
        mean = _mean(column, shares)
        total += sum(float((tensor.to(mean) - mean).square().sum()) for tensor in column)
    return total / max(1, len(models) * sum(column[0].numel() for column in columns))


def named_tensors(model: nn.Module, buffers: bool = True) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers() if buffers else ()))


def _columns(models: Sequence[nn.Module], buffers: bool) -> list[tuple[Tensor, ...]]:
    """Each tensor of the model, as every client has it."""
    if not models:
        raise ValueError("there are no models")
    for index, model in enumerate(models):
        if not isinstance(model, nn.Module):
            raise TypeError(f"model {index} is a {type(model).__name__}, not an nn.Module")
    tensors = [named_tensors(model, buffers) for model in models]
    shapes = [{name: tuple(t.shape) for name, t in named.items()} for named in tensors]
    for index, other in enumerate(shapes):
        for name in (*shapes[0], *other):
            if shapes[0].get(name) != other.get(name):
                raise ValueError(
                    f"models 0 and {index} differ: the shape of {name} is "
                    f"{shapes[0].get(name, 'absent')} against {other.get(name, 'absent')}"
                )
    return [tuple(named[name] for named in tensors) for name in tensors[0]]


def normalised(weights: Iterable[float] | None, count: int) -> list[float]:
    """Shares that add up to 1, equal by default."""
    values = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(values) != count:
        raise ValueError(f"there are {len(values)} weights for {count} clients")
    if count and not (all(0 <= value < math.inf for value in values) and any(values)):
        raise ValueError(f"weights must be finite, non-negative and not all zero, not {values}")
    return [value / sum(values) for value in values]


def _mean(column: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    """Where all clients agree, the mean is their value to the bit, infinite ones included."""
    first = column[0].to("cpu", torch.float64)
    mean, agreed = torch.zeros_like(first), torch.ones_like(first, dtype=torch.bool)
    for tensor, share in zip(column, shares, strict=True):
        if share:
            mean.add_(tensor.to(first), alpha=share)
            agreed &= tensor.to(first) == first
    return torch.where(agreed, first, mean)
