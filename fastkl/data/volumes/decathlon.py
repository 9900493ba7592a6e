"""The names of the classes and the modalities, as a dataset.json gives them."""

import json
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from fastkl.data.walking import folded

_LARGEST = 1 << 26


class Description(NamedTuple):
    """What no file gives is empty."""

    classes: dict[int, str]
    """By their values in the masks, in order."""
    modalities: list[str]


def described(folders: Iterable[Path]) -> Description:
    """By the files in those folders, which must agree, though one may lack a class."""
    files = [file for folder in folders if (file := folder / "dataset.json").is_file()]
    found = list(map(_read, files))
    classes = dict(sorted(pair for each in found for pair in each.classes.items()))
    for (one, its), (other, theirs) in combinations(zip(files, found, strict=True), 2):
        marks = {
            (value, folded(name)) for each in (its, theirs) for value, name in each.classes.items()
        }
        clash = any(len(set(column)) < len(marks) for column in zip(*marks, strict=True))
        if clash or folded(str(its.modalities)) != folded(str(theirs.modalities)):
            raise ValueError(
                f"{one} has the labels {its.classes} in {its.modalities}, but {other} has "
                f"{theirs.classes} in {theirs.modalities}. All sites must agree"
            )
    return Description(classes, found[0].modalities if found else [])


def _read(file: Path) -> Description:
    if file.stat().st_size > _LARGEST:
        raise ValueError(f"can't use {file}: it is over {_LARGEST >> 20} MiB, the limit")
    try:
        content = json.loads(file.read_bytes())
        labels, channels = content["labels"], content.get("modality") or content["channel_names"]
        # nnU-Net has them the other way round.
        if "channel_names" in content:
            labels = {value: name for name, value in labels.items()}
        classes, modalities = (
            dict(sorted((int(number), str(name)) for number, name in each.items()))
            for each in (labels, channels)
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(
            f'can\'t use {file}: it needs "labels" and "modality", each with a name for every '
            f"number, as in the Decathlon ({type(error).__name__}: {error})"
        ) from None
    return Description(classes, list(modalities.values()))
