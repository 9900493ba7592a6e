"""One frame of a DICOM file, through pydicom."""

from pathlib import Path
from typing import Any

import numpy as np

from fastkl import extras
from fastkl.data.formats import Decoded, Format, ImageHeader

_IDS = "PatientID", "StudyInstanceUID", "SeriesInstanceUID"


class Dicom(Format):
    extensions = ".dcm", ".dicom"

    def header(self, file: Path) -> ImageHeader:
        found = _dataset(file, pixels=False)
        ids = (str(found.get(name) or "").strip() for name in _IDS)
        return ImageHeader((found.Columns, found.Rows), _is_grey(found), _is_deep(found), *ids)

    def image(self, file: Path) -> Decoded:
        found = _dataset(file, pixels=True)
        stored, inverted = _stored(found), found.PhotometricInterpretation == "MONOCHROME1"
        if found.PhotometricInterpretation == "PALETTE COLOR":
            colours = extras.require("pydicom.pixels", "recipes").apply_color_lut(stored, found)[
                ..., :3
            ]
            return Decoded((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8))
        if _is_deep(found):
            return Decoded(_in_modality_units(stored, found), inverted)
        return Decoded(255 - stored if inverted else stored)

    def mask(self, file: Path) -> Decoded:
        return Decoded(_stored(_dataset(file, pixels=True)))


FORMAT = Dicom()


def _dataset(file: Path, pixels: bool) -> Any:
    """The file's elements. Old scanners write no preamble, and no transfer syntax."""
    pydicom = extras.require("pydicom", "recipes")
    found = pydicom.dcmread(file, stop_before_pixels=not pixels, force=True)
    if not (found.get("Rows") and found.get("Columns")):
        raise ValueError("it holds no DICOM image")
    if (frames := int(found.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it holds {frames} frames, and a file must hold one")
    if "TransferSyntaxUID" not in found.file_meta:
        found.file_meta.TransferSyntaxUID = {
            (True, True): pydicom.uid.ImplicitVRLittleEndian,
            (False, True): pydicom.uid.ExplicitVRLittleEndian,
            (False, False): pydicom.uid.ExplicitVRBigEndian,
        }[found.original_encoding]
    syntax = found.file_meta.TransferSyntaxUID
    if not extras.require("pydicom.pixels", "recipes").get_decoder(syntax).is_available:
        raise ValueError(f"to decode {syntax.name}, pip install 'pylibjpeg[all]' or python-gdcm")
    return found


def _is_grey(found: Any) -> bool:
    return found.PhotometricInterpretation in ("MONOCHROME1", "MONOCHROME2")


def _is_deep(found: Any) -> bool:
    """Whether its values are anything but 0 to 255 from black to white."""
    if found.PhotometricInterpretation == "PALETTE COLOR":
        return False
    plain = found.BitsAllocated == found.get("BitsStored") == 8 and not found.PixelRepresentation
    return not plain or "ModalityLUTSequence" in found or _rescale(found) != (1, 0)


def _stored(found: Any) -> np.ndarray:
    stored = found.pixel_array
    if stored.shape[:2] != (found.Rows, found.Columns) or stored.ndim > 3 - _is_grey(found):
        raise ValueError("it holds several frames, and a file must hold one")
    return stored


def _in_modality_units(stored: np.ndarray, found: Any) -> np.ndarray:
    if "ModalityLUTSequence" in found:
        processing = extras.require("pydicom.pixels", "recipes")
        scaled = processing.apply_modality_lut(stored, found).astype(np.float32)
    else:
        slope, intercept = _rescale(found)
        scaled = (stored * slope + intercept).astype(np.float32)
    # What lies outside a CT's circle is marked with a value far below air, and is no intensity.
    marker = found.get("PixelPaddingValue")
    if isinstance(marker, int) and stored.dtype.kind == "i":
        padding = stored == np.array(marker).astype(stored.dtype)
        if marker and not padding.all():
            scaled[padding] = scaled[~padding].min()
    return scaled


def _rescale(found: Any) -> tuple[float, float]:
    """The slope and intercept. Enhanced files keep them in a functional group."""
    holders = [found]
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in found.get(groups) or ():
            holders += group.get("PixelValueTransformationSequence") or ()
    for holder in holders:
        slope, intercept = holder.get("RescaleSlope"), holder.get("RescaleIntercept")
        if slope == 0:
            raise ValueError("its RescaleSlope is 0")
        if slope or intercept:
            return float(slope or 1), float(intercept or 0)
    return 1, 0
