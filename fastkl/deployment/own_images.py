"""Whether a site's folder fits a study. `join` and `check` both ask here."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from fastkl.data import ImageStream, formats, listing
from fastkl.data.samples import Sample
from fastkl.deployment.study import Study
from fastkl.training import sites
from fastkl.training.config import Config
from fastkl.training.folder import TODAY, Earlier, RunFolder
from fastkl.training.sites import Sites

_MOST_FAULTS = 100
_TABLES = ".csv", ".json", ".txt"
Tracker = Callable[[list[Sample]], Iterable[Sample]]


def read(study: Study, config: Config, name: str, earlier: Earlier = TODAY) -> Sites:
    """As in any run. Whatever had to be inferred from the images must be what the study states."""
    try:
        own = sites.prepare(config, earlier._replace(pixels=study.reader_version == 1), name)
        if own.task.has_findings != study.task.has_findings:
            raise ValueError("their labels are lists of findings, and the study has no labels")
        if own.reader.window_inferred:
            raise ValueError(
                "some are CT or have over 8 bits, and the study has no window to scale them by"
            )
        if replace(own.reader, deep=False) != study.reader:
            raise ValueError(
                f"the masks hold the values {list(own.reader.mask_values)}"
                + ("" if own.reader.ignore is None else f" and {own.reader.ignore}")
                + ", but without mask_values in the study they must show one class on black"
            )
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(f"the images in {config.root} do not fit the study: {error}") from error
    if not len(own.test[0]):
        warnings.warn(f"{config.root} has too few images to hold any out for testing", stacklevel=2)
    return own


def unseen_by(start: Path, own: Sites) -> Sites:
    """New images move the split, so a test image may have trained the model that starts a study."""
    runs = RunFolder.of_weights(start).lineage()
    clients = (each for run in runs for each in run.read("partition.json")["clients"])
    trained = {name for each in clients for name in each["train"]}
    (test,), images = own.test, own.test[0].images
    people = [a or b for a, b in zip(images.patients or images.names, images.names, strict=True)]
    seen = {person for person, name in zip(people, images.names, strict=True) if name in trained}
    kept = np.array([k for k in test.indices.tolist() if people[k] not in seen], np.int64)
    if left_out := len(test) - len(kept):
        warnings.warn(f"{left_out} test images are left out: {start} trained on them", stacklevel=2)
    return replace(own, test=[sites.ClientDataset(images, kept, own.task)])


def checked(study: Study, config: Config, name: str, track: Tracker = iter) -> Sites:
    """Like `read`, which stops at one fault. This decodes every file, and names all that fail."""
    # Streamed, no image is decoded twice, and a folder of any size fits in memory.
    streamed = config.model_copy(update={"stream": None if config.data == "volumes" else True})
    own, refusal = None, f"the images in {config.root} do not fit the study:"
    try:
        own = read(study, streamed, name)
    except ValueError as error:
        refusal = str(error)
    try:
        samples = _listed(config, name)
    except (OSError, ValueError):  # The refusal says why.
        samples = []
    faults = [fault for sample in track(samples) for fault in _faults(study, config, sample)]
    if own is not None and not faults:
        return own
    lines = [fault for fault in faults if fault not in refusal]
    if len(lines) > _MOST_FAULTS:
        lines[_MOST_FAULTS:] = [f"and {len(lines) - _MOST_FAULTS} more files"]
    raise ValueError("\n".join([refusal, *lines]))


def skipped(config: Config, own: Sites) -> list[str]:
    """The files below the root, apart from tables, of which `checked` made no use."""
    root = Path(config.root)
    streams = (cast(ImageStream, part[0].images) for part in (own.train, own.test))
    samples = (sample for stream in streams for sample in stream.files)
    used = {Path(file) for sample in samples for file in (sample.image, sample.mask) if file}
    found = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
    return [
        str(path)
        for path in found
        if used.isdisjoint([path, *path.parents]) and path.suffix.lower() not in _TABLES
    ]


def _listed(config: Config, name: str) -> list[Sample]:
    with warnings.catch_warnings(action="ignore"):  # Reading gave them.
        return listing.samples(config.data, _root(config), name, config.table, config.select)[1]


def _faults(study: Study, config: Config, sample: Sample) -> Iterator[str]:
    reader = study.reader
    # That deep images lack a window is the study's fault, which `read` names once.
    scales = reader.window or config.data == "volumes"
    image = reader.read_image if scales else formats.read_image
    for decode, file in ((image, sample.image), (reader.read_mask, sample.mask)):
        try:
            if file:
                decode(_root(config) / file)
        except (OSError, ValueError) as error:
            yield str(error)


def _root(config: Config) -> Path:
    return Path(config.root).absolute()
