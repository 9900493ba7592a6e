"""The commands of a study across institutions."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import torch
import typer

from fastkl import network as keys
from fastkl.cli import tables
from fastkl.cli.messages import as_messages, showing_news
from fastkl.cli.status import StatusDisplay
from fastkl.comm import DivergenceError
from fastkl.deployment import coordinator, disclosure, evaluation, folders, site
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.history import UNITS, Budget, History
from fastkl.deployment.study import Study
from fastkl.network import key_requests
from fastkl.network.settings import COORDINATOR, KEY
from fastkl.network.study import fingerprint
from fastkl.training.evaluation import Evaluation
from fastkl.training.folder import RunFolder

network = typer.Typer(
    help="Make the keys of a study across institutions, and change its sites.",
    no_args_is_help=True,
)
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


@network.command()
def request(
    name: Annotated[str, typer.Argument(help="This site's name, or coordinator.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="This member's own folder.")],
) -> None:
    """Make this member's key, which never leaves, and a request for its certificate."""
    with as_messages():
        file = keys.request_certificate(out, name)
        _show_requests(file, [name])
        typer.echo(f"Send {file} to the study's lead. It holds no secret. Never send {out / KEY}.")
        typer.echo(f"Then copy the files that come back into {out}.")


@network.command()
def init(
    study: Annotated[Path | None, typer.Argument(help="The study's settings, as TOML.")] = None,
    sites: Annotated[
        str | None, typer.Option(help="For a rehearsal: names with commas, to make keys for.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="HOST:PORT, at which the sites reach the coordinator.")
    ] = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="For all the folders.")] = Path("net"),
    add: Annotated[
        str | None, typer.Option(help="Add these sites to the study that is in --out.")
    ] = None,
    revoke: Annotated[str | None, typer.Option(help="Shut these sites out of it.")] = None,
    renew: Annotated[str | None, typer.Option(help="Certify new keys of these members.")] = None,
    requests: Annotated[
        Path | None, typer.Option(help="A folder of the members' files from network request.")
    ] = None,
) -> None:
    """Make a folder for the coordinator and for each site, with its certificate and the study."""
    with as_messages():
        if add is None and revoke is None and renew is None:
            _create(study, _names(sites), address, out, requests)
        elif sites or address:
            raise ValueError("--sites and --address make a new network, and can't change one")
        else:
            _change(study, out, _names(add), _names(revoke), _names(renew), requests)


@network.command()
def show(folder: Annotated[Path, typer.Argument(help="This member's folder.")]) -> None:
    """Print the fingerprints and the members, to compare with the others by phone."""
    with as_messages():
        member = keys.load_member(folder)
        typer.echo(f"This is {member.name}, whose key is {member.key_fingerprint}.")
        typer.echo("These must be the same at every member:")
        typer.echo(f"  Authority  {member.authority_fingerprint}")
        typer.echo(f"  Study      {fingerprint(member.study_digests) if member.study else 'none'}")
        typer.echo(f"  Sites      {', '.join(member.sites)}")
        if revoked := [member.sites[site] for site in sorted(member.revoked)]:
            typer.echo(f"Only the coordinator knows that these are revoked: {', '.join(revoked)}")


@network.command()
def budget(
    folder: Annotated[Path, typer.Argument(help="This site's folder.")],
    cap: Annotated[
        float | None, typer.Option(help="The most ε that all studies may spend. inf lifts it.")
    ] = None,
    delta: Annotated[float, typer.Option(help="With --cap, the most δ.")] = 1e-4,
    unit: Annotated[str, typer.Option(help=f"With --cap: {', '.join(UNITS)}.")] = "patient",
    state: State = None,
) -> None:
    """List this site's studies with the ε that they have spent, and set a cap on it."""
    with as_messages():
        history = History(keys.load_member(folder), state)
        if cap is not None:
            history.set_cap(None if cap == math.inf else Budget(unit, cap, delta))
        for entry in history.entries().values():
            typer.echo(entry)
        typer.echo("\n".join(history.summary()))


def _show_requests(requests: Path | None, names: Collection[str]) -> None:
    for name, request in key_requests.read(requests).items() if requests else ():
        if name in names:
            typer.echo(f"The key of {name} is {request.fingerprint}.")


def _names(text: str | None) -> list[str]:
    return [] if text is None else [name.strip() for name in text.split(",")]


