"""Reads labels.csv as spreadsheets save it."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastkl.data.walking import text

TRAIN_NAMES = "train", "training"
TEST_NAMES = "test", "testing", "val", "valid", "validation"
"""In order of preference, where there are several."""
_HEADERS = {
    "file": ("file", "filename", "filepath", "path", "image", "imagename", "imageid"),
    "label": ("label", "labels", "class"),
    "patient": ("patient", "patientid", "patientno", "patientnumber", "subject", "subjectid"),
    "split": ("split",),
    "site": ("site",),
}
"""Without case, spaces and punctuation, and in order of preference."""
_PADDING = " \0\u200b\ufeff"
"""What exports and pasting leave around a cell, unseen."""


class LabelRow(NamedTuple):
    """One row of the table. A column that the table lacks is empty."""

    line: int
    file: str
    label: str
    patient: str
    split: str


def rows(table: Path, needed: tuple[str, ...]) -> Iterator[LabelRow]:
    """Skips empty rows, and whatever stands above the header."""
    try:
        content = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f'{table} is not UTF-8: save it as "CSV UTF-8"') from error
    for delimiter in ",;\t":
        lines = _lines(table, content, delimiter)
        for _, header in lines:
            columns = _columns(table, header)
            if columns.keys() >= set(needed):
                return _body(table, lines, header, columns, needed)
    raise ValueError(f"{table} needs a header row with the columns {' and '.join(needed)}")


def _lines(table: Path, content: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip(_PADDING).strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{table}, line {line}: {error}") from error


def _columns(table: Path, header: list[str]) -> dict[str, int]:
    keys = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
    columns = {}
    for column, spellings in _HEADERS.items():
        if found := next((key for key in spellings if key in keys), None):
            columns[column] = keys.index(found)
    for column, position in columns.items():
        if "file" in columns and len(columns) > 1 and keys.count(keys[position]) > 1:
            raise ValueError(f"{table} has two {column} columns")
    return columns


def _body(
    table: Path,
    lines: Iterator[tuple[int, list[str]]],
    header: list[str],
    columns: dict[str, int],
    needed: tuple[str, ...],
) -> Iterator[LabelRow]:
    if columns.pop("site", None) is not None:
        warnings.warn(f"{table}: the site column is not read. Give each a folder", stacklevel=2)
    if "label" not in needed:
        columns.pop("label", None)
    if "patient" not in columns and (like := [c for c in header if "patient" in c.casefold()]):
        warnings.warn(
            f"{table}: {like[0]!r} is not read. If it identifies patients, name it patient",
            stacklevel=2,
        )
    width = max(position for position, cell in enumerate(header) if cell) + 1
    for line, cells in lines:
        if cells == header:
            continue
        if any(cells[max(width, len(header)) :]):
            raise ValueError(f"{table}, line {line}: there are more cells than headers")
        cells += [""] * width
        found = {column: text(cells[position]) for column, position in columns.items()}
        for column, cell in found.items():
            if "\n" in cell:
                raise ValueError(f"{table}, line {line}: a quote in the {column} is not closed")
            if not cell:
                raise ValueError(f"{table}, line {line}: the {column} is empty")
        split = found.get("split", "").casefold()
        if split and split not in TRAIN_NAMES + TEST_NAMES:
            raise ValueError(f"{table}, line {line}: the split is {split!r}, not train or test")
        label, patient = (_whole(found.get(column, "")) for column in ("label", "patient"))
        yield LabelRow(line, found["file"], label, patient, split)


def _whole(cell: str) -> str:
    """A column of whole numbers may be saved with decimals or exponents."""
    if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d\d", cell):
        cell = str(float(cell.replace(",", ".")))
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)
