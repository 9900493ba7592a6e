"""Random crops and flips, done for a whole batch on the device that holds it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_STREAM = 2
"""Keeps these draws apart from the others that the run's seed makes."""


def draw(batches: Sequence[int], height: int, width: int, seed: int, *site: int) -> Tensor:
    """For each sample of `batches`, a shape: its shift down, its shift right, and 1 to mirror it.

    A shift is at most an eighth of the side, which is the usual 4 pixels on CIFAR. A whole run's
    draws are made at the start, so they are the same on any device and after a resume. A `site`
    has a stream of its own.
    """
    rng, down, right = np.random.default_rng([seed, _STREAM, *site]), height // 8, width // 8
    lowest, highest = (-down, -right, 0), (down, right, 1)
    return torch.from_numpy(rng.integers(lowest, highest, (*batches, 3), np.int16, endpoint=True))


def crop_and_flip(images: Tensor, draws: Tensor) -> Tensor:
    """Takes [N, C, H, W] of any dtype. What a shift uncovers is filled in by reflection."""
    down, right, mirrored = draws.long()[:, :, None].unbind(1)
    rows, columns = _sources(images.shape[2], down), _sources(images.shape[3], right)
    columns = torch.where(mirrored > 0, columns.flip(1), columns)
    shifted = images.gather(2, rows[:, None, :, None].expand_as(images))
    return shifted.gather(3, columns[:, None, None, :].expand_as(images))


def _sources(side: int, shifts: Tensor) -> Tensor:
    """For each image, the row or column that each one is read from."""
    places = (torch.arange(side, device=shifts.device) - shifts).abs()
    return side - 1 - (side - 1 - places).abs()
