"""Each step's samples and learning rate."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def batch_indices(parts: Sequence[np.ndarray], steps: int, size: int, seed: int) -> Tensor:
    """By step, client and sample. Each client shuffles its data once an epoch of its own."""
    rng, needed = np.random.default_rng(seed), steps * size
    streams = [
        np.concatenate([rng.permutation(part) for _ in range(-(-needed // len(part)))])[:needed]
        for part in parts
    ]
    return torch.from_numpy(np.stack([stream.reshape(steps, -1) for stream in streams], 1))


def cosine(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2
