"""Each step's samples and learning rate."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_STREAM = 4
"""Keeps a site's own draws apart from the others that the run's seed makes."""


def own_batch_indices(part: np.ndarray, steps: int, size: int, seed: int, site: int) -> Tensor:
    """As `batch_indices` for one client, whatever the others hold and however long the run is."""
    return batch_indices([part], steps, size, [seed, _STREAM, site])


def batch_indices(
    parts: Sequence[np.ndarray], steps: int, size: int, seed: int | list[int]
) -> Tensor:
    """By step, client and sample. Each client shuffles its data once an epoch of its own."""
    rng, needed = np.random.default_rng(seed), steps * size
    streams = [
        np.concatenate([rng.permutation(part) for _ in range(-(-needed // len(part)))])[:needed]
        for part in parts
    ]
    return torch.from_numpy(np.stack([stream.reshape(steps, -1) for stream in streams], 1))


def lr_factor(step: int, steps: int, warmup: float = 0.0) -> float:
    """A cosine from 1 to 0, times a linear ramp over the first `warmup` share of the steps."""
    cosine = (1 + math.cos(math.pi * step / steps)) / 2
    return cosine * min(1, (step + 1) / (warmup * steps)) if warmup else cosine
