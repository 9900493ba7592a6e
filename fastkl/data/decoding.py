"""Turns image and mask files into arrays of one size."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

Size = tuple[int, int]
"""Width and height."""
_MOST_IN_BETWEEN = 0.5
"""Of a mask's foreground, that may be neither dark nor bright, as an edge is."""


class ImageInfo(NamedTuple):
    """What can be known of an image without decoding its pixels."""

    size: Size
    grey: bool
    deep: bool
    """More than 8 bits."""


def read_info(file: Path) -> ImageInfo:
    with _opened(file) as image:
        if image.mode == "F" or (image.format != "MPO" and getattr(image, "n_frames", 1) > 1):
            raise ValueError("it holds floating-point values or several frames")
        # A PNG would have to be decoded to look for EXIF after its pixels.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) > 4
        size = (image.height, image.width) if turned and image.format != "TIFF" else image.size
        deep = image.mode.startswith("I")
        return ImageInfo(size, deep or image.mode in ("1", "L", "LA"), deep)


def read_image(file: Path, wanted: ImageInfo) -> np.ndarray:
    """[C, H, W], as uint8 or, if `wanted` is deep, float32 in [0, 1]."""
    with _opened(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):
            values = np.asarray(image, np.float32) / 65535
            if values.min() < 0 or values.max() > 1:
                raise ValueError("its values don't fit 16 bits without a sign")
            image = Image.fromarray(values)
        else:
            image = _opaque(image).convert("L" if wanted.grey else "RGB")
        shrinks = wanted.size[0] * wanted.size[1] <= image.width * image.height
        resampling = Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR
        pixels = np.atleast_3d(np.asarray(image.resize(wanted.size, resampling))).transpose(2, 0, 1)
    return pixels / np.float32(255) if wanted.deep and pixels.dtype == np.uint8 else pixels


def read_mask(file: Path, size: Size) -> np.ndarray:
    """[1, H, W] of booleans."""
    with _opened(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if not image.mode.startswith("I") and image.mode != "L":
            image = _opaque(image).convert("RGB")
        values = np.atleast_3d(np.asarray(image))
        brightness = np.maximum.reduce([values[..., c] for c in range(values.shape[2])])
        foreground = (
            brightness > 127 if opened.format == "JPEG" else _foreground(values, brightness)
        )
        return np.asarray(Image.fromarray(foreground).resize(size, Image.Resampling.NEAREST))[None]


def _foreground(values: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """For 0 and one other value, or for a bright mask with soft edges or a JPEG's noise."""
    top = int(brightness.max())
    if top < 128 and len(np.unique(values[brightness > 0], axis=0)) <= 1:
        return brightness > 0
    bright = brightness > top * 0.75
    between = np.bincount(brightness[(brightness > top / 16) & ~bright])
    # A second class is one value over an area, where an edge is spread over many.
    second_class = between.sum() > 16 and between.max() > _MOST_IN_BETWEEN * between.sum()
    colours = values[bright] > top / 2
    if top < 128 or second_class or (colours != colours[0]).any():
        raise ValueError("it seems to mark several classes, and a mask must mark one")
    return brightness > top / 2


def _opaque(image: Image.Image) -> Image.Image:
    """What is transparent turns black."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"can't use {file}: {error}") from error
