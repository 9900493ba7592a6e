"""Reads a mask's classes from its grey values, its palette's indices or its colours."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fastkl.checks import abridged
from fastkl.data import formats
from fastkl.data.samples import IGNORE_INDEX

MaskValue = int | str
"""A grey value or a palette's index, or a colour as "#rrggbb"."""
GREY = 0x010101
"""Times a grey value, its colour."""
_LEAST_AREA = 8
"""Pixels whose neighbours all have their value, that make an area and not an edge."""


class Mask:
    """A mask at its own size."""

    def __init__(self, file: Path) -> None:
        with formats.of(file) as kind:
            values, _, self.indices, self.lossy = kind.mask(file)[:4]
            if values.dtype.kind == "f" and (values != values.round()).any():
                raise ValueError("a mask must hold whole numbers")
        planes = np.atleast_3d(values).transpose(2, 0, 1).astype(np.int32, order="C")
        self.coloured = bool((planes[1:] != planes[0]).any())
        self.channels = planes if self.coloured else planes[:1]
        self.brightness = self.channels.max(0)
        self.codes = planes[0] << 16 | planes[1] << 8 | planes[2] if self.coloured else planes[0]
        """[H, W] of grey values, or if `coloured`, of colours as 0xRRGGBB."""

    def colours(self) -> np.ndarray:
        return self.codes if self.coloured else self.codes.astype(np.int64) * GREY


def read(
    file: Path, size: formats.Size, values: Sequence[MaskValue], ignore: MaskValue | None
) -> np.ndarray:
    """[1, H, W]: class numbers as uint8, or without `values`, booleans."""
    mask = Mask(file)
    with formats.of(file):
        marks = _numbers(mask, values, ignore) if values else foreground(mask)
    # Pillow's own booleans are bytes of 255, which torch does not expect.
    resized = Image.fromarray(marks.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
    return np.array(resized, marks.dtype)[None]


def _numbers(mask: Mask, values: Sequence[MaskValue], ignore: MaskValue | None) -> np.ndarray:
    if mask.lossy:
        raise ValueError("JPEG changes a mask's values. Save masks of several classes as PNG")
    numbers = {code_of(value): number for number, value in enumerate(values)}
    by_colour = isinstance(values[0], str)
    codes = mask.colours() if by_colour else mask.codes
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
    indices: np.ndarray, mask: Mask, values: Sequence[MaskValue], ignore: MaskValue | None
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


def foreground(mask: Mask) -> np.ndarray:
    """For 0 and one other value, or for a bright mask with soft edges or a JPEG's noise."""
    if not mask.lossy and np.count_nonzero(distinct(mask.codes)[0]) <= 1:
        return mask.codes != 0
    if marks_several(mask):
        raise ValueError(
            "it seems to mark several classes, or to be dim. A JPEG or blurred mask must mark one "
            "class brightly. For several, save exact values as PNG and give mask_values"
        )
    return mask.brightness > (127 if mask.lossy else mask.brightness.max() / 2)


def marks_several(mask: Mask) -> bool:
    """Whether a mask of several values is more than one bright class with blur or noise."""
    brightness = mask.brightness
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
    hues = mask.channels[:, brightness > top * 0.75] > top / 2
    if not mask.coloured or not hues.size:
        return False
    # JPEG smears colours at an edge.
    counts = np.bincount(np.array([4, 2, 1]) @ hues)
    return bool(counts.max() < counts.sum() * (0.9 if mask.lossy else 1))


def is_blurred(mask: Mask) -> bool:
    """Whether it has several values that cover no area, as soft edges and noise do."""
    brightness = mask.brightness
    scattered = np.setdiff1d(distinct(brightness)[0], [0, brightness.max(), *_areas(brightness)])
    return len(scattered) >= 3 and scattered[-1] > max(brightness.max() / 2, 64)


def is_mostly_scattered(mask: Mask) -> bool:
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


def code_of(value: MaskValue) -> int:
    return int(value[1:], 16) if isinstance(value, str) else value


def colour_name(code: int) -> str:
    return f"#{code:06x}"


def as_image(numbers: np.ndarray, values: Sequence[MaskValue]) -> Image.Image:
    codes = np.array([code_of(value) for value in values or (0, 255)])[numbers.astype(np.intp)]
    if values and isinstance(values[0], str):
        return Image.fromarray(np.dstack([codes >> 16, codes >> 8, codes]).astype("u1"))
    deep = any(code_of(value) > 255 for value in values)
    return Image.fromarray(codes.astype(np.uint16 if deep else np.uint8))
