"""Rows as a CSV file that is safe to open in a spreadsheet."""

import io
import re
from collections.abc import Iterable
from csv import writer
from typing import Any

_INERT = re.compile(r"[-+]+|[-+]\d+(\.\d+)?")
"""Labels such as -1 and ++, of which a spreadsheet can make no formula."""


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    writer(text).writerows([_as_text(value) for value in row] for row in rows)
    return text.getvalue()


def as_path(name: str) -> str:
    """A relative path that needs no apostrophe, and so still names its file."""
    return f"./{name}" if _is_like_a_formula(name) else name


def _is_like_a_formula(text: str) -> bool:
    starts = text.lstrip()[:1] in tuple("=+-@") or text[:1] in tuple("\t\r")
    return starts and not _INERT.fullmatch(text)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    if isinstance(value, str) and _is_like_a_formula(value):
        return f"'{value}"
    return round(value, 6) if isinstance(value, float) else value
