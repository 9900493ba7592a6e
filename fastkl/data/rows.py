"""The rows of a table of labels, each checked for what a spreadsheet or a slip has done to it."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastkl.data import cells
from fastkl.data.cells import AS_TEXT
from fastkl.data.columns import Header, key
from fastkl.data.samples import TEST_NAMES, TRAIN_NAMES, UNCERTAIN
from fastkl.data.walking import folded

_ZEROS = r"([.,]0+)?(e\+0+)?"
_PRESENT = re.compile(rf"1{_ZEROS}|y|yes|true|positive|present|ja|wahr")
_ABSENT = re.compile(rf"0{_ZEROS}|n|no|false|negative|absent|nein|falsch")
_UNKNOWN = re.compile(rf"|[-\u2212]1{_ZEROS}|\?|uncertain|unknown|n/?a|<na>|nan|null")


class Row(NamedTuple):
    """A column that the table lacks is empty."""

    line: int
    owner: str
    """The file, series or study that it is about."""
    label: str = ""
    """The columns of findings become a list, as in "Edema|?Mass"."""
    patient: str = ""
    split: str = ""


def read(table: Path, header: Header, asks: bool) -> Iterator[Row]:
    """If it `asks`, a column that may hold the patients is not skipped in silence."""
    keys = list(map(key, header.names))
    for name, place in (header.roles | header.findings).items():
        if keys.count(keys[place]) > 1:
            raise ValueError(f"{table} has two {name} columns")
    if "site" in keys and keys.index("site") not in header.roles.values():
        warnings.warn(f"{table}: the site column is not read. Give each a folder", stacklevel=2)
    doubtful = header.like_patients if asks and "patient" not in header.roles else []
    owners: dict[int, dict[str, set[str]]] = {place: defaultdict(set) for place in doubtful}
    patients: dict[str, Row] = {}
    says_absent = says_unknown = False
    for line, values in cells.rows(table, header.delimiter):
        if line <= header.line or values == header.names:
            continue
        try:
            row = _row(line, values, header)
            _check_zeros(row, patients.setdefault(patient_id(row.patient), row))
        except ValueError as error:
            raise ValueError(f"{table}, line {line}: {error}") from None
        for place in doubtful:
            owners[place][values[place] or f"line {line}"].add(row.owner)
        says_absent |= len([*filter(None, row.label.split("|"))]) < len(header.findings)
        says_unknown |= UNCERTAIN in row.label
        yield row
    if not patients:
        raise ValueError(f"{table} has no rows below its header")
    if header.findings and says_unknown and not says_absent:
        raise ValueError(
            f"{table} never says that a finding is absent: write 0 there. A blank and -1 mean "
            "that it is not known"
        )
    if example := cells.rounded(patients):
        raise ValueError(
            f"{table}: the patients all end in zeros, as {example!r} does, as if a spreadsheet had "
            f"rounded them. {AS_TEXT}"
        )
    for place, found in owners.items():
        if len(found) > 1 and max(map(len, found.values())) > 1:
            name = header.names[place]
            raise ValueError(
                f"{table}: several rows have the same {name!r}. If that is the patient, name it "
                f'patient or give --columns "patient={name}". If no column is, give "patient="'
            )


def patient_id(cell: str) -> str:
    """The split goes by a patient's number, whatever its width."""
    return re.sub(r"^0+(?=\d+$)", "", folded(cell))


def _check_zeros(row: Row, first: Row) -> None:
    if folded(first.patient) != folded(row.patient):
        raise ValueError(
            f"the patient {row.patient!r} is {first.patient!r} on line {first.line}, as if a "
            f"spreadsheet had dropped zeros. {AS_TEXT}"
        )


def _row(line: int, values: list[str], header: Header) -> Row:
    if any(values[len(header.names) :]):
        raise ValueError("there are more cells than headers")
    values += [""] * len(header.names)
    found = {role: _name(role, values[place]) for role, place in header.roles.items()}
    if header.findings:
        entries = (_entry(name, values[place]) for name, place in header.findings.items())
        found["label"] = "|".join(filter(None, entries))
    split = folded(found.get("split", ""))
    if split and split not in TRAIN_NAMES + TEST_NAMES:
        raise ValueError(f"the split is {split!r}, not train, val or test")
    return Row(line, found.pop(str(header.owner)), **found)


def _name(role: str, cell: str) -> str:
    if "\n" in cell:
        raise ValueError(f"a quote in the {role} is not closed")
    if len(cell) > cells.LONGEST_NAME:
        raise ValueError(f"the {role} has over {cells.LONGEST_NAME:,} characters")
    if not cell:
        hint = ". Remove the row, or in a list of findings write No Finding" * (role == "label")
        raise ValueError(f"the {role} is empty{hint}")
    if cells.is_destroyed(role, cell):
        raise ValueError(f"the {role} {cell!r} looks as if a spreadsheet has changed it. {AS_TEXT}")
    if role == "patient" and cells.is_missing(cell):
        raise ValueError(f"the patient is {cell!r}: give each row its patient's id")
    # An apostrophe keeps a spreadsheet from running such a name, and is no part of it.
    return unicodedata.normalize("NFC", re.sub(r"^'(?=[-+=@])", "", cell))


def _entry(finding: str, cell: str) -> str:
    for pattern, entry in ((_UNKNOWN, UNCERTAIN + finding), (_ABSENT, ""), (_PRESENT, finding)):
        if pattern.fullmatch(folded(cell)):
            return entry
    raise ValueError(
        f"{finding} is {cell[:40]!r}, and not 1, 0, -1 for uncertain, or blank. If that column "
        f'holds classes or lists of findings, give --columns "label={finding}" and no --labels'
    )
