"""How volumes become tensors, in a form that is saved with a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastkl import checks
from fastkl.data.reader import ImageReader
from fastkl.data.samples import IGNORE_INDEX
from fastkl.data.volumes import grid, intensity
from fastkl.data.volumes.cases import Case, naming

_FORMAT = 1
_SAVED = "patch", "spacing", "modalities", "window", "mask_values", "ignore"


@dataclass(frozen=True, kw_only=True)
class VolumeReader(ImageReader):
    """Reads a case upright, at one spacing, and scaled. Its `shape` is that of a patch.

    Axes run from left to right, from back to front, and from foot to head. `of` makes one.
    """

    patch: tuple[int, ...]
    spacing: tuple[float, ...]
    modalities: tuple[str, ...]

    @classmethod
    def of(
        cls,
        patch: Sequence[int],
        spacing: Sequence[float],
        modalities: Sequence[str],
        window: Sequence[float] | None,
        mask_values: Sequence[int | str],
        ignore: int | str | None,
    ) -> Self:
        has_ct = any(map(intensity.is_ct, modalities))
        if window and not has_ct:
            raise ValueError(
                f"a volume's window is for CT, but the modalities are {checks.abridged(modalities)}"
            )
        if any(isinstance(value, str) for value in (*mask_values, ignore)):
            raise ValueError("a volume's mask_values and ignore are numbers, and not colours")
        grid.require_size((*patch, len(modalities)), "a patch has")
        return cls(
            patch[0],
            patch[1],
            1,
            (window[0], window[1]) if window else intensity.WINDOW if has_ct else None,
            mask_values=tuple(mask_values),
            ignore=ignore,
            patch=tuple(patch),
            spacing=tuple(map(float, spacing)),
            modalities=tuple(modalities),
        )

    def __post_init__(self) -> None:
        object.__setattr__(self, "channels", 1)  # An image may have only 1 or 3.
        super().__post_init__()
        object.__setattr__(self, "channels", len(self.modalities))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.patch

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def case(self, path: str | os.PathLike[str]) -> Case:
        """Refuses whatever the headers show to be unusable."""
        found = Case(Path(path), self.modalities)
        with naming(found.path):
            if len(found.modalities) != self.channels:
                raise ValueError(
                    f"it has {len(found.modalities)} channels, but the modalities are "
                    f"{checks.abridged(self.modalities)}"
                )
            subject = f"at a spacing of {grid.sides(self.spacing)} mm it would have"
            grid.require_size((*found.grid.shape_at(self.spacing), self.channels), subject)
        return found

    def read_image(self, file: str | os.PathLike[str]) -> Tensor:
        """The whole case at `spacing`, as float32 [C, X, Y, Z]."""
        case = self.case(file)
        channels = zip(case.values(), self.modalities, case.modalities, strict=True)
        with naming(case.path):
            scaled = torch.stack([intensity.scaled(*each, self.window) for each in channels])
        return grid.resized(scaled, case.grid.shape_at(self.spacing))

    def read_mask(self, file: str | os.PathLike[str]) -> Tensor:
        """Class numbers as uint8 [1, X, Y, Z]: upright, but at the file's own spacing."""
        marks, present = marks_in(Path(file))
        numbers = {value: number for number, value in enumerate(self.mask_values)}
        numbers |= {} if self.ignore is None else {self.ignore: IGNORE_INDEX}
        if unknown := [value for value in present if value not in numbers]:
            raise ValueError(
                f"can't use {file}: it holds {checks.abridged(unknown)}, but the masks' values "
                f"are {checks.abridged(self.mask_values)}. Give mask_values, or ignore"
            )
        lookup = torch.tensor([numbers[value] for value in present], dtype=torch.uint8)
        return lookup[torch.bucketize(marks, marks.new_tensor(present), out_int32=True)]

    def mask_for(self, file: str | os.PathLike[str], logits: Tensor) -> Tensor:
        """Each voxel's class on that case's own grid, with the axes in its own order."""
        own = self.case(file).grid
        return own.from_upright(grid.classes_at(logits, own.upright.shape).cpu())[0]

    def to_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, **{name: getattr(self, name) for name in _SAVED}}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        if saved.get("format") != _FORMAT or not saved.keys() >= set(_SAVED):
            raise ValueError(f"this is no reader of volumes of format {_FORMAT}: {dict(saved)}")
        return cls.of(*(saved[name] for name in _SAVED))


def marks_in(file: Path) -> tuple[Tensor, list[int]]:
    """A mask's upright voxels, and the values among them in order."""
    marks = Case(file).values()
    flat = marks.flatten().numpy()
    present = np.unique(flat[np.concatenate([[True], flat[1:] != flat[:-1]])])
    if len(marks) > 1 or len(present) > IGNORE_INDEX + 1 or (present != present.round()).any():
        raise ValueError(
            f"can't use {file}: a mask has one channel of at most 256 whole numbers. Resample "
            "masks by nearest neighbour"
        )
    return marks, present.astype(int).tolist()
