"""Reads classes from a classifier's targets, and their number from its outputs."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fastkl.nn.snapshot import Snapshot

_LEAST_LABELLED = 0.9
_UNKNOWN = "label_aware can't tell the number of classes from the model"
_ADVICE = "Give it as FedAlign(classes=...)"
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_MOST_HISTOGRAMS = 10_000
"""A client keeps one of a kilobyte for each class and channel."""


def is_classification(model: nn.Module, inputs: Tensor, targets: Any) -> bool:
    """Goes by shapes and dtypes alone, which are public. Floats may be a regression's."""
    if not isinstance(targets, Tensor) or targets.dtype not in _INTEGERS:
        return False
    if targets.shape[1:] not in ((), (1,)):
        return False
    try:
        return 2 <= _count_logits(model, inputs) <= _MOST_HISTOGRAMS / inputs.shape[1]
    except Exception:  # Training will say what is wrong with the model, if anything is.
        return False


def count_classes(model: nn.Module, inputs: Tensor) -> int:
    """By the model's output for zeros, since the largest label that a site holds is a secret."""
    return max(2, _count_logits(model, inputs))  # One logit serves for two classes.


def _count_logits(model: nn.Module, inputs: Tensor) -> int:
    dtype = inputs.dtype if inputs.is_floating_point() else torch.float32
    blank = torch.zeros(2, *inputs.shape[1:], dtype=dtype, device=next(model.parameters()).device)
    snapshot = Snapshot(model)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            outputs = model.eval()(blank)
    except RuntimeError as error:
        raise ValueError(
            f"{_UNKNOWN}, since it does not run on zeros: {error}. {_ADVICE}"
        ) from error
    finally:
        snapshot.restore()
    if not isinstance(outputs, Tensor) or outputs.dim() not in (1, 2):
        found = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise ValueError(f"{_UNKNOWN}, whose output is {found}. {_ADVICE}")
    return outputs[0].numel()


def check_form(targets: Any, classes: int | None, setting: str = "label_aware") -> None:
    """Goes by a batch's shape alone, which is public."""
    is_tensor = isinstance(targets, Tensor)
    if is_tensor and targets.dim() in (1, 2):
        width = targets[0].numel()
        if width == 1 or classes in (None, width):
            return
    found = f"has the shape {list(targets.shape[1:])}" if is_tensor else "is no tensor"
    raise ValueError(
        f"{setting} needs each target to be a class's number, or a weight for each class, "
        f"but a target {found}"
    )


def memberships(targets: Any, classes: int) -> Tensor:
    """[samples, classes]. No entry is negative and no row adds up to more than 1.

    A number that is no class's, such as an `ignore_index`, gives a row of zeros.
    """
    check_form(targets, classes)
    values = targets.detach().to("cpu", torch.float64).reshape(len(targets), -1)
    if values.shape[1] == 1 and classes == 2 and targets.is_floating_point():
        inside = (values >= 0) & (values <= 1)
        return torch.where(inside, torch.cat([1 - values, values], 1), 0)
    if values.shape[1] == 1:
        return (values == torch.arange(classes)).double()
    values = values.nan_to_num().clamp(0, 1)
    return values / values.sum(1, keepdim=True).clamp(min=1)


def warn_if_unlabelled(labelled: float, classes: int) -> None:
    """`labelled` is the share of a client's samples that are in a class."""
    if labelled < _LEAST_LABELLED:
        warnings.warn(
            f"many of a client's targets are none of the classes 0 to {classes - 1}, so "
            "label_aware takes those samples to have the pooled mix of classes",
            stacklevel=2,
        )
