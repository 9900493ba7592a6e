"""One frame of a DICOM file, through pydicom."""

import contextlib
import io
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.errors import InvalidDicomError
from pydicom.filereader import read_file_meta_info

from fastkl.data import formats
from fastkl.data.formats import Decoded, Format, ImageHeader, pictures
from fastkl.data.formats.dicom import decoders, pipeline, version_1

_IDS = "PatientID", "StudyInstanceUID", "SeriesInstanceUID"
_META_START = 144
"""After the preamble, the signature, and the element that gives the meta group's length."""
_MOST_INFLATED = 2 * formats.MOST_PIXELS


class Dicom(Format):
    extensions = ".dcm", ".dicom"

    def is_image(self, file: Path) -> bool:
        """An image that has lost its elements is still one, so that it is refused."""
        with contextlib.suppress(InvalidDicomError):
            if _is_image_class(read_file_meta_info(file).get("MediaStorageSOPClassUID")):
                return True
        found = _elements(file, pixels=False)[0]
        kind = found.get("SOPClassUID") or found.file_meta.get("MediaStorageSOPClassUID")
        if not kind or _is_image_class(kind):
            return True
        # A segmentation of one frame may be a mask.
        return "Rows" in found and _frames(found) == 1 and kind != uid.RTDoseStorage

    def header(self, file: Path) -> ImageHeader:
        found, end = _elements(file, pixels=False)
        _require_one_image(found)
        patient, study, series = (str(found.get(name) or "").strip() for name in _IDS)
        return ImageHeader(
            (found.Columns, found.Rows),
            pipeline.is_grey(found),
            pipeline.is_deep(found),
            patient,
            study,
            series,
            own_window=pipeline.has_own_window(found),
            stored=(end, os.path.getsize(file)),
        )

    def image(self, file: Path) -> Decoded:
        found, stored = _decoded(file)
        if found.get("SOPClassUID") == uid.SegmentationStorage:
            raise ValueError("it is a segmentation, and no image")
        return pipeline.shown(stored, found)

    def image_of_version_1(self, file: Path) -> Decoded:
        found, stored = _decoded(file)
        return version_1.shown(stored, found)

    def mask(self, file: Path) -> Decoded:
        return Decoded(_decoded(file)[1])


FORMAT = Dicom()
decoders.register()


def described(file: Path) -> Any:
    """The elements of a file that holds one image, without its pixels."""
    found = _elements(file, pixels=False)[0]
    _require_one_image(found)
    return found


def measured(file: Path) -> np.ndarray:
    """Its pixels in the modality's units, before any window."""
    found, stored = _decoded(file)
    return pipeline.measured(stored, found)


def _is_image_class(kind: uid.UID | None) -> bool:
    return bool(kind and re.search("(Image|Map|US Volume) Storage", kind.name))


def _frames(found: Any) -> int:
    return int(found.get("NumberOfFrames") or 1)


def _elements(file: Path, pixels: bool) -> tuple[Any, int]:
    """The data set, and where it ends. Old scanners write no preamble, and no transfer syntax."""
    with open(file, "rb") as stream:
        # pydicom would inflate all of such a file, even for its header.
        if uid.DeflatedExplicitVRLittleEndian.encode() in stream.read(1024):
            stream.seek(_META_START + read_file_meta_info(file).FileMetaInformationGroupLength)
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            if len(inflater.decompress(stream.read(), _MOST_INFLATED)) == _MOST_INFLATED:
                raise ValueError(f"it inflates to over {_MOST_INFLATED >> 20} MiB, the limit")
        stream.seek(0)
        found, end = pydicom.dcmread(stream, None, not pixels, force=True), stream.tell()
    if "TransferSyntaxUID" not in found.file_meta:
        implicit, little = found.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        found.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return found, end


def _require_one_image(found: Any) -> None:
    if not (found.get("Rows") and found.get("Columns")):
        raise ValueError("it holds no DICOM image")
    if _frames(found) > 1:
        raise ValueError(f"it holds {_frames(found)} frames, and a file must hold one")
    formats.require_size((found.Columns, found.Rows))
    decoders.require(found.file_meta.TransferSyntaxUID)


def _decoded(file: Path) -> tuple[Any, np.ndarray]:
    """The data set, and its stored values."""
    if os.path.getsize(file) > formats.MOST_PIXELS:
        described(file)  # It may be refused before so much is read.
    found = _elements(file, pixels=True)[0]
    _require_one_image(found)
    if found.file_meta.TransferSyntaxUID.is_encapsulated:
        # A JPEG states a size of its own, and Pillow would go by that.
        pictures.require_size(io.BytesIO(get_frame(found.PixelData, 0, number_of_frames=1)))
    stored = found.pixel_array
    if stored.shape[:2] != (found.Rows, found.Columns) or stored.ndim > 3 - pipeline.is_grey(found):
        raise ValueError("it holds several frames, and a file must hold one")
    return found, stored
