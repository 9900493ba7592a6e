"""How files become tensors, in a form that is saved with a model."""

import math
import numbers
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastkl import checks
from fastkl.data import contrast, formats

if TYPE_CHECKING:
    from PIL import Image

_VERSIONS = 1, 2
_AIR = -500
"""A CT slice whose Hounsfield units all lie below this is rightly blank."""
_MOST_CLIPPED = 0.01
"""Of an image's pixels, that may lie outside an inferred window without a warning."""


@dataclass(frozen=True)
class ImageReader:
    """Reads any file in exactly the way that a data set's files were read.

    `load` makes one, and keeps it as its result's `reader`. It holds no file's name.

    Args:
        width: The width that images are resized to.
        height: The height that images are resized to.
        channels: 1 for grey, or 3 for RGB.
        window: The values that become 0 and 1 in CT, PET, and deep images that are not DICOM.
            Without it, those are refused. Other DICOM files are scaled by their own windows.
        window_inferred: Whether the window was found from the data. If so, an image that reaches
            beyond it gets a warning.
        mask_values: For each class, the value that marks it: a grey value or a palette's index,
            or a colour as `"#rrggbb"`. Leave it empty for masks of one class on black.
        ignore: The value that marks pixels without a class.
        deep: Whether to keep more than 8 bits even without a window.
        version: 2, or 1 for a model of release 0.2.0. That scales all deep images by `window`,
            and refuses none for what the window makes of it.

    Raises:
        ValueError: If an argument is out of range, or a mask's value is given twice.
        TypeError: If a size is not an integer.

    Examples:
        >>> from PIL import Image
        >>> Image.new("I;16", (40, 30), 1000).save("scan.png")
        >>> reader = fastkl.data.ImageReader(8, 8, channels=1, window=(0, 4000))
        >>> reader.read_image("scan.png").mean().item(), reader.original_size("scan.png")
        (0.25, (40, 30))
    """

    width: int
    height: int
    channels: int = 3
    window: tuple[float, float] | None = None
    window_inferred: bool = False
    mask_values: tuple[int | str, ...] = ()
    ignore: int | str | None = None
    deep: bool = False
    version: int = 2

    def __post_init__(self) -> None:
        values = tuple(map(_mask_value, self.mask_values))
        ignore = None if self.ignore is None else _mask_value(self.ignore)
        marks = [*values, *([] if ignore is None else [ignore])]
        if len(set(marks)) < len(marks) or len({*map(type, marks)}) > 1:
            raise ValueError(
                f"mask_values and ignore must differ, and be all numbers or all colours: {marks}"
            )
        if len(values) == 1 or len(values) > 255:
            raise ValueError("mask_values must hold 2 to 255 values, the background's among them")
        tidied = {
            "width": checks.integer("width", self.width),
            "height": checks.integer("height", self.height),
            "channels": int(checks.choice("channels", self.channels, (1, 3))),
            "window": None if self.window is None else _window(self.window),
            "mask_values": values,
            "ignore": ignore,
            "version": checks.choice("version", self.version, _VERSIONS),
        }
        for name, value in tidied.items():
            object.__setattr__(self, name, value)

    @property
    def shape(self) -> tuple[int, int, int]:
        """An image's channels, height and width."""
        return self.channels, self.height, self.width

    @property
    def dtype(self) -> torch.dtype:
        """That of the images: float32 if they are deep or there is a window, or else uint8."""
        return torch.float32 if self.deep or self.window else torch.uint8

    @property
    def nbytes(self) -> int:
        """What one image takes in memory."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read_image(self, file: str | os.PathLike[str]) -> Tensor:
        """Reads an image.

        Args:
            file: An image in any format that `load` reads.

        Returns:
            `[C, H, W]`: float32 in [0, 1] or uint8, as `dtype` says.

        Raises:
            ValueError: If the file can't be used, needs a window and there is none, or is turned
                flat or white by its window.
        """
        decoded = formats.read_image(Path(file), self.version)
        ready = decoded.scaled or decoded.values.dtype == np.uint8
        values = decoded.values if ready else self._scaled(decoded, file)
        pixels = torch.from_numpy(_resized(values, (self.width, self.height), self.channels))
        if pixels.dtype == self.dtype:
            return pixels
        return pixels / 255 if pixels.dtype == torch.uint8 else (pixels * 255).round().byte()

    def _scaled(self, deep: formats.Decoded, file: str | os.PathLike[str]) -> np.ndarray:
        if self.window is None:
            raise ValueError(
                f"can't use {file}: it is not an 8-bit image as the others were, and there "
                "is no window to scale it by"
            )
        values, (low, high) = deep.values, self.window
        shown = ((values - low) / (high - low)).clip(0, 1)
        shown = 1 - shown if deep.inverted else shown
        if self.version > 1 and not (deep.hounsfield and values.max() < _AIR):
            # A CT's window is meant to turn some tissues white.
            most_white = 1 if deep.hounsfield else 0.5
            try:
                contrast.require(values, shown, f"the window {low:g} to {high:g}", most_white)
            except ValueError as error:
                raise ValueError(
                    f"can't use {file}: {error}. Store all images in one unit, and give a window "
                    "that suits them"
                ) from None
        if self.window_inferred and ((values < low) | (values > high)).mean() > _MOST_CLIPPED:
            warnings.warn(
                f"{file} has values from {values.min():g} to {values.max():g}, and is clipped "
                f"to the window {low:g} to {high:g} that was found from other images",
                stacklevel=3,
            )
        return shown

    def read_mask(self, file: str | os.PathLike[str]) -> Tensor:
        """Reads a mask.

        Args:
            file: A mask in any format that `load` reads.

        Returns:
            `[1, H, W]`: class numbers as uint8, with `IGNORE_INDEX` for ignored pixels. Without
            `mask_values`, booleans.

        Raises:
            ValueError: If the file can't be used, or holds a value that marks no class.
        """
        from fastkl.data import mask_values

        size = self.width, self.height
        return torch.from_numpy(mask_values.read(Path(file), size, self.mask_values, self.ignore))

    def original_size(self, file: str | os.PathLike[str]) -> tuple[int, int]:
        """Finds the size that an image has before it is resized.

        Args:
            file: An image.

        Returns:
            Its width and height, once it is turned upright.
        """
        height, width = formats.read_image(Path(file), self.version).values.shape[:2]
        return width, height

    def mask_image(self, classes: Tensor) -> "Image.Image":
        """Draws a predicted mask with the values that the training masks had.

        Args:
            classes: Each pixel's class number, or a boolean, as `[H, W]`.

        Returns:
            An image to save as PNG. Without `mask_values`, it holds 0 and 255.
        """
        from fastkl.data import mask_values

        return mask_values.as_image(classes.cpu().numpy(), self.mask_values)

    def to_dict(self) -> dict[str, Any]:
        """Describes the reader.

        Returns:
            Its fields and a format version, ready for `json.dump`.
        """
        saved = asdict(self)
        return {"format": saved.pop("version"), **saved}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "ImageReader":
        """Rebuilds a reader.

        Args:
            saved: What `to_dict` gave.

        Returns:
            An equal reader.

        Raises:
            ValueError: If a later release of fastkl wrote it in another format.
        """
        names = [field.name for field in fields(cls)]
        given = {"deep": False, **saved, "version": saved.get("format")}
        if given["version"] not in _VERSIONS or not given.keys() >= set(names):
            raise ValueError(f"this is no ImageReader of format 1 or 2: {dict(saved)}")
        return cls(**{name: given[name] for name in names})


def _resized(values: np.ndarray, size: formats.Size, channels: int) -> np.ndarray:
    """[C, H, W] in the same dtype."""
    if np.atleast_3d(values).shape == (*size[::-1], channels):
        return np.atleast_3d(values).transpose(2, 0, 1).copy()
    from PIL import Image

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


def _window(window: Any) -> tuple[float, float]:
    ends = list(window) if isinstance(window, tuple | list) else []
    real = len(ends) == 2 and all(isinstance(end, numbers.Real) for end in ends)
    if not (real and -math.inf < ends[0] < ends[1] < math.inf):
        raise ValueError(f"window must be a lowest value and a higher one, not {window!r}")
    return float(ends[0]), float(ends[1])


def _mask_value(value: Any) -> int | str:
    if isinstance(value, numbers.Integral):
        return int(value)
    if not (isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value)):
        raise ValueError(f'a mask\'s value is an integer or a colour like "#ff0000", not {value!r}')
    return value.lower()
