"""Finds a folder's tables of labels, and the images that their rows are about."""

import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fastkl.checks import abridged
from fastkl.data import cells, formats, rows, walking
from fastkl.data.columns import USUAL, Columns, Header
from fastkl.data.rows import Row
from fastkl.data.samples import TEST_NAMES, TRAIN_NAMES, Sample
from fastkl.data.walking import folded, stem, text

Tables = dict[Path, Header]
_Matches = Iterator[tuple[Row, Sample]]
_PATIENTS_FOLDER = re.compile(r"(?:^|/)(patient[-_ ]?\d+)/", re.IGNORECASE)
"""CheXpert names its patients only so."""
_TEST_LIST = "test_list.txt"
"""NIH's split: the names of the test images, a line for each."""


def beside(images: Path) -> Path | None:
    return walking.named(_entries(images.parent), "labels.csv")


def applied(
    samples: list[Sample], root: Path, images: Path, labelled: bool, columns: Columns = USUAL
) -> list[Sample]:
    """The samples in `images` that labels.csv beside it lists, with what it says of them."""
    table = beside(images)
    assert table
    walking.warn_of_other_folders(table.parent, images, walking.subfolder(table.parent, "masks"))
    header, fault = columns.header(table, labelled)
    if fault:
        raise ValueError(fault)
    return _listed(samples, root, images, {table: header}, columns)


def own_tables(folder: Path, columns: Columns) -> Tables:
    """Those of a data set in a layout of its own: one, or one for each split."""
    files = [path for path in _entries(folder) if path.suffix.lower() == ".csv"]
    if not files or _has_usual_layout(folder, columns):
        return {}
    headers = {file: columns.header(file) for file in files}
    suited = {file: header for file, (header, fault) in headers.items() if not fault}
    for names in (("labels",), TRAIN_NAMES + TEST_NAMES):
        if chosen := {file: each for file, each in suited.items() if file.stem.lower() in names}:
            return chosen
    if len(suited) > 1:
        shown = abridged([file.name for file in suited])
        raise ValueError(f"{folder} has the tables {shown}: name the right one labels.csv")
    header, fault = max(headers.values(), key=lambda each: len(each[0].roles))
    if not suited and (columns or header.owner):
        raise ValueError(fault)
    return suited


