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
from fastkl.ops.noise import Noise
from fastkl.ops.work import Pass


class Backend(NamedTuple):
    name: str
    run: Callable[[Pass], None]


class Aggregator(NamedTuple):
    name: str
    norms: Callable[[Sequence[Tensor]], Tensor]
    weighted_sum: Callable[[Tensor, bool, Sequence[Tensor], Tensor, Noise], None]


class _Family(NamedTuple):
    modules: dict[str, str]
    fastest: dict[str, str]
    """By device type."""


_STEP = _Family(
    {"reference": "reference", "cpu": "cpu", "triton": "triton"}, {"cpu": "cpu", "cuda": "triton"}
)
_AGGREGATE = _Family(
    {"reference": "aggregate_reference", "cpu": "aggregate", "cuda": "aggregate"},
    {"cpu": "cpu", "cuda": "cuda"},
)


def select_backend(name: str, device: torch.device) -> Backend:
    """For optimizer steps."""
    name, module = _select(_STEP, name, device)
    return Backend(name, module.run)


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
    if obstacle := module.obstacle(device):
        raise RuntimeError(f"the {name} back end {obstacle}")
    return name, module


@functools.cache
def _warn_of_reference(reason: str) -> None:
    warnings.warn(f"fastkl is using its slow reference back end, because {reason}", stacklevel=2)
