"""Makes a network's folders, and changes who belongs to it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastkl import checks
from fastkl.network import certificates, key_requests, settings
from fastkl.network.certificates import Credentials, Request
from fastkl.network.member import read_key, write_key
from fastkl.network.settings import AUTHORITY, COORDINATOR
from fastkl.network.study import digests
from fastkl.storage import files, locks

_MOST_DAYS = 3650
_ANSWERED = "answered"
"""In the authority's folder: a certificate for each request, under its key's fingerprint."""


def create_network(
    out: str | os.PathLike[str],
    sites: Sequence[str],
    address: str,
    *,
    study: str | os.PathLike[str] | None = None,
    quorum: int | None = None,
    largest_message: int = settings.LARGEST_MESSAGE,
    timeout: float = 30.0,
    days: int = 730,
    requests: str | os.PathLike[str] | None = None,
) -> None:
    """Makes a private certificate authority, and a folder for the coordinator and for each site.

    A member that sent a request gets a folder with no key, and copies its files to its own. Any
    other folder holds a key, so hand it to its member alone. `out/authority` is needed only to add
    a site or renew a certificate, so it can stay off the coordinator's host.

    Args:
        out: A new or empty folder.
        sites: The sites' names. A site's number is its place in this list.
        address: The coordinator's host and port, as the sites reach it.
        study: A TOML file, which is copied to each folder. The coordinator refuses a site whose
            copy has other settings.
        quorum: How many sites must be present for training to go on. By default it is all that
            are not revoked.
        largest_message: The most bytes that one message may have.
        timeout: The seconds of silence after which a connection is taken for dead.
        days: For how long the members' certificates are valid, up to 3650.
        requests: A folder of files from `request_certificate`: one from each site, and perhaps the
            coordinator's. Without it, every key is made here, which suits a rehearsal.

    Raises:
        FileExistsError: If `out` holds anything.
        FileNotFoundError: If there are no requests at `requests`.
        ValueError: If a name, the address, a number or a request is not valid, the requests are
            not those of `sites`, or the study is not TOML.
        TypeError: If an argument is of the wrong kind.

    Examples:
        >>> import pathlib, tempfile
        >>> from fastkl.network import create_network, load_member
        >>> out = pathlib.Path(tempfile.mkdtemp())
        >>> create_network(out, ["north", "east"], "study.example.org:7443")
        >>> load_member(out / "east").index
        1
    """
    out, study = Path(out), None if study is None else Path(study)
    settings.check_sites(sites)
    shared = {
        "format": settings.FORMAT,
        "address": address,
        "sites": list(sites),
        "quorum": None if quorum is None else checks.integer("quorum", quorum),
        "largest_message": checks.integer("largest_message", largest_message),
        "timeout": checks.positive("timeout", timeout),
        "has_study": study is not None,
    }
    settings.check_settings({"member": sites[0], **shared})
    _check_days(days)
    digests(study)
    asked = {} if requests is None else key_requests.read(Path(requests))
    if requests is not None and (odd := (asked.keys() - {COORDINATOR}) ^ set(sites)):
        raise ValueError(f"the sites and the requests in {requests} differ in {sorted(odd)}")
    if out.exists() and (not out.is_dir() or files.names_in(out)):
        raise FileExistsError(f"{out} is not empty: a new network there would replace its keys")
    authority = certificates.new_authority(settings.split_address(address)[0])
    out.mkdir(parents=True, exist_ok=True)
    _write_credentials(out / AUTHORITY, authority)
    serials = {
        name: _certify(out, name, authority, days, asked.get(name))
        for name in (COORDINATOR, *sites)
    }
    del serials[COORDINATOR]
    for site in sites:
        _write_member(out, site, authority, shared, study)
    _write_member(out, COORDINATOR, authority, {**shared, "serials": serials}, study)
    settings.write_revoked(out / COORDINATOR, {})


def add_site(
    out: str | os.PathLike[str],
    name: str,
    days: int = 730,
    *,
    requests: str | os.PathLike[str] | None = None,
) -> Path:
    """Makes the folder of one more site, which takes the last place. The others' stay valid.

    It also changes `out/coordinator/network.json`. Copy that to the coordinator's host.

    Args:
        out: The folder that holds `authority` and `coordinator`.
        name: The new site's name.
        days: For how long its certificate is valid.
        requests: A file from `request_certificate`, or a folder of them, with this member's.
            Without it, the key is made here.

    Returns:
        The site's folder.

    Raises:
        FileNotFoundError: If `out` lacks the authority's or the coordinator's folder.
        FileExistsError: If `out` holds something of that name.
        ValueError: If the name is taken or not valid, or its request is missing, bad or used.
    """
    with _changing(Path(out)) as (authority, found):
        if name in found["sites"]:
            raise ValueError(f"{name} is already a site: renew its certificate for a new key")
        found["sites"].append(name)
        settings.check_sites(found["sites"])
        if (Path(out) / name).exists():
            raise FileExistsError(f"{Path(out) / name} already exists")
        return _issue(Path(out), name, authority, found, days, requests)


def renew_certificate(
    out: str | os.PathLike[str],
    name: str,
    days: int = 730,
    *,
    requests: str | os.PathLike[str] | None = None,
) -> Path:
    """Certifies a member's new key. A site keeps its place, and is no longer revoked.

    For a site it also changes `out/coordinator/network.json`. Once the coordinator has that file,
    it refuses the site's old certificate. The coordinator's own old one is valid until it expires.

    Args:
        out: The folder that holds `authority` and `coordinator`.
        name: A site's name, or "coordinator".
        days: For how long the certificate is valid.
        requests: A file from `request_certificate`, or a folder of them, with this member's.
            Without it, the key is made here.

    Returns:
        The member's folder.

    Raises:
        FileNotFoundError: If `out` lacks the authority's or the coordinator's folder.
        ValueError: If there is no such member, or its request is missing, bad or used.
    """
    with _changing(Path(out)) as (authority, found):
        checks.choice("the member", name, [COORDINATOR, *found["sites"]])
        return _issue(Path(out), name, authority, found, days, requests)


def revoke_site(folder: str | os.PathLike[str], name: str) -> None:
    """Revokes a site's certificate, in the coordinator's `revoked.json`. It needs no key.

    A coordinator that runs from that folder disconnects the site within seconds.

    Args:
        folder: The coordinator's folder, or the one that holds it.
        name: The site's name.

    Raises:
        FileNotFoundError: If there is no coordinator's folder.
        ValueError: If there is no such site, or the folder is a site's.
    """
    folder = Path(folder)
    if (folder / COORDINATOR).is_dir():
        folder /= COORDINATOR
    found = _coordinator_settings(folder)
    checks.choice("the site", name, found["sites"])
    with locks.locked(folder / "lock"):
        revoked = {**settings.read_revoked(folder), found["serials"][name]: name}
        settings.write_revoked(folder, revoked)


def _check_days(days: int) -> None:
    if checks.integer("days", days) > _MOST_DAYS:
        raise ValueError(f"days must be at most {_MOST_DAYS}, not {days}")


def _coordinator_settings(folder: Path) -> dict[str, Any]:
    found = settings.read_settings(folder)
    if found["member"] != COORDINATOR:
        raise ValueError(f"{folder} is the folder of {found['member']}, not of the coordinator")
    return found


@contextlib.contextmanager
def _changing(out: Path) -> Iterator[tuple[Credentials, dict[str, Any]]]:
    """Yields the authority and the coordinator's settings."""
    key = out / AUTHORITY / settings.KEY
    if not key.exists():
        raise FileNotFoundError(f"only the authority can issue a certificate, and {key} is missing")
    authority = Credentials(read_key(key), (out / AUTHORITY / settings.CERTIFICATE).read_bytes())
    with locks.locked(out / AUTHORITY / "lock"):
        found = _coordinator_settings(out / COORDINATOR)
        trusted = (out / COORDINATOR / settings.TRUSTED).read_bytes()
        if not certificates.key_fits(Credentials(authority.key, trusted)):
            raise ValueError(f"{out / AUTHORITY} and {out / COORDINATOR} are of different networks")
        yield authority, found


