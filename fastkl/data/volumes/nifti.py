"""NIfTI files, through nibabel."""

import contextlib
import gzip
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastkl import extras
from fastkl.data.volumes.grid import Grid, Header, require_size
from fastkl.data.walking import NIFTI

_MILLIMETRES = {"meter": 1000, "micron": 0.001}
_LONGEST_HEADER = 540


def is_nifti(name: str) -> bool:
    return name.lower().endswith(NIFTI)


def header(file: Path) -> Header:
    with _opened(file) as (fields, voxels):
        if not (fields["sform_code"] or fields["qform_code"]):
            raise ValueError("it has no sform and no qform, so its left and right are unknown")
        forms = [fields.get_sform(coded=True)[0], fields.get_qform(coded=True)[0]]
        if len({np.linalg.det(form) > 0 for form in forms if form is not None}) > 1:
            raise ValueError("its sform and its qform disagree on left and right")
        affine = fields.get_best_affine()
        affine[:3] *= _MILLIMETRES.get(fields.get_xyzt_units()[0], 1)
        return Header(Grid(voxels.shape[:3], affine), voxels.shape[3])


def values(file: Path) -> np.ndarray:
    """float32 [C, X, Y, Z], with the file's slope and intercept applied."""
    with _opened(file) as (_, voxels):
        found = np.asarray(voxels, np.float32)
        voxels.file_like.read(1)  # gzip compares its checksum only at the end.
    return np.moveaxis(found, 3, 0)


def slices(file: Path) -> Iterator[np.ndarray]:
    with _opened(file) as (_, voxels):
        yield from (voxels[:, :, index, 0] for index in range(voxels.shape[2]))


def note(file: Path) -> str:
    with _opened(file) as (fields, _):
        return fields["descrip"].item().decode(errors="replace")


def encoded(mask: np.ndarray, grid: Grid, like: Path, note: str) -> bytes:
    """A .nii file. It keeps both forms of a NIfTI `like`, since viewers go by either."""
    image = extras.require("nibabel", "volumes").Nifti1Image(mask, None, dtype=mask.dtype)
    sform = qform = grid.affine, 1
    unit = "mm"
    if is_nifti(like.name):
        with _opened(like) as (fields, _):
            sform, qform = fields.get_sform(coded=True), fields.get_qform(coded=True)
            unit = fields.get_xyzt_units()[0]
    image.header.set_zooms(grid.spacing / _MILLIMETRES.get(unit, 1))
    image.header.set_sform(*sform)
    image.header.set_qform(*qform)
    image.header.set_xyzt_units(unit)
    image.header["descrip"] = note
    return image.to_bytes()


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[tuple[Any, Any]]:
    """Its fields, and its unread voxels as [X, Y, Z, C].

    `nibabel.load` would read the header's extensions too, however long they claim to be.
    """
    nibabel = extras.require("nibabel", "volumes")
    with open(file, "rb") as raw:
        # A browser may unpack a file and keep its name.
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        block = stream.read(_LONGEST_HEADER)
        kinds = nibabel.Nifti1Header, nibabel.Nifti2Header
        kind = next((each for each in kinds if each.may_contain_header(block)), None)
        if kind is None:
            raise ValueError("it is not NIfTI")
        fields = kind(block[: kind.sizeof_hdr])
        shape = fields.get_data_shape()
        if len(shape) < 3 or min(shape) < 1 or sum(side > 1 for side in shape[3:]) > 1:
            raise ValueError(f"its shape is {list(shape)}, and not three axes and any channels")
        require_size(shape)
        if fields.get_data_dtype().kind not in "iuf":
            raise ValueError(f"its voxels are {fields.get_value_label('datatype')}, not numbers")
        voxels = nibabel.arrayproxy.ArrayProxy(stream, fields, mmap=False)
        yield fields, voxels.reshape((*shape[:3], math.prod(shape[3:])))
