"""Decodes files. Each module here is one kind of file, and is found by its `FORMAT`."""

import contextlib
import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastkl import extras

Size = tuple[int, int]
"""Width and height."""
MOST_PIXELS = 8192 * 8192


class ImageHeader(NamedTuple):
    """What can be known of an image without decoding its pixels."""

    size: Size
    grey: bool
    deep: bool
    """Its values are not 0 to 255, so they need a window."""
    patient: str = ""
    study: str = ""
    series: str = ""
    """These three are DICOM's PatientID, StudyInstanceUID and SeriesInstanceUID."""
    own_window: bool = False
    """It is scaled by itself, and needs no window even if it is deep."""
    stored: tuple[int, int | None] = 0, None
    """The start and end of bytes that hold its pixels, and that a copy with other notes shares."""


class Decoded(NamedTuple):
    """An image or a mask, upright and at its own size."""

    values: np.ndarray
    """[H, W] or [H, W, 3]. An image's are uint8, or float32 if it is deep."""
    inverted: bool = False
    """An image's lowest value is white."""
    indices: np.ndarray | None = None
    """[H, W], if a mask has a palette."""
    lossy: bool = False
    """Compression has changed a mask's values."""
    scaled: bool = False
    """A deep image's values already run from 0 for black to 1 for white."""
    hounsfield: bool = False


class Format(ABC):
    """A kind of file. Its errors need not name the file."""

    extensions: tuple[str, ...]

    def is_image(self, file: Path) -> bool:
        """False for what a format holds besides images, such as reports."""
        return True

    @abstractmethod
    def header(self, file: Path) -> ImageHeader: ...

    @abstractmethod
    def image(self, file: Path) -> Decoded: ...

    def image_of_version_1(self, file: Path) -> Decoded:
        """For an ImageReader of that version."""
        return self.image(file)

    @abstractmethod
    def mask(self, file: Path) -> Decoded: ...


@functools.cache
def by_extension() -> dict[str, Format]:
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = [extras.require(module, "recipes").FORMAT for module in modules]
    return {extension: each for each in found for extension in each.extensions}


def extension(name: str) -> str:
    """That of a known format, or else none."""
    name = name.lower()
    return next(filter(name.endswith, by_extension()), "")


@contextlib.contextmanager
def of(file: Path) -> Iterator[Format]:
    """The file's format. Decoders raise errors of many types, so any error is given its name."""
    try:
        # Scanners give DICOM files any extension, or none.
        yield by_extension()[extension(file.name) or ".dcm"]
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"can't use {file}: {' '.join(str(error).split())}") from error


def require_size(size: Size) -> None:
    if size[0] * size[1] > MOST_PIXELS:
        raise ValueError(f"it has {size[0]}×{size[1]} pixels, and the limit is {MOST_PIXELS:,}")


def read_header(file: Path) -> ImageHeader:
    with of(file) as kind:
        return kind.header(file)


def read_image(file: Path, version: int = 2) -> Decoded:
    with of(file) as kind:
        decoded = kind.image_of_version_1(file) if version == 1 else kind.image(file)
        if decoded.values.dtype != np.uint8 and not np.isfinite(decoded.values).all():
            raise ValueError("some of its values are NaN or infinite")
        return decoded
