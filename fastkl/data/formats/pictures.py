"""PNG, JPEG, TIFF and the like, through Pillow. imagecodecs decodes 16-bit colour."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fastkl import extras
from fastkl.data import formats
from fastkl.data.formats import Decoded, Format, ImageHeader

_TAG = ExifTags.Base
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
"""For each EXIF orientation. From 5 on, the axes are swapped first."""


class Pictures(Format):
    extensions = (
        *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
        *(".ppm", ".pgm"),
    )

    def header(self, file: Path) -> ImageHeader:
        with _opened(file) as image:
            stored = _stored(image)
            # A PNG would have to be decoded to look for EXIF after its pixels.
            turned = Image.Image.getexif(image).get(_TAG.Orientation, 1) > 4
            size = (image.height, image.width) if turned and image.format != "TIFF" else image.size
            grey = _is_deep_grey(image) or image.mode in ("1", "L", "LA")
            deep = _is_deep_grey(image) or _is_deep_colour(image)
            return ImageHeader(size, grey, deep, stored=stored)

    def image(self, file: Path) -> Decoded:
        with _opened(file) as image:
            if _is_deep_colour(image):
                return Decoded(_deep_colour(file, image))
            # Pillow inverts a white-is-zero TIFF only up to 8 bits.
            inverted = getattr(image, "tag_v2", {}).get(_TAG.PhotometricInterpretation) == 0
            truncated, upright = _loses_bits(image), ImageOps.exif_transpose(image)
        if _is_deep_grey(upright):
            return Decoded(np.asarray(upright, np.float32), inverted)
        values = _eight_bits(upright)
        if truncated and values.max() < 64:
            raise ValueError(
                "only the top 8 of its 16 bits can be read, and they are nearly black. Save it as "
                "a grey or RGB PNG"
            )
        return Decoded(values)

    def mask(self, file: Path) -> Decoded:
        with _opened(file) as opened:
            image, lossy = ImageOps.exif_transpose(opened), opened.format in ("JPEG", "MPO")
        values = (
            np.asarray(image) if _is_deep_grey(image) or image.mode == "L" else _eight_bits(image)
        )
        return Decoded(
            values, indices=np.asarray(image) if image.mode == "P" else None, lossy=lossy
        )


FORMAT = Pictures()


def require_size(stream: BinaryIO) -> None:
    """Of an image inside another file, if it is of a kind that Pillow knows."""
    with contextlib.suppress(Image.UnidentifiedImageError):
        _open(stream, ("JPEG", "JPEG2000")).close()


def _open(stream: BinaryIO, kinds: tuple[str, ...] | None = None) -> Image.Image:
    """Pillow's own limits lie above ours."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(stream, formats=kinds)
    except Image.DecompressionBombError:
        raise ValueError(f"it has too many pixels: the limit is {formats.MOST_PIXELS:,}") from None
    formats.require_size(image.size)
    return image


def _stored(image: Any) -> tuple[int, int | None]:
    """Of an image that was just opened: a TIFF's middle strip, a PNG's first chunk, or the rest."""
    if image.format == "TIFF" and _TAG.StripByteCounts in image.tag_v2:
        starts, lengths = image.tag_v2[_TAG.StripOffsets], image.tag_v2[_TAG.StripByteCounts]
        return (start := starts[len(starts) // 2]), start + lengths[len(starts) // 2]
    if image.format == "PNG":
        start = image.tile[0].offset
        return start, start + int.from_bytes(os.pread(image.fp.fileno(), 4, start - 8))
    if image.format in ("JPEG", "MPO"):
        return image.fp.tell(), None
    return image.tile[0].offset if image.tile else 0, None


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
        with open(file, "rb") as stream, _open(stream) as image:
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it holds several frames, and a file must hold one")
            yield image
    except Image.UnidentifiedImageError as error:
        raise ValueError("it is no image of a known format") from error


def _eight_bits(image: Image.Image) -> np.ndarray:
    """What is transparent turns black."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _is_deep_colour(image: Any) -> bool:
    """16-bit RGB, in a PNG or an interleaved TIFF that is not decoded yet."""
    planar = image.format == "TIFF" and image.tag_v2.get(_TAG.PlanarConfiguration) == 2
    if image.format not in ("PNG", "TIFF") or planar:
        return False
    return bool(re.search("RGB[AX]?;16", str(image.tile[0].args)))


def _deep_colour(file: Path, image: Image.Image) -> np.ndarray:
    """Pillow would keep only each value's high byte."""
    codecs = extras.require("imagecodecs", "recipes")
    decode = codecs.png_decode if image.format == "PNG" else codecs.tiff_decode
    values = decode(file.read_bytes()).astype(np.float32)
    values = values[..., :3] * (values[..., 3:] / 65535 if image.mode == "RGBA" else 1)
    orientation = image.getexif().get(_TAG.Orientation, 1)
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return np.ascontiguousarray(np.flip(values, _FLIPPED_AXES.get(orientation, ())))


def _loses_bits(image: Any) -> bool:
    """Whether it is one of the rarer forms of 16-bit colour, and is not decoded yet."""
    if image.format == "TIFF":
        return max(image.tag_v2.get(_TAG.BitsPerSample, (1,))) > 8
    if image.format == "PPM" and image.mode == "RGB":
        return image.tile[0].codec_name != "raw" and image.tile[0].args[-1] > 255
    return image.format == "PNG" and ";16" in str(image.tile[0].args)
