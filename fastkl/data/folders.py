"""Reads the files of a listing into memory."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fastkl.data import decoding
from fastkl.data.imageset import ImageSet
from fastkl.data.listing import FilesBySplit, ImageFile

logger = logging.getLogger(__name__)

MIXED_SIDE = 224
"""What images of different sizes are resized to, unless a size is given."""


def read(splits: FilesBySplit, wanted: Sequence[str], side: int | None) -> list[ImageSet]:
    """All splits decide the classes, channels and size, so that they agree."""
    entries = [entry for members in splits.values() for entry in members]
    infos = [decoding.read_info(entry.image) for entry in entries]
    for entry, info in zip(entries, infos, strict=True):
        if isinstance(entry.target, Path):
            _require_same_shape(entry, info.size, decoding.read_info(entry.target).size)
    sizes = {info.size for info in infos}
    if side is None and len(sizes) > 1:
        side = MIXED_SIDE
    common = decoding.ImageInfo(
        sizes.pop() if side is None else (side, side),
        all(info.grey for info in infos),
        any(info.deep for info in infos),
    )
    classes = sorted({entry.target for entry in entries if isinstance(entry.target, str)})
    sites = sorted({entry.site for entry in entries} - {""})
    return [_read(splits[split], common, classes, sites) for split in wanted]


def require_room(shape: Sequence[int], itemsize: int) -> None:
    needed, memory = (
        math.prod(shape) * itemsize,
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    )
    if needed > memory / 2:
        raise ValueError(
            f"{shape[0]} images of {shape[3]}×{shape[2]} need {needed / 1e9:.0f} GB, which is over "
            "half of this machine's memory: give a smaller size"
        )


def _require_same_shape(entry: ImageFile, image: decoding.Size, mask: decoding.Size) -> None:
    if not math.isclose(image[0] / image[1], mask[0] / mask[1], rel_tol=0.05):
        raise ValueError(
            f"{entry.image} is {image[0]}×{image[1]}, but its mask is {mask[0]}×{mask[1]}"
        )


def _read(
    entries: Sequence[ImageFile], common: decoding.ImageInfo, classes: list[str], sites: list[str]
) -> ImageSet:
    width, height = common.size
    shape = len(entries), 1 if common.grey else 3, height, width
    require_room(shape, 4 if common.deep else 1)
    logger.info("reading %d images as %d×%d", len(entries), width, height)
    pixels = np.empty(shape, np.float32 if common.deep else np.uint8)
    targets = np.empty(len(entries), np.int64)
    if not classes:
        targets = np.empty((len(entries), 1, height, width), bool)
    numbers = {name: number for number, name in enumerate(classes)}
    for index, (_, image, target, _) in enumerate(entries):
        pixels[index] = decoding.read_image(image, common)
        targets[index] = (
            numbers[target] if isinstance(target, str) else decoding.read_mask(target, common.size)
        )
    if entries and not classes and not targets.any():
        raise ValueError(
            f"every mask is empty, {entries[0].target} among them. A JPEG mask must be bright "
            "where it marks something"
        )
    return ImageSet(
        torch.from_numpy(pixels),
        torch.from_numpy(targets),
        [entry.name for entry in entries],
        classes,
        torch.tensor([sites.index(e.site) for e in entries], dtype=torch.int64) if sites else None,
        sites,
    )
