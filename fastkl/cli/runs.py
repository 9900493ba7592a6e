"""The commands that make runs and report on them."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import torch
import typer

from fastkl import experiments
from fastkl.cli import info as installed
from fastkl.cli import tables, terminal, theory
from fastkl.cli.messages import as_messages
from fastkl.cli.using import Device, OwnModel
from fastkl.comm import DivergenceError, launched_with_peers
from fastkl.experiments import reproduce as reproducing
from fastkl.experiments import runner
from fastkl.report.tensorboard import mirroring
from fastkl.storage import files
from fastkl.storage.settings import read_toml
from fastkl.training import own_models, validation
from fastkl.training import train as training
from fastkl.training.baselines import FOLDER, planned
from fastkl.training.config import Config
from fastkl.training.evaluation import Comparison, Evaluation
from fastkl.training.folder import RunFolder, find_run
from fastkl.training.job import rank
from fastkl.training.site_comparison import SiteComparison

RESUME = "Interrupted. Run the same command to go on from the last checkpoint."
Folder = Annotated[Path, typer.Option(file_okay=False, help="The folder of runs.")]
TensorBoard = Annotated[
    bool, typer.Option("--tensorboard", help="Also write the metrics for TensorBoard, in --out.")
]


def _with_flags(names: Collection[str]) -> Callable[[Any], Any]:
    """Gives a command a flag for each of these settings. One that is not given is None."""

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        for name in names:
            field = Config.model_fields[name]
            shown = (
                not field.is_required()
                and field.default is not None
                and command.__name__ == "train"
            )
            option = typer.Option(
                help=field.description,
                show_default=str(field.default) if shown else False,
                rich_help_panel="Settings",
            )
            kind: Any = field.annotation
            hint = Annotated[_plain(kind) | None, option]  # type: ignore[valid-type]
            own.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint
                )
            )
        command.__signature__ = inspect.Signature(own)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return command

    return decorate


def _plain(annotation: Any) -> Any:
    """int for Annotated[int, ...] | None. A list or a union is text, which Config reads."""
    kinds = [kind for kind in get_args(annotation) or [annotation] if kind is not type(None)]
    kind = get_args(kinds[0])[0] if get_origin(kinds[0]) is Annotated else kinds[0]
    return kind if len(kinds) == 1 and kind in (bool, int, float) else str


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


@_with_flags(Config.model_fields)
def train(
    file: Annotated[
        Path | None, typer.Argument(help="Settings as TOML. Flags override them.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="By default, under runs and named after the settings."),
    ] = None,
    with_baselines: Annotated[
        bool,
        typer.Option("--baselines", help="Then train each site alone, and on the pooled data."),
    ] = False,
    tensorboard: TensorBoard = False,
    **flags: Any,
) -> None:
    """Train one model, here or under torchrun. The same command resumes it."""
    with as_messages(RESUME):
        settings = read_toml(file) if file else {}
        config, folder = _run_for(settings | _given(flags), str(file or "the settings"), out)
        if with_baselines and (config.is_baseline or launched_with_peers()):
            raise ValueError("--baselines is for a joint run, in a command without torchrun")
        if with_baselines and folder.finished and folder.outcomes() is None:
            raise ValueError(f"{folder.path} is too old to be compared: train into another --out")
        torch.set_flush_denormal(True)
        was_finished = folder.finished
        _train(config, folder, tensorboard)
        if rank():
            return
        result = folder.read("result.json")
        if was_finished:
            typer.echo(f"This run was already finished: {tables.progress_text(result)}")
        privacy = result.get("guarantee", "This run is not differentially private.")
        if result.get("diverged"):
            typer.echo(privacy)
            raise DivergenceError(f"training in {folder.path} diverged: lower lr")
        for name, its_config, its_folder in planned(folder, config) if with_baselines else ():
            _train(its_config, its_folder, tensorboard, f"{name}: ")
            if its_folder.read("result.json").get("diverged"):
                raise DivergenceError(f"training in {its_folder.path} diverged: lower lr")
        tables.show_choice(result)
        if evaluation := Evaluation.of_run(folder):
            tables.show_scores(evaluation, by_site=config.data == "sites")
            tables.show_comparison(Comparison(folder, evaluation))
        typer.echo(privacy)
        if with_baselines and config.privacy != "none":
            typer.echo(f"The models in {folder.path / FOLDER} are not private.")
        typer.echo(f"Saved {folder.path}")


def _run_for(settings: dict[str, Any], origin: str, out: Path | None) -> tuple[Config, RunFolder]:
    """A new run selects if its data has a validation split. One that exists goes on as it began."""
    config, folder = find_run(settings, origin, out)
    if "select" in settings or config.privacy != "none" or config.validation:
        return config, folder
    if folder.config().select if folder.exists else validation.is_given(config):
        return find_run(settings | {"select": True}, origin, out)
    return config, folder


def _train(config: Config, folder: RunFolder, tensorboard: bool, prefix: str = "") -> None:
    with (
        _watching(config, prefix) as shown,
        mirroring(folder, shown, tensorboard and rank() == 0) as watch,
    ):
        training.train(config, folder, watch)


@contextlib.contextmanager
def _watching(config: Config, prefix: str) -> Iterator[training.ProgressCallback]:
    unit = "round" if config.federated else "step"
    with terminal.progress(rank() == 0) as progress:
        task = progress.add_task("Training", total=None)

        def watch(done: int, total: int, line: dict[str, Any] | None) -> None:
            progress.update(task, completed=done, total=total)
            if line is not None and rank() == 0:
                typer.echo(f"{prefix}{unit} {done}/{total}  {tables.progress_text(line)}")

        yield watch


def compare(
    run: Annotated[Path, typer.Argument(help="A site's finished run, from fastkl join.")],
    root: Annotated[Path | None, typer.Option(help="Its images, if they have moved.")] = None,
    weights: Annotated[
        Path | None, typer.Option(help="The pretrained weights that the study started from.")
    ] = None,
    model: OwnModel = None,
    device: Device = "auto",
) -> None:
    """Train a site alone and fine-tune the joint model, offline, and say which serves it best."""
    with as_messages(RESUME):
        folder, root = RunFolder(run), root and root.expanduser()
        torch.set_flush_denormal(True)
        for name, config, complete in own_models.unfinished(folder, root, weights, model, device):
            with _watching(config, f"{name}: ") as watch:
                complete(watch)
        comparison = SiteComparison.of(folder)
        assert comparison is not None
        result = folder.read("result.json")
        folder.write("result.json", result | {"comparison": comparison.as_json()})
        tables.show_site_comparison(comparison)
        typer.echo(f"Saved {run / FOLDER}")


@_with_flags(("data", "root", "size", "model", "device", "compile", "mixed_precision"))
def reproduce(
    names: Annotated[
        list[str] | None,
        typer.Argument(help=f"theory, all (the default) or of: {', '.join(experiments.BY_NAME)}."),
    ] = None,
    scale: Annotated[
        str, typer.Option(help="smoke, small (two cores), medium (minutes of a GPU) or paper.")
    ] = "small",
    out: Folder = Path("runs"),
    jobs: Annotated[int, typer.Option(min=1, help="Runs at a time.")] = 1,
    estimate: Annotated[bool, typer.Option("--estimate", help="Stop after the estimate.")] = False,
    method: Annotated[
        list[str] | None, typer.Option(help="Only this method's runs, or column's. Repeatable.")
    ] = None,
    row: Annotated[
        list[str] | None, typer.Option(help="Only this row, such as alpha=0.01. Repeatable.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, max=100, help="Runs for each cell.")] = None,
    **flags: Any,
) -> None:
    """Run the papers' experiments, on their data or yours. Finished runs are skipped."""
    with as_messages(RESUME):
        if names and "theory" in names:
            theory.reproduce(out / "theory", estimate)
            if not (names := [name for name in names if name != "theory"]):
                return
        chosen = row or (), method or (), seeds
        plan = reproducing.plan(names or ["all"], scale, out, _given(flags), *chosen)
        typer.echo(plan.status(jobs))
        if estimate:
            return
        reproducing.require_data(plan.runs)
        plan.save()
        for path in run_with_progress(lambda: plan.runs, training.train, jobs):
            typer.echo(f"{path.name}  {tables.progress_text(RunFolder(path).read('result.json'))}")
        typer.echo(f"For the tables and figures: fastkl report {out}")


