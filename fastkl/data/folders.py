"""Decides how the files of a listing are read, and makes sets of them."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from fastkl.checks import abridged
from fastkl.data import classes, decoding, listing, mask_survey, memory, windows
from fastkl.data.imageset import Images
from fastkl.data.listing import FilesBySplit, ImageFile
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader
from fastkl.data.streaming import ImageStream

logger = logging.getLogger(__name__)

DEFAULT_SIDE = 224
"""What large images, and images of different sizes, are resized to unless a size is given."""
_MOST_PIXELS = 512 * 512
"""Of an image that keeps its size by default."""


def read(
    root: Path, listed: FilesBySplit, wanted: Sequence[str], options: LoadOptions
) -> list[Images]:
    """All splits decide the classes, channels and size, so that they agree."""
    has_masks = any(entry.mask for entries in listed.values() for entry in entries)
    if "train" in wanted and not listed["train"]:
        raise ValueError(f"{root} has no training images: every row's split is a test split")
    sites = sorted({entry.site for entries in listed.values() for entry in entries} - {""})
    if not has_masks:
        options.require_no_masks()
    names = [] if has_masks else classes.of_files(listed, options.classes, options.strict)
    splits = listing.chosen(listed, options.samples, options.validation, "all" in wanted)
    reader = _reader(root, splits, options)
    if has_masks:
        reader = _with_mask_values(reader, root, splits, options)
        names = list(options.classes or map(str, reader.mask_values))
    elif "train" in splits:
        _warn_of_lost_classes(listed["train"], splits["train"])
    streams = [_stream(root, splits[split], reader, names, sites, has_masks) for split in wanted]
    count, size = sum(map(len, streams)), sum(stream.nbytes for stream in streams)
    streamed = size > memory.total() / 4 if options.stream == "auto" else options.stream
    if not streamed:
        memory.require_room(size, count, reader)
    verb = "streaming" if streamed else "reading"
    logger.info("%s %d images as %d×%d", verb, count, reader.width, reader.height)
    sets: list[Images] = [stream if streamed else stream.in_memory() for stream in streams]
    for split, images in zip(wanted, sets, strict=True):
        if has_masks and split == "train" and len(images):
            _check_marks(images, root / splits[split][0].mask)
    return sets


def unlabelled(root: Path, entries: list[ImageFile], reader: ImageReader) -> ImageStream:
    return ImageStream(
        root=root,
        files=entries,
        class_numbers=torch.full((len(entries),), -1),
        reader=_reader(root, {"all": entries}, LoadOptions(reader=reader)),
        names=[entry.name for entry in entries],
    )


def _reader(root: Path, splits: FilesBySplit, options: LoadOptions) -> ImageReader:
    """Looks at every file's header, and at the values of some of the deep images."""
    sizes, grey = set(), True
    deep: FilesBySplit = {split: [] for split in splits}
    patients: dict[str, set[tuple[str, str]]] = {split: set() for split in splits}
    for split, entries in splits.items():
        for entry in entries:
            info = decoding.read_info(root / entry.image)
            if entry.mask:
                _require_same_shape(root, entry, info.size)
            sizes.add(info.size)
            grey &= info.grey
            if info.deep:
                deep[split].append(entry)
            if info.patient and not entry.patient:
                patients[split].add((entry.site, info.patient))
    if both := patients.get("train", set()) & patients.get("test", set()):
        warnings.warn(
            f"{len(both)} of the DICOM files' PatientIDs are in both train and test, which makes "
            "test scores too good. Give labels.csv a patient column",
            stacklevel=2,
        )
    size = sizes.pop()
    if sizes or math.prod(size) > _MOST_PIXELS:
        size = DEFAULT_SIDE, DEFAULT_SIDE
    reader = options.reader_for(size, 1 if grey else 3)
    return _with_window(reader, root, next(filter(None, deep.values()), []), options)


def _with_window(
    reader: ImageReader, root: Path, deep: list[ImageFile], options: LoadOptions
) -> ImageReader:
    if not deep:
        if options.window:
            warnings.warn(f"the window is not used: {root} has only 8-bit images", stacklevel=2)
        return reader
    if options.reader and not reader.window:
        reader.read_image(root / deep[0].image)  # Refuses it now, and not halfway through.
    extremes = windows.survey(root, deep)
    window = reader.window or windows.infer(extremes)
    windows.check(extremes, window)
    logger.info("the values %g to %g of deep images become 0 to 1", *window)
    return reader if reader.window else replace(reader, window=window, window_inferred=True)


def _with_mask_values(
    reader: ImageReader, root: Path, splits: FilesBySplit, options: LoadOptions
) -> ImageReader:
    if options.reader or reader.mask_values:
        return reader
    entries = [entry for members in splits.values() for entry in members]
    count = len(options.classes) if options.classes else None
    values, ignore = mask_survey.infer(root, entries, count, reader.ignore)
    return replace(reader, mask_values=values, ignore=ignore)


def _require_same_shape(root: Path, entry: ImageFile, image: decoding.Size) -> None:
    mask = decoding.read_info(root / entry.mask).size
    if not math.isclose(image[0] / image[1], mask[0] / mask[1], rel_tol=0.05):
        raise ValueError(
            f"{root / entry.image} is {image[0]}×{image[1]}, but its mask is {mask[0]}×{mask[1]}"
        )


def _check_marks(images: Images, example: Path) -> None:
    if not any(mask.any() for mask in images._masks()):
        raise ValueError(
            f"every mask is empty, {example} among them. A JPEG mask must be bright where it "
            "marks something"
        )
    if not images.reader or images.reader.mask_values:
        return
    corners = [mask[0, [0, 0, -1, -1], [0, -1, 0, -1]] for mask in islice(images._masks(), 20)]
    if torch.stack(corners).float().mean() > 0.9:
        warnings.warn(
            f"masks such as {example} are bright in their corners, and what is bright is taken "
            "for the object. For dark objects, give mask_values=[255, 0]",
            stacklevel=2,
        )


def _warn_of_lost_classes(listed: list[ImageFile], chosen: list[ImageFile]) -> None:
    if lost := sorted({entry.label for entry in listed} - {entry.label for entry in chosen}):
        warnings.warn(f"the training images chosen include none of {abridged(lost)}", stacklevel=2)


def _stream(
    root: Path,
    entries: list[ImageFile],
    reader: ImageReader,
    names: list[str],
    sites: list[str],
    has_masks: bool,
) -> ImageStream:
    labels = None if has_masks else classes.numbers((entry.label for entry in entries), names)
    patients = [entry.patient for entry in entries]
    return ImageStream(
        root=root,
        files=entries,
        class_numbers=None if labels is None else torch.tensor(labels, dtype=torch.int64),
        reader=reader,
        names=[entry.name for entry in entries],
        classes=names,
        sites=torch.tensor([sites.index(e.site) for e in entries]).long() if sites else None,
        site_names=sites,
        patients=patients if any(patients) else None,
    )
