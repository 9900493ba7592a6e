"""Finds a folder's images, their classes or masks, and their split. It opens none of them."""

import hashlib
import os
import unicodedata
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fastkl.checks import abridged

EXTENSIONS = ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"
TEST_SHARE = 0.2
_SYSTEM_FILES = "thumbs.db", "desktop.ini", "__macosx", "@eadir"
_TEST_FOLDERS = "test", "val", "valid", "validation"


class ImageFile(NamedTuple):
    """One image of a folder, and what belongs to it."""

    name: str
    image: Path
    target: str | Path
    """A class, or a mask's file."""
    site: str = ""


FilesBySplit = dict[str, list[ImageFile]]


def of_layout(layout: str, root: Path) -> FilesBySplit:
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    if layout != "sites":
        return _of_site(root, root, "", layout)
    sites = {_text(site.name): site for site in _folders(root)}
    if not sites or subfolder(root, "train"):
        raise FileNotFoundError(
            f"{root} needs a folder for each site, holding a folder per class or images and masks"
        )
    found = [_of_site(root, folder, name, None) for name, folder in sites.items()]
    if len({type(splits["train"][0].target) for splits in found}) > 1:
        raise ValueError(f"some sites in {root} have classes, and others masks")
    return {split: [entry for splits in found for entry in splits[split]] for split in found[0]}


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names` that is there, in whatever case."""
    present = {child.name.lower(): child for child in _folders(folder)} if folder.is_dir() else {}
    return next((present[name] for name in names if name in present), None)


def _of_site(root: Path, folder: Path, site: str, layout: str | None) -> FilesBySplit:
    train = subfolder(folder, "train")
    test = subfolder(folder, *_TEST_FOLDERS) if train else None
    if train and (unread := [f.name for f in _folders(folder) if f not in (train, test)]):
        warnings.warn(f"{folder}: {abridged(unread)} beside train is left out", stacklevel=2)
    has_masks = subfolder(train or folder, "masks") is not None
    if layout == "classes" and has_masks and subfolder(train or folder, "images"):
        raise ValueError(f'{train or folder} holds images and masks: its layout is "masks"')
    read = _with_masks if layout == "masks" or (layout is None and has_masks) else _with_classes
    entries = read(root, train or folder, site)
    return {"train": entries, "test": read(root, test, site)} if test else _split(entries)


def _with_classes(root: Path, folder: Path, site: str) -> list[ImageFile]:
    entries = []
    for child in _folders(folder):
        images = _images(child)
        if not images:
            warnings.warn(f"{child} holds no images, and is no class", stacklevel=2)
        entries += [
            ImageFile(_name(root, image), image, _text(child.name), site) for image in images
        ]
    if not entries:
        raise FileNotFoundError(
            f"found no images in {folder}: it needs a folder for each class, with files that end "
            f"in {', '.join(EXTENSIONS)}"
        )
    if loose := [file.name for file in _children(folder) if file.suffix.lower() in EXTENSIONS]:
        warnings.warn(f"{folder}: {abridged(loose)} are in no class, and left out", stacklevel=2)
    return sorted(entries)


def _with_masks(root: Path, folder: Path, site: str) -> list[ImageFile]:
    folders = subfolder(folder, "images"), subfolder(folder, "masks")
    images, masks = (_by_stem(each) if each else {} for each in folders)
    if not images:
        raise FileNotFoundError(
            f"found no images in {folder / 'images'}: put them there, and masks with the same "
            f"names in {folder / 'masks'}"
        )
    for have, lack, missing in ((images, masks, "mask"), (masks, images, "image")):
        if unpaired := [str(file) for stem, file in have.items() if stem not in lack]:
            raise FileNotFoundError(f"there is no {missing} named like {abridged(unpaired)}")
    return sorted(
        ImageFile(_name(root, file), file, masks[stem], site) for stem, file in images.items()
    )


def _by_stem(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in _images(folder):
        stem = _name(folder, file.with_suffix(""))
        if files.setdefault(stem, file) != file:
            raise ValueError(f"{files[stem]} and {file} share a name, so pairing is ambiguous")
    return files


def _split(entries: list[ImageFile]) -> FilesBySplit:
    """A fifth of each class, chosen by the files' names alone."""
    by_class = defaultdict(list)
    for entry in entries:
        by_class[entry.target if isinstance(entry.target, str) else ""].append(entry)
    held = set()
    for members in by_class.values():
        members.sort(key=lambda e: hashlib.sha256(os.path.splitext(e.name)[0].encode()).digest())
        held.update(members[: round(TEST_SHARE * len(members))])
    return {"train": [e for e in entries if e not in held], "test": sorted(held)}


def _images(folder: Path) -> list[Path]:
    images, others = [], []
    for child in _children(folder):
        if child.suffix.lower() in EXTENSIONS:
            images.append(child)
        elif child.is_dir():
            images += _images(child)
        else:
            others.append(child.name)
    if others:
        warnings.warn(f"{folder}: {abridged(others)} are not read as images", stacklevel=2)
    return images


def _folders(folder: Path) -> list[Path]:
    return [child for child in _children(folder) if child.is_dir()]


def _children(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder), key=_text)
    return [folder / name for name in names if name[0] != "." and name.lower() not in _SYSTEM_FILES]


def _name(root: Path, file: Path) -> str:
    return _text("/".join(file.parts[len(root.parts) :]))


def _text(name: str) -> str:
    """macOS stores an accent apart from its letter, and a name need not be UTF-8 at all."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
