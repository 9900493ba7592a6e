"""Pictures of where a classifier is right and wrong."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from fastkl.report.figures import png, short
from fastkl.training import metrics
from fastkl.training.evaluation import Evaluation

_MOST_CURVES_NAMED = 15
_MOST_CLASSES_NAMED = 20
_FEWEST_IN_A_BIN = 5


class _Series(NamedTuple):
    """One class's probabilities, and whether each image has it."""

    name: str
    probabilities: np.ndarray
    truth: np.ndarray


def roc(evaluation: Evaluation) -> bytes | None:
    """Each class against the rest. With two classes, the rarer one at each site."""
    title, series = _series(evaluation)
    curves = [(each.name, *roc_curve(each.truth, each.probabilities)[:2]) for each in series]
    return _drawn(curves, title, "100 − specificity (%)", "Sensitivity (%)")


def calibration(evaluation: Evaluation) -> bytes | None:
    """How often a class is there, in each tenth of its probability that has a few images."""
    title, series = _series(evaluation)
    if len(series) > _MOST_CURVES_NAMED:
        _, *columns = zip(*series, strict=True)
        series = [_Series("all classes", *map(np.concatenate, columns))]
    curves = []
    for name, probabilities, truth in series:
        bins = (10 * probabilities).astype(int).clip(max=9)
        counts = np.bincount(bins)
        kept = counts >= _FEWEST_IN_A_BIN
        x, y = (np.bincount(bins, each)[kept] / counts[kept] for each in (probabilities, truth))
        curves += [(name, x, y)] if kept.any() else []
    return _drawn(curves, title, "Predicted probability (%)", "Images that have it (%)", ".")


def _series(evaluation: Evaluation) -> tuple[str, list[_Series]]:
    classes, scores, everything = evaluation.classes, evaluation.overall, evaluation.outcomes
    if "logits" not in everything:
        return "", []
    wanted, title = [(name, everything, k) for k, name in enumerate(classes)], ""
    if len(classes) == 2 and not metrics.has_findings(everything):
        rarer = int(scores.class_images[1] <= scores.class_images[0])
        wanted, title = [("all sites", everything, rarer)], f"Finding {short(classes[rarer])}"
        if 1 < len(evaluation.sites) < _MOST_CURVES_NAMED:
            wanted += [(name, evaluation.at(k), rarer) for k, name in enumerate(evaluation.sites)]
    series = []
    for name, outcomes, number in wanted:
        truth, found = (
            metrics.truth(outcomes)[:, number],
            metrics.probabilities(outcomes)[:, number],
        )
        if (truth == 0).any() and (truth == 1).any():
            series.append(_Series(name, found[truth >= 0].numpy(), truth[truth >= 0].numpy()))
    return title, series


def _drawn(
    curves: Sequence[tuple[Any, ...]], title: str, xlabel: str, ylabel: str, marker: str = ""
) -> bytes | None:
    """Each curve is a name, and its x and y as shares."""
    if not curves:
        return None
    figure = Figure((4.9, 3.7), layout="constrained")
    axes, lines = figure.subplots(), []
    for place, (_, x, y) in enumerate(curves):
        style = "--" if place // 10 % 2 else "-"  # The colours repeat after ten.
        lines += axes.plot(100 * x, 100 * y, style, marker=marker, linewidth=1.3, clip_on=False)
    axes.plot([0, 100], [0, 100], ":", color="0.6")
    axes.set(xlabel=xlabel, ylabel=ylabel, title=title, xlim=(0, 100), ylim=(0, 100))
    if len(lines) <= _MOST_CURVES_NAMED:
        names = [short(name) for name, *_ in curves]
        figure.legend(lines, names, loc="outside right center", frameon=False)
    return png(figure)


def confusion(matrix: Sequence[Sequence[int]] | None, classes: Sequence[str]) -> bytes | None:
    """Shaded by the share of its row, so that a rare class shows as clearly as a common one."""
    if matrix is None:
        return None
    counts = np.array(matrix)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure = Figure((4.2, 3.7), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xlabel="Predicted class", ylabel="True class")
    if len(classes) <= _MOST_CLASSES_NAMED:
        axes.set_xticks(range(len(classes)), map(short, classes), rotation=45, ha="right")
        axes.set_yticks(range(len(classes)), map(short, classes))
        size = min(10, 75 / len(classes))
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=size)
    return png(figure)