def in_own_layout(
    root: Path, folder: Path, site: str, tables: Tables, columns: Columns
) -> list[Sample]:
    """The images anywhere below the folder that those tables list."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not read as images")
        found = [Sample(path, site=site) for path in walking.images(folder, root)]
    found = _listed(found, root, folder, tables, columns)
    if columns.guesses_patients:
        start = len(walking.prefix(folder, root))
        found = [_with_folders_patient(sample, start) for sample in found]
    if (file := walking.named(_entries(folder), _TEST_LIST)) and not found[0].split:
        tested = {line[0] for _, line in cells.rows(file, "\t")}
        sides = ("test" if s.name.rpartition("/")[2] in tested else "train" for s in found)
        found = [s._replace(split=side) for s, side in zip(found, sides, strict=True)]
    return found


def _has_usual_layout(folder: Path, columns: Columns) -> bool:
    """labels.csv beside images, or unless columns are named, folders that look like classes."""
    inner = walking.subfolder(folder, *TRAIN_NAMES)
    for place in filter(None, (folder, inner)):
        if (images := walking.subfolder(place, "images")) and beside(images):
            return True
    if columns or columns.released:
        return not columns
    filled = [
        child
        for place in filter(None, (folder, inner))
        for child in walking.folders(place)
        if child.name.lower() not in TRAIN_NAMES + TEST_NAMES
        and any(walking.is_image(str(path)) for path in _entries(child))
    ]
    return len(filled) > 1


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in walking.children(folder)]


def _with_folders_patient(sample: Sample, start: int) -> Sample:
    if sample.patient or not (found := _PATIENTS_FOLDER.search(sample.image[start:])):
        return sample
    return sample._replace(patient=_patient(sample.site, found[1]))


def _patient(site: str, cell: str) -> str:
    """Each site numbers its own patients."""
    patient = rows.patient_id(cell)
    return sys.intern(f"{site}/{patient}" if site and patient else patient)


def _listed(
    samples: list[Sample], root: Path, images: Path, tables: Tables, columns: Columns
) -> list[Sample]:
    listed: dict[str, Sample] = {}
    for table, header in tables.items():
        read = rows.read(table, header, asks=columns.guesses_patients)
        match = _by_file if header.owner == "file" else _by_study
        side = table.stem.lower() if len(tables) > 1 else ""
        for row, sample in match(read, samples, table, root, images, header):
            label, patient = sys.intern(row.label), _patient(sample.site, row.patient)
            split = sys.intern(folded(row.split) or side)
            first = listed.setdefault(
                sample.image, sample._replace(label=label, patient=patient, split=split)
            )
            if (folded(first.label), first.patient, first.split) != (folded(label), patient, split):
                raise ValueError(
                    f"{table}, line {row.line}: an earlier row for {row.owner} differs. Several "
                    "findings go in one row, as in Edema|Mass"
                )
    if unlisted := [sample.name for sample in samples if sample.image not in listed]:
        names = " or ".join(map(str, tables))
        warnings.warn(f"{abridged(unlisted)} are not in {names}, and left out", stacklevel=2)
    return list(listed.values())


def _by_file(
    read: Iterator[Row], samples: list[Sample], table: Path, root: Path, images: Path, _: Header
) -> _Matches:
    """If only one sample fits, a name may differ in case, and lack its extension or its folders."""
    prefix = text(walking.prefix(images, root))
    exact = {sample.name.removeprefix(prefix): sample for sample in samples}
    loose: dict[str, list[Sample]] = defaultdict(list)
    for row in read:
        file = row.owner.replace("\\", "/").removeprefix("./")
        if file in exact:
            yield row, exact[file]
            continue
        if not loose:
            for name, sample in exact.items():
                last = "*/" + name.rpartition("/")[2]
                for key in {*map(folded, (name, stem(name), last, stem(last)))}:
                    loose[key].append(sample)
        like = next(filter(None, map(loose.get, _readings(folded(file), images.name))), None)
        if not like:
            raise _absent(table, row, f"{prefix or images} has no image {file!r}")
        if len(like) > 1:
            raise ValueError(
                f"{table}, line {row.line}: {file!r} may be {like[0].name} or {like[1].name}"
            )
        yield row, like[0]


def _readings(file: str, folder: str) -> Iterator[str]:
    """A path may begin above the folder of images, on the machine where it was written."""
    yield file
    parts = file.split("/")
    if len(parts) == 1:
        yield f"*/{file}"
    for start in range(1, len(parts)):
        if start < len(parts) - 1 or parts[start - 1] == folded(folder):
            yield "/".join(parts[start:])


def _by_study(
    read: Iterator[Row],
    samples: list[Sample],
    table: Path,
    root: Path,
    images: Path,
    header: Header,
) -> _Matches:
    """A study or a series is known by its UID in the DICOM files, or by its folder's name."""
    role, start = str(header.owner), len(walking.prefix(images, root))
    members: dict[str, list[Sample]] = defaultdict(list)
    anonymous = set()
    for sample in samples:
        found = formats.read_header(root / sample.image)
        for name in {getattr(found, role), *text(sample.image[start:]).split("/")[:-1]}:
            members[folded(name)].append(sample)
        if not found.patient:
            anonymous.add(sample.image)
    for row in read:
        if not (own := members.get(folded(row.owner))):
            raise _absent(table, row, f"no image in {images} is of the {role} {row.owner!r}")
        if not row.patient and len(own) > 1 and own[0].image in anonymous:
            name = header.names[header.roles[role]]
            raise ValueError(
                f"{table} needs a patient column, so that no {role} is in both train and test. "
                f'If each patient has one, give --columns "patient={name}"'
            )
        yield from ((row, sample) for sample in own)


def _absent(table: Path, row: Row, fault: str) -> FileNotFoundError:
    if row.owner.isdigit() or cells.is_destroyed("patient", row.owner):
        fault += f". A spreadsheet may have changed it. {cells.AS_TEXT}"
    return FileNotFoundError(f"{table}, line {row.line}: {fault}")
