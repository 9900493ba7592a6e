"""Finds a folder's images, their classes or masks, and their split. It decodes none of them."""

import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fastkl.checks import abridged
from fastkl.data import splitting, table, walking
from fastkl.data.splitting import TEST_SHARE as TEST_SHARE
from fastkl.data.table import TEST_NAMES, TRAIN_NAMES
from fastkl.data.walking import folded, stem, subfolder, text

_UNREAD_IMAGES = (
    *(".heic", ".heif", ".avif", ".jp2", ".nii", ".nrrd", ".mha", ".mhd", ".svs", ".ndpi", ".npy"),
    *walking.ARCHIVES,
)
_LIKE_A_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?)(set|data)?(?![a-z])"
)


class ImageFile(NamedTuple):
    """One image of a folder, and what belongs to it. Paths are relative to the root."""

    image: str
    label: str = ""
    mask: str = ""
    site: str = ""
    patient: str = ""

    @property
    def name(self) -> str:
        return text(self.image)


FilesBySplit = dict[str, list[ImageFile]]


def of_layout(layout: str, root: Path, site: str = "") -> FilesBySplit:
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    if layout != "sites":
        return _of_site(root, root, site, layout)
    sites = walking.folders(root)
    if not sites or subfolder(root, *TRAIN_NAMES, "images"):
        raise FileNotFoundError(
            f"{root} needs a folder for each site, holding a folder per class, images and "
            "labels.csv, or images and masks"
        )
    _warn_of_loose_files(root, "site")
    found = [_of_site(root, folder, text(folder.name), None) for folder in sites]
    if len({bool(entry.mask) for splits in found for entry in splits["train"]}) > 1:
        raise ValueError(f"some sites in {root} have classes, and others masks")
    return {split: [entry for splits in found for entry in splits[split]] for split in found[0]}


def chosen(
    listed: FilesBySplit, samples: int | None, validation: bool, as_one: bool = False
) -> FilesBySplit:
    """The files that a run uses. With `validation`, the test split is a part of train."""
    if validation:
        train = listed["train"]
        strata = [(entry.site, folded(entry.label)) for entry in train]
        parts = splitting.hold_out(strata, [entry.patient for entry in train], TEST_SHARE)
        listed = {name: [train[i] for i in part] for name, part in zip(listed, parts, strict=True)}
    if as_one:
        listed = {"all": _joined(listed.values())}
    return {
        split: [entries[index] for index in splitting.sampled(len(entries), samples)]
        for split, entries in listed.items()
    }


def _of_site(root: Path, folder: Path, site: str, layout: str | None) -> FilesBySplit:
    train = subfolder(folder, *TRAIN_NAMES)
    test = subfolder(folder, *TEST_NAMES) if train else None
    if train:
        _warn_of_loose_files(folder, "split")
        if unread := [f.name for f in walking.folders(folder) if f not in (train, test)]:
            warnings.warn(f"{folder}: {abridged(unread)} beside train is left out", stacklevel=2)
    if layout is None:
        layout = "masks" if subfolder(train or folder, "masks") else "classes"
    parts = _of_folder(root, train or folder, site, layout)
    if test:
        tested = _of_folder(root, test, site, layout)
        if parts.keys() - {"", *TRAIN_NAMES} or tested.keys() & set(TRAIN_NAMES):
            raise ValueError(f"{folder}: a split column contradicts the folders train and test")
        splits = {"train": _joined(parts.values()), "test": _joined(tested.values())}
    else:
        # The names choose the split, and below a folder of sites they begin with the site's.
        prefix = f"{site}/" if site and folder == root else ""
        splits = (
            _split(parts[""], prefix) if "" in parts else _as_given(parts, train or folder, prefix)
        )
    patients = [{entry.patient for entry in entries} - {""} for entries in splits.values()]
    if both := sorted(patients[0] & patients[1]):
        raise ValueError(f"{folder}: the patients {abridged(both)} are in both train and test")
    return splits


def _joined(parts: Iterable[list[ImageFile]]) -> list[ImageFile]:
    return sorted((entry for part in parts for entry in part), key=lambda entry: entry.name)


