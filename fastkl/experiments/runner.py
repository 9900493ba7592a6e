"""Turns an experiment's table into runs, and trains those that are not finished."""

import contextlib
import logging
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkl.experiments import search
from fastkl.experiments.table import Cell, Experiment, RunSettings
from fastkl.storage import files
from fastkl.training.config import PARTITION_SETTINGS, Config, parse
from fastkl.training.folder import RunFolder
from fastkl.training.train import ProgressCallback

STUDY_FORMAT = 2
"""Of the result.json of a study's run. Any other run has its format in run.json."""
Runs = dict[Path, Config]
Train = Callable[[Any, RunFolder, ProgressCallback], None]
"""Starts or resumes the run with those settings, and leaves its folder finished."""


class Entry(NamedTuple):
    """A cell, and its runs as far as the finished ones tell."""

    cell: Cell
    validation: dict[float, float]
    """The score of each rate that its search has tried."""
    runs: Runs
    """One for each seed, or while the search goes on, the one that it waits for."""

    def results(self) -> list[dict[str, Any]]:
        return list(map(_result, self.runs))


def entries(experiment: Experiment, folder: Path, changes: Mapping[str, Any] = {}) -> list[Entry]:
    """A run's folder is named after its settings, so cells share the runs they have in common."""

    def run(settings: RunSettings, seed: int) -> tuple[Path, Config]:
        merged = {**settings, "seed": seed, **changes}
        if merged["data"] == "sites":
            merged = {k: v for k, v in merged.items() if k not in PARTITION_SETTINGS}
        config = parse(merged, schema=experiment.schema)
        return folder / config.folder_name, config

    def entry(cell: Cell) -> Entry:
        settings, scores = cell.settings, dict[float, float]()
        if cell.tuned_on is not None:
            while lr := search.next_rate(scores, cell.tuned_on["lr"], experiment.rates):
                path, config = run(cell.tuned_on | {"lr": lr}, 0)
                if not RunFolder(path).finished:
                    return Entry(cell, scores, {path: config})
                scores[lr] = search.score(_result(path))
            settings = settings | {"lr": search.best(scores)}
        seeds = range(max(experiment.seeds, cell.least_seeds))
        return Entry(cell, scores, dict(run(settings, seed) for seed in seeds))

    return [entry(cell) for cell in experiment.cells]


def runs_of(found: Iterable[Entry]) -> Runs:
    return {path: config for entry in found for path, config in entry.runs.items()}


def unfinished(runs: Runs) -> Runs:
    return {path: config for path, config in runs.items() if not RunFolder(path).finished}


def run_all(
    plan: Callable[[], Runs], train: Train, jobs: int, watch: ProgressCallback
) -> Iterator[Path]:
    """Yields each run's folder as it finishes. `watch` is told of steps if there is one job.

    It asks for the plan until nothing in it is left, since a search's next run depends on its last.
    """
    if jobs == 1:
        while todo := unfinished(plan()):
            yield from (_run(train, config, path, watch) for path, config in todo.items())
        return
    with _pool(jobs) as pool:
        while todo := unfinished(plan()):
            futures = [pool.submit(_run, train, config, path) for path, config in todo.items()]
            yield from (future.result() for future in as_completed(futures))


def threads_each(jobs: int) -> int:
    return max(1, torch.get_num_threads() // jobs)


def _result(path: Path) -> dict[str, Any]:
    result: dict[str, Any] = RunFolder(path).read("result.json")
    files.require_format(path, {"format": STUDY_FORMAT} | result, STUDY_FORMAT)
    return result


def _run(
    train: Train, config: Config, path: Path, watch: ProgressCallback = lambda *_: None
) -> Path:
    # Denormal second moments of dead units would slow a run severalfold.
    torch.set_flush_denormal(True)
    try:
        train(config, RunFolder(path), watch)
    finally:
        torch.set_flush_denormal(False)
    return path


@contextlib.contextmanager
def _pool(jobs: int) -> Iterator[Executor]:
    """An error cancels what has not started."""
    context, logger = multiprocessing.get_context("spawn"), logging.getLogger("fastkl")
    records = context.Queue()
    # A listener needs only `handle`, so the workers' records reach this process's handlers.
    listener = QueueListener(records, logger)  # type: ignore[arg-type]
    setup = threads_each(jobs), records, logger.getEffectiveLevel()
    pool = ProcessPoolExecutor(jobs, context, _start_worker, setup)
    listener.start()
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        listener.stop()


def _start_worker(threads: int, records: Any, level: int) -> None:
    torch.set_num_threads(threads)
    logger = logging.getLogger("fastkl")
    logger.setLevel(level)
    logger.addHandler(QueueHandler(records))
    # Only the first process prints, since it shows names as plain text.
    warnings.showwarning = lambda message, *_: logger.warning("Warning: %s", message)
