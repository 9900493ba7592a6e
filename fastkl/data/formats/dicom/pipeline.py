"""From stored values to what is shown: the modality, VOI and presentation steps of PS3.4, N.2."""

from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi, apply_windowing

from fastkl.data import contrast
from fastkl.data.formats import Decoded

_RADIOGRAPHS = "CR", "DX", "MG", "IO", "PX", "RG", "RF", "XA"
_MODALITIES = {
    "CT Image": "CT",
    "Positron": "PT",
    "PET Image": "PT",
    "Radiography": "CR",
    "X-Ray": "DX",
}
"""By the name of the SOP class, for a file that states none."""


def is_grey(found: Any) -> bool:
    return found.PhotometricInterpretation in ("MONOCHROME1", "MONOCHROME2")


def is_deep(found: Any) -> bool:
    """Whether its values are anything but 0 to 255 from black to white."""
    if found.PhotometricInterpretation == "PALETTE COLOR":
        return False
    plain = found.BitsAllocated == found.get("BitsStored") == 8 and not found.PixelRepresentation
    return not plain or "ModalityLUTSequence" in found or rescale(found) != (1, 0)


def has_own_window(found: Any) -> bool:
    """Whether its values have no unit that other files share. Floats are measurements."""
    measured = _is_hounsfield(found) or modality(found) == "PT" or "BitsStored" not in found
    return not (measured and is_grey(found) and is_deep(found))


def rescale(found: Any) -> tuple[float, float]:
    """The slope and intercept."""
    for holder in _holders(found, "PixelValueTransformationSequence"):
        slope, intercept = holder.get("RescaleSlope"), holder.get("RescaleIntercept")
        if slope == 0:
            raise ValueError("its RescaleSlope is 0")
        if slope or intercept:
            return float(slope or 1), float(intercept or 0)
    return 1, 0


def shown(stored: np.ndarray, found: Any) -> Decoded:
    """CT and PET stop after the first step, since one window must scale them all."""
    if found.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, found)[..., :3]
        return Decoded((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8))
    if not is_grey(found):
        if found.BitsStored > 16:
            raise ValueError(f"its colours have {found.BitsStored} bits, and at most 16 are read")
        top = np.float32(2**found.BitsStored - 1)
        return Decoded(stored / top, scaled=True) if is_deep(found) else Decoded(stored)
    shape = found.get("PresentationLUTShape")
    inverted = shape == "INVERSE" if shape else found.PhotometricInterpretation == "MONOCHROME1"
    if not has_own_window(found):
        # Unsigned values without a rescale can't reach air's -1000, so their unit is unknown.
        hounsfield = _is_hounsfield(found) and (stored.dtype.kind == "i" or rescale(found)[1] < 0)
        return Decoded(measured(stored, found, inverted), inverted, hounsfield=hounsfield)
    padding = _padding(stored, found)
    values = _from_black_to_white(stored, padding, found)
    values = 1 - values if inverted else values
    values[padding] = 0
    if is_deep(found) or np.ptp(stored) > 255 * contrast.LEAST:
        contrast.require(stored[~padding], values[~padding], "its own window")
    if is_deep(found):
        return Decoded(values, scaled=True)
    return Decoded((values * 255).round().astype(np.uint8))


def measured(stored: np.ndarray, found: Any, inverted: bool = False) -> np.ndarray:
    """float32 in the modality's units. Padding takes the darkest of the other values."""
    values, padding = _in_modality_units(stored, found).astype(np.float32), _padding(stored, found)
    if padding.any():
        values[padding] = values[~padding].max() if inverted else values[~padding].min()
    return values


def modality(found: Any) -> str:
    kind = getattr(found.get("SOPClassUID"), "name", "")
    return found.get("Modality") or next((m for k, m in _MODALITIES.items() if k in kind), "")


def _is_hounsfield(found: Any) -> bool:
    return modality(found) == "CT" or found.get("RescaleType") == "HU"


