"""The files in a member's folder, and the network's settings in them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastkl import checks
from fastkl.storage import files
from fastkl.storage.settings import read_json

FORMAT = 2
"""A network keeps the format that it was made in. Format 1 has the defaults of release 0.2.0."""
COORDINATOR, AUTHORITY = "coordinator", "authority"
KEY, CERTIFICATE, TRUSTED = "key.pem", "certificate.pem", "authority.pem"
SETTINGS, REVOKED, STUDY = "network.json", "revoked.json", "study.toml"
REQUEST, SENT = "request.pem", "sent.jsonl"
MOST_SITES = 10_000
LARGEST_MESSAGE = 2**30
_SHARED = {
    *("format", "member", "address", "sites", "quorum", "largest_message", "timeout", "has_study")
}
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})")


def split_address(address: Any) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if found is None or not 0 < int(found[2]) < 2**16:
        raise ValueError(
            f"the address must be a host and a port, such as study.example.org:7443 or "
            f"[2001:db8::1]:7443, not {address!r}"
        )
    return found[1], int(found[2])


def check_sites(sites: Any) -> None:
    """Each name must serve as a folder's, on any file system, and as a certificate's."""
    if isinstance(sites, str) or not isinstance(sites, Sequence):
        raise TypeError(f"sites must be a list of names, not {sites!r}")
    if not 0 < len(sites) <= MOST_SITES:
        raise ValueError(f"a network has from 1 to {MOST_SITES} sites, not {len(sites)}")
    taken: set[str] = set()
    for name in sites:
        if not isinstance(name, str):
            raise TypeError(f"a site's name must be a string, not {name!r}")
        plain = name.isprintable() and not re.search(r'^[ .]|[ .]$|[/\\:*?"<>|,]', name)
        if not plain or not 0 < len(name.encode()) <= 64:
            raise ValueError(
                f"{name!r} can't be a site's name: it must have 1 to 64 bytes, none of "
                '/\\:*?"<>|, and no dot or space at either end'
            )
        if name.casefold() in (COORDINATOR, AUTHORITY):
            raise ValueError(f"{name!r} can't be a site's name: it is that of another folder")
        if name.casefold() in taken:
            raise ValueError(f"two sites are named {name!r}, if case is ignored")
        taken.add(name.casefold())


def check_settings(settings: dict[str, Any]) -> None:
    expected = _SHARED | ({"serials"} if settings.get("member") == COORDINATOR else set())
    if missing := sorted(expected - settings.keys()):
        raise ValueError(f"it lacks {', '.join(missing)}")
    if unknown := sorted(settings.keys() - expected):
        raise ValueError(f"it has the unknown settings {', '.join(unknown)}")
    sites, quorum = settings["sites"], settings["quorum"]
    check_sites(sites)
    split_address(settings["address"])
    checks.integer("largest_message", settings["largest_message"], 1024)
    checks.positive("timeout", settings["timeout"])
    if quorum is not None and checks.integer("quorum", quorum) > len(sites):
        raise ValueError(f"the quorum is {quorum}, but there are only {len(sites)} sites")
    if settings["member"] != COORDINATOR:
        checks.choice("member", settings["member"], sites)
    elif not isinstance(settings["serials"], dict) or settings["serials"].keys() != set(sites):
        raise ValueError("serials must hold the serial number of each site's certificate")


def read_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS).exists():
        hint = f"it has no {SETTINGS}" if folder.exists() else "it does not exist"
        if (folder / COORDINATOR / SETTINGS).exists():
            hint = f"name one of the folders in it, such as {folder / COORDINATOR}"
        elif (folder / REQUEST).exists():
            hint = "copy into it the files that come back in answer to its request"
        raise FileNotFoundError(f"{folder} is not the folder of a network's member: {hint}")
    settings = _read(folder / SETTINGS)
    try:
        check_settings(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"can't use {folder / SETTINGS}: {error}") from error
    return settings


def read_revoked(folder: Path) -> dict[str, str]:
    """The holder of each revoked certificate, by its serial number."""
    revoked = _read(folder / REVOKED).get("certificates")
    if not isinstance(revoked, dict):
        raise ValueError(f"can't use {folder / REVOKED}: it has no table of certificates")
    return revoked


def write_revoked(folder: Path, revoked: dict[str, str]) -> None:
    write(folder / REVOKED, {"format": 1, "certificates": revoked})


def write(file: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False)
    files.write(file, f"{text}\n".encode())


def _read(file: Path) -> dict[str, Any]:
    content = read_json(file)
    files.require_format(file, content, FORMAT)
    return dict(content)
