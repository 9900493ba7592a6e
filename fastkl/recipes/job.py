"""What the two kinds of training have in common."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from fastkl.recipes import networks, sites
from fastkl.recipes.config import Config
from fastkl.recipes.sites import Sites


@dataclass(frozen=True)
class Job:
    config: Config
    sites: Sites
    model_name: str
    model: nn.Module
    device: torch.device
    autocast: torch.dtype | None

    @classmethod
    def of(cls, config: Config) -> "Job":
        device = _device(config.device)
        prepared = sites.prepare(config)
        name = config.model or networks.default_name(prepared.classes)
        model = networks.build(name, prepared.shape, prepared.classes, config.seed).to(device)
        mixed = (
            config.mixed_precision and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        )
        return cls(config, prepared, name, model, device, torch.bfloat16 if mixed else None)


class Outcome(NamedTuple):
    model: nn.Module
    facts: dict[str, Any]
    alignments: dict[int, nn.Module]
    """By client, on the CPU."""


class Training(Protocol):
    """A step is an optimizer's, or with a server a round. Every process makes the same calls."""

    steps: int
    done: int

    def run(self) -> Iterator[None]:
        """Yields after each step that is left."""

    def measure(self) -> dict[str, Any]: ...

    def save(self) -> None: ...

    def finish(self) -> Outcome: ...


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is cuda, but torch finds no GPU: see fastkl info")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