def _issue(
    out: Path,
    name: str,
    authority: Credentials,
    found: dict[str, Any],
    days: int,
    requests: str | os.PathLike[str] | None,
) -> Path:
    _check_days(days)
    request = None if requests is None else _fresh_request(out, name, Path(requests))
    serial = _certify(out, name, authority, days, request)
    if name != COORDINATOR:
        shared = {key: value for key, value in found.items() if key not in ("member", "serials")}
        study = out / COORDINATOR / settings.STUDY if found["has_study"] else None
        _write_member(out, name, authority, shared, study)
        found["serials"][name] = serial
        settings.write(out / COORDINATOR / settings.SETTINGS, found)
    return out / name


def _fresh_request(out: Path, name: str, requests: Path) -> Request:
    """Answering an old one again would let a stolen key back in."""
    if (request := key_requests.read(requests).get(name)) is None:
        raise ValueError(f"{requests} holds no request from {name}")
    if _answer_to(out, request).exists():
        raise ValueError(f"the request in {requests} was answered before: {name} needs a new key")
    return request


def _answer_to(out: Path, request: Request) -> Path:
    return out / AUTHORITY / _ANSWERED / f"{request.fingerprint.replace(' ', '')}.pem"


def _certify(
    out: Path, name: str, authority: Credentials, days: int, request: Request | None
) -> str:
    """Returns the serial number of the certificate. Without a request it makes the key too."""
    folder, serves = out / name, name == COORDINATOR
    if request is None:
        own = certificates.issue(authority, name, days, serves)
        _write_credentials(folder, own)
        return certificates.identity(own.certificate).serial
    certificate, key = certificates.certify(authority, request, days, serves), folder / settings.KEY
    folder.mkdir(mode=0o700, exist_ok=True)
    # Sent along, the key that is being replaced would overwrite the member's new one.
    if key.exists() and not certificates.key_fits(Credentials(key.read_bytes(), certificate)):
        key.unlink()
    for file in folder / settings.CERTIFICATE, _answer_to(out, request):
        files.write(file, certificate)
    return certificates.identity(certificate).serial


def _write_member(
    out: Path, name: str, authority: Credentials, shared: dict[str, Any], study: Path | None
) -> None:
    files.write(out / name / settings.TRUSTED, authority.certificate)
    if study is not None:
        files.write(out / name / settings.STUDY, study.read_bytes())
    settings.write(out / name / settings.SETTINGS, {"member": name, **shared})


def _write_credentials(folder: Path, own: Credentials) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    write_key(folder, own.key)
    files.write(folder / settings.CERTIFICATE, own.certificate)
