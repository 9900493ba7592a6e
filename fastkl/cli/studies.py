"""The commands for the demo and the studies."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fastkl.cli import terminal
from fastkl.cli.messages import as_messages
from fastkl.cli.runs import RESUME, run_with_progress
from fastkl.experiments import runner, studies, study_data, study_training
from fastkl.experiments.table import Experiment
from fastkl.report import studies as report

study = typer.Typer(no_args_is_help=True, help="Rerun the studies in the documentation.")

Steps = Annotated[int, typer.Option(min=1, help="Training steps per run.")]
Data = Annotated[Path, typer.Option(file_okay=False, help="Where data sets are, or will be put.")]


def run(
    table: Experiment,
    out: Path,
    jobs: int = 1,
    train: runner.Train = study_training.train,
    **changes: Any,
) -> Sequence[runner.Entry]:
    """Trains what `out` lacks of a study's table, and returns its entries."""

    def plan() -> runner.Runs:
        return runner.runs_of(runner.entries(table, out, changes))

    if jobs > 1:
        # Here first, so that the workers don't race to download.
        for config in runner.unfinished(plan()).values():
            study_data.load(config.data, config.root)
    list(run_with_progress(plan, train, jobs))
    return runner.entries(table, out, changes)


def demo(
    plot: Annotated[Path, typer.Option(dir_okay=False, help="Where to save it.")] = Path(
        "demo.png"
    ),
    steps: Steps = 400,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Train eight clients on a ring, each with one or two kinds of handwritten digit."""
    with as_messages(), tempfile.TemporaryDirectory() as out:
        report.prepare_plot(plot)
        # The model is so small that a second thread only adds waiting.
        torch.set_num_threads(1)
        entries = run(studies.demo(steps), Path(out), seed=seed)
        rows = []
        for entry in entries:
            method, (result,) = entry.cell.column, entry.results()
            error = result["consensus_error"]
            shown = "-" if method == studies.REFERENCE or error is None else f"{error:.1e}"
            rows.append([method, f"{result['test']:.1f}%", shown, result["backend"]])
        typer.echo(f"8 clients on a ring, label-skewed digits (α = 0.01), {steps} steps\n")
        terminal.show_table(["Method", "Test accuracy", "Consensus error", "Back end"], rows)
        report.plot_demo(entries, plot)
        typer.echo(f"\nSaved {plot}")


@study.command()
def accuracy(
    data: Data = Path("data"),
    out: Annotated[Path, typer.Option(file_okay=False)] = Path("runs/accuracy"),
    steps: Steps = 1500,
    dataset: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    method: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes, of one thread each.")] = 2,
) -> None:
    """Compare the optimizers on Fashion-MNIST and CIFAR-100. Finished parts are skipped."""
    with as_messages(RESUME):
        torch.set_num_threads(1)
        for table in studies.accuracy(steps, dataset or (), method or ()):
            typer.echo(report.accuracy(table, run(table, out, jobs, root=str(data))))


@study.command()
def deep(
    data: Data = Path("data"),
    out: Annotated[Path, typer.Option(file_okay=False)] = Path("runs/deep"),
    steps: Steps = 1562,
    seeds: Annotated[int, typer.Option(min=1, help="The fewest runs that a row has.")] = 1,
    method: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    compiled: Annotated[
        bool,
        typer.Option(
            "--compile/--no-compile",
            help="Either way the pass is torch's. benchmarks/deep_study.py has a faster one.",
        ),
    ] = True,
) -> None:
    """Compare accuracy and bytes sent on a ResNet-20 and CIFAR-100. Finished runs are skipped."""
    with as_messages(RESUME):
        entries = run(studies.deep(steps, seeds, method or ()), out, root=str(data))
        report.plot_deep(entries, out / "accuracy-bytes.png")
    typer.echo(report.deep(entries))
    typer.echo(f"Saved {out / 'accuracy-bytes.png'}", err=True)


@study.command()
def real(
    data: Data = Path("data"),
    out: Annotated[Path, typer.Option(file_okay=False)] = Path("runs/real"),
    task: Annotated[
        list[str] | None, typer.Option(help="fine-tuning, lora or batchnorm. Repeatable.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    steps: Annotated[int | None, typer.Option(min=1, help="In place of each task's own.")] = None,
    device: str = "cpu",
) -> None:
    """Compare the Adam rules on pretrained models and BatchNorm. Finished runs are skipped."""
    with as_messages(RESUME):
        for table in studies.real(steps, seeds, task or ()):
            typer.echo(report.real(table, run(table, out, root=str(data), device=device)))


@study.command()
def calibration(data: Data = Path("data"), steps: Steps = 1500) -> None:
    """Measure whether sampling from KLAdam's posterior improves NLL and ECE."""
    with as_messages(), tempfile.TemporaryDirectory() as out:
        for table in studies.calibration(steps):
            typer.echo(report.calibration(table, run(table, Path(out), root=str(data))))
