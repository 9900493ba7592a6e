"""Gives each class its number. Names that differ only in case or spacing are one class."""

import re
import warnings
from collections.abc import Iterable, Sequence

from fastkl.checks import abridged
from fastkl.data.listing import FilesBySplit
from fastkl.data.walking import folded

_MISSING = re.compile(r"na|#?n/a|nan|-?inf|null|\?|#[a-z/0]+[!?]")
"""What spreadsheets and data frames write where there is no label."""


def checked(classes: Iterable[object]) -> tuple[str, ...]:
    """The `classes` argument, as text."""
    if isinstance(classes, str | set | frozenset):
        raise TypeError(f"classes must be a list of names in order, not {classes!r}")
    names = tuple(map(str, classes))
    if len(names) < 2 or len({*map(folded, names)} - {""}) < len(names):
        raise ValueError(f"classes must be two or more different names, not {abridged(names)}")
    return names


def of_files(splits: FilesBySplit, given: Sequence[str] | None, strict: bool) -> list[str]:
    """The classes in order. What would spoil a training is an error if `strict`, or a warning."""
    examples = {entry.label: entry for entries in splits.values() for entry in entries}
    known = {folded(name): name for name in given or sorted(examples, reverse=True)}
    for label, entry in examples.items():
        if folded(label) not in known:
            raise ValueError(
                f"the class {label!r} of {entry.name} is not among {abridged(given or [])}"
            )
        if not given and _MISSING.fullmatch(folded(label)) and label not in entry.name.split("/"):
            raise ValueError(
                f"the label of {entry.name} is {label!r}. Remove its row, or name it in classes"
            )
    if given:
        return list(given)
    names, fault = sorted(known.values()), None
    trained = {folded(label) for label in {entry.label for entry in splits["train"]}}
    if len(names) < 2:
        fault = (
            f"every image is of the one class {names[0]!r}. Give a folder for each class, or "
            "labels.csv beside a folder called images"
        )
    elif untrained := [name for name in names if folded(name) not in trained]:
        fault = (
            f"the classes {abridged(untrained)} have test images and no training images. "
            "Check their spelling, or give classes"
        )
    if fault and strict:
        raise ValueError(fault)
    if fault:
        warnings.warn(fault, stacklevel=2)
    return names


def numbers(labels: Iterable[str], classes: Sequence[str]) -> list[int]:
    known = {folded(name): number for number, name in enumerate(classes)}
    return [known[folded(label)] for label in labels]
