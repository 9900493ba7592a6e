"""What an experiment is made of."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

SCALES = "smoke", "small", "paper"
Settings = dict[str, Any]


class Cell(NamedTuple):
    row: str
    column: str
    settings: Settings
    published: Mapping[str, float] = {}
    """By metric."""


class Experiment(NamedTuple):
    title: str
    cells: Sequence[Cell]
    seeds: int
    metrics: Sequence[str] = ()
    """What its tables show. By default, the scores."""
    trimmed: bool = False
    """Whether the best and the worst of five runs are dropped."""