def _create(
    study: Path | None, sites: list[str], address: str | None, out: Path, requests: Path | None
) -> None:
    if (out / COORDINATOR).exists():
        raise FileExistsError(
            f"{out} already holds a network. To change its sites, give --add, --revoke or --renew"
        )
    if study is None or not (sites or requests) or address is None:
        raise ValueError(
            "a new network needs the study's file, --requests or --sites, and --address"
        )
    if requests and not sites:
        sites = [name for name in key_requests.read(requests) if name != COORDINATOR]
    _describe(folders.create(study, sites, address, out, requests))
    for name in (COORDINATOR, *sites):
        _hand_over(out / name)
    _show_requests(requests, [COORDINATOR, *sites])
    typer.echo(f"Keep {out / 'authority'} offline. Whoever has it can pose as any member.")
    typer.echo("Before they join, the members compare fastkl network show by phone.")


def _hand_over(folder: Path) -> None:
    advice = f"It holds no key. Send it to {folder.name}, to be copied into its own folder."
    if (folder / KEY).exists():
        advice = "It holds a secret key, so it is for its owner alone."
    typer.echo(f"Saved {folder}. {advice}")


def _change(
    study: Path | None,
    out: Path,
    added: list[str],
    revoked: list[str],
    renewed: list[str],
    requests: Path | None,
) -> None:
    if study is not None:
        folders.require_same_study(study, out)

    def copy(name: str) -> None:
        typer.echo(f"If the coordinator runs elsewhere, copy {out / COORDINATOR / name} there.")

    for name in added:
        _hand_over(folders.add(out, name, requests))
        copy("network.json")
    for name in revoked:
        keys.revoke_site(out, name)
        typer.echo(f"Revoked {name}. It keeps the models that it has been sent.")
    if revoked and (out / COORDINATOR).is_dir():
        copy("revoked.json")
    for name in renewed:
        _hand_over(folders.renew(out, name, requests))
        if name != COORDINATOR:
            copy("network.json")
    _show_requests(requests, added + renewed)


def serve(
    folder: Annotated[Path, typer.Argument(help="The coordinator's folder, from network init.")],
    study: StudyFile = None,
    out: Out = Path("run"),
    address: Annotated[
        str | None, typer.Option(help="HOST:PORT to listen on, in place of the network's port.")
    ] = None,
    state: State = None,
) -> None:
    """Coordinate a study. The same command resumes it."""
    with as_messages(_RETURN):
        enrolment = Enrolment.of(_member(folder, address, coordinator=True), study, state, out)
        run = RunFolder(out)
        _introduce(enrolment)
        was_finished = run.finished and not coordinator.awaited(enrolment, run)
        torch.set_flush_denormal(True)
        with StatusDisplay(enrolment.study.config) as display, showing_news():
            if enrolment.study.evaluate:
                evaluation.serve(enrolment, run)
            else:
                coordinator.serve(enrolment, run, display.watch, display.follow)
        _conclude(enrolment, run, was_finished)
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
) -> None:
    """Take part in a study with this site's images. The same command returns to it."""
    with as_messages(_RETURN):
        enrolment = Enrolment.of(_member(folder, address, coordinator=False), study, state, out)
        run = RunFolder(out)
        _introduce(enrolment)
        was_finished = run.finished
        torch.set_flush_denormal(True)
        local = {"device": device, "stream": stream, "workers": workers}
        local |= {"columns": columns} if columns else {}
        with StatusDisplay(enrolment.study.config) as display, showing_news():
            if enrolment.study.evaluate:
                evaluation.join(enrolment, root.expanduser(), run, **local)
            else:
                site.join(enrolment, root.expanduser(), run, display.watch, **local)
        _conclude(enrolment, run, was_finished)
        if enrolment.study.config.privacy != "none":
            typer.echo("\n".join(enrolment.history.summary()))


def _member(folder: Path, address: str | None, coordinator: bool) -> keys.Member:
    member = keys.load_member(folder, address)
    if member.is_coordinator != coordinator:
        owner, command = ("a site", "join") if coordinator else ("the coordinator", "serve")
        raise ValueError(f"{folder} belongs to {owner}, which runs fastkl {command}")
    return member


def _introduce(enrolment: Enrolment) -> None:
    typer.echo(f'This is "{enrolment.study.name}", whose fingerprint is {enrolment.fingerprint}.')
    _describe(enrolment.study)


def _describe(study: Study) -> None:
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
    if "guarantee" in result:
        typer.echo(result["guarantee"])
    typer.echo(f"Saved {run.path}")
