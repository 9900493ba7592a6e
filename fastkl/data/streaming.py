"""Images that stay on disk until they are needed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastkl import checks
from fastkl.data import memory
from fastkl.data.imageset import Images, ImageSet, Indices
from fastkl.data.listing import ImageFile
from fastkl.data.reader import ImageReader

_Request = tuple[list[ImageFile], list[int] | None]
"""A batch's files, and their labels unless they have masks."""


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
    """

    root: Path
    files: Sequence[ImageFile]
    class_numbers: Tensor | None
    reader: ImageReader
    names: Sequence[str]
    classes: Sequence[str] = ()
    sites: Tensor | None = None
    site_names: Sequence[str] = ()
    patients: Sequence[str] | None = None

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
        return self._batch_reader.read(self._request(indices))

    def batches(
        self, indices: Iterable[Indices], workers: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives one batch after another, as `read` does.

        Args:
            indices: The positions of each batch's samples.
            workers: The number of DataLoader workers that read the files ahead.

        Yields:
            The batches' pixels and targets, in order.

        Raises:
            ValueError: If a file can't be used.
        """
        loader = DataLoader(
            self._batch_reader,
            batch_size=None,
            sampler=map(self._request, indices),
            num_workers=checks.integer("workers", workers, 0),
            # Without a generator of its own, a DataLoader would draw from the global one.
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, ValueError):
                raise batch
            yield batch[0], batch[1]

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
        )

    def _masks(self) -> Iterable[Tensor]:
        return (self.reader.read_mask(self.root / file.mask) for file in self.files)

    @property
    def _batch_reader(self) -> "_BatchReader":
        return _BatchReader(self.root, self.reader, torch.uint8 if self.classes else torch.bool)

    def _request(self, indices: Indices) -> _Request:
        chosen = torch.as_tensor(indices, dtype=torch.int64)
        labels = None if self.labels is None else self.labels[chosen].tolist()
        return [self.files[index] for index in chosen.tolist()], labels


@dataclass(frozen=True)
class _BatchReader(Dataset[Any]):
    """Is sent each batch's files, so that no worker needs its own copy of the whole list."""

    root: Path
    reader: ImageReader
    mask_dtype: torch.dtype

    def read(self, request: _Request) -> tuple[Tensor, Tensor]:
        files, labels = request
        pixels = torch.empty(len(files), *self.reader.shape, dtype=self.reader.dtype)
        for index, file in enumerate(files):
            pixels[index] = self.reader.read_image(self.root / file.image)
        if labels is not None:
            return pixels, torch.tensor(labels, dtype=torch.int64)
        masks = torch.empty(len(files), 1, *self.reader.shape[1:], dtype=self.mask_dtype)
        for index, file in enumerate(files):
            masks[index] = self.reader.read_mask(self.root / file.mask)
        return pixels, masks

    def __getitem__(self, request: Any) -> tuple[Tensor, Tensor] | ValueError:
        """Returns an error, because the DataLoader would put a traceback in its message."""
        try:
            return self.read(request)
        except ValueError as error:
            return error
