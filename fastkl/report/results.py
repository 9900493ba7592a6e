"""Gathers run folders into tables."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fastkl import experiments
from fastkl.experiments import reproduce
from fastkl.report.member import MemberRun
from fastkl.storage import files
from fastkl.training import baselines, metrics
from fastkl.training.config import EXECUTION_SETTINGS, Config, for_private_runs, for_real_sites
from fastkl.training.folder import RunFolder
from fastkl.training.metrics import Metric

SCORES = "balanced_accuracy", "accuracy", "dice", "iou", "auc"
METRICS = metrics.METRICS | {
    "epsilon": Metric("ε of the whole run, from the accountant", 2),
    "disparity_before": Metric("Moment disparity (eq. 42) before alignment", 3),
    "disparity_after": Metric("Moment disparity (eq. 42) after alignment", 3),
    "state_vectors": Metric("Optimizer state, in vectors of the model's size", 2),
    "vectors_sent": Metric("Vectors sent to each neighbour in a round", 2),
    "step_ms": Metric("An optimizer step (ms)", 2),
}
_OF_EXPERIMENTS = "accuracy", "dice", "iou", "epsilon", "disparity_before", "disparity_after"
_OF_SINGLE_RUNS = "balanced_accuracy", "accuracy", "auc", *_OF_EXPERIMENTS[1:]


class SavedRun:
    """A run's folder, whose files are read when first needed."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)

    @cached_property
    def config(self) -> Config:
        return self.folder.config()

    @cached_property
    def result(self) -> dict[str, Any]:
        self.folder.require_format()
        return self.folder.read("result.json")

    @property
    def joint(self) -> Path | None:
        """The run of which it is a baseline."""
        parent = self.folder.path.parent
        return (
            parent.parent if self.config.is_baseline and parent.name == baselines.FOLDER else None
        )

    @property
    def data(self) -> Hashable:
        """The same for runs that are tested on the same images, wherever those are kept."""
        if self.folder.member:  # Each study has a section of its own.
            return self.folder.path
        clients = self.folder.read("partition.json")["clients"]
        source = self.folder.read("run.json").get("fingerprint") or Path(self.config.root)
        return source, frozenset(name for client in clients for name in client["test"])


class Average(NamedTuple):
    """A metric's mean and standard deviation over runs."""

    mean: float
    deviation: float | None
    runs: int


@dataclass
class ResultCell:
    """The runs of one setting and method, which differ by seed."""

    planned: list[SavedRun]
    trimmed: bool
    published: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def runs(self) -> list[SavedRun]:
        return [run for run in self.planned if run.folder.finished]

    @property
    def diverged(self) -> int:
        return sum(bool(run.result.get("diverged")) for run in self.runs)

    def figure(self, metric: str) -> Average | None:
        return self._summary([run.result.get(metric) for run in self.runs])

    def per_client(self) -> Iterator[tuple[str, str, Average]]:
        """Each client's name, with each of its scores."""
        for client, name in enumerate(self._client_names):
            for metric in SCORES:
                scores = [run.result["clients"][client].get(metric) for run in self.runs]
                if figure := self._summary(scores):
                    yield name, metric, figure

    @cached_property
    def _client_names(self) -> list[str]:
        clients = self.runs[0].folder.read("partition.json")["clients"] if self.runs else []
        return [client["name"] for client in clients]

    def _summary(self, found: Sequence[float | None]) -> Average | None:
        values = sorted(value for value in found if value is not None)
        if not values:
            return None
        kept = values[1:-1] if self.trimmed and len(values) >= 5 else values
        deviation = statistics.stdev(kept) if len(kept) > 1 else None
        return Average(statistics.fmean(kept), deviation, len(values))


@dataclass
class ResultTable:
    """An experiment's cells by row and column, the single runs on one data set, or a study."""

    name: str
    title: str
    scale: str
    cells: dict[tuple[str, str], ResultCell]
    shown: Sequence[str] = ()
    changes: Mapping[str, Any] = field(default_factory=dict)
    member: MemberRun | None = None

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for _, column in self.cells))

    @property
    def runs(self) -> list[SavedRun]:
        return [run for cell in self.cells.values() for run in cell.runs]

    @property
    def metrics(self) -> list[str]:
        wanted = self.shown or _OF_EXPERIMENTS
        cells = self.cells.values()
        return [m for m in wanted if any(m in c.published or c.figure(m) for c in cells)]

    @property
    def drops_extremes(self) -> bool:
        return any(cell.trimmed and len(cell.runs) >= 5 for cell in self.cells.values())

    @property
    def common_settings(self) -> dict[str, Any]:
        joint = [run for run in self.runs if run.joint is None] or self.runs
        first, *others = (run.config.changed() for run in joint)
        shared = {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}
        return {k: v for k, v in shared.items() if k not in EXECUTION_SETTINGS}

    @property
    def guarantees(self) -> list[str]:
        found = (run.result.get("guarantee") for run in self.runs)
        return [guarantee for guarantee in dict.fromkeys(found) if guarantee]

    def columns_with(self, metric: str) -> list[str]:
        having = {column for (_, column), cell in self.cells.items() if cell.figure(metric)}
        return [c for c in self.columns if c in having or metric in (*SCORES, *self.shown)]

    def per_client(self, row: str, metric: str) -> dict[str, dict[str, Average]]:
        """By client and column."""
        scores: dict[str, dict[str, Average]] = defaultdict(dict)
        for column, cell in self.in_row(row).items():
            for client, its_metric, figure in cell.per_client():
                if its_metric == metric:
                    scores[client][column] = figure
        return scores

    def in_row(self, row: str) -> dict[str, ResultCell]:
        return {column: cell for (its_row, column), cell in self.cells.items() if its_row == row}

    def orderings(self, row: str, metric: str) -> tuple[int, list[tuple[str, str]]]:
        """How many pairs the paper ranks, and those of them, better first, that are not so here."""
        pairs = [
            (cell.published[metric], figure.mean, column)
            for column, cell in self.in_row(row).items()
            if metric in cell.published and (figure := cell.figure(metric))
        ]
        ranked = list(itertools.combinations(sorted(pairs, reverse=True), 2))
        return len(ranked), [(a[2], b[2]) for a, b in ranked if a[1] <= b[1]]


