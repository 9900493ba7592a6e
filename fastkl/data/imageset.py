"""Images in memory, with their labels or masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet(Dataset[tuple[Tensor, Tensor]]):
    """Gives a float32 image in [0, 1], and its class or its float32 mask of 0 and 1."""

    pixels: Tensor
    """[N, C, H, W]: uint8, or floating point in [0, 1]."""
    targets: Tensor
    """Classes as [N], or masks as boolean [N, 1, H, W]."""
    names: Sequence[str]
    """Each sample's file below the root, or its index in the published data set."""
    classes: Sequence[str] = ()
    """Empty for masks."""
    sites: Tensor | None = None
    """Each sample's place in `site_names`, if the folder has real sites."""
    site_names: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        """An index, or a tensor of them for a batch."""
        targets = self.targets[index]
        return as_floats(self.pixels[index]), targets if self.classes else targets.float()

    def take(self, indices: Tensor) -> "ImageSet":
        """A copy of some samples."""
        return replace(
            self,
            pixels=self.pixels[indices],
            targets=self.targets[indices],
            names=[self.names[index] for index in indices.tolist()],
            sites=None if self.sites is None else self.sites[indices],
        )


def as_floats(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.to(torch.float32, copy=True)
