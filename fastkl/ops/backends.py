"""Chooses a back end for a device."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastkl import checks
from fastkl.ops.work import Pass

BACKENDS = ("auto", "reference", "cpu", "triton")
_FASTEST = {"cpu": "cpu", "cuda": "triton"}


class Backend(NamedTuple):
    name: str
    run: Callable[[Pass], None]


def select_backend(name: str, device: torch.device) -> Backend:
    """A named back end runs or raises. "auto" falls back on the reference, and warns once."""
    if checks.choice("backend", name, BACKENDS) != "auto":
        return _load(name, device)
    reason = f"there is no kernel for {device.type} tensors"
    if device.type in _FASTEST:
        try:
            return _load(_FASTEST[device.type], device)
        except RuntimeError as error:
            reason = str(error)
    _warn_of_reference(reason)
    return _load("reference", device)


def _load(name: str, device: torch.device) -> Backend:
    try:
        module = importlib.import_module(f"fastkl.ops.{name}")
    except ImportError as error:
        raise RuntimeError(f"the {name} back end can't be loaded: {error}") from error
    if obstacle := module.obstacle(device):
        raise RuntimeError(f"the {name} back end {obstacle}")
    return Backend(name, module.run)


@functools.cache
def _warn_of_reference(reason: str) -> None:
    warnings.warn(f"fastkl is using its slow reference back end, because {reason}", stacklevel=2)
