"""A case's image: a NIfTI file, a DICOM series, or a folder with one of those for each channel."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastkl.checks import abridged
from fastkl.data import walking
from fastkl.data.volumes import nifti, series
from fastkl.data.volumes.grid import Grid, Header, require_size


def listed(folder: Path) -> dict[str, Path]:
    """The cases in a folder, by their names."""
    cases: dict[str, Path] = {}
    others = []
    for path in (folder / name for name in walking.children(folder)):
        if not any(parts(path)):
            others.append(path.name)
        elif (first := cases.setdefault(walking.text(walking.stem(path.name)), path)) != path:
            raise ValueError(f"{first} and {path} share a name, so pairing is ambiguous")
    if others:
        warnings.warn(f"{folder}: {abridged(others)} are not read as volumes", stacklevel=2)
    return cases


def is_case(path: Path) -> bool:
    """As against a flat image."""
    return nifti.is_nifti(path.name) or path.is_dir()


def parts(case: Path) -> Iterator[Path]:
    """The NIfTI files and the series' folders at or below that path."""
    if not case.is_dir():
        yield from [case] * nifti.is_nifti(case.name)
        return
    if any(series.files(case)):
        yield case
    for path in (case / name for name in walking.children(case)):
        if case.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"{path} is a link to a folder that holds it")
        yield from parts(path)


def files(case: Path) -> list[Path]:
    return [f for part in parts(case) for f in (series.files(part) if part.is_dir() else [part])]


def channel_name(case: Path, part: Path) -> str:
    """case7/case7_FLAIR.nii.gz and case7/flair both give flair."""
    name, own = walking.folded(walking.stem(part.name)), re.escape(walking.folded(case.name))
    return re.sub(rf"^{own}[-_. ]+", "", name)


class Case:
    """It reads only headers at first. Several parts are put in the order of `channels`."""

    def __init__(self, path: Path, channels: Sequence[str] = ()) -> None:
        self.path = path
        with naming(path):
            self.parts = list(parts(path))
            if not self.parts:
                raise ValueError("it is neither NIfTI nor a folder of DICOM slices")
            if channels and len(self.parts) > 1:
                self.parts = self._in_order(list(map(walking.folded, channels)))
        self.headers = list(map(_header, self.parts))
        self.grid: Grid = self.headers[0].grid
        self.modalities = [h.modality for h in self.headers for _ in range(h.channels)]
        """As DICOM states it for each channel, and otherwise empty."""
        with naming(path):
            require_size((*self.grid.shape, len(self.modalities)))
            if len({header.patient for header in self.headers} - {""}) > 1:
                raise ValueError("its series have different PatientIDs")
            for part, header in zip(self.parts[1:], self.headers[1:], strict=True):
                self.grid.require_same(header.grid, part.name)

    def values(self) -> Tensor:
        """float32 [C, X, Y, Z], upright and at its own spacing."""
        channels = []
        for part, header in zip(self.parts, self.headers, strict=True):
            with naming(part):
                found = series.values(header) if part.is_dir() else nifti.values(part)
                if not np.isfinite(found).all():
                    raise ValueError("some of its values are NaN or infinite")
            channels.append(header.grid.to_upright(torch.from_numpy(found)))
        return torch.cat(channels) if channels[1:] else channels[0]

    def signature(self) -> bytes:
        """Copies share it. It is the first slice that shows anything, which is soon found."""
        with naming(part := self.parts[0]):
            slices = series.slices(self.headers[0]) if part.is_dir() else nifti.slices(part)
            first = next((s for s in slices if (s != s.flat[0]).any()), 0)
        return np.asarray(first, np.float32).tobytes()

    def _in_order(self, wanted: list[str]) -> list[Path]:
        names = [channel_name(self.path, part) for part in self.parts]
        if sorted(names) != sorted(wanted):
            raise ValueError(
                f"it holds the volumes {abridged(names)}, but the modalities are "
                f"{abridged(wanted)}. A case has one volume, or one named after each modality"
            )
        return [self.parts[names.index(name)] for name in wanted]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Readers raise errors of many types, so any error is given the file's name."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        named = cause if cause.startswith("can't use") else f"can't use {path}: {cause}"
        raise ValueError(named) from error


def _header(part: Path) -> Header:
    with naming(part):
        return series.header(part) if part.is_dir() else nifti.header(part)
