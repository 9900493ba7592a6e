"""How a reader of version 1 sees DICOM. Models of release 0.2.0 learned from this: it must stay."""

from typing import Any

import numpy as np
from pydicom.pixels import apply_modality_lut

from fastkl.data.formats import Decoded
from fastkl.data.formats.dicom import pipeline


def shown(stored: np.ndarray, found: Any) -> Decoded:
    inverted = found.PhotometricInterpretation == "MONOCHROME1"
    if found.PhotometricInterpretation == "PALETTE COLOR":
        return pipeline.shown(stored, found)
    if not pipeline.is_deep(found):
        return Decoded(255 - stored if inverted else stored)
    if "ModalityLUTSequence" in found:
        values = apply_modality_lut(stored, found).astype(np.float32)
    else:
        slope, intercept = pipeline.rescale(found)
        values = (stored * slope + intercept).astype(np.float32)
    marker = found.get("PixelPaddingValue")
    if isinstance(marker, int) and stored.dtype.kind == "i":
        padding = stored == np.array(marker).astype(stored.dtype)
        if marker and not padding.all():
            values[padding] = values[~padding].min()
    return Decoded(values, inverted)
