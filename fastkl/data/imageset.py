"""Images in memory, with their labels or masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet(Dataset[tuple[Tensor, Tensor]]):
    """A Dataset of images in memory, each with a class or a mask. `load` returns one.

    An item is a pair: a float32 image as `[C, H, W]` in [0, 1], and either its class number or
    its float32 mask of 0 and 1. Indexing with a slice or a tensor of indices gives a batch.

    Args:
        pixels: The images as `[N, C, H, W]`: uint8, or floating point in [0, 1].
        targets: Class numbers as `[N]`, or boolean masks as `[N, 1, H, W]`.
        names: A name for each sample.
        classes: The classes' names, in the order of their numbers. Leave it empty for masks.
        sites: For each sample, its site's position in `site_names`.
        site_names: The sites' names.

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
    """Class numbers as `[N]`, or boolean masks as `[N, 1, H, W]`."""
    names: Sequence[str]
    """Each sample's file below the root folder, or its index in the published data set."""
    classes: Sequence[str] = ()
    """The classes' names, in the order of their numbers. It is empty for masks."""
    sites: Tensor | None = None
    """For each sample, its site's position in `site_names`. None unless the folder has sites."""
    site_names: Sequence[str] = ()
    """The names of the sites' folders, in sorted order."""

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        """An index, or a tensor of them for a batch."""
        targets = self.targets[index]
        return as_floats(self.pixels[index]), targets if self.classes else targets.float()

    def take(self, indices: Tensor) -> "ImageSet":
        """Copies some of the samples.

        Args:
            indices: The samples' positions, as a tensor of integers.

        Returns:
            A new ImageSet with those samples in that order, and the same classes and site names.
        """
        return replace(
            self,
            pixels=self.pixels[indices],
            targets=self.targets[indices],
            names=[self.names[index] for index in indices.tolist()],
            sites=None if self.sites is None else self.sites[indices],
        )


def as_floats(pixels: Tensor) -> Tensor:
    """A float32 copy in [0, 1]."""
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.to(torch.float32, copy=True)
