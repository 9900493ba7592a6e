"""Images that stay on disk until they are needed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastkl import checks
from fastkl.data import memory
from fastkl.data.imageset import Images, ImageSet, Indices
from fastkl.data.reader import ImageReader
from fastkl.data.samples import Sample

_Request = tuple[Path, ImageReader, list[Sample], np.ndarray | torch.dtype]
"""A batch's files, and their labels or their masks' dtype. No worker needs the whole list."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ImageStream(Images):
    """A Dataset that reads each image when it is asked for. `load(..., stream=True)` returns one.

    Its items are described under `Images`, and equal those of the `ImageSet` of the same files.

    Args:
        root: The folder that the files are in.
        files: Each sample's image and mask, below `root`.
        class_numbers: Each sample's class, or None for masks.
        reader: What reads the files.
        names: A name for each sample.
        classes: The classes' names, in the order of their numbers. Empty for binary masks.
        sites: For each sample, its site's position in `site_names`.
        site_names: The sites' names.
        patients: Each sample's patient.
        groups: The same name for samples that `hold_out` must not divide. By default, `patients`.
    """

    root: Path
    files: Sequence[Sample]
    class_numbers: Tensor | None
    reader: ImageReader
    names: Sequence[str]
    classes: Sequence[str] = ()
    sites: Tensor | None = None
    site_names: Sequence[str] = ()
    patients: Sequence[str] | None = None
    groups: Sequence[str] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reader.shape

    @property
    def labels(self) -> Tensor | None:
        return self.class_numbers

    @property
    def nbytes(self) -> int:
        masks = self.has_masks * self.reader.width * self.reader.height
        return len(self) * (self.reader.nbytes + masks)

    @property
    def paths(self) -> list[Path]:
        """Each sample's image file."""
        return [self.root / file.image for file in self.files]

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        """An index, or a slice or a tensor of them for a batch."""
        chosen = torch.as_tensor(range(len(self))[index] if isinstance(index, slice) else index)
        if chosen.dtype == torch.bool:
            chosen = chosen.nonzero().flatten()
        pixels, targets = self.read(chosen.flatten())
        return self._item(*(t.view((*chosen.shape, *t.shape[1:])) for t in (pixels, targets)))

    def read(self, indices: Indices) -> tuple[Tensor, Tensor]:
        return _read(self._request(indices))

    def batches(
        self, indices: Iterable[Indices], workers: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        workers = checks.integer("workers", workers, 0)
        return read_ahead(_read, map(self._request, indices), workers)

    def take(self, indices: Tensor) -> "ImageStream":
        return replace(
            self,
            files=[self.files[index] for index in indices.tolist()],
            class_numbers=None if self.labels is None else self.labels[indices],
            **self._details(indices),
        )

    def in_memory(self) -> ImageSet:
        memory.require_room(self.nbytes, len(self), self.reader)
        return ImageSet(
            *self.read(torch.arange(len(self))),
            self.names,
            self.classes,
            self.sites,
            self.site_names,
            patients=self.patients,
            reader=self.reader,
            groups=self.groups,
        )

    def _masks(self) -> Iterable[Tensor]:
        return (self.reader.read_mask(self.root / file.mask) for file in self.files)

    def _request(self, indices: Indices) -> _Request:
        chosen = torch.as_tensor(indices, dtype=torch.int64)
        masks = torch.uint8 if self.classes else torch.bool
        targets = masks if self.labels is None else self.labels[chosen].numpy()
        return self.root, self.reader, [self.files[index] for index in chosen.tolist()], targets


def _read(request: _Request) -> tuple[Tensor, Tensor]:
    root, reader, files, targets = request
    pixels = torch.empty(len(files), *reader.shape, dtype=reader.dtype)
    for index, file in enumerate(files):
        pixels[index] = reader.read_image(root / file.image)
    if isinstance(targets, np.ndarray):
        return pixels, torch.from_numpy(targets)
    masks = torch.empty(len(files), 1, *reader.shape[1:], dtype=targets)
    for index, file in enumerate(files):
        masks[index] = reader.read_mask(root / file.mask)
    return pixels, masks


def read_ahead(
    read: Callable[[Any], tuple[Tensor, Tensor]], requests: Iterable[Any], workers: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """`read` of each request in order, in that many DataLoader workers."""
    # Without a generator of its own, a DataLoader would draw from the global one.
    for batch in DataLoader(
        _Reads(read), None, sampler=requests, num_workers=workers, generator=torch.Generator()
    ):
        if isinstance(batch, Exception):
            raise batch
        yield batch[0], batch[1]


@dataclass(frozen=True)
class _Reads(Dataset[Any]):
    read: Callable[[Any], tuple[Tensor, Tensor]]

    def __getitem__(self, request: Any) -> tuple[Tensor, Tensor] | Exception:
        try:
            return self.read(request)
        except (OSError, ValueError) as error:
            # If it were raised, the DataLoader would add the worker's traceback to its message.
            return error
