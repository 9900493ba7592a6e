"""The third step: finds the one reader that suits all of a folder's images."""

import logging
import math
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastkl.data import formats, splitting
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader
from fastkl.data.samples import Sample, Splits

logger = logging.getLogger(__name__)

_DEFAULT_SIDE = 224
"""What large images, and images of different sizes, are resized to unless a size is given."""
_MOST_PIXELS = 512 * 512
"""Of an image that keeps its size by default."""
_FILES_PER_SITE = 100


def reader(root: Path, splits: Splits, options: LoadOptions) -> ImageReader:
    """Looks at every file's header, and at the values of some of those that need a window."""
    sizes, grey, deep, version = set(), True, False, options.reader_for((1, 1), 1).version
    unscaled: Splits = defaultdict(list)
    patients = defaultdict(set)
    for split, samples in splits.items():
        for sample in samples:
            header = formats.read_header(root / sample.image)
            if sample.mask:
                _require_same_shape(root, sample, header.size)
            sizes.add(header.size)
            grey &= header.grey
            if header.deep and header.own_window and version > 1:
                deep = True
            elif header.deep:
                unscaled[split].append(sample)
            if header.patient and not sample.patient:
                patients[split].add((sample.site, header.patient))
    if both := patients["train"] & patients["test"]:
        warnings.warn(
            f"{len(both)} of the DICOM files' PatientIDs are in both train and test, which makes "
            "test scores too good. A new run would keep them apart",
            stacklevel=2,
        )
    size = sizes.pop()
    if sizes or math.prod(size) > _MOST_PIXELS:
        size = _DEFAULT_SIDE, _DEFAULT_SIDE
    found = options.reader or replace(options.reader_for(size, 1 if grey else 3), deep=deep)
    if not unscaled:
        if options.window:
            kind = "images that are scaled by their own" if deep else "8-bit images"
            warnings.warn(f"the window is not used: {root} has only {kind}", stacklevel=2)
        return found
    samples = next(iter(unscaled.values()))
    if options.reader or found.window:
        found.read_image(root / samples[0].image)  # Refuses a misfit now, and not halfway through.
        return found
    window = _window(_extremes(root, samples, version))
    logger.info("the values %g to %g of deep images become 0 to 1", *window)
    return replace(found, window=window, window_inferred=True)


def _require_same_shape(root: Path, sample: Sample, image: formats.Size) -> None:
    mask = formats.read_header(root / sample.mask).size
    if not math.isclose(image[0] / image[1], mask[0] / mask[1], rel_tol=0.05):
        raise ValueError(
            f"{root / sample.image} is {image[0]}×{image[1]}, but its mask is {mask[0]}×{mask[1]}"
        )


def _extremes(root: Path, deep: list[Sample], version: int) -> np.ndarray:
    """The lowest and the highest value of some of each site's images, as [N, 2]."""
    extremes = []
    for site in dict.fromkeys(sample.site for sample in deep):
        files = [sample.image for sample in deep if sample.site == site]
        for index in splitting.sampled(len(files), _FILES_PER_SITE):
            values = formats.read_image(root / files[index], version).values
            extremes.append((values.min(), values.max()))
    return np.array(extremes, float)


def _window(found: np.ndarray) -> tuple[float, float]:
    """Widens the values' range to a bit depth, so that other images of the kind fit it too."""
    low, high = float(found.min()), float(found.max())
    bottom, top = 0 - _power_of_two(-low), _power_of_two(high)
    if top > 1 and high <= top - 1 and (found == found.round()).all():
        top -= 1
    if low == high or high - low >= (top - bottom) / 4:
        return (bottom, top) if bottom < top else (0.0, 1.0)
    # Far from zero, as when Hounsfield units are stored with 32,768 added.
    step = _power_of_two(high - low) / 4
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 0.0
