"""Runs what a folder lacks of some experiments."""

import contextlib
import json
import math
import multiprocessing
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkl import files
from fastkl.recipes import experiments, scoring
from fastkl.recipes.config import Config, known, parse
from fastkl.recipes.folder import MOVABLE, RunFolder
from fastkl.recipes.job import Job
from fastkl.recipes.sites import model_inputs
from fastkl.recipes.train import Watcher, train

FORMAT_VERSION = 1
Runs = dict[Path, Config]
_OVERHEAD = 1.3
"""A whole run against its forward and backward passes."""
_PER_SAMPLE_GRADIENTS = 3


class Plan(NamedTuple):
    runs: Runs
    tables: dict[Path, dict[str, Any]]
    """For the report: which runs fill each cell of an experiment."""

    def save(self) -> None:
        for file, table in self.tables.items():
            with files.replacing(file) as stream:
                stream.write(json.dumps(table, indent=1).encode())


def plan(names: Sequence[str], scale: str, out: Path, changes: Mapping[str, Any]) -> Plan:
    """Every run that the experiments need.

    A run's folder is named after its settings, so experiments share the runs they have in common.
    """
    known(scale, experiments.SCALES)
    names = list(experiments.BY_NAME) if "all" in names else names
    altered = {name: value for name, value in changes.items() if name not in MOVABLE}
    runs: Runs = {}
    tables = {}
    for name in names:
        experiment = experiments.BY_NAME[known(name, [*experiments.BY_NAME, "all"])](scale)
        cells = []
        for cell in experiment.cells:
            configs = [_config(cell.settings, changes, seed) for seed in range(experiment.seeds)]
            folders = {f"{scale}/{config.folder_name}": config for config in configs}
            runs |= {out / folder: config for folder, config in folders.items()}
            published = {} if altered else dict(cell.published)
            cells.append(
                {
                    "row": cell.row,
                    "column": cell.column,
                    "published": published,
                    "runs": list(folders),
                }
            )
        variant = f"-{configs[0].folder_name}" if altered else ""
        tables[out / f"{name}-{scale}{variant}.experiment.json"] = {
            "format": FORMAT_VERSION,
            **experiment._asdict(),
            **{"name": name, "scale": scale, "changes": altered, "cells": cells},
        }
    return Plan(runs, tables)


def _config(settings: Mapping[str, Any], changes: Mapping[str, Any], seed: int) -> Config:
    merged = {**settings, **changes, "seed": seed}
    if merged["data"] == "sites":
        merged = {k: v for k, v in merged.items() if k not in ("clients", "alpha", "imbalance")}
    return parse(merged)


def estimate(runs: Runs, jobs: int) -> float:
    """Seconds, roughly: from a few passes of each kind of model and batch."""
    per_epoch: dict[tuple[Any, ...], float] = {}
    total = 0.0
    for config in runs.values():
        kind = config.data, config.size, config.samples, config.model, config.batch
        if kind not in per_epoch:
            with _threads_for(jobs):
                per_epoch[kind] = _epoch_seconds(Job.of(config))
        epochs = config.rounds * config.local_epochs if config.federated else config.epochs
        total += (
            per_epoch[kind] * epochs * (_PER_SAMPLE_GRADIENTS if config.privacy == "record" else 1)
        )
    return _OVERHEAD * total / jobs


def _epoch_seconds(job: Job) -> float:
    images, size = job.sites.train[0].images, job.config.batch
    batch = model_inputs(images, torch.arange(size) % len(images))
    inputs, targets = (each.to(job.device) for each in batch)
    fastest = math.inf
    for _ in range(3):
        start = time.perf_counter()
        with torch.autocast(job.device.type, job.autocast, enabled=job.autocast is not None):
            loss = scoring.loss_for(job.sites.classes)(job.model(inputs), targets)
        loss.backward()
        loss.item()
        fastest = min(fastest, time.perf_counter() - start)
    return fastest * len(images) / size


def run_all(runs: Runs, jobs: int, watch: Watcher) -> Iterator[Path]:
    """Yields each run's folder as it finishes."""
    if jobs == 1:
        for path, config in runs.items():
            train(config, RunFolder(path), watch)
            yield path
        return
    context, threads = multiprocessing.get_context("spawn"), _threads_each(jobs)
    pool = ProcessPoolExecutor(jobs, context, use_threads, (threads,))
    try:
        futures = {
            pool.submit(train, config, RunFolder(path)): path for path, config in runs.items()
        }
        for future in as_completed(futures):
            future.result()
            yield futures[future]
    finally:
        pool.shutdown(cancel_futures=True)


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    # Denormal second moments of dead units would slow a run severalfold.
    torch.set_flush_denormal(True)


def _threads_each(jobs: int) -> int:
    return max(1, torch.get_num_threads() // jobs)


@contextlib.contextmanager
def _threads_for(jobs: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(_threads_each(jobs))
    try:
        yield
    finally:
        torch.set_num_threads(before)
