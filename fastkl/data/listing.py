"""The first step: lists a folder's samples, with the sites and splits that it gives them."""

import warnings
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from fastkl.checks import abridged
from fastkl.data import findings, table, targets, walking
from fastkl.data.columns import USUAL, Columns
from fastkl.data.samples import TEST_NAMES, TRAIN_NAMES, VALIDATION_NAMES, Sample
from fastkl.data.targets import Target
from fastkl.data.targets.classes import Classes
from fastkl.data.walking import subfolder


def samples(
    layout: str, root: Path, site: str = "", columns: Columns = USUAL, select: bool = False
) -> tuple[Target, list[Sample]]:
    """It decodes no file. With `site`, the root is that one site's folder.

    With `select`, a validation split beside train and test is listed as a marked part of train.
    """
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    folders = {root: site}
    if layout == "sites":
        layout, folders = _sites(root)
    target = replace(targets.named(layout), columns=columns)
    if columns.labels and not isinstance(target, Classes):
        raise ValueError(f"labels names findings, but {root} has {layout}")
    found = [
        s for path, name in folders.items() for s in _of_site(root, path, name, target, select)
    ]
    lists = isinstance(target, Classes) and not columns.released and findings.are_listed(found)
    if columns.labels or lists:
        return findings.Findings(columns), list(map(findings.of, found))
    return target, found


def _sites(root: Path) -> tuple[str, dict[Path, str]]:
    """Their layout, and each one's name."""
    sites = walking.folders(root)
    if not sites or subfolder(root, *TRAIN_NAMES, "images"):
        raise FileNotFoundError(
            f"{root} needs a folder for each site, holding a folder per class, images and "
            "labels.csv, or images and masks"
        )
    walking.warn_of_loose_files(root, "site")
    kinds = {targets.found_in(_train_folder(folder) or folder) for folder in sites}
    if len(kinds) > 1:
        raise ValueError(f"some sites in {root} have {min(kinds)}, and others {max(kinds)}")
    return kinds.pop(), {folder: walking.text(folder.name) for folder in sites}


def _train_folder(folder: Path) -> Path | None:
    """One that holds only files, among folders that are no splits, is a class: trains."""
    train = subfolder(folder, *TRAIN_NAMES)
    if train and not walking.folders(train):
        names = {each.name.lower() for each in walking.folders(folder)}
        return None if names - {*TRAIN_NAMES, *TEST_NAMES} else train
    return train


def _of_site(root: Path, folder: Path, site: str, target: Target, select: bool) -> list[Sample]:
    if isinstance(target, Classes) and (tables := table.own_tables(folder, target.columns)):
        found = table.in_own_layout(root, folder, site, tables, target.columns)
    elif train := _train_folder(folder):
        found = _in_split_folders(root, train, site, target, select)
    else:
        found = target.samples(root, folder, site)
    if found[0].split:
        found = _by_split(found, folder, select)
    patients: dict[str, set[str]] = {"train": set(), "validation": set(), "test": set()}
    for sample in found:
        side = "validation" if sample.validation else sample.split or "train"
        patients[side].add(sample.patient)
    for one, other in combinations(patients, 2):
        if both := sorted(patients[one] & patients[other] - {""}):
            raise ValueError(
                f"{folder}: the patients {abridged(both)} are in both {one} and {other}"
            )
    return found


def _in_split_folders(
    root: Path, train: Path, site: str, target: Target, select: bool
) -> list[Sample]:
    folder = train.parent
    test = subfolder(folder, *TEST_NAMES)
    parts = [test, subfolder(folder, *VALIDATION_NAMES) if select else None]
    walking.warn_of_loose_files(folder, "split")
    if unread := [each.name for each in walking.folders(folder) if each not in (train, *parts)]:
        warnings.warn(
            f"{folder}: {abridged(unread)} beside {train.name.lower()} is left out", stacklevel=2
        )
    if not test:
        return target.samples(root, train, site)
    found = []
    for part in dict.fromkeys(filter(None, [train, *parts])):
        own, contrary = (
            target.samples(root, part, site),
            TEST_NAMES if part == train else TRAIN_NAMES,
        )
        if any(sample.split in contrary for sample in own):
            raise ValueError(f"{folder}: a split column contradicts the folders train and test")
        found += [sample._replace(split=part.name.lower()) for sample in own]
    return found


def _by_split(found: list[Sample], folder: Path, select: bool) -> list[Sample]:
    """Like a lone folder called train, rows that all say train are still to be split."""
    given = {sample.split for sample in found}
    tests = [name for name in TEST_NAMES if name in given]
    held = [name for name in tests[1:] if select and name in VALIDATION_NAMES]
    if unread := [name for name in tests[1:] if name not in held]:
        warnings.warn(f"{folder}: the split {abridged(unread)} is left out", stacklevel=2)
    sides = dict.fromkeys([*TRAIN_NAMES, *held], "train" if tests else "")
    sides |= dict.fromkeys(tests[:1], "test")
    return [
        sample._replace(split=sides[sample.split], validation=sample.split in held)
        for sample in found
        if sample.split in sides
    ]
