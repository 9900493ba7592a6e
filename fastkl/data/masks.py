"""Reads a mask's classes from its grey values, its palette's indices or its colours."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fastkl.checks import abridged
from fastkl.data import decoding, dicom
from fastkl.data.imageset import IGNORE_INDEX

MaskValue = int | str
"""A grey value or a palette's index, or a colour as "#rrggbb"."""
GREY = 0x010101
"""Times a grey value, its colour."""
_LEAST_AREA = 8
"""Pixels whose neighbours all have their value, that make an area and not an edge."""


class DecodedMask(NamedTuple):
    """A mask at its own size."""

    codes: np.ndarray
    """[H, W] of grey values, or if `coloured`, of colours as 0xRRGGBB."""
    coloured: bool = False
    indices: np.ndarray | None = None
    """[H, W], if it has a palette."""
    lossy: bool = False


def decode(file: Path) -> DecodedMask:
    with decoding.naming(file):
        if decoding.is_dicom(file):
            return _from_array(dicom.stored_values(dicom.dataset(file, pixels=True)))
        with decoding.opened(file) as opened:
            image = ImageOps.exif_transpose(opened)
            lossy = opened.format in ("JPEG", "MPO")
        indices = np.asarray(image) if image.mode == "P" else None
        if not decoding.is_deep_grey(image) and image.mode != "L":
            image = decoding.opaque(image).convert("RGB")
        return _from_array(np.asarray(image))._replace(indices=indices, lossy=lossy)


def _from_array(values: np.ndarray) -> DecodedMask:
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise ValueError("a mask must hold whole numbers")
    if values.ndim == 2:
        return DecodedMask(values.astype(np.int32))
    red, green, blue = (values[..., channel].astype(np.int32) for channel in range(3))
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return DecodedMask(red)
    return DecodedMask(red << 16 | green << 8 | blue, coloured=True)


