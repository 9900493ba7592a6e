"""Scores as tables on the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import typer

from fastkl import checks
from fastkl.cli import terminal
from fastkl.training.evaluation import Comparison, Evaluation
from fastkl.training.metrics import METRICS, Estimate
from fastkl.training.site_comparison import SiteComparison

_MOST_CLASSES = 20
_IN_PROGRESS = (
    *("loss", "accuracy", "balanced_accuracy", "auc", "dice", "iou", "validation_auc"),
    *("validation_dice", "consensus_error", "epsilon"),
)


def show_scores(evaluation: Evaluation, by_site: bool) -> None:
    overall, classes = evaluation.overall, evaluation.classes
    sites = evaluation.by_site if by_site and len(evaluation.sites) > 1 else {}
    split, total = evaluation.split, evaluation.sites[0] if len(evaluation.sites) == 1 else "all"
    typer.echo(f"Scores on {evaluation.scored}:")
    show(
        ["Site", "Images", *(METRICS[metric].label for metric in overall.overall)],
        [
            [name, str(scores.images), *(e.text(metric) for metric, e in scores.overall.items())]
            for name, scores in [*sites.items(), (total, overall)]
        ],
    )
    if len(classes) <= _MOST_CLASSES:
        by_class = overall.by_class
        show(
            ["Class", "Images", *(METRICS[metric].label for metric in by_class)],
            [
                [name, str(images), *(each[k].text(metric) for metric, each in by_class.items())]
                for k, (name, images) in enumerate(zip(classes, overall.class_images, strict=True))
            ],
        )
    unit = "patients" if "patients" in evaluation.outcomes else "images"
    typer.echo(f"Brackets hold 95% intervals, from resampling the {split} {unit}.")
    if missed := overall.missed(classes):
        typer.echo(
            f"Warning: the model never finds these classes: {checks.abridged(missed)}", err=True
        )
    if untested := [name for name, n in zip(classes, overall.class_images, strict=True) if not n]:
        typer.echo(f"Classes with no {split} image: {checks.abridged(untested)}")
    if sites and (untested := [name for name in evaluation.sites if name not in sites]):
        typer.echo(f"Sites with no {split} image: {checks.abridged(untested)}")


def show_choice(result: Mapping[str, Any]) -> None:
    """What a run's validation images chose, if it had any."""
    choice = result.get("selected", {})
    if "step" in choice:
        typer.echo(f"{choice['images']} validation images chose step {choice['step']}.")
    if "thresholds" in choice:
        shown = [f"{name} {value:.3g}" for name, value in choice["thresholds"].items()]
        typer.echo(f"Thresholds from validation images: {checks.abridged(shown, _MOST_CLASSES)}")


def show_totals(sites: Sequence[str], result: Mapping[str, Any], scored: str) -> None:
    """A coordinator's scores, which have no intervals."""
    rows = [result, *result["clients"]]
    shown = [metric for metric in METRICS if any(row.get(metric) is not None for row in rows)]
    if not shown:
        return
    typer.echo(f"Scores on {scored}:")
    overall = {**result, "images": sum(each.get("images", 0) for each in result["clients"])}
    show(
        ["Site", "Images", *(METRICS[metric].label for metric in shown)],
        [
            [name, str(own.get("images", "–"))]
            + [f"{own[m]:.{METRICS[m].digits}f}" if m in own else "–" for m in shown]
            for name, own in [*zip(sites, result["clients"], strict=True), ("all", overall)]
        ],
    )


def progress_text(line: Mapping[str, Any]) -> str:
    """A line of metrics.jsonl, in short."""
    shown = [name for name in _IN_PROGRESS if line.get(name) is not None]
    return "  ".join(f"{name.replace('_', ' ')} {line[name]:.4g}" for name in shown)


def show_comparison(comparison: Comparison) -> None:
    if not comparison.by_model:
        return
    metric, split = comparison.joint.headline, comparison.joint.split

    def text(estimate: Estimate | None, sign: str = "") -> str:
        return estimate.text(metric, sign) if estimate else "–"

    typer.echo(f"\n{METRICS[metric].label} on each site's own {split} images:")
    show(
        ["Site", "Joint model", "Site alone", "Gain from joining"],
        [[r.name, text(r.joint), text(r.alone), text(r.gain, "+")] for r in comparison.by_site],
    )
    typer.echo(f"{METRICS[metric].label} on all the {split} images:")
    rows = [[row.name, text(row.score), text(row.gain, "+")] for row in comparison.by_model]
    joint = ["joint", text(comparison.joint.overall.overall[metric]), ""]
    show(["Model", "Score", "The joint model's lead"], [joint, *rows])


def show_site_comparison(comparison: SiteComparison) -> None:
    metric = comparison.joint.headline
    typer.echo(f"\n{METRICS[metric].label} on {comparison.joint.scored}:")
    rows = [
        [row.name, row.score.text(metric), row.lead.text(metric, "+") if row.lead else ""]
        for row in comparison.rows
    ]
    show(["Model", "Score", "Lead over the joint model"], rows)
    for line in (*comparison.notes, "", comparison.verdict, f"To use it: {comparison.command()}"):
        typer.echo(line)


def show(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    terminal.show_table(header, rows)
    typer.echo()
