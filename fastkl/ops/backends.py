"""Chooses a back end for a device."""

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from fastkl import checks
from fastkl.ops.aggregate.noise import Noise
from fastkl.ops.step.prepared import PreparedStep


class Backend(NamedTuple):
    """A way to take optimizer steps."""

    name: str
    prepare: type[PreparedStep]


class Aggregator(NamedTuple):
    """A way to take norms and noisy sums."""

    name: str
    norms: Callable[[Sequence[Tensor]], Tensor]
    weighted_sum: Callable[[Tensor, bool, Sequence[Tensor], Tensor, Noise], None]


class _Family(NamedTuple):
    """The back ends for one job."""

    modules: dict[str, str]
    fastest: dict[str, str]
    """By device type."""


_STEP = _Family(
    {"reference": "step.reference", "cpu": "step.cpu", "triton": "step.triton"},
    {"cpu": "cpu", "cuda": "triton"},
)
_AGGREGATE = _Family(
    {"reference": "aggregate.reference", "cpu": "aggregate.kernels", "cuda": "aggregate.kernels"},
    {"cpu": "cpu", "cuda": "cuda"},
)


def select_backend(name: str, device: torch.device | None) -> Backend:
    """For optimizer steps. With no device there is no tensor yet, so any name will do."""
    if device is None and name != "auto":
        checks.choice("backend", name, ("auto", *_STEP.modules))
        return select_backend("reference", torch.device("cpu"))._replace(name=name)
    name, module = _select(_STEP, name, device or torch.device("cpu"))
    return Backend(name, module.prepare)


@functools.cache
def select_aggregator(name: str, device: torch.device) -> Aggregator:
    """For clipping, noise and sums."""
    name, module = _select(_AGGREGATE, name, device)
    return Aggregator(name, module.norms, module.weighted_sum)


def _select(family: _Family, name: str, device: torch.device) -> tuple[str, ModuleType]:
    """A named back end runs or raises. "auto" falls back on the reference, and warns once."""
    if checks.choice("backend", name, ("auto", *family.modules)) != "auto":
        return _load(family, name, device)
    reason = f"there is no kernel for {device.type} tensors"
    if device.type in family.fastest:
        try:
            return _load(family, family.fastest[device.type], device)
        except RuntimeError as error:
            reason = str(error)
    _warn_of_reference(reason)
    return _load(family, "reference", device)


def _load(family: _Family, name: str, device: torch.device) -> tuple[str, ModuleType]:
    if name in family.fastest and name != device.type:
        raise RuntimeError(f"the {name} back end can't take {device.type} tensors")
    try:
        module = importlib.import_module(f"fastkl.ops.{family.modules[name]}")
    except ImportError as error:
        raise RuntimeError(f"the {name} back end can't be loaded: {error}") from error
    if reason := module.unavailable_reason(device):
        raise RuntimeError(f"the {name} back end {reason}")
    return name, module


@functools.cache
def _warn_of_reference(reason: str) -> None:
    warnings.warn(f"fastkl is using its slow reference back end, because {reason}", stacklevel=2)
