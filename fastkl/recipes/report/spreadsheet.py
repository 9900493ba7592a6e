"""The report's figures, one to a line."""

import io
from collections.abc import Iterator, Sequence
from csv import writer
from typing import Any

from fastkl.recipes.report.results import SCORES, ResultTable

_HEADER = (
    *("experiment", "scale", "setting", "method", "client", "metric"),
    *("mean", "std", "runs", "diverged", "published"),
)


def csv(tables: Sequence[ResultTable]) -> bytes:
    text = io.StringIO()
    lines = [line for table in tables for line in _lines(table)]
    writer(text).writerows([_HEADER, *([_as_text(value) for value in line] for line in lines)])
    # The mark makes Excel read it as UTF-8.
    return text.getvalue().encode("utf-8-sig")


def _lines(table: ResultTable) -> Iterator[list[Any]]:
    name = table.name if table.scale else table.title
    for (row, column), cell in table.cells.items():
        place = [name, table.scale, row, column]
        for metric in table.metrics:
            figure, published = cell.figure(metric), cell.published.get(metric)
            if figure or metric in SCORES:
                yield [
                    *place,
                    "all",
                    metric,
                    *(figure or (None, None, 0)),
                    cell.diverged,
                    published,
                ]
        for client, metric, figure in cell.per_client():
            yield [*place, client, metric, *figure, cell.diverged, None]


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    if isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r")
    ):
        return f"'{value}"
    return round(value, 6) if isinstance(value, float) else value