def read(
    file: Path, size: decoding.Size, values: Sequence[MaskValue], ignore: MaskValue | None
) -> np.ndarray:
    """[1, H, W]: class numbers as uint8, or without `values`, booleans."""
    mask = decode(file)
    with decoding.naming(file):
        marks = _numbers(mask, values, ignore) if values else foreground(mask)
    # Pillow's own booleans are bytes of 255, which torch does not expect.
    resized = Image.fromarray(marks.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
    return np.array(resized, marks.dtype)[None]


def _numbers(
    mask: DecodedMask, values: Sequence[MaskValue], ignore: MaskValue | None
) -> np.ndarray:
    if mask.lossy:
        raise ValueError("JPEG changes a mask's values. Save masks of several classes as PNG")
    numbers = {code_of(value): number for number, value in enumerate(values)}
    by_colour = isinstance(values[0], str)
    codes = colours(mask) if by_colour else mask.codes
    if not by_colour and mask.indices is not None:
        codes = _indices_or_greys(mask.indices, mask, values, ignore)
    elif mask.coloured and not by_colour:
        raise ValueError(f"it is in colour, but the masks' values are {abridged(values)}")
    if ignore is not None:
        numbers[code_of(ignore)] = IGNORE_INDEX
    present = distinct(codes)[0]
    if unknown := [code for code in present.tolist() if code not in numbers]:
        raise ValueError(
            f"it holds {abridged([colour_name(c) if by_colour else c for c in unknown])}, but the "
            f"masks' values are {abridged(values)}. Give mask_values, or ignore"
        )
    lookup = np.array([numbers[code] for code in present.tolist()], np.uint8)
    return lookup[np.searchsorted(present, codes)]


def _indices_or_greys(
    indices: np.ndarray, mask: DecodedMask, values: Sequence[MaskValue], ignore: MaskValue | None
) -> np.ndarray:
    """A palette of greys may be only a way to compress grey values, in an order left to chance."""
    used, greys = ({*distinct(each)[0].tolist()} for each in (indices, mask.codes))
    if mask.coloured or len(greys) < len(used):
        return indices
    return mask.codes if greys <= {*values} or not used <= {*values, ignore} else indices


def distinct(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values in order, and a flat position of each. Only where a run starts is sorted."""
    flat = codes.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values, first = np.unique(flat[starts], return_index=True)
    return values, starts[first]


def foreground(mask: DecodedMask) -> np.ndarray:
    """For 0 and one other value, or for a bright mask with soft edges or a JPEG's noise."""
    if not mask.lossy and np.count_nonzero(distinct(mask.codes)[0]) <= 1:
        return mask.codes != 0
    if marks_several(mask):
        raise ValueError(
            "it seems to mark several classes, or to be dim. A JPEG or blurred mask must mark one "
            "class brightly. For several, save exact values as PNG and give mask_values"
        )
    brightness = _channels(mask).max(0)
    return brightness > (127 if mask.lossy else brightness.max() / 2)


def marks_several(mask: DecodedMask) -> bool:
    """Whether a mask of several values is more than one bright class with blur or noise."""
    channels = _channels(mask)
    brightness = channels.max(0)
    top = max(int(brightness.max()), 255 * mask.lossy)
    if mask.lossy:
        # In steps of 16, since JPEG spreads an area over several values.
        areas = np.intersect1d(_areas(brightness, 12, step=16), range(48, 256))
        uneven = len(areas) and (areas[0] < 128 or areas[-1] - areas[0] > 32)
    else:
        noise = top / 10 if is_blurred(mask) else 0
        areas = _areas(brightness)
        areas = areas[areas > noise]
        uneven = len(areas) and areas[0] < top - noise
    if top < 128 or uneven:
        return True
    hues = channels[:, brightness > top * 0.75] > top / 2
    if not mask.coloured or not hues.size:
        return False
    # JPEG smears colours at an edge.
    counts = np.bincount(np.array([4, 2, 1]) @ hues)
    return bool(counts.max() < counts.sum() * (0.9 if mask.lossy else 1))


def is_blurred(mask: DecodedMask) -> bool:
    """Whether it has several values that cover no area, as soft edges and noise do."""
    brightness = _channels(mask).max(0)
    scattered = np.setdiff1d(distinct(brightness)[0], [0, brightness.max(), *_areas(brightness)])
    return len(scattered) >= 3 and scattered[-1] > max(brightness.max() / 2, 64)


def is_mostly_scattered(mask: DecodedMask) -> bool:
    """Whether far more of its values cover no area than a few thin classes would explain."""
    areas = len(_areas(mask.codes))
    return len(distinct(mask.codes)[0]) - areas > max(8, areas)


def _areas(brightness: np.ndarray, tolerance: int = 0, step: int = 1) -> np.ndarray:
    """The values that cover an area, in order, apart from the background's."""
    inner = brightness[1:-1, 1:-1]
    flat = inner > tolerance
    for row, column in ((0, 1), (2, 1), (1, 0), (1, 2)):
        beside = brightness[row : row + inner.shape[0], column : column + inner.shape[1]]
        flat &= abs(beside - inner) <= tolerance
    values, counts = np.unique(inner[flat] // step * step, return_counts=True)
    return values[counts >= _LEAST_AREA]


def _channels(mask: DecodedMask) -> np.ndarray:
    if not mask.coloured:
        return mask.codes[None]
    return np.stack([mask.codes >> shift & 255 for shift in (16, 8, 0)])


def colours(mask: DecodedMask) -> np.ndarray:
    return mask.codes if mask.coloured else mask.codes.astype(np.int64) * GREY


def code_of(value: MaskValue) -> int:
    return int(value[1:], 16) if isinstance(value, str) else value


def colour_name(code: int) -> str:
    return f"#{code:06x}"


def as_image(numbers: np.ndarray, values: Sequence[MaskValue]) -> Image.Image:
    codes = np.array([code_of(value) for value in values or (0, 255)])[numbers.astype(np.intp)]
    if values and isinstance(values[0], str):
        return Image.fromarray(np.dstack(list(_channels(DecodedMask(codes, True)))).astype("u1"))
    deep = any(code_of(value) > 255 for value in values)
    return Image.fromarray(codes.astype(np.uint16 if deep else np.uint8))
