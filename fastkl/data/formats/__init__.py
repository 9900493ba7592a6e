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


class Format(ABC):
    """A kind of file. Its errors need not name the file."""

    extensions: tuple[str, ...]

    @abstractmethod
    def header(self, file: Path) -> ImageHeader: ...

    @abstractmethod
    def image(self, file: Path) -> Decoded: ...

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


def read_header(file: Path) -> ImageHeader:
    with of(file) as kind:
        return kind.header(file)


def read_image(file: Path) -> Decoded:
    with of(file) as kind:
        decoded = kind.image(file)
        if decoded.values.dtype != np.uint8 and not np.isfinite(decoded.values).all():
            raise ValueError("some of its values are NaN or infinite")
        return decoded
