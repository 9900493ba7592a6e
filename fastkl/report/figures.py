"""The report's pictures, as PNG."""

import io
import math
import statistics
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import matplotlib
import networkx
import numpy as np
import safetensors.numpy
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastkl.data import IGNORE_INDEX
from fastkl.report.member import MemberRun
from fastkl.report.results import METRICS, ResultCell, ResultTable, SavedRun
from fastkl.topology.graph import Graph
from fastkl.training.folder import RunFolder

# Users' names stay text, dollar signs and all.
STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_PANELS_ACROSS = 3
_MOST_LABELS = 20
_MOST_LINES = 10
# On a regular graph SGP's line lies on GossipSGD's.
_DASHES = {"SGP": ":", "CentralizedSGD": "--", "CentralizedAdam": "--"}


def curves(table: ResultTable, metric: str) -> bytes | None:
    """A panel for each row, with each method's mean over its runs."""
    series = {key: _series(cell, metric, not table.scale) for key, cell in table.cells.items()}
    rows = [row for row in table.rows if any(series.get((row, c)) for c in table.columns)]
    if not rows:
        return None
    across = min(len(rows), _PANELS_ACROSS)
    down = math.ceil(len(rows) / across)
    figure = Figure((max(6.5, 3.3 * across), 2.7 * down + 0.6), layout="constrained")
    lines = {}
    for place, row in enumerate(rows, 1):
        beside = figure.axes[-1] if (place - 1) % across else None
        axes = figure.add_subplot(down, across, place, sharey=beside)
        for index, column in enumerate(table.columns):
            if points := series.get((row, column)):
                style: Any = {"color": f"C{index}", "linestyle": _dashes(column, index)}
                (lines[column],) = axes.plot(
                    list(points), list(points.values()), marker=".", **style
                )
        kinds = {run.config.federated for c in table.in_row(row).values() for run in c.runs}
        unit = " or ".join("round" if kind else "epoch" for kind in sorted(kinds))
        axes.set(title=row, xlabel=unit.capitalize())
        if not table.scale:
            axes.set(title="", xlabel="Passes over all the training images", xlim=(0, None))
        if metric == "consensus_error":
            _logarithmic(axes)
        if (place - 1) % across == 0:
            axes.set_ylabel(METRICS[metric].label if metric in METRICS else "Consensus error")
        axes.grid(alpha=0.25)
    labels = [textwrap.fill(name, 85) for name in lines]
    ncols = max(1, min(4, 80 // (5 + max(map(len, labels)))))
    text_lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.2 * (text_lines // ncols))
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=ncols, frameon=False)
    return png(figure)


def progress(run: MemberRun, metric: str) -> tuple[bytes | None, dict[str, str]]:
    """A score in the course of a study, and the name of each colour.

    The page writes those, since a hospital's may be long, or in letters that a figure's font lacks.
    """
    lines = run.folder.metrics()
    steps, series = [line["step"] for line in lines], []
    for place, name in enumerate(run.clients if len(run.clients) <= _MOST_LINES else ()):
        # A site that was added later is missing from the earlier lines.
        own: list[Any] = [dict(enumerate(line["clients"])).get(place, {}) for line in lines]
        series.append((name, to_hex(f"C{place}"), own))
    if len(run.clients) > 1:
        series.append(("Together", "black", lines))
    figure = Figure((5, 3.1), layout="constrained")
    axes, legend = figure.subplots(), {}
    for name, colour, told in series:
        # A score that was withheld leaves a gap.
        values = np.array([each.get(metric) for each in told], float)
        if np.isfinite(values).sum() > 1:
            axes.plot(steps, values, marker=".", color=colour, clip_on=False)
            legend[colour] = name
    axes.set(xlabel=run.unit.capitalize(), ylabel=METRICS[metric].label, xlim=(0, None))
    axes.set_ylim(0, 100 if "%" in METRICS[metric].label else 1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)
    return png(figure) if legend else None, legend


def _dashes(column: str, index: int) -> str:
    """The colours repeat after ten."""
    return _DASHES.get(column, ("-", "-.", ":")[index // 10 % 3])


def _series(cell: ResultCell, metric: str, in_passes: bool) -> dict[float, float]:
    values = defaultdict(list)
    for run in cell.runs:
        per_round = run.config.passes_per_round if in_passes else 1
        stretch = 1.0
        if run.joint is not None and RunFolder(run.joint).exists:
            stretch = RunFolder(run.joint).config().epochs / run.config.epochs
        for line in run.folder.metrics():
            if line.get(metric) or (line.get(metric) == 0 and metric in METRICS):
                values[stretch * line.get("epoch", line["step"] * per_round)].append(line[metric])
    return {place: statistics.fmean(values[place]) for place in sorted(values)}


def _logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    # The usual labels are mathematics, which STYLE turns off.
    axes.yaxis.set_major_formatter("{x:.0e}")
    axes.yaxis.set_minor_formatter("")


def label_distribution(partition: Mapping[str, Any]) -> bytes:
    clients, labels = partition["clients"], partition["labels"]
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    counts = np.array([client["counts"] for client in clients])
    image = axes.imshow(counts, cmap="Blues", aspect="auto", interpolation="nearest", vmin=0)
    figure.colorbar(image, label="Training images", ticks=MaxNLocator(integer=True))
    if len(clients) <= _MOST_LABELS:
        names = [f"{short(client['name'])} ({sum(client['counts']):,})" for client in clients]
        axes.set_yticks(range(len(clients)), names)
    if len(labels) <= _MOST_LABELS:
        axes.set_xticks(range(len(labels)), map(short, labels), rotation=45, ha="right")
    else:
        axes.set_xlabel("Class")
    return png(figure)


def network(graph: Graph) -> bytes:
    figure = Figure((3.2, 3.2), layout="constrained")
    axes = figure.subplots()
    links = networkx.Graph({client: graph.neighbours(client) for client in range(graph.size)})
    layout = networkx.kamada_kawai_layout(links)
    places = np.stack([layout[client] for client in range(graph.size)])
    for ends in links.edges:
        axes.plot(*places[list(ends)].T, color="0.6", linewidth=1, zorder=1)
    labelled = graph.size <= _MOST_LABELS
    axes.scatter(
        places[:, 0], places[:, 1], s=330 if labelled else 8, color="C0", zorder=2, clip_on=False
    )
    for client, place in enumerate(places if labelled else ()):
        axes.text(place[0], place[1], str(client), color="white", ha="center", va="center")
    axes.set(aspect="equal", xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
    axes.set_axis_off()
    return png(figure)


def segmentations(runs: Mapping[str, SavedRun]) -> bytes | None:
    files = {name: run.folder.path / "samples.safetensors" for name, run in runs.items()}
    samples = {name: safetensors.numpy.load_file(f) for name, f in files.items() if f.exists()}
    if not samples:
        return None
    across = max(len(each["images"]) for each in samples.values())
    figure = Figure((1.8 + 1.15 * across, 1.15 * len(samples)), layout="constrained")
    grid = figure.subplots(len(samples), across, squeeze=False)
    for row, (name, each) in zip(grid, samples.items(), strict=True):
        for axes in row:
            axes.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(textwrap.fill(name, 22, max_lines=6), rotation=0, ha="right", va="center")
        panels = zip(row, each["images"], each["masks"], each["predicted"], strict=False)
        for axes, image, *masks in panels:
            axes.imshow(np.moveaxis(image, 0, 2), cmap="gray", vmin=0, vmax=255)
            for mask, colour in zip(masks, ("white", "cyan"), strict=True):
                _outline(axes, mask[0], colour)
    return png(figure)


def _outline(axes: Axes, mask: np.ndarray, colour: str) -> None:
    for number in set(np.unique(mask).astype(int).tolist()) - {0, IGNORE_INDEX}:
        if (mask != number).any():
            axes.contour(mask == number, [0.5], colors=colour, linewidths=1.2)


def against_epsilon(table: ResultTable, metric: str) -> bytes | None:
    """The runs that protect a record or a patient, each method as a line."""
    figure = Figure((6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, column in enumerate(table.columns):
        cells = [cell for (_, its), cell in table.cells.items() if its == column and cell.runs]
        points = sorted(
            (spent.mean, score.mean, score.deviation or 0)
            for cell in cells
            if cell.runs[0].config.privacy in ("record", "patient")
            and (spent := cell.figure("epsilon"))
            and (score := cell.figure(metric))
        )
        if len(points) > 1:
            x, y, deviation = zip(*points, strict=True)
            axes.errorbar(x, y, deviation, color=f"C{index}", marker="o", label=column)
    if not axes.containers:
        return None
    axes.set(xlabel="ε for a record or a patient", ylabel=METRICS[metric].label)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return png(figure)


def styled() -> Any:
    return matplotlib.rc_context(STYLE)


def short(name: str) -> str:
    return name if len(name) <= 20 else f"{name[:19]}…"


def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    # The tables have in full any name whose letters the font lacks.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format="png", dpi=110)
    return file.getvalue()