def run_with_progress(
    plan: Callable[[], runner.Runs], train: runner.Train, jobs: int
) -> Iterator[Path]:
    """The runner, with a bar for the runs that are known so far and one for the present run."""
    with terminal.progress(rank() == 0) as progress:
        overall = progress.add_task("Runs", total=0)
        current = progress.add_task("This run", visible=jobs == 1)

        def replan() -> runner.Runs:
            todo = runner.unfinished(plan())
            progress.update(overall, total=progress.tasks[overall].completed + len(todo))
            return todo

        def watch(done: int, total: int, line: object) -> None:
            progress.update(current, completed=done, total=total)

        for path in runner.run_all(replan, train, jobs, watch):
            progress.advance(overall)
            yield path


def report(
    runs: Annotated[Path, typer.Argument(help="A run, or a folder of runs.")] = Path("runs"),
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="By default, that folder.")
    ] = None,
    images: Annotated[
        bool, typer.Option("--images", help="Show some test images, with their segmentations.")
    ] = False,
) -> None:
    """Write report.html and report.csv."""
    from fastkl.report import page, results, spreadsheet

    with as_messages():
        found = results.collect(runs)
        contents = {"report.html": page.html(found, images), "report.csv": spreadsheet.csv(found)}
        for name, content in contents.items():
            files.write(file := (out or runs) / name, content)
            typer.echo(f"Saved {file}")


def info() -> None:
    """Show versions, and which back ends can run."""
    for name, value in installed.lines():
        typer.echo(f"{name:32}{value}")
