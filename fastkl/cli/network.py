"""The commands that make a network's keys, and look after them."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from fastkl import network as keys
from fastkl.cli.members import State, describe
from fastkl.cli.messages import as_messages
from fastkl.deployment import folders
from fastkl.deployment.history import UNITS, Budget, History
from fastkl.network import key_requests
from fastkl.network.settings import COORDINATOR, KEY
from fastkl.network.study import fingerprint

network = typer.Typer(
    help="Make the keys of a study across institutions, and change its sites.",
    no_args_is_help=True,
)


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
    describe(folders.create(study, sites, address, out, requests))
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
