"""The commands of a study across institutions."""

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
from fastkl.deployment import coordinator, disclosure, folders, site
from fastkl.deployment.enrolment import Enrolment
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
    out: Out = Path("run"),
    address: Annotated[
        str | None, typer.Option(help="HOST:PORT to listen on, in place of the study's port.")
    ] = None,
) -> None:
    """Coordinate a study. The same command resumes it."""
    with as_messages(_RETURN):
        enrolment, run = Enrolment.of(folder, True, address), RunFolder(out)
        _describe(enrolment.study)
        was_finished = run.finished
        torch.set_flush_denormal(True)
        with StatusDisplay(enrolment.study.config) as display, showing_news():
            coordinator.serve(enrolment, run, display.watch, display.follow)
        _conclude(enrolment, run, was_finished)
        if waiting := coordinator.awaited(enrolment, run):
            typer.echo(
                f"Warning: {', '.join(waiting)} did not confirm saving the final model. If one "
                "lacks it, run this command again while that site runs its own.",
                err=True,
            )


def join(
    folder: Annotated[Path, typer.Argument(help="This site's folder, from network init.")],
    root: Annotated[Path, typer.Option(help="This site's labelled images.")],
    out: Out = Path("run"),
    address: Annotated[
        str | None, typer.Option(help="HOST:PORT to dial, in place of the study's.")
    ] = None,
    proxy: Annotated[
        str | None, typer.Option(help="An HTTP proxy, as http://HOST:PORT, to dial through.")
    ] = None,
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
        enrolment, run = Enrolment.of(folder, False, address, proxy), RunFolder(out)
        _describe(enrolment.study)
        was_finished = run.finished
        torch.set_flush_denormal(True)
        local = {"device": device, "stream": stream, "workers": workers}
        local |= {"columns": columns} if columns else {}
        with StatusDisplay(enrolment.study.config) as display, showing_news():
            site.join(enrolment, root.expanduser(), run, display.watch, **local)
        _conclude(enrolment, run, was_finished)


def _describe(study: Study) -> None:
    config = study.config
    length = f"{config.rounds} rounds" if config.federated else f"{config.epochs} epochs"
    model = config.model or study.task.default_model
    typer.echo(f"The study trains {model} by {config.method} for {length}. Who can learn what:")
    for line in disclosure.lines(study):
        typer.echo(f"  - {line}")


def _conclude(enrolment: Enrolment, run: RunFolder, was_finished: bool) -> None:
    result = run.read("result.json")
    if result["diverged"]:
        raise DivergenceError(f"training in {run.path} diverged: a new study needs a lower lr")
    if was_finished:
        typer.echo("This study was already finished.")
    tables.show_choice(result)
    if evaluation := Evaluation.of_run(run):
        tables.show_scores(evaluation, by_site=True)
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
