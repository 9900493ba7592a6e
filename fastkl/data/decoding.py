"""Turns an image file of any format into an upright array."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fastkl.data import deep_colour, dicom
from fastkl.data.walking import PILLOW_EXTENSIONS

Size = tuple[int, int]
"""Width and height."""


class ImageInfo(NamedTuple):
    """What can be known of an image without decoding its pixels."""

    size: Size
    grey: bool
    deep: bool
    """Its values are not 0 to 255, so they need a window."""
    patient: str = ""


class DecodedImage(NamedTuple):
    """An image at its own size."""

    values: np.ndarray
    """[H, W] or [H, W, 3]: uint8, or float32 if it is deep."""
    inverted: bool = False
    """Its lowest value is white."""


def read_info(file: Path) -> ImageInfo:
    with naming(file):
        if is_dicom(file):
            found = dicom.dataset(file, pixels=False)
            size, patient = (found.Columns, found.Rows), str(found.get("PatientID") or "")
            return ImageInfo(size, dicom.is_grey(found), dicom.is_deep(found), patient)
        with opened(file) as image:
            # A PNG would have to be decoded to look for EXIF after its pixels.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) > 4
            size = (image.height, image.width) if turned and image.format != "TIFF" else image.size
            grey = is_deep_grey(image) or image.mode in ("1", "L", "LA")
            deep = is_deep_grey(image) or deep_colour.is_readable(image)
            return ImageInfo(size, grey, deep)


def read_image(file: Path) -> DecodedImage:
    with naming(file):
        if is_dicom(file):
            found = dicom.dataset(file, pixels=True)
            decoded = DecodedImage(
                dicom.values(found), dicom.is_deep(found) and dicom.is_inverted(found)
            )
        else:
            decoded = _from_pillow(file)
        if decoded.values.dtype != np.uint8 and not np.isfinite(decoded.values).all():
            raise ValueError("some of its values are NaN or infinite")
        return decoded


def resized(values: np.ndarray, size: Size, channels: int) -> np.ndarray:
    """[C, H, W] in the same dtype."""
    if np.atleast_3d(values).shape == (*size[::-1], channels):
        return np.atleast_3d(values).transpose(2, 0, 1).copy()
    shrinks = size[0] * size[1] <= values.shape[0] * values.shape[1]
    resampling = Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR
    if values.dtype == np.uint8:
        image = Image.fromarray(values).convert("L" if channels == 1 else "RGB")
        return np.atleast_3d(np.array(image.resize(size, resampling))).transpose(2, 0, 1)
    if values.ndim == 3 and channels == 1:
        values = values @ np.array([0.299, 0.587, 0.114], np.float32)  # As Pillow's "L".
    planes = np.atleast_3d(values).transpose(2, 0, 1)
    planes = np.stack([np.asarray(Image.fromarray(p).resize(size, resampling)) for p in planes])
    return planes.repeat(channels // len(planes), 0)


def _from_pillow(file: Path) -> DecodedImage:
    with opened(file) as image:
        # Pillow inverts a white-is-zero TIFF only up to 8 bits.
        inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        readable, truncated = deep_colour.is_readable(image), deep_colour.is_truncated(image)
        upright = ImageOps.exif_transpose(image)
    if is_deep_grey(upright):
        return DecodedImage(np.asarray(upright, np.float32), inverted)
    if readable:
        with opened(file) as image:
            return DecodedImage(deep_colour.values(upright, image))
    upright = opaque(upright)
    values = np.asarray(upright if upright.mode in ("L", "RGB") else upright.convert("RGB"))
    if truncated and values.max() < 64:
        raise ValueError(
            "only the top 8 of its 16 bits can be read, and they are nearly black. Save it as a "
            "grey or RGB PNG"
        )
    return DecodedImage(values)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def is_dicom(file: Path) -> bool:
    return file.suffix.lower() not in PILLOW_EXTENSIONS


def opaque(image: Image.Image) -> Image.Image:
    """What is transparent turns black."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))


@contextlib.contextmanager
def opened(file: Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
    with open(file, "rb") as stream, Image.open(stream) as image:
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
            raise ValueError("it holds several frames, and a file must hold one")
        yield image


@contextlib.contextmanager
def naming(file: Path) -> Iterator[None]:
    """Decoders raise errors of many types for a damaged file, and none of them names it."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"can't use {file}: it is no image of a known format") from error
    except Exception as error:
        raise ValueError(f"can't use {file}: {' '.join(str(error).split())}") from error
