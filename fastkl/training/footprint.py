"""Refuses a run that can't fit in memory, before the system would kill it without a word."""

import functools
import math
import os

import torch
from torch import Tensor

from fastkl.training import networks
from fastkl.training.config import Config
from fastkl.training.task import Task

_COPIES_OF_THE_WEIGHTS = 3
"""At the least: the weights, their gradient and a momentum."""
_BYTES_PER_DRAW = 16
"""A run's indices are drawn in advance, and copied once."""
_TOO_SMALL_TO_MATTER = 1 << 20
"""Pixels in a step. Below it the estimate is skipped, since it would slow the smallest runs."""


def require_room(
    config: Config, name: str, task: Task, shape: tuple[int, ...], clients: int, on_cpu: bool
) -> None:
    """Counts only what is certain. A GPU reports its own lack of memory at once."""
    pixels = clients * config.batch * math.prod(shape)
    if networks.is_users(name) or pixels < _TOO_SMALL_TO_MATTER:
        return
    weights, activations = _model_bytes(name, task, task.normalisation.input_shape(shape))
    needed = weights
    if on_cpu and config.federated:
        # A server method's batch is never larger than its client's data.
        needed = _COPIES_OF_THE_WEIGHTS * weights + activations
    elif on_cpu:
        copies = 1 if config.head_only else _COPIES_OF_THE_WEIGHTS
        needed = clients * copies * weights + 4 * pixels
        needed += 0 if config.head_only else config.batch * activations
    sides, flag = (shape[:0:-1], "--size") if len(shape) == 3 else (shape[1:], "--patch")
    _require(
        needed,
        f"{name} at {clients} clients, with batches of {config.batch} images of "
        f"{'×'.join(map(str, sides))},",
        f"give a smaller {flag} or --batch-size, or fewer clients",
    )


def require_schedule(steps: int, clients: int, batch: int) -> None:
    needed = _BYTES_PER_DRAW * steps * clients * batch
    _require(needed, f"the order of {steps:,} steps' samples", "give fewer --epochs")


def _require(needed: int, subject: str, advice: str) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ValueError(
            f"{subject} needs over {needed / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:.0f} GB: {advice}"
        )


@functools.lru_cache(maxsize=8)
def _model_bytes(name: str, task: Task, shape: tuple[int, ...]) -> tuple[int, int]:
    """Its weights, and what one image makes autograd keep. The meta device allocates nothing."""
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None and tensor._base is None:
            kept[id(tensor)] = tensor
        return tensor

    try:
        with torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            model = networks.factory(name, task)(shape, task.outputs)
            model(torch.zeros(1, *shape))
    except Exception:  # The real trial pass will say what is wrong, if anything is.
        return 0, 0
    return sum(p.nbytes for p in model.parameters()), sum(t.nbytes for t in kept.values())
