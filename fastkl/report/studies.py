"""The studies' tables in Markdown, and their figures."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from fastkl.comm import DivergenceError
from fastkl.experiments.all_reduce import ALL_REDUCED
from fastkl.experiments.averaging import LOCAL, all_reduce_bytes
from fastkl.experiments.runner import Entry
from fastkl.experiments.studies import MAIN_SCENARIO, POOLED, REFERENCE, RELAYED
from fastkl.experiments.table import Experiment
from fastkl.training.folder import RunFolder

SLOW_LINK_MS = {
    REFERENCE: 1093,  # DDP, plain.
    "RelayAdam": 818,
    "RelayAdam-8bit": 652,
    "RelayAdam-4bit": 695,
    **dict.fromkeys(("PowerSGD-rank4", "PowerSGD-rank16"), 1643),
    **dict.fromkeys(("Accumulating", "DiLoCo"), 493),
    "CorrectedAdam": 435,
}
"""The column "ms, computing" of `ROUND_TRIP=40 benchmarks/slow_link.sh 8`."""

_MAIN_CLIENTS = 8
_CURVES = "step", "test", "consensus_error"
_COLOURS = {"black": [REFERENCE], "#0072B2": RELAYED, "#CC79A7": ALL_REDUCED, "#D55E00": LOCAL}
_GOSSIP_COLOUR = "#009E73"
_NAMES = {
    REFERENCE: "Pooled Adam",
    **{name: f"RelayAdam, {bits} bits" for name, bits in RELAYED.items()},
    **{name: f"{name}, {local.local_steps} steps" for name, local in LOCAL.items()},
    **{
        name: f"PowerSGD, rank {rank}" if rank else f"Accumulating {batches} steps"
        for name, (rank, batches) in ALL_REDUCED.items()
    },
}


class Point(NamedTuple):
    """A method in the deep study's figure."""

    method: str
    accuracy: float
    deviation: float
    megabytes: float


