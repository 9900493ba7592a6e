"""Roughly how long some runs take, and how much memory, from a few passes on blank images."""

import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastkl.experiments import runner
from fastkl.training import networks, sites
from fastkl.training.config import Config
from fastkl.training.job import choose_device
from fastkl.training.methods import CENTRALIZED
from fastkl.training.task import BinarySegmentation, Classification, Task

# Training images, their shape and their classes, so that nothing is read or downloaded.
_PUBLISHED = {
    "cifar10": (50_000, (3, 32, 32), 10),
    "cifar100": (50_000, (3, 32, 32), 100),
    "mnist": (60_000, (1, 28, 28), 10),
    "fashion-mnist": (60_000, (1, 28, 28), 10),
    "kvasir-seg": (800, (3, 224, 224), 0),
}
_OVERHEAD = 1.3
"""A whole run against its forward and backward passes."""
_LONG_PASS = 0.1
"""Seconds. A pass that takes longer is scaled up to the batch, and not timed again."""
_VECTORS = 10
"""The most that a party holds: weights, a gradient, four of state and four of messages."""


class Cost(NamedTuple):
    """Of one run."""

    seconds: float
    bytes: float


class _Network:
    """A model on a device, which times its passes once."""

    def __init__(self, name: str, task: Task, shape: tuple[int, ...], device: torch.device) -> None:
        model = networks.build(name, shape, task, 0)
        self._model: nn.Module = model.to(device)
        self._shape, self._device = task.normalisation.input_shape(shape), device
        self._seconds: dict[tuple[int, bool], float] = {}
        self.weights = sum(param.nbytes for param in model.parameters())
        self.activations = self._activation_bytes()

    def seconds_per_image(self, batch: int, mixed: bool) -> float:
        count = min(2, batch)
        while (seconds := self._timed(count, mixed)) < _LONG_PASS and count < batch:
            count = min(4 * count, batch)
        return seconds / count

    def _timed(self, count: int, mixed: bool) -> float:
        if (count, mixed) not in self._seconds:
            # The first pass of a size allocates, and on a GPU chooses its kernels.
            self._seconds[count, mixed] = min(self._pass(count, mixed) for _ in range(2))
        return self._seconds[count, mixed]

    def _pass(self, count: int, mixed: bool) -> float:
        start = time.perf_counter()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=mixed):
            total = self._forward(count)
        total.backward()
        total.item()
        return time.perf_counter() - start

    def _forward(self, count: int) -> Tensor:
        return self._model(torch.zeros(count, *self._shape, device=self._device)).sum()

    def _activation_bytes(self) -> int:
        """What one image makes autograd keep."""
        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self._forward(2)
        for param in self._model.parameters():
            kept.pop(param.untyped_storage().data_ptr(), None)
        return sum(kept.values()) // 2


def described(configs: Iterable[Config], jobs: int) -> str:
    """For runs that share a device, `jobs` at a time."""
    configs, before = list(configs), torch.get_num_threads()
    jobs = min(jobs, len(configs))
    torch.set_num_threads(threads := runner.threads_each(jobs))
    try:
        found = costs(configs)
    finally:
        torch.set_num_threads(before)
    device = choose_device(configs[0].device)
    name = f"this CPU with {threads} thread{'s' * (threads > 1)} for a run"
    if device.type == "cuda":
        name = f"the {torch.get_device_module(device).get_device_name(device)}"
    # Runs that share a GPU gain little from it.
    seconds = sum(cost.seconds for cost in found) / (jobs if device.type == "cpu" else 1)
    gigabytes = math.ceil(jobs * max(cost.bytes for cost in found) / 1e8) / 10
    return (
        f"The rest take roughly {_duration(seconds)} on {name}, and their tensors up to about "
        f"{gigabytes:g} GB."
    )


def costs(configs: Iterable[Config]) -> list[Cost]:
    data: dict[tuple[Any, ...], tuple[int, tuple[int, ...], Task]] = {}
    built: dict[tuple[Any, ...], _Network] = {}
    found = []
    for config in configs:
        if (source := (config.data, config.size, config.samples, config.model)) not in data:
            data[source] = _data(config)
        images, shape, task = data[source]
        name, device = config.model or task.default_model, choose_device(config.device)
        if (kind := (name, shape, task.has_masks)) not in built:
            built[kind] = _Network(name, task, shape, device)
        network, mixed = built[kind], config.mixed_precision and device.type != "cpu"
        epochs = config.rounds * config.passes_per_round if config.federated else config.epochs
        seconds = _OVERHEAD * network.seconds_per_image(config.batch, mixed) * images * epochs
        # Per-sample gradients take about that much longer.
        seconds *= 3 if config.clips_samples else 1
        # Bytes, and when they are corrupted, a copy in float16.
        pixels = images * math.prod(shape) * (3 if config.corrupts else 1)
        found.append(Cost(seconds, pixels + _training_bytes(config, name, network)))
    return found


def _data(config: Config) -> tuple[int, tuple[int, ...], Task]:
    if config.data not in _PUBLISHED:
        prepared = sites.prepare(config)
        return len(prepared.groups), prepared.shape, prepared.task
    images, (channels, *sides), classes = _PUBLISHED[config.data]
    task = Classification(tuple(map(str, range(classes)))) if classes else BinarySegmentation()
    shape = channels, *(config.size or side for side in sides)
    return min(images, config.samples or images), shape, task


def _training_bytes(config: Config, name: str, network: _Network) -> int:
    clients, activations = config.client_count, config.batch * network.activations
    if config.federated:
        per_sample = 2 * config.batch * config.clips_samples
        return (_VECTORS + clients + per_sample) * network.weights + activations
    clients = 1 if config.method in CENTRALIZED else clients
    together = clients if config.compile or name in networks.BATCHED else 1
    return _VECTORS * (clients + 1) * network.weights + together * activations


def _duration(seconds: float) -> str:
    for unit, length in ("days", 86_400), ("hours", 3600):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds / 60:.0f} minutes" if seconds >= 90 else "a minute"
