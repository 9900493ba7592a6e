"""A CSV file's cells as spreadsheets save them, and the signs that one has changed them."""

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from fastkl.data.walking import folded

LONGEST_CELL = 100_000
LONGEST_NAME = 1000
"""Of a cell that is read. Others may hold a whole report."""
AS_TEXT = "Export the table again with that column as text, or write its values as they were"
_LONGEST_LINE = 10 * LONGEST_CELL
_PADDING = " \0\u200b\ufeff"
"""What exports and pasting leave around a cell, unseen."""
_ERROR = r"#n/a|#nv|#[a-z/0]+[!?]|##+"
_MISSING = re.compile(rf"n/?a|<na>|nan|-?inf|null|\?|{_ERROR}")
_MONTH = "(jan|feb|mar|mär|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
_DATE = (
    rf"\d\d?[-. ]+{_MONTH}([-. ]+\d+)?|{_MONTH}[-. ]+\d\d|\d\d?/\d\d?/(19|20)?\d\d"
    r"|\d\d?\.\d\d?\.(19|20)\d\d|(19|20)\d\d-[01]\d-[0-3]\d( 00:00:00)?"
)
_CHANGED = rf"\d([.,]\d+)?e\+\d\d+|-?\d+[.,]0{{1,2}}|{_DATE}|.*(\?\?|\ufffd).*"
_DESTROYED = {
    "label": re.compile(_CHANGED),
    "patient": re.compile(rf"{_CHANGED}|\d{{1,3}}([,. ']\d{{3}})+|{_ERROR}|#"),
}
_DIGITS_KEPT = 15
"""By a spreadsheet, which turns the rest of a number into zeros."""


def rows(table: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each after its line's number."""
    line = 1
    with table.open(encoding="utf-8-sig") as file:
        reader = csv.reader(_lines(file), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if max(map(len, cells), default=0) > LONGEST_CELL:
                    raise csv.Error
                if any(cell.strip() for cell in cells):
                    yield line, [cell.strip(_PADDING).strip() for cell in cells]
                line = reader.line_num + 1
        except UnicodeDecodeError as error:
            raise ValueError(f'{table} is not UTF-8: save it as "CSV UTF-8"') from error
        except csv.Error as error:
            raise ValueError(
                f"{table}, line {line}: a cell has over {LONGEST_CELL:,} characters, or the line "
                f"over {_LONGEST_LINE:,}. Is a quote not closed?"
            ) from error


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(_LONGEST_LINE + 1):
        if len(line) > _LONGEST_LINE:
            raise csv.Error
        yield line


def is_missing(cell: str) -> bool:
    """Whether it is what spreadsheets and data frames write where there is no value."""
    return bool(_MISSING.fullmatch(folded(cell)))


def is_destroyed(role: str, cell: str) -> bool:
    """As 1.23E+11, 17.0, 1,001, 2-Mar and ??? are. Several values may have become this one."""
    return role in _DESTROYED and bool(_DESTROYED[role].fullmatch(folded(cell)))


def rounded(ids: Collection[str]) -> str | None:
    """One of these different ids, if the long ones all end in zeros, as few would by chance."""
    long = [each for each in ids if len(each) > _DIGITS_KEPT and each.isdecimal()]
    zeros = "".join(each[_DIGITS_KEPT:] for each in long)
    return long[0] if len(zeros) >= 3 and not zeros.strip("0") else None
