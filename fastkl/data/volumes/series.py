"""A folder of DICOM slices as one volume. Their positions order them, and never their names."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastkl import extras
from fastkl.checks import abridged
from fastkl.data import formats, walking
from fastkl.data.volumes.grid import TOLERANCE, Grid, Header, require_size

_PLACEMENT = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2}
_TO_RAS = np.diag([-1.0, -1, 1, 1])
"""DICOM's axes run leftwards, backwards and upwards."""


def files(folder: Path) -> Iterator[Path]:
    """Without reports, RTSTRUCT, and pictures such as a preview."""
    for name in walking.children(folder):
        is_picture = formats.extension(name) not in ("", ".dcm", ".dicom")
        if not is_picture and walking.is_image(os.path.join(folder, name)):
            yield folder / name


def values(found: Header) -> np.ndarray:
    """float32 [1, columns, rows, slices], in the modality's units."""
    volume = np.empty(found.grid.shape[::-1], np.float32)
    for index, file in enumerate(found.slices):
        volume[index] = _slice(file)
    return volume.T[None]


def slices(found: Header) -> Iterator[np.ndarray]:
    return (_slice(file).T for file in found.slices)


def _dicom() -> Any:
    return extras.require("fastkl.data.formats.dicom", "recipes")


def _slice(file: Path) -> np.ndarray:
    with formats.of(file):
        return _dicom().measured(file)


def _elements(file: Path) -> Any:
    with formats.of(file):
        found = _dicom().described(file)
        for name, length in _PLACEMENT.items():
            if np.size(found.get(name) or ()) != length:
                raise ValueError(f"it has no {name}, so its place in a volume is unknown")
        if not _dicom().pipeline.is_grey(found):
            raise ValueError("it is in colour")
    return found


def header(folder: Path) -> Header:
    paths = list(files(folder))
    first = _elements(paths[0])
    shape = first.Columns, first.Rows, len(paths)
    require_size(shape)
    every = [first, *map(_elements, paths[1:])]
    series = Counter((each.get("SeriesInstanceUID"), each.get("SeriesNumber")) for each in every)
    if len(series) > 1:
        sizes = abridged(list(series.values()))
        raise ValueError(f"it holds {len(series)} series, of {sizes} slices. Give each a folder")
    if len(paths) < 2:
        raise ValueError("it holds one slice, which is no volume")
    plane = _plane(first)
    for path, each in zip(paths, every, strict=True):
        drift = abs(_plane(each) - plane).max() * max(shape[:2]) / min(first.PixelSpacing)
        if (each.Columns, each.Rows) != shape[:2] or drift > TOLERANCE:
            raise ValueError(
                f"{paths[0].name} and {path.name} differ in size, spacing or direction, as a "
                "localiser does from the slices"
            )
    positions = np.array([each.ImagePositionPatient for each in every], float)
    normal = np.cross(*plane)
    heights = positions @ normal / np.linalg.norm(normal)
    order = np.argsort(heights, kind="stable")
    paths, positions = [paths[index] for index in order], positions[order]
    _require_even(paths, np.diff(heights[order]))
    # A tilted gantry shears the stack, which the affine can hold.
    step, affine = (positions[-1] - positions[0]) / (len(paths) - 1), np.eye(4)
    affine[:3] = np.column_stack([*plane, step, positions[0]])
    places = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T).T
    if abs(places - np.outer(range(len(paths)), (0, 0, 1))).max() > 5 * TOLERANCE:
        raise ValueError("its slices do not lie evenly along one line")
    patient, study = (str(first.get(n) or "").strip() for n in ("PatientID", "StudyInstanceUID"))
    grid, modality = Grid(shape, _TO_RAS @ affine), _dicom().pipeline.modality(first)
    return Header(grid, 1, modality, patient, study, tuple(paths))


def _plane(found: Any) -> np.ndarray:
    """The steps to the next column and to the next row. PixelSpacing has the rows' first."""
    directions = np.array(found.ImageOrientationPatient, float).reshape(2, 3)
    return directions * np.array(found.PixelSpacing, float)[::-1, None]


def _require_even(paths: list[Path], gaps: np.ndarray) -> None:
    usual = np.quantile(gaps, 0.5, method="lower")
    if gaps.min() <= gaps.max() / 100:
        at = int(gaps.argmin())
        raise ValueError(
            f"{paths[at].name} and {paths[at + 1].name} lie at one place, as copies, echoes or "
            "phases do. Keep one slice for each place"
        )
    if abs(gaps - usual).max() > 2 * TOLERANCE * usual:
        at = int(abs(gaps - usual).argmax())
        raise ValueError(
            f"{paths[at].name} and {paths[at + 1].name} are {gaps[at]:.3g} mm apart, and other "
            f"slices {usual:.3g} mm: a slice is missing, or the spacing varies"
        )
