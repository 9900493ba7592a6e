"""The commands by which the coordinator and the sites take part in a study."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer

from fastkl import network as keys
from fastkl.cli import tables
from fastkl.cli.checking import show_counts
from fastkl.cli.messages import as_messages, showing_news
from fastkl.cli.runs import TensorBoard
from fastkl.cli.status import StatusDisplay
from fastkl.comm import DivergenceError
from fastkl.deployment import coordinator, counts, disclosure, evaluation, participation, site
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.study import Study
from fastkl.report.tensorboard import mirroring
from fastkl.training.evaluation import Evaluation
from fastkl.training.folder import RunFolder
from fastkl.training.train import ProgressCallback

_RETURN = "Interrupted. Run the same command to return to the study."
_HEADLINES = {"balanced_accuracy", "dice"}
Out = Annotated[Path, typer.Option(file_okay=False, help="The run's folder. Keep it the same.")]
StudyFile = Annotated[
    Path | None,
    typer.Option("--study", help="Your own copy of a study. By default, the one in the folder."),
]
State = Annotated[
    Path | None,
    typer.Option(file_okay=False, help="For the records, if the member's folder is read-only."),
]


def serve(
    folder: Annotated[Path, typer.Argument(help="The coordinator's folder, from network init.")],
    study: StudyFile = None,
    out: Out = Path("run"),
    address: Annotated[
        str | None, typer.Option(help="HOST:PORT to listen on, in place of the network's port.")
    ] = None,
    state: State = None,
    tensorboard: TensorBoard = False,
    only_counts: Annotated[
        bool, typer.Option("--counts", help="Only show the counts that the sites choose to send.")
    ] = False,
) -> None:
    """Coordinate a study. The same command resumes it."""
    with as_messages(_RETURN):
        enrolment = Enrolment.of(_member(folder, True, address), study, state, out)
        if only_counts:
            with _counting(enrolment.study):
                return show_counts(enrolment.study, counts.collect(enrolment))
        with _running(enrolment, run := RunFolder(out), tensorboard) as (display, watch):
            if enrolment.study.evaluate:
                evaluation.serve(enrolment, run)
            else:
                coordinator.serve(enrolment, run, watch, display.follow)
        if waiting := coordinator.awaited(enrolment, run):
            what = "confirm saving the final model. If one lacks it, run"
            if enrolment.study.evaluate:
                what = "answer. To add a site's scores, run"
            typer.echo(
                f"Warning: {', '.join(waiting)} did not {what} this command again while that site "
                "runs its own.",
                err=True,
            )


def join(
    folder: Annotated[Path, typer.Argument(help="This site's folder, from network init.")],
    root: Annotated[Path, typer.Option(help="This site's labelled images.")],
    study: StudyFile = None,
    out: Out = Path("run"),
    address: Annotated[
        str | None, typer.Option(help="HOST:PORT to dial, in place of the network's.")
    ] = None,
    proxy: Annotated[
        str | None, typer.Option(help="An HTTP proxy, as http://HOST:PORT, to dial through.")
    ] = None,
    state: State = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    stream: Annotated[
        bool | None, typer.Option(help="Read images as they are needed. By default, if many.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="Without a server, processes that read images.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(help='This site\'s own headers, as in "file=Path,patient=MRN".')
    ] = None,
    tensorboard: TensorBoard = False,
    only_counts: Annotated[
        bool, typer.Option("--counts", help="Only send the counts that fastkl check shows.")
    ] = False,
) -> None:
    """Take part in a study with this site's images. The same command returns to it."""
    with as_messages(_RETURN):
        enrolment = Enrolment.of(_member(folder, False, address, proxy), study, state, out)
        local = {"device": device, "stream": stream, "workers": workers}
        local |= {"columns": columns} if columns else {}
        if only_counts:
            with _counting(enrolment.study):
                sent = counts.send(enrolment, root.expanduser(), **local)
            typer.echo("The coordinator has been sent this, and nothing else:")
            return show_counts(enrolment.study, {enrolment.member.name: sent})
        with _running(enrolment, run := RunFolder(out), tensorboard) as (_, watch):
            if enrolment.study.evaluate:
                evaluation.join(enrolment, root.expanduser(), run, **local)
            else:
                site.join(enrolment, root.expanduser(), run, watch, **local)
        if enrolment.study.config.privacy != "none":
            typer.echo("\n".join(enrolment.history.summary()))


def _member(
    folder: Path, coordinator: bool, address: str | None, proxy: str | None = None
) -> keys.Member:
    member = keys.load_member(folder, address, proxy=proxy)
    if member.is_coordinator != coordinator:
        owner, command = ("a site", "join") if coordinator else ("the coordinator", "serve")
        raise ValueError(f"{folder} belongs to {owner}, which runs fastkl {command}")
    return member


def _counting(study: Study) -> contextlib.AbstractContextManager[None]:
    if study.evaluate:
        raise ValueError("--counts is for a study that trains, and this one only scores a model")
    return showing_news()


@contextlib.contextmanager
def _running(
    enrolment: Enrolment, run: RunFolder, tensorboard: bool
) -> Iterator[tuple[StatusDisplay, ProgressCallback]]:
    """Tells of the study before, while and after the member takes its part."""
    typer.echo(f'This is "{enrolment.study.name}", whose fingerprint is {enrolment.fingerprint}.')
    describe(enrolment.study)
    was_finished = run.finished and not run.read("result.json").get("unconfirmed")
    torch.set_flush_denormal(True)
    with (
        StatusDisplay(enrolment.study.config) as display,
        showing_news(),
        mirroring(run, display.watch, tensorboard) as watch,
    ):
        yield display, watch
    _conclude(enrolment, run, was_finished)


def describe(study: Study) -> None:
    config = study.config
    length = f"{config.rounds} rounds" if config.federated else f"{config.epochs} epochs"
    model = config.model or study.task.default_model
    start = f", starting from {config.weights}" if config.weights else ""
    work = f"trains {model} by {config.method} for {length}{start}"
    work = f"only scores the model of {study.evaluate}" if study.evaluate else work
    typer.echo(f"The study {work}. Who can learn what:")
    for line in disclosure.lines(study):
        typer.echo(f"  - {line}")


def _conclude(enrolment: Enrolment, run: RunFolder, was_finished: bool) -> None:
    result = run.read("result.json")
    if result["diverged"]:
        raise DivergenceError(f"training in {run.path} diverged: a new study needs a lower lr")
    if was_finished:
        typer.echo("This study was already finished.")
    tables.show_choice(result)
    if scores := Evaluation.of_run(run):
        tables.show_scores(scores, by_site=True)
    elif enrolment.member.is_coordinator:
        names = [each["name"] for each in run.read("partition.json")["clients"]]
        scored = run.scored([each.get("images", 0) for each in result["clients"]])
        tables.show_totals(names, result, scored)
        told = result.keys() & _HEADLINES or all("auc" in each for each in result["clients"])
        if enrolment.study.share_scores == "totals" and not told:
            typer.echo(
                f"Scores that rest on a count under {enrolment.study.smallest_count} are withheld. "
                "Each site's own run has them."
            )
    for line in participation.lines(
        result, "round" if enrolment.study.config.federated else "step"
    ):
        typer.echo(line, err=True)
    if "guarantee" in result:
        typer.echo(result["guarantee"])
    typer.echo(f"Saved {run.path}")
