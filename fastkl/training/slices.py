"""Slices of a volume and its masks, in the form in which a report shows flat images."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastkl.data import IGNORE_INDEX
from fastkl.data.volumes.grid import resized

_SIDE = 160


def through_foreground(
    spacing: tuple[float, ...], image: Tensor, mask: Tensor, predicted: Tensor
) -> list[tuple[Tensor, ...]]:
    """The axial, coronal and sagittal slices that have most of the mask, as radiologists view them.

    All are upright [C, X, Y, Z], and `spacing` is the image's. It shows the first channel.
    """
    mask = resized(mask, image.shape[1:], "nearest-exact")
    marked = ((mask != 0) & (mask != IGNORE_INDEX))[0]
    marked = marked if marked.any() else predicted[0] != 0
    extents, found = np.multiply(image.shape[1:], spacing), []
    for axis in (2, 1, 0):
        others = [each for each in range(3) if each != axis]
        areas = marked.sum(others)
        index = int(areas.argmax()) if areas.any() else len(areas) // 2
        width, height = np.ceil(_SIDE * extents[others] / extents[others].max()).astype(int)
        planes = (each[0].select(axis, index).T.flip(0, 1) for each in (image, mask, predicted))
        found.append(tuple(_squared(plane, int(height), int(width)) for plane in planes))
    return found


def _squared(plane: Tensor, height: int, width: int) -> Tensor:
    """[1, 1, side, side], with the patient's proportions."""
    plane = F.interpolate(
        plane[None, None].to(torch.float32), (height, width), mode="nearest-exact"
    )
    left, top = max(0, _SIDE - width) // 2, max(0, _SIDE - height) // 2
    return F.pad(plane, (left, _SIDE - width - left, top, _SIDE - height - top)).byte()
