"""Finds the folders and image files below a folder, in an order that is the same everywhere."""

import contextlib
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from fastkl.checks import abridged
from fastkl.data import formats

ARCHIVES = ".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"
_SYSTEM_FILES = (
    *("thumbs.db", "desktop.ini", "__macosx", "@eadir", "dicomdir"),
    *("$recycle.bin", "system volume information", "lost+found"),
)


def images(folder: Path, root: Path) -> Iterator[str]:
    """The paths from `root` of all that are below `folder`."""
    others, start = [], prefix(folder, root)
    for name in _files(folder):
        if is_image(os.path.join(folder, name)):
            yield start + name
        else:
            others.append(name)
    if others:
        warnings.warn(f"{folder}: {abridged(others)} are not read as images", stacklevel=2)


def _files(folder: Path) -> Iterator[str]:
    for name in children(folder):
        path = os.path.join(folder, name)
        if not os.path.isdir(path):
            yield name
        elif folder.resolve().is_relative_to(os.path.realpath(path)):
            raise ValueError(f"{path} is a link to a folder that holds it")
        else:
            yield from (f"{name}/{below}" for below in _files(folder / name))


def prefix(folder: Path, root: Path) -> str:
    return "".join(f"{part}/" for part in folder.relative_to(root).parts)


def is_image(path: str) -> bool:
    """Scanners give DICOM files any extension or none, so those are known by their signature."""
    if not os.path.isfile(path):
        return False
    if not formats.extension(path):
        with open(path, "rb") as stream:
            if stream.read(132)[128:] != b"DICM":
                return False
    # A damaged file is refused when it is used.
    with contextlib.suppress(ValueError), formats.of(file := Path(path)) as kind:
        return kind.is_image(file)
    return True


def stem(name: str) -> str:
    """Without an image's extension. What follows the last dot of a DICOM UID is not one."""
    return name[: len(name) - len(formats.extension(name))]


def subfolder(folder: Path, *names: str) -> Path | None:
    return named(folders(folder) if folder.is_dir() else [], *names)


def named(paths: list[Path], *names: str) -> Path | None:
    """The first of `names` that is among them, in whatever case."""
    for name in names:
        if found := [path for path in paths if path.name.lower() == name]:
            if len(found) > 1:
                raise ValueError(f"{found[0]} and {found[1]} differ only in case: keep one of them")
            return found[0]
    return None


def folders(folder: Path) -> list[Path]:
    return [folder / name for name in children(folder) if os.path.isdir(os.path.join(folder, name))]


def children(folder: Path) -> list[str]:
    names = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name[0] == "." or entry.name.lower() in _SYSTEM_FILES:
                continue
            if entry.is_symlink() and not os.path.exists(entry.path):
                raise FileNotFoundError(
                    f"{entry.path} is a link to {os.readlink(entry.path)}, which is not there"
                )
            names.append(entry.name)
    return sorted(names, key=text)


def warn_of_loose_files(folder: Path, kind: str) -> None:
    loose = [
        name
        for name in children(folder)
        if name.lower().endswith(("labels.csv", *ARCHIVES)) or is_image(str(folder / name))
    ]
    if loose:
        warnings.warn(f"{folder}: {abridged(loose)} are in no {kind}, and left out", stacklevel=2)


def warn_of_other_folders(folder: Path, read: Path, also_read: Path | None) -> None:
    if unread := [each.name for each in folders(folder) if each not in (read, also_read)]:
        warnings.warn(
            f"{folder}: {abridged(unread)} beside {read.name.lower()} is left out", stacklevel=2
        )


def text(name: str) -> str:
    """macOS stores an accent apart from its letter, and a name need not be UTF-8 at all."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def folded(name: str) -> str:
    """What is left of a name without its case, its spacing and the width of its letters."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
