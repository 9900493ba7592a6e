"""Volumes that stay on disk, and the patches that a model trains on."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastkl import extras
from fastkl.data.imageset import ImageSet, Indices
from fastkl.data.samples import IGNORE_INDEX, Sample
from fastkl.data.streaming import ImageStream
from fastkl.data.volumes import cases, grid
from fastkl.data.volumes.reader import VolumeReader

_CENTRES = 256
"""For each class of a case."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VolumeStream(ImageStream):
    """An item is a whole case at the reader's spacing: `[C, X, Y, Z]`, and its mask `[X, Y, Z]`.

    Cases differ in size, so `read` and `batches` give one at a time. They leave a mask at its own
    spacing, where it is scored.
    """

    reader: VolumeReader

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        image, mask = (each[0] for each in self.read([int(index)]))
        if not self.has_masks:
            return image, mask
        return image, grid.resized(mask, image.shape[1:], "nearest-exact")[0].long()

    def read(self, indices: Indices) -> tuple[Tensor, Tensor]:
        if len(indices) != 1:
            raise ValueError("volumes differ in size, so they are read one at a time")
        file = self.files[index := int(indices[0])]
        image = self.reader.read_image(self.root / file.image)
        if self.labels is not None:
            return image[None], self.labels[index][None]
        return image[None], self.reader.read_mask(self.root / file.mask)[None]

    def batches(
        self, indices: Iterable[Indices], workers: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        return (self.read([int(index)]) for batch in indices for index in batch)

    def overviews(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return Patches(self.take(indices)).overviews(torch.arange(len(indices)))

    def in_memory(self) -> ImageSet:
        raise ValueError("volumes differ in size, so they stay on disk")

    @cached_property
    def patches(self) -> "Patches":
        return Patches(self)


def unlabelled(path: Path, reader: VolumeReader) -> VolumeStream:
    """One file or series, or the cases in a folder."""
    is_one = path in cases.parts(path) and path.exists()
    if not (paths := [path] if is_one else path.is_dir() and list(cases.listed(path).values())):
        raise FileNotFoundError(f"found no NIfTI file and no DICOM series in {path}")
    samples = [Sample(reader.case(each).path.name) for each in paths]
    return VolumeStream(
        root=paths[0].parent,
        files=samples,
        class_numbers=torch.full((len(samples),), -1),
        reader=reader,
        names=[sample.name for sample in samples],
    )


class _Stored(NamedTuple):
    """A case in the scratch file."""

    start: int
    shape: tuple[int, ...]
    centres: list[np.ndarray]


class Patches:
    """Reads every case once, into a scratch file from which a patch is cut without decoding.

    That file has no name, so it goes when the process ends, even by a crash.
    """

    def __init__(self, volumes: ImageStream) -> None:
        self._utils = extras.monai().transforms.utils
        self._channels, self._patch = volumes.shape[0], volumes.shape[1:]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._classes = len(volumes.classes)
        self._cases = [self._store(*volumes[index]) for index in range(len(volumes))]

    def draw(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """One patch of each case, by torch's random stream. So a case gives one gradient."""
        return _batch(map(self._draw, indices.tolist()))

    def overviews(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Voxels from all over each case, in a patch's shape, for statistics of the whole."""
        return _batch(map(self._overview, indices.tolist()))

    def _store(self, image: Tensor, mask: Tensor) -> _Stored:
        start, marks = self._file.tell(), mask.byte()[None].numpy()
        try:
            # The mask is a last channel, whose numbers float16 holds exactly.
            for part in (image.clamp(-1e4, 1e4).numpy(), marks):
                self._file.write(part.astype(np.float16, order="C").data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"can't keep the resampled volumes in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a disk with more room"
            ) from error
        centres = self._utils.map_classes_to_indices(marks, self._classes, None, 0, _CENTRES)
        return _Stored(start, tuple(mask.shape), [each.astype(np.int32) for each in centres])

    def _voxels(self, case: _Stored) -> np.ndarray:
        """Mapped anew each time, so that the pages that were read do not pile up in the process."""
        return np.memmap(self._file, np.float16, "r", case.start, (self._channels + 1, *case.shape))

    def _draw(self, index: int) -> np.ndarray:
        """Half are centred on the background, and the others on one of the case's classes."""
        case, random = self._cases[index], np.random.RandomState(int(torch.randint(2**32, ())))
        centres = [each for each in case.centres if len(each)] or [np.zeros(1, int)]
        ratios = [max(1, len(centres) - 1)] + [1] * (len(centres) - 1)
        (centre,) = self._utils.generate_label_classes_crop_centers(
            self._patch, 1, case.shape, centres, ratios, random, allow_smaller=True
        )
        sides = np.minimum(self._patch, case.shape)
        starts = np.subtract(centre, sides // 2)
        found = self._voxels(case)[:, *map(slice, starts, starts + sides)]
        # As the sliding window pads a small volume.
        margins = [(0, 0), *((each // 2, each - each // 2) for each in self._patch - sides)]
        mask = np.pad(found[-1:], margins, constant_values=IGNORE_INDEX)
        return np.concatenate([np.pad(found[:-1], margins, "edge"), mask])

    def _overview(self, index: int) -> np.ndarray:
        case = self._cases[index]
        pairs = zip(case.shape, self._patch, strict=True)
        places = ((2 * np.arange(count) + 1) * side // (2 * count) for side, count in pairs)
        return self._voxels(case)[np.ix_(np.arange(self._channels + 1), *places)]


def _batch(each: Iterable[np.ndarray]) -> tuple[Tensor, Tensor]:
    found = torch.from_numpy(np.stack(list(each)))
    return found[:, :-1].float(), found[:, -1:].byte()
