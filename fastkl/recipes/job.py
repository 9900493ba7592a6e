"""What training with and without a server have in common."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fastkl.recipes import networks, sites
from fastkl.recipes.config import Config
from fastkl.recipes.memory_format import runs_channels_last
from fastkl.recipes.sites import Sites
from fastkl.recipes.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A run's settings, with the data and the initial model that they describe."""

    config: Config
    sites: Sites
    model_name: str
    model: nn.Module
    device: torch.device
    autocast: torch.dtype | None
    memory_format: torch.memory_format

    @classmethod
    def of(cls, config: Config) -> "Job":
        device = _device(config.device)
        prepared = sites.prepare(config)
        name = config.model or prepared.task.default_model
        model = networks.build(name, prepared.shape, prepared.task, config.seed).to(device)
        memory_format = torch.contiguous_format
        if name in networks.BUILT_IN or runs_channels_last(model, prepared.shape, device):
            memory_format = torch.channels_last
            model.to(memory_format=memory_format)
        mixed = (
            config.mixed_precision and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        )
        autocast = torch.bfloat16 if mixed else None
        logger.info("%s runs on %s, %s, %s", name, device, autocast or "no autocast", memory_format)
        return cls(config, prepared, name, model, device, autocast, memory_format)

    @property
    def task(self) -> Task:
        return self.sites.task

    def preprocess(self, pixels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A training batch, in the model's memory format."""
        return self.task.preprocess(pixels, targets, self.memory_format)


class TrainingResult(NamedTuple):
    """What a finished training leaves for the run's folder."""

    model: nn.Module
    summary: dict[str, Any]
    """Goes into result.json, beside the last metrics."""
    alignments: dict[int, nn.Module]
    """By client, on the CPU."""


class Training(Protocol):
    """A step is an optimizer's, or with a server a round. Every process makes the same calls."""

    steps: int
    done: int

    def run(self) -> Iterator[None]:
        """Yields after each step that is left."""

    def evaluate(self) -> dict[str, Any]:
        """The metrics at this step."""

    def save(self) -> None:
        """Writes a checkpoint."""

    def finish(self) -> TrainingResult:
        """Disconnects, and gives the final model."""


def rank() -> int:
    """This process's rank under torchrun, and otherwise 0."""
    return int(os.environ.get("RANK", 0))


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is cuda, but torch finds no GPU: see fastkl info")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
