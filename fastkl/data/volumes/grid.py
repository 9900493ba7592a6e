"""Where a volume's voxels lie in the patient, and the moves between grids."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastkl import extras

MOST_VOXELS = 512 * 512 * 2048
"""Over all of a case's channels."""
TOLERANCE = 0.1
"""Of a voxel, by which two places may differ and be the same. Headers round their numbers."""


def require_size(shape: Sequence[int], subject: str = "it has") -> None:
    if math.prod(shape) > MOST_VOXELS:
        raise ValueError(f"{subject} {sides(shape)} voxels, and the limit is {MOST_VOXELS:,}")


def sides(values: Sequence[float] | np.ndarray) -> str:
    return "×".join(f"{value:g}" for value in values)


@dataclass(frozen=True, eq=False)
class Grid:
    """`affine` takes a voxel's indices to millimetres rightwards, forwards and upwards: RAS."""

    shape: tuple[int, ...]
    affine: np.ndarray

    def __post_init__(self) -> None:
        if not np.isfinite(self.affine).all() or np.linalg.matrix_rank(self.affine[:3, :3]) < 3:
            raise ValueError("its header gives its voxels no size or no direction")

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def upright(self) -> "Grid":
        """The same voxels, with the axes swapped and reversed to come nearest to RAS."""
        orientations = extras.require("nibabel.orientations", "volumes")
        turn = orientations.io_orientation(self.affine)
        shape = tuple(self.shape[axis] for axis in np.argsort(turn[:, 0]))
        return Grid(shape, self.affine @ orientations.inv_ornt_aff(turn, self.shape))

    def shape_at(self, spacing: Sequence[float]) -> tuple[int, ...]:
        """That of the upright volume, once it is resampled."""
        own = self.upright
        return tuple(max(1, round(side)) for side in own.spacing * own.shape / spacing)

    def to_upright(self, values: Tensor) -> Tensor:
        return _oriented(values, self.affine, "RAS")

    def from_upright(self, values: Tensor) -> Tensor:
        codes = extras.require("nibabel", "volumes").aff2axcodes(self.affine)
        return _oriented(values, np.eye(4), "".join(codes))

    def require_same(self, other: "Grid", name: str) -> None:
        """The order and direction of the axes may differ, since undoing that loses nothing."""
        mine, its = self.upright, other.upright
        corners = np.array([*itertools.product(*((0, side) for side in mine.shape), [1])]).T
        apart = (mine.affine - its.affine) @ corners
        in_voxels = abs(np.linalg.solve(mine.affine, apart)).max()
        if mine.shape != its.shape or in_voxels > TOLERANCE:
            how = f"they lie up to {np.linalg.norm(apart, axis=0).max():.3g} mm apart"
            how = how if str(mine) == str(its) else f"{other}, and not {self}"
            raise ValueError(f"{name} is on another grid: {how}. Resample it to this one")

    def __str__(self) -> str:
        return f"{sides(self.shape)} voxels of {sides(self.spacing.round(3))} mm"


class Header(NamedTuple):
    """What is known of a file or a series without its voxels. NIfTI has only the first two."""

    grid: Grid
    channels: int = 1
    modality: str = ""
    patient: str = ""
    study: str = ""
    slices: tuple[Path, ...] = ()
    """A series' files, in order."""


def resized(values: Tensor, shape: Sequence[int], mode: str = "trilinear") -> Tensor:
    """[C, X, Y, Z] over the same extent, so that resizing back returns to the first grid."""
    if tuple(values.shape[1:]) == tuple(shape):
        return values
    resize = extras.monai().transforms.Resize(tuple(shape), mode=mode)
    return resize(values).as_subclass(Tensor).to(values.dtype)


def classes_at(logits: Tensor, shape: Sequence[int]) -> Tensor:
    """uint8 [1, *shape]. One class is resized at a time, since all might not fit in memory."""
    best = resized(logits[:1].float(), shape)
    classes = torch.zeros_like(best, dtype=torch.uint8)
    for number in range(1, len(logits)):
        own = resized(logits[number : number + 1].float(), shape)
        classes.masked_fill_(own > best, number)
        best = torch.maximum(best, own)
    return classes


def _oriented(values: Tensor, affine: np.ndarray, codes: str) -> Tensor:
    monai = extras.monai()
    placed = monai.data.MetaTensor(values, affine=torch.from_numpy(affine))
    return monai.transforms.Orientation(codes, labels=None)(placed).as_tensor().contiguous()
