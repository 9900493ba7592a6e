"""What all sets of images have in common, and the set that is held in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastkl import checks
from fastkl.data import splitting
from fastkl.data.reader import ImageReader

Indices = Tensor | Sequence[int]


class Images(Dataset[tuple[Tensor, Tensor]], ABC):
    """A Dataset of images, each with a class or a mask: an `ImageSet` or an `ImageStream`.

    An item is a float32 image as `[C, H, W]` in [0, 1], and its target. That is a class number,
    a binary mask as float32 `[1, H, W]`, or a mask of class numbers as int64 `[H, W]`, in which
    255 marks ignored pixels. Several findings are float32 `[classes]`: 1 if present, 0 if absent
    and -1 if not known. Indexing with a slice or a tensor of indices gives a batch.
    """

    names: Sequence[str]
    """Each sample's file below the root folder, or its index in the published data set."""
    classes: Sequence[str]
    """The classes' names, in the order of their numbers. It is empty for binary masks."""
    sites: Tensor | None
    """For each sample, its site's position in `site_names`. None unless the folder has sites."""
    site_names: Sequence[str]
    """The names of the sites' folders, in sorted order."""
    reader: ImageReader | None
    """Reads other files as these were read. `load` always sets it."""
    patients: Sequence[str] | None
    """Each sample's patient, after the site's name if there is one. None if none is known."""
    groups: Sequence[str] | None
    """The same name for samples that no split divides, such as copies. Empty for the others."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """An image's channels, height and width."""

    @property
    @abstractmethod
    def labels(self) -> Tensor | None:
        """Each sample's class number or findings, for which no image is read. None for masks."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """What the images and masks take when they are in memory."""

    @property
    def has_masks(self) -> bool:
        """Whether the targets are masks."""
        return self.labels is None

    @property
    def has_findings(self) -> bool:
        """Whether an image may have several of the classes, or none."""
        return self.labels is not None and self.labels.dim() == 2

    @abstractmethod
    def read(self, indices: Indices) -> tuple[Tensor, Tensor]:
        """Gives a batch in the compact form that an `ImageSet` stores.

        Args:
            indices: The samples' positions.

        Returns:
            Their pixels and their targets.
        """

    @abstractmethod
    def take(self, indices: Tensor) -> Self:
        """Chooses some of the samples.

        Args:
            indices: The samples' positions, as a tensor of integers.

        Returns:
            A new set with those samples in that order, and the same classes and site names.
        """

    @abstractmethod
    def in_memory(self) -> "ImageSet":
        """Reads whatever is still on disk.

        Returns:
            The same samples in memory.

        Raises:
            ValueError: If they would take over half of the memory.
        """

    @abstractmethod
    def _masks(self) -> Iterable[Tensor]: ...

    def batches(
        self, indices: Iterable[Indices], workers: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives one batch after another, as `read` does.

        Args:
            indices: The positions of each batch's samples.
            workers: The number of DataLoader workers that read a stream's files ahead.

        Returns:
            The batches' pixels and targets, in order.

        Raises:
            ValueError: If a stream's file can't be used.
        """
        return map(self.read, indices)

    def mask_counts(self) -> Tensor:
        """Counts the pixels of each class in each mask, and reads no image.

        Returns:
            `[N, classes]`, without the ignored pixels. Binary masks have two classes.

        Raises:
            ValueError: If the targets are not masks.
        """
        if not self.has_masks:
            raise ValueError("these images have labels, not masks")
        counts = torch.zeros(len(self), len(self.classes) or 2, dtype=torch.int64)
        for row, mask in zip(counts, self._masks(), strict=True):
            row += mask.flatten().byte().bincount(minlength=len(row))[: len(row)]
        return counts

    def hold_out(self, share: float = splitting.TEST_SHARE) -> tuple[Tensor, Tensor]:
        """Chooses samples for validation, with all of a patient's images and copies on one side.

        Args:
            share: The part to hold out.

        Returns:
            The positions that are kept and those that are held out. They are always the same.

        Raises:
            ValueError: If `share` is not between 0 and 1.
        """
        zeros = [0] * len(self)
        classes = None if self.has_findings else self.labels
        sites, labels = (zeros if t is None else t.tolist() for t in (self.sites, classes))
        strata = list(zip(sites, labels, strict=True))
        share = checks.fraction("share", share)
        kept, held = splitting.hold_out(strata, self.groups or self.patients, share, sites)
        return torch.from_numpy(kept), torch.from_numpy(held)

    def __len__(self) -> int:
        return len(self.names)

    def _item(self, pixels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.has_masks:
            targets = targets.squeeze(-3).long() if self.classes else targets.float()
        return as_floats(pixels), targets.float() if self.has_findings else targets

    def _details(self, indices: Tensor) -> dict[str, Any]:
        """What is known of those samples, apart from their pixels and targets."""
        chosen = indices.tolist()
        return {
            "names": [self.names[index] for index in chosen],
            "sites": None if self.sites is None else self.sites[indices],
            "patients": self.patients and [self.patients[index] for index in chosen],
            "groups": self.groups and [self.groups[index] for index in chosen],
        }


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet(Images):
    """A Dataset of images in memory, each with a class or a mask. `load` returns one.

    Its items are described under `Images`.

    Args:
        pixels: The images as `[N, C, H, W]`: uint8, or floating point in [0, 1].
        targets: Class numbers as `[N]`, findings as `[N, classes]`, or masks as `[N, 1, H, W]`:
            boolean, or uint8 classes.
        names: A name for each sample.
        classes: The classes' names, in the order of their numbers. Empty for binary masks.
        sites: For each sample, its site's position in `site_names`.
        site_names: The sites' names.
        patients: Each sample's patient.
        reader: What read the files.
        groups: The same name for samples that `hold_out` must not divide. By default, `patients`.

    Examples:
        >>> pixels = torch.full((2, 3, 8, 8), 255, dtype=torch.uint8)
        >>> images = fastkl.data.ImageSet(pixels, torch.tensor([1, 0]), ["a", "b"], ["cat", "dog"])
        >>> image, target = images[0]
        >>> image.max().item(), images.classes[target]
        (1.0, 'dog')
    """

    pixels: Tensor
    """The images as they are stored: `[N, C, H, W]`, uint8 or floating point in [0, 1]."""
    targets: Tensor
    """Class numbers as `[N]`, findings as `[N, classes]`, or masks as `[N, 1, H, W]`."""
    names: Sequence[str]
    classes: Sequence[str] = ()
    sites: Tensor | None = None
    site_names: Sequence[str] = ()
    _: KW_ONLY
    patients: Sequence[str] | None = None
    reader: ImageReader | None = None
    """Reads other files as these were read. `load` always sets it."""
    groups: Sequence[str] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    @property
    def labels(self) -> Tensor | None:
        return self.targets if self.classes and self.targets.dim() < 4 else None

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + self.has_masks * self.targets.nbytes

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        """An index, or a tensor of them for a batch."""
        return self._item(self.pixels[index], self.targets[index])

    def read(self, indices: Indices) -> tuple[Tensor, Tensor]:
        chosen = torch.as_tensor(indices, dtype=torch.int64)
        # index_select is several times as fast as indexing.
        return self.pixels.index_select(0, chosen), self.targets.index_select(0, chosen)

    def take(self, indices: Tensor) -> "ImageSet":
        pixels, targets = self.pixels[indices], self.targets[indices]
        return replace(self, pixels=pixels, targets=targets, **self._details(indices))

    def in_memory(self) -> "ImageSet":
        return self

    def _masks(self) -> Iterable[Tensor]:
        return self.targets


def as_floats(pixels: Tensor) -> Tensor:
    """A float32 copy in [0, 1]."""
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.to(torch.float32, copy=True)