def collect(root: Path) -> list[ResultTable]:
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    tables = [_experiment(file) for file in sorted(root.rglob("*.experiment.json"))]
    order = list(experiments.BY_NAME)
    tables.sort(key=lambda table: order.index(table.name) if table.name in order else len(order))
    used = {run.folder.path for table in tables for run in table.runs}
    runs = [
        SavedRun(file.parent) for file in sorted(root.rglob("run.json")) if file.parent not in used
    ]
    # A site's own models are shown in its study's section.
    runs = [run for run in runs if run.folder.finished and not (run.folder.site and run.joint)]
    tables[:0] = _of_single_runs(runs)
    if not tables:
        raise FileNotFoundError(
            f"{root} holds no finished run: see fastkl train or fastkl reproduce"
        )
    return tables


def _experiment(file: Path) -> ResultTable:
    plan = json.loads(file.read_bytes())
    files.require_format(file, plan, reproduce.FORMAT_VERSION)
    cells = {
        (cell["row"], cell["column"]): ResultCell(
            [SavedRun(file.parent / run) for run in cell["runs"]],
            plan["trimmed"],
            cell["published"],
        )
        for cell in plan["cells"]
    }
    return ResultTable(
        plan["name"], plan["title"], plan["scale"], cells, plan["metrics"], plan["changes"]
    )


def _of_single_runs(runs: Sequence[SavedRun]) -> Iterator[ResultTable]:
    """A table of one row for each data set. Runs that differ only in their seed share a cell."""
    by_data = defaultdict(list)
    for run in runs:
        by_data[run.data].append(run)
    for members in by_data.values():
        if members[0].folder.member:
            yield _of_a_study(*members)
            continue
        names = _names([run for run in members if run.joint is None or not _among(run, members)])
        columns = dict(names)
        for run in members:
            if run.folder.path not in names and run.joint is not None:
                role = "pooled" if run.config.pooled else f"{run.config.only_site} alone"
                several = len(set(names.values())) > 1
                columns[run.folder.path] = f"{role}, as {names[run.joint]}" if several else role
        config, cells = members[0].config, dict[tuple[str, str], ResultCell]()
        for run in sorted(members, key=lambda run: run.folder.path not in names):
            place = config.data, columns[run.folder.path]
            cells.setdefault(place, ResultCell([], False)).planned.append(run)
        title = f"Runs on {config.data} in {config.root}"
        title += f", with {config.samples:,} samples" if config.samples else ""
        title += ", tested on validation images" if config.validation else ""
        yield ResultTable("runs", title, "", cells, _OF_SINGLE_RUNS)


def _of_a_study(run: SavedRun) -> ResultTable:
    member = MemberRun(run.folder)
    title = f"{member.name}, at {member.site}" if member.site else member.name
    place = run.config.data, "evaluation" if member.evaluates else run.config.method
    cells = {place: ResultCell([run], False)}
    return ResultTable("runs", title, "", cells, _OF_SINGLE_RUNS, member=member)


def _among(baseline: SavedRun, runs: Sequence[SavedRun]) -> bool:
    return any(run.folder.path == baseline.joint for run in runs)


def _chosen(config: Config) -> dict[str, Any]:
    """The settings that are not at their defaults, of which some kinds of run have their own."""
    usual, changed = {"method": config.method}, config.changed()
    if config.data == "sites" and not config.is_baseline:
        usual = for_real_sites(usual)
    usual = for_private_runs(usual | {"privacy": config.privacy})
    del usual["privacy"]
    return {k: v for k, v in config if (v != usual[k] if k in usual else k in changed)}


def _names(runs: Sequence[SavedRun]) -> dict[Path, str]:
    """Each run's method, and the settings that tell it from the others."""
    settings = [
        run.config.model_dump(exclude={"seed", "method", *EXECUTION_SETTINGS}) for run in runs
    ]
    varying = [k for k in settings[0] if any(each[k] != settings[0][k] for each in settings)]
    return {
        run.folder.path: ", ".join(
            [
                run.config.method,
                *(f"{k} = {v}" for k, v in _chosen(run.config).items() if k in varying),
            ]
        )
        for run in runs
    }