def _split(entries: list[ImageFile], prefix: str) -> FilesBySplit:
    entries = _joined([entries])
    held = splitting.test_positions(
        [prefix + entry.name for entry in entries],
        [sys.intern(folded(entry.label)) for entry in entries],
        [entry.patient for entry in entries],
    )
    return {
        "train": [entry for index, entry in enumerate(entries) if index not in held],
        "test": [entries[index] for index in sorted(held)],
    }


def _as_given(parts: FilesBySplit, folder: Path, prefix: str) -> FilesBySplit:
    """By the split column. Like a folder called train, rows that all say train are split."""
    train = _joined(parts.pop(name, []) for name in TRAIN_NAMES)
    test = next((parts.pop(name) for name in TEST_NAMES if name in parts), None)
    if parts:
        warnings.warn(f"{folder}: the split {abridged(list(parts))} is left out", stacklevel=2)
    return {"train": train, "test": _joined([test])} if test else _split(train, prefix)


def _of_folder(root: Path, folder: Path, site: str, layout: str) -> FilesBySplit:
    """By the table's split column, or all under ""."""
    images, labels = subfolder(folder, "images"), walking.file_in(folder, "labels.csv")
    if layout == "masks":
        entries = _with_masks(root, folder, site)
    elif images and labels:
        entries = [ImageFile(path, site=site) for path in _paths(root, images)]
    elif images and subfolder(folder, "masks"):
        raise ValueError(f'{folder} holds images and masks: its layout is "masks"')
    elif images and site and len(walking.folders(folder)) == 1:
        raise FileNotFoundError(f"{images} needs labels.csv or masks beside it")
    else:
        return {"": _with_classes(root, folder, site)}
    if not (images and labels):
        return {"": entries}
    if unread := [
        f.name for f in walking.folders(folder) if f.name.lower() not in ("images", "masks")
    ]:
        warnings.warn(f"{folder}: {abridged(unread)} beside images is left out", stacklevel=2)
    needed = ("file",) if layout == "masks" else ("file", "label")
    return _with_table(entries, labels, needed, text(_prefix(root, images)))


def _with_table(
    entries: list[ImageFile], labels: Path, needed: tuple[str, ...], prefix: str
) -> FilesBySplit:
    """`prefix` leads from the root to the folder that the table's files are relative to."""
    exact = {entry.name: entry for entry in entries}
    loose: dict[str, list[ImageFile]] = defaultdict(list)

    def find(row: table.LabelRow) -> ImageFile:
        file = row.file.replace("\\", "/").removeprefix("./")
        if found := exact.get(prefix + file):
            return found
        if not loose:
            for name, entry in exact.items():
                for key in {folded(name[len(prefix) :]), folded(stem(name[len(prefix) :]))}:
                    loose[key].append(entry)
        like = loose.get(folded(file)) or loose.get(folded(file).removeprefix("images/"))
        if not like:
            raise FileNotFoundError(f"{labels}, line {row.line}: {prefix} has no image {file!r}")
        if len(like) > 1:
            raise ValueError(
                f"{labels}, line {row.line}: {file!r} may be {like[0].name} or {like[1].name}"
            )
        return like[0]

    listed: dict[str, tuple[str, ImageFile]] = {}
    for row in table.rows(labels, needed):
        entry = find(row)
        label = sys.intern(row.label)
        entry = entry._replace(label=label, patient=_patient(row.patient, entry.site))
        split, first = listed.setdefault(entry.image, (sys.intern(row.split), entry))
        if (split, folded(first.label), first.patient) != (row.split, folded(label), entry.patient):
            raise ValueError(f"{labels}, line {row.line}: an earlier row for {row.file} differs")
    if not listed:
        raise ValueError(f"{labels} has no rows below its header")
    if unlisted := [entry.name for entry in entries if entry.image not in listed]:
        warnings.warn(f"{abridged(unlisted)} are not in {labels}, and left out", stacklevel=2)
    sizes = Counter(folded(entry.label) for _, entry in listed.values())
    if max(sizes.values()) >= 10 and (lone := [name for name, n in sizes.items() if n == 1]):
        warnings.warn(f"{labels}: only one row has {abridged(lone)}. Is it misspelt?", stacklevel=2)
    parts = defaultdict(list)
    for split, entry in listed.values():
        parts[split].append(entry)
    return parts


