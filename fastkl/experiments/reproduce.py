"""Plans the runs of the papers' experiments, and estimates their time."""

import contextlib
import json
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkl import experiments
from fastkl.experiments import runner
from fastkl.experiments.runner import Runs
from fastkl.storage import files
from fastkl.training import sites
from fastkl.training.config import EXECUTION_SETTINGS, known
from fastkl.training.folder import RunFolder
from fastkl.training.job import Job

FORMAT_VERSION = 1
_OVERHEAD = 1.3
"""A whole run against its forward and backward passes."""
_PER_SAMPLE_GRADIENTS = 3


class ExperimentPlan(NamedTuple):
    """The runs that some experiments need, by folder."""

    runs: Runs
    tables: dict[Path, dict[str, Any]]
    """For the report: which runs fill each cell of an experiment."""

    def save(self) -> None:
        for file, table in self.tables.items():
            files.write(file, json.dumps(table, indent=1).encode())

    def runs_of(self, methods: Collection[str]) -> Runs:
        """The runs of those methods, or all if none is given."""
        planned = dict.fromkeys(config.method for config in self.runs.values())
        wanted = [known(method, planned) for method in methods] or planned
        return {path: config for path, config in self.runs.items() if config.method in wanted}


def plan(names: Sequence[str], scale: str, out: Path, changes: Mapping[str, Any]) -> ExperimentPlan:
    """Every run that the experiments need."""
    altered = {name: value for name, value in changes.items() if name not in EXECUTION_SETTINGS}
    runs: Runs = {}
    tables = {}
    for name, experiment in experiments.select(names, scale).items():
        entries = runner.entries(experiment, out / scale, changes)
        runs |= runner.runs_of(entries)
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
    return ExperimentPlan(runs, tables)


def require_same_data(runs: Runs) -> None:
    """A finished run is skipped, so it must be one on the images that are there now."""
    found: dict[tuple[Any, ...], str] = {}
    for path, config in runs.items():
        if (folder := RunFolder(path)).finished:
            key = config.data, config.root, config.samples, config.validation, folder.earlier
            if key not in found:
                found[key] = sites.fingerprint_of(config, folder.earlier)
            folder.require_data(config.root, None, found[key])


def estimate(runs: Runs, jobs: int) -> float:
    """Seconds, roughly: from a few uncompiled passes of each kind of model and batch."""
    per_epoch: dict[tuple[Any, ...], float] = {}
    total = 0.0
    for config in runs.values():
        kind = config.data, config.size, config.samples, config.model, config.batch
        if kind not in per_epoch:
            with _threads_for(jobs):
                per_epoch[kind] = _epoch_seconds(Job.of(config))
        epochs = config.rounds * config.passes_per_round if config.federated else config.epochs
        per_sample = config.privacy in ("record", "patient")
        total += per_epoch[kind] * epochs * (_PER_SAMPLE_GRADIENTS if per_sample else 1)
    return _OVERHEAD * total / jobs


def _epoch_seconds(job: Job) -> float:
    images, size = len(job.sites.groups), job.config.batch
    batch = job.sites.read(torch.arange(size) % images)
    inputs, targets = job.preprocess(*(each.to(job.device) for each in batch))
    fastest = math.inf
    for _ in range(3):
        start = time.perf_counter()
        with torch.autocast(job.device.type, job.autocast, enabled=job.autocast is not None):
            loss = job.task.loss(job.model(inputs), targets)
        loss.backward()
        loss.item()
        fastest = min(fastest, time.perf_counter() - start)
    return fastest * images / size


@contextlib.contextmanager
def _threads_for(jobs: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(runner.threads_each(jobs))
    try:
        yield
    finally:
        torch.set_num_threads(before)