def _holders(found: Any, sequence: str) -> list[Any]:
    """Where a step may be described. Enhanced files do so in a functional group."""
    holders = [found]
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in found.get(groups) or ():
            holders += group.get(sequence) or ()
    return holders


def _padding(stored: np.ndarray, found: Any) -> np.ndarray:
    """What lies outside the scanned field. A value amid the image's own marks nothing."""
    ends = [found.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Scanners write these as signed or unsigned, whatever the pixels are.
    if marks := [np.array(end).astype(stored.dtype) for end in ends if isinstance(end, int)]:
        padding = (stored >= min(marks)) & (stored <= max(marks))
        if not padding.all() and not stored[~padding].min() < marks[0] < stored[~padding].max():
            return padding
    return np.zeros(stored.shape, bool)


def _in_modality_units(stored: np.ndarray, found: Any) -> np.ndarray:
    if found.get("ModalityLUTSequence"):
        return apply_modality_lut(stored.astype(np.int64), found)
    step = Dataset()
    step.RescaleSlope, step.RescaleIntercept = rescale(found)
    return apply_modality_lut(stored, step)


def _from_black_to_white(stored: np.ndarray, padding: np.ndarray, found: Any) -> np.ndarray:
    """In [0, 1]. Each level is worked out once, since a radiograph has far more pixels."""
    levels, places = stored, None
    if stored.itemsize <= 2:
        places = stored.astype(np.int32) - (lowest := int(stored.min()))
        levels = np.arange(lowest, int(stored.max()) + 1)
    values = _of_interest(_in_modality_units(levels, found), stored[~padding], found)
    return values.astype(np.float32) if places is None else values.astype(np.float32)[places]


def _of_interest(values: np.ndarray, stored: np.ndarray, found: Any) -> np.ndarray:
    """By the file's first table, or else its first window, or else its range."""
    step = Dataset()
    # pydicom's windows end at the range of this depth, which is 0 to 1.
    step.PhotometricInterpretation, step.BitsStored, step.PixelRepresentation = "MONOCHROME2", 1, 0
    for holder in _holders(found, "FrameVOILUTSequence"):
        if tables := holder.get("VOILUTSequence"):
            entries, first, bits = tables[0].LUTDescriptor
            # pydicom holds an index in the entries' own type, where it would overflow.
            tables[0].LUTDescriptor, step.VOILUTSequence = [entries, first, 16], tables
            step.file_meta = found.file_meta
            indices = values.clip(first, first + (entries or 2**16) - 1).astype(np.int64)
            return (apply_voi(indices, step) / (2**bits - 1)).clip(0, 1)
        if holder.get("WindowWidth") and holder.get("WindowCenter") is not None:
            step.WindowCenter, step.WindowWidth = holder.WindowCenter, holder.WindowWidth
            step.VOILUTFunction = holder.get("VOILUTFunction") or "LINEAR"
            return apply_windowing(values, step)
    low, high = _range(stored, found)
    step.WindowCenter, step.WindowWidth = (low + high) / 2, high - low
    step.VOILUTFunction = "LINEAR_EXACT"
    return apply_windowing(values, step)


def _range(stored: np.ndarray, found: Any) -> tuple[float, float]:
    """That of its depth. MR and the like fill no set part of theirs, so their values give it."""
    own = _in_modality_units(np.array([stored.min(), stored.max()]), found)
    if tables := found.get("ModalityLUTSequence"):
        depth = np.array([0, 2 ** tables[0].LUTDescriptor[2] - 1])
    else:
        lowest = -(2 ** (found.BitsStored - 1)) if found.PixelRepresentation else 0
        depth = _in_modality_units(np.array([0, 2**found.BitsStored - 1]) + lowest, found)
    fills = modality(found) in _RADIOGRAPHS and np.ptp(own) >= contrast.LEAST * np.ptp(depth)
    ends = depth if fills or not is_deep(found) or not np.ptp(own) else own
    return float(ends.min()), float(ends.max())
