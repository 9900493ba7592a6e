"""Plans the runs of the papers' experiments."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastkl import experiments
from fastkl.experiments import estimate, runner
from fastkl.experiments.runner import Entry, Runs
from fastkl.storage import files
from fastkl.training import sites
from fastkl.training.config import EXECUTION_SETTINGS, known
from fastkl.training.folder import RunFolder

FORMAT_VERSION = 1
_TYPED = str.maketrans(
    {"α": "alpha", "β": "beta", "δ": "delta", "ε": "epsilon", "ρ": "rho", " ": None}
)


class ExperimentPlan(NamedTuple):
    """The runs that are asked for, by folder."""

    runs: Runs
    tables: dict[Path, dict[str, Any]]
    """For the report: which runs fill each cell of an experiment, whether asked for or not."""

    def save(self) -> None:
        for file, table in self.tables.items():
            files.write(file, json.dumps(table, indent=1).encode())

    def status(self, jobs: int) -> str:
        """How many are finished, and what the rest will take."""
        todo = runner.unfinished(self.runs)
        finished = f"{len(self.runs) - len(todo)} of {len(self.runs)} runs are finished."
        return f"{finished} {estimate.described(todo.values(), jobs)}" if todo else finished


def plan(
    names: Sequence[str],
    scale: str,
    out: Path,
    changes: Mapping[str, Any],
    rows: Collection[str] = (),
    methods: Collection[str] = (),
    seeds: int | None = None,
) -> ExperimentPlan:
    """The experiments' runs, or only those of some rows, some methods and the first seeds."""
    altered = {name: value for name, value in changes.items() if name not in EXECUTION_SETTINGS}
    every: list[Entry] = []
    tables = {}
    for name, experiment in experiments.select(names, scale).items():
        experiment = experiment._replace(seeds=max(experiment.seeds, seeds or 1))
        every += (entries := runner.entries(experiment, out / scale, changes))
        cells = [
            {
                "row": cell.row,
                "column": cell.column,
                "published": {} if altered else dict(cell.published),
                "runs": [f"{scale}/{path.name}" for path in own],
            }
            for cell, _, own in entries
        ]
        variant = f"-{next(iter(entries[-1].runs)).name}" if altered else ""
        tables[out / f"{name}-{scale}{variant}.experiment.json"] = {
            "format": FORMAT_VERSION,
            **{key: getattr(experiment, key) for key in ("title", "seeds", "metrics", "trimmed")},
            **{"name": name, "scale": scale, "changes": altered, "cells": cells},
        }
    runs = runner.runs_of(_chosen(every, rows, methods))
    first = {path: config for path, config in runs.items() if not seeds or config.seed < seeds}
    return ExperimentPlan(first, tables)


def _chosen(entries: list[Entry], rows: Collection[str], methods: Collection[str]) -> list[Entry]:
    """A method may also be a column's name. Greek letters may be spelt out, and spaces left out."""
    for wanted, names_of in (
        (rows, lambda cell: [cell.row]),
        (methods, lambda cell: [cell.settings["method"], cell.column]),
    ):
        typed = [[name.translate(_TYPED) for name in names_of(entry.cell)] for entry in entries]
        offered = dict.fromkeys(name for own in typed for name in own)
        if asked := {known(name.translate(_TYPED), offered) for name in wanted}:
            entries = [entry for entry, own in zip(entries, typed, strict=True) if asked & set(own)]
    return entries


def require_data(runs: Runs) -> None:
    """Downloads it before the jobs can race to. A run that is skipped must be on this data."""
    found: dict[tuple[Any, ...], str] = {}
    for path, config in runs.items():
        folder = RunFolder(path)
        key = config.data, config.root, config.samples, config.validation, folder.earlier
        if key not in found:
            found[key] = sites.fingerprint_of(config, folder.earlier)
        if folder.finished:
            folder.require_data(config.root, None, found[key])
