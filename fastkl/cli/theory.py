"""`fastkl reproduce theory`, which has no data, no scale and no runs to resume."""

from pathlib import Path

import typer

from fastkl.experiments import theory
from fastkl.storage import files


def reproduce(folder: Path, estimate: bool) -> None:
    from fastkl.report import theory as report

    typer.echo("The checks of the theory need no data, and take under a minute on one core.")
    if estimate:
        return
    folder.mkdir(parents=True, exist_ok=True)
    found = theory.findings()
    typer.echo(f"\n{(table := report.table(found))}")
    contents = {f"{paper.lower()}.png": report.figure(own) for paper, own in found.items()}
    for name, content in {"table.md": table.encode(), **contents}.items():
        files.write(folder / name, content)
        typer.echo(f"Saved {folder / name}")
