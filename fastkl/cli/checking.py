"""What a site's folder holds, and what the sites have told of theirs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fastkl.checks import abridged
from fastkl.cli import tables, terminal
from fastkl.cli.messages import as_messages
from fastkl.data.samples import Sample
from fastkl.deployment import counts, own_images
from fastkl.deployment import study as studies
from fastkl.deployment.counts import Holdings
from fastkl.deployment.study import Study
from fastkl.training.sites import Sites

_SITE = "this site"
_SITES_IN_A_TABLE = 6
_MOST_SKIPPED = 20


def check(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The study's settings, as TOML.")],
    root: Annotated[Path, typer.Option(help="This site's labelled images.")],
    columns: Annotated[
        str | None, typer.Option(help='This site\'s own headers, as in "file=Path,patient=MRN".')
    ] = None,
) -> None:
    """Decode every image, and show whether they fit a study. It sends and writes nothing."""
    with as_messages():
        study, local = studies.read(file), {"columns": columns} if columns else {}
        if study.evaluate:
            raise ValueError(f"{file} only scores a model, which fastkl evaluate tries offline")
        config = study.config_with(root=str(root.expanduser()), **local)
        own = own_images.checked(study, config, _SITE, _with_bar)
        _show_holdings(study, own)
        skipped = list(map(repr, own_images.skipped(config, own)))
        typer.echo(f"Skipped files: {abridged(skipped, _MOST_SKIPPED) if skipped else 'none'}")
        typer.echo("\nWith fastkl join --counts, the study's lead would be sent only this:")
        show_counts(study, {_SITE: counts.told(study, own)})
        typer.echo(f"Every image was decoded, and {root} fits the study.")


def _with_bar(samples: list[Sample]) -> Iterable[Sample]:
    with terminal.progress() as bars:
        yield from bars.track(samples, description="Decoding")


def _show_holdings(study: Study, own: Sites) -> None:
    scored = "Validation" if study.config.validation else "Test"
    parts = {"Training": own.train, "Set aside": own.validation, scored: own.test}
    splits = {name: Holdings.of(part[0]) for name, part in parts.items() if part}
    has_patients = any(split.patients is not None for split in splits.values())

    def cell(split: Holdings, rows: Any = slice(None)) -> str:
        return f"{len(split.shows[rows])}" + (f" ({split.people(rows)})" if has_patients else "")

    classes, each = counts.classes_of(study), splits.values()
    unit = "Volumes" if own.has_volumes else "Images"
    typer.echo(f"{unit} (and patients):" if has_patients else f"{unit}, with no patients' ids:")
    rows = [[name, *(cell(s, s.shows[:, k]) for s in each)] for k, name in enumerate(classes)]
    tables.show(["Class", *splits], [*rows, ["all", *map(cell, each)]])
    shown = splits["Training"].shows.any(0)
    if lacking := [name for name, some in zip(classes, shown, strict=True) if not some]:
        typer.echo(f"No training image has {abridged(lacking)}. A site may lack any class.")


def show_counts(study: Study, sites: Mapping[str, Mapping[str, Any]]) -> None:
    """By each site's name, what `counts.told` or `counts.heard` gave."""
    told = {name: each for name, each in sites.items() if each}
    columns = [[name, *_column([each])] for name, each in told.items()]
    if len(told) > 1:
        columns.append(["all", *_column(list(told.values()))])
    labels = ["In training", "Images", "Patients", *counts.classes_of(study)]
    for first in range(0, len(columns), _SITES_IN_A_TABLE):
        header, *rows = zip(labels, *columns[first : first + _SITES_IN_A_TABLE], strict=True)
        tables.show(header, rows)
    if any(None in each["classes"] for each in told.values()):
        typer.echo(
            f"A class with a dash is withheld: fewer than {study.smallest_count} patients have it "
            "or lack it, or it would give such a count away."
        )
    if silent := [name for name in sites if name not in told]:
        typer.echo(f"Sites that sent no counts: {', '.join(silent)}")
    if study.config.privacy != "none":
        typer.echo("These counts are exact, and the study's ε does not cover them.")


def _column(sites: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those sites' sums. One that lacks a term is a lower bound, and has no share."""

    def cell(terms: Sequence[int | None], whole: int = 0) -> str:
        total = sum(term or 0 for term in terms)
        if None in terms:
            return f"{total} or more" if total else "–"
        return f"{total} ({total / whole:.1%})" if whole else str(total)

    images, patients, classes = ([s[key] for s in sites] for key in counts.Counts.model_fields)
    whole = sum(count or 0 for count in images)
    return [cell(images), cell(patients), *(cell(t, whole) for t in zip(*classes, strict=True))]
