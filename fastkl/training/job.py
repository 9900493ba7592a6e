"""What training with and without a server have in common."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fastkl.training import footprint, networks, sites
from fastkl.training.config import Config, known
from fastkl.training.folder import TODAY, Earlier
from fastkl.training.memory_format import channels_last, runs_channels_last
from fastkl.training.methods import CENTRALIZED
from fastkl.training.sites import Sites
from fastkl.training.task import Outcomes, Task
from fastkl.training.transforms import Transforms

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
    task: Task
    parts: list[np.ndarray]
    """The training samples of each client that trains. A baseline has one."""
    transforms: Transforms | None

    @classmethod
    def of(cls, config: Config, earlier: Earlier = TODAY) -> "Job":
        return cls.on(config, lambda: sites.prepare(config, earlier))

    @classmethod
    def on(cls, config: Config, load: Callable[[], Sites], weights: bool | Path = True) -> "Job":
        """`weights` takes the place of the setting. False leaves them for the caller to load."""
        device = choose_device(config.device)
        transforms = Transforms(config.transforms) if config.transforms else None
        prepared = load()
        config = config.suited_to(prepared.has_volumes)
        name, parts = config.model or prepared.task.default_model, _parts(config, prepared)
        task = replace(prepared.task, class_weights=_class_weights(config, prepared, parts, device))
        footprint.require_room(config, name, task, prepared.shape, len(parts), device.type == "cpu")
        if transforms is not None and parts:
            transforms.seeded(*prepared.read(torch.from_numpy(parts[0][:8])), seed=0)
        start: bool | str = str(weights) if isinstance(weights, Path) else weights
        if weights is True:
            start = config.weights or networks.is_pretrained(name)
        model = networks.build(
            name, prepared.shape, task, config.seed, weights=start, head_only=config.head_only
        ).to(device)
        shape = task.normalisation.input_shape(prepared.shape)
        memory_format = torch.contiguous_format
        if name in networks.BUILT_IN or runs_channels_last(model, shape, device):
            memory_format = channels_last(shape)
            model.to(memory_format=memory_format)
        if prepared.has_volumes and parts:
            logger.info("resampling the training volumes")
            _ = prepared.read  # Now, since a study's other sites would have to wait for it.
        autocast = torch.bfloat16 if config.mixed_precision and _has_bfloat16(device) else None
        logger.info("%s runs on %s, %s, %s", name, device, autocast or "no autocast", memory_format)
        return cls(
            config, prepared, name, model, device, autocast, memory_format, task, parts, transforms
        )

    @property
    def lr(self) -> float:
        return self.config.learning_rate(self.task.has_masks)

    @property
    def reads_on_host(self) -> bool:
        """Whether each batch is prepared on the host, so that the images stay off the device."""
        return self.sites.streamed or self.transforms is not None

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

    def evaluate(self) -> tuple[dict[str, Any], list[Outcomes]]:
        """The training's own figures, and at rank 0 the outcomes of each site's test images."""

    def save(self) -> None:
        """Writes a checkpoint."""

    def finish(self) -> TrainingResult:
        """Disconnects, and gives the final model."""


def rank() -> int:
    """This process's rank under torchrun, and otherwise 0."""
    return int(os.environ.get("RANK", 0))


def _parts(config: Config, prepared: Sites) -> list[np.ndarray]:
    parts = [dataset.indices.numpy() for dataset in prepared.train]
    if config.only_site is not None:
        return [parts[prepared.names.index(known(config.only_site, prepared.names))]]
    return [np.concatenate(parts)] if config.pooled or config.method in CENTRALIZED else parts


def _class_weights(
    config: Config, prepared: Sites, parts: list[np.ndarray], device: torch.device
) -> Tensor | None:
    """Those in the loss."""
    weights, classes = config.class_weights, prepared.task.classes
    if isinstance(weights, list) and len(weights) != len(classes):
        raise ValueError(f"class_weights has {len(weights)} numbers, for the classes {classes}")
    if weights == "balanced" and prepared.task.has_masks:
        raise ValueError(f"for masks, class_weights needs a number for each of {classes}")
    if prepared.task.has_findings and config.clips_samples and config.balances:
        if weights == "auto":
            return None
        raise ValueError("under privacy, findings can't be balanced: give class_weights as numbers")
    # Clipping would cancel an image's weight, so the Federation applies it afterwards.
    if weights in (None, "equal") or weighs_after_clipping(config, prepared.task):
        return None
    if config.balances:
        if prepared.task.has_masks:
            return None
        weights = _balanced(prepared, np.concatenate(parts)).tolist()
    return torch.tensor(weights, dtype=torch.float32, device=device)


def weighs_after_clipping(config: Config, task: Task) -> bool:
    """The weights of a mask's classes and of findings stay in the loss, and turn the gradient."""
    return config.clips_samples and not task.has_masks and not task.has_findings


def _balanced(prepared: Sites, samples: np.ndarray) -> np.ndarray:
    """A finding's weight is that of the images that have it, beside those that lack it."""
    if prepared.task.has_findings:
        rows = np.asarray(prepared.train[0].images.labels)[samples]
        return (rows == 0).sum(0).clip(min=1) / (rows == 1).sum(0).clip(min=1)
    counts = np.bincount(prepared.groups[samples], minlength=len(prepared.task.classes))
    return counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    # It answers for the current device, and a machine's GPUs may differ.
    with (module := torch.get_device_module(device)).device(device):
        return module.is_bf16_supported(including_emulation=False)


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is cuda, but torch finds no GPU: see fastkl info")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