def _patient(cell: str, site: str) -> str:
    """Each site numbers its own patients. A spreadsheet turns 007 into 7, and 1001 into 1,001."""
    patient = re.sub(r"^0+(?=\d+$)", "", folded(cell))
    if re.fullmatch(r"\d{1,3}([,. ']\d{3})+", patient):
        patient = re.sub(r"\D", "", patient)
    return sys.intern(f"{site}/{patient}" if site and patient else patient)


def _with_classes(root: Path, folder: Path, site: str) -> list[ImageFile]:
    entries, classes = [], walking.folders(folder)
    for child in classes:
        label = text(child.name)
        found = [ImageFile(path, label, site=site) for path in _paths(root, child)]
        if not found:
            if unread := [f for f in child.rglob("*") if f.suffix.lower() in _UNREAD_IMAGES]:
                raise ValueError(f"the class {child} has no image that is read, only {unread[0]}")
            warnings.warn(f"{child} holds no images, and is no class", stacklevel=2)
        entries += found
    if not entries:
        raise FileNotFoundError(
            f"found no images in {folder}: it needs a folder for each class, or labels.csv beside "
            f"a folder called images, with files that end in {', '.join(walking.EXTENSIONS)}"
        )
    _warn_of_loose_files(folder, "class")
    _check_class_folders(folder, classes, entries)
    return entries


def _check_class_folders(folder: Path, classes: list[Path], entries: list[ImageFile]) -> None:
    """Looks for the signs that these folders are splits, sites or masks, and not classes."""
    names = sorted({entry.label for entry in entries})
    below = [{folded(each.name) for each in walking.folders(child)} for child in classes]
    kinds = {found[1] for name in names if (found := _LIKE_A_SPLIT.search(name.lower()))}
    if len(kinds) == len(names) and any(below):
        raise ValueError(
            f"{folder}: {abridged(names)} seem to be splits, not classes. Name them train and test"
        )
    for child, inner in zip(classes, below, strict=True):
        if "images" in inner and ("masks" in inner or walking.file_in(child, "labels.csv")):
            raise ValueError(f'{child} seems to be a site, not a class: that layout is "sites"')
    shared = sorted(name for name, n in Counter(n for ns in below for n in ns).items() if n > 1)
    if shared:
        warnings.warn(
            f"{folder}: the classes are {abridged(names)}, though several hold {abridged(shared)}. "
            'If they are sites, the layout is "sites". If splits, put train and test outermost',
            stacklevel=2,
        )
    if masks := [e.name for e in entries if stem(e.image).lower().endswith(("_mask", "-mask"))]:
        warnings.warn(
            f"{abridged(masks, 3)} seem to be masks, but are read as images", stacklevel=2
        )


def _warn_of_loose_files(folder: Path, kind: str) -> None:
    loose = [
        name
        for name in walking.children(folder)
        if name.lower().endswith(("labels.csv", *walking.ARCHIVES))
        or walking.is_image(str(folder / name))
    ]
    if loose:
        warnings.warn(f"{folder}: {abridged(loose)} are in no {kind}, and left out", stacklevel=2)


def _with_masks(root: Path, folder: Path, site: str) -> list[ImageFile]:
    folders = subfolder(folder, "images"), subfolder(folder, "masks")
    images, masks = (_by_stem(root, each) if each else {} for each in folders)
    if not images:
        raise FileNotFoundError(
            f"found no images in {folder / 'images'}: put them there, and masks with the same "
            f"names in {folder / 'masks'}"
        )
    for have, lack, missing in ((images, masks, "mask"), (masks, images, "image")):
        if unpaired := [str(root / file) for key, file in have.items() if key not in lack]:
            raise FileNotFoundError(f"there is no {missing} named like {abridged(unpaired)}")
    return [ImageFile(file, mask=masks[key], site=site) for key, file in images.items()]


def _by_stem(root: Path, folder: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    start = len(_prefix(root, folder))
    for file in _paths(root, folder):
        first = files.setdefault(text(stem(file[start:])), file)
        if first != file:
            raise ValueError(
                f"{root / first} and {root / file} share a name, so pairing is ambiguous"
            )
    return files


def _paths(root: Path, folder: Path) -> Iterator[str]:
    prefix = _prefix(root, folder)
    return (prefix + path for path in walking.images(folder))


def _prefix(root: Path, folder: Path) -> str:
    return f"{folder.relative_to(root).as_posix()}/"
