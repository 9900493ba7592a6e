"""Colour images of 16 bits a channel, of which Pillow keeps only each value's high byte."""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageOps

_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_truncated(image: Any) -> bool:
    """Whether Pillow will drop bits of this image, which must not be decoded yet."""
    if image.format == "PPM":
        return any(
            tile[0] != "raw" and image.mode == "RGB" and tile[3][-1] > 255 for tile in image.tile
        )
    if image.format == "TIFF":
        return max(image.tag_v2.get(258, (1,))) > 8  # BitsPerSample
    return image.format == "PNG" and ";16" in _raw_mode(image.tile[0])


def is_readable(image: Any) -> bool:
    """Whether `values` can recover them."""
    planar = image.format == "TIFF" and image.tag_v2.get(284) == 2  # PlanarConfiguration
    if image.format not in ("PNG", "TIFF") or planar:
        return False
    return bool(re.fullmatch("RGB[AX]?;16[BLN]", _raw_mode(image.tile[0])))


def values(high: Image.Image, again: Any) -> np.ndarray:
    """[H, W, 3] of float32. Decoding `again` in the wrong byte order gives the low bytes."""
    mode = _raw_mode(again.tile[0])
    mode = mode[:-1] + _OTHER_ORDER[mode[-1]]
    arguments = [mode if isinstance(t[3], str) else (mode, *t[3][1:]) for t in again.tile]
    again.tile = [t._replace(args=args) for t, args in zip(again.tile, arguments, strict=True)]
    whole = np.asarray(high, np.float32) * 256 + np.asarray(ImageOps.exif_transpose(again))
    return whole[..., :3] * (whole[..., 3:] / 65535) if high.mode == "RGBA" else whole


def _raw_mode(tile: Any) -> str:
    return tile[3] if isinstance(tile[3], str) else tile[3][0]