def table(rows: Iterable[Sequence[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def accuracy(study: Experiment, entries: Sequence[Entry]) -> str:
    def rate(entry: Entry) -> str:
        """With how many were tried, if the search had to go on to get the best inside."""
        tried = len(entry.validation)
        return _lr(entry) + (f" of {tried}" if tried != study.rates else "")

    def details(entry: Entry) -> str:
        worst = statistics.mean(_values(entry, "worst"))
        return f"{worst:.1f}, {_megabytes(entry):.0f}, {rate(entry)}"

    sections = [f"### {study.title}"]
    sections += [
        f"{entry.cell.column}: {_spread(entry)} (lr {rate(entry)})."
        for entry in entries
        if entry.cell.row == POOLED
    ]
    if networked := [entry for entry in entries if entry.cell.row != POOLED]:
        sections += [
            "Test accuracy of the averaged model, mean ± standard deviation:",
            _grid(networked, _spread),
            "The worst client's test accuracy, megabytes sent per client, and learning rate:",
            _grid(networked, details),
        ]
    return "\n\n".join(sections) + "\n"


def calibration(study: Experiment, entries: Sequence[Entry]) -> str:
    """Client 0's predictions, as a mean over the seeds."""
    (entry,) = entries
    if any(_values(entry, "diverged")):
        raise DivergenceError(f"KLAdam diverged on {study.title}")
    seeds = [result["calibration"] for result in entry.results()]
    rows = [[study.title, "Accuracy", "NLL", "ECE"]]
    for name in seeds[0]:
        # JSON has no infinity, which is the NLL of a label that was ruled out.
        scores = np.array([seed[name] for seed in seeds], float)
        correct, nll, ece = np.where(np.isnan(scores), np.inf, scores).mean(0)
        rows.append([name, f"{correct:.1f}", f"{nll:.3f}", f"{ece:.3f}"])
    return table(rows) + "\n"


def real(study: Experiment, entries: Sequence[Entry]) -> str:
    def spread(entry: Entry, key: str = "test", digits: int = 1) -> str:
        if diverged := sum(_values(entry, "diverged")):
            return f"{diverged} of {len(entry.runs)} diverged"
        return _spread(entry, key, digits)

    def row(entry: Entry) -> dict[str, str]:
        cell = entry.cell
        method = "Pooled AdamW" if cell.column == REFERENCE else _NAMES.get(cell.column)
        named = {"Method": method or cell.column}
        if cell.tuned_on is None:
            losses = {"Loss before": "before", "Loss after": "test"}
            return named | {label: spread(entry, key, 3) for label, key in losses.items()}
        scores = {"BatchNorm": cell.row, "Test accuracy": spread(entry)}
        return named | scores | {"lr": _lr(entry), "Validation accuracy by lr": _searched(entry)}

    rows = list(map(row, entries))
    return f"### {study.title}\n\n{table([[*rows[0]], *([*each.values()] for each in rows)])}\n"


def deep(entries: Sequence[Entry]) -> str:
    rows = [["Method", "Test accuracy", "Each seed", "MB sent", "lr", "Validation accuracy by lr"]]
    for entry in entries:
        seeds = ", ".join(f"{score:.1f}" for score in _values(entry))
        sent = f"{_megabytes(entry):,.0f}"
        rows.append([_name(entry), _spread(entry), seeds, sent, _lr(entry), _searched(entry)])
    return table(rows)


def long(entries: Sequence[Entry]) -> str:
    """A column for each number of steps."""
    rates = {entry.cell.column: _searched(entry) for entry in reversed(entries)}
    searches = table([["", "Validation accuracy by lr"], *reversed(rates.items())])
    return f"{_grid(entries, _spread)}\n\n{searches}"


def plot_long(entries: Sequence[Entry], path: Path) -> None:
    curves = defaultdict(list)
    for entry in entries:
        curves[entry.cell.column].append((entry.cell.settings["steps"], *_values(entry)))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for method, points in curves.items():
        style = "ko--" if method == REFERENCE else "o-"
        axes.plot(*zip(*points, strict=True), style, label=name_of(method))
    lengths = {entry.cell.settings["steps"]: entry.cell.row for entry in entries}
    axes.set(xscale="log", xlabel="The run's length in steps", ylabel="Test accuracy (%)")
    axes.set(ylim=(0, None), title="ResNet-20 on CIFAR-100, a ring of eight at α = 0.01")
    axes.set_xticks(list(lengths), lengths.values())
    axes.minorticks_off()
    _lighten(axes)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def plot_deep(entries: Sequence[Entry], path: Path) -> None:
    """Of the main scenario."""
    points = []
    for entry in entries:
        if entry.cell.row in (MAIN_SCENARIO, POOLED):
            scores = _values(entry)
            deviation = statistics.stdev(scores) if len(scores) > 1 else 0
            mean = statistics.mean(scores)
            points.append(Point(entry.cell.column, mean, deviation, _megabytes(entry)))
    plot_points(points, path)


def plot_points(points: Sequence[Point], path: Path) -> None:
    """Accuracy against bytes sent, and against time for the methods that have been timed."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    by_bytes, by_time = both = figure.subplots(1, 2, sharey=True)
    markers: dict[str, Iterator[str]] = defaultdict(lambda: itertools.cycle("os^D"))
    for method, accuracy, deviation, megabytes in points:
        colour = _colour(method)
        style = {"marker": next(markers[colour]), "color": colour, "ls": "", "elinewidth": 1}
        by_bytes.errorbar(megabytes, accuracy, deviation or None, label=name_of(method), **style)
        if method in SLOW_LINK_MS:
            by_time.errorbar(SLOW_LINK_MS[method], accuracy, deviation or None, **style)
        for axes in both if method == REFERENCE else ():
            axes.axhline(accuracy, color=colour, linestyle=":", linewidth=1)
    by_bytes.set(xscale="log", xlabel="Megabytes sent by each client", ylabel="Test accuracy (%)")
    by_bytes.set_ylim(0, by_bytes.get_ylim()[1] + 1)
    by_bytes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    by_bytes.xaxis.set_minor_formatter(NullFormatter())
    by_time.set(xlim=(0, None), xlabel="Milliseconds for a batch on the 40 ms link, 400 computing")
    for axes in both:
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        _lighten(axes)
    figure.suptitle("ResNet-20 on CIFAR-100, eight clients with almost no classes in common")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)


def name_of(method: str) -> str:
    return _NAMES.get(method, method)


def prepare_plot(path: Path) -> None:
    """Refuses a name that matplotlib would, before any training."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower().lstrip(".") not in formats:
        raise ValueError(f"the name of the plot must end in one of {', '.join(formats)}: {path}")
    path.parent.mkdir(parents=True, exist_ok=True)


def plot_demo(entries: Sequence[Entry], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for cell, _, (run,) in entries:
        lines = RunFolder(run).metrics()
        steps, scores, errors = ([line[k] for line in lines] for k in _CURVES)
        style = "k--" if cell.column == REFERENCE else "-"
        (line,) = left.plot(steps, scores, style, label=cell.column)
        if any(errors):  # RelayAdam's are zero, which has no logarithm.
            right.semilogy(steps, errors, color=line.get_color())
    left.set(xlabel="Step", ylabel="Test accuracy (%)", title="The averaged model", ylim=(0, 100))
    right.set(xlabel="Step", ylabel="Mean squared distance from the mean", title="Consensus error")
    left.legend(loc="lower right", frameon=False)
    for axes in (left, right):
        _lighten(axes)
    figure.savefig(path, dpi=130)


def _lighten(axes: Axes) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _grid(entries: Sequence[Entry], describe: Callable[[Entry], str]) -> str:
    texts = {(entry.cell.column, entry.cell.row): describe(entry) for entry in entries}
    methods, scenarios = (list(dict.fromkeys(names)) for names in zip(*texts, strict=True))
    rows = ([m, *(texts.get((m, scenario), "") for scenario in scenarios)] for m in methods)
    return table([["", *scenarios], *rows])


def _values(entry: Entry, key: str = "test") -> list[float]:
    """One for each seed."""
    return [result[key] for result in entry.results()]


def _spread(entry: Entry, key: str = "test", digits: int = 1) -> str:
    values, diverged = _values(entry, key), sum(_values(entry, "diverged"))
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    note = f" ({diverged} diverged)" if diverged else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}{note}"


def _lr(entry: Entry) -> str:
    return f"{next(iter(entry.runs.values())).lr:g}"


def _searched(entry: Entry) -> str:
    """Empty for a cell that takes another's rate."""
    own = entry.validation if entry.cell.tuned_on == entry.cell.settings else {}
    return ", ".join(f"{lr:g}: {score:.1f}" for lr, score in sorted(own.items()))


def _name(entry: Entry) -> str:
    scenario, method = entry.cell[:2]
    usual = scenario in (MAIN_SCENARIO, POOLED)
    return name_of(method) + ("" if usual else f", {scenario}")


def _colour(method: str) -> str:
    return next((colour for colour, family in _COLOURS.items() if method in family), _GOSSIP_COLOUR)


def _megabytes(entry: Entry) -> float:
    """Pooled training is charged a ring all-reduce of every gradient, as DDP would send."""
    if entry.cell.row == POOLED:
        each_step = all_reduce_bytes(entry.results()[0]["parameters"], _MAIN_CLIENTS)
        return entry.cell.settings["steps"] * each_step / 1e6
    return statistics.mean(_values(entry, "bytes")) / 1e6
