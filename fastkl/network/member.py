"""A member's folder, read and checked."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

from fastkl.network import certificates, settings
from fastkl.network.certificates import Credentials
from fastkl.network.errors import Refused
from fastkl.network.proxy import Proxy
from fastkl.network.study import digests


@dataclasses.dataclass(frozen=True)
class Member:
    """The coordinator or one site, as its folder describes it. `load_member` makes one.

    Attributes:
        folder: Where its key, its certificate and the study are.
        name: The name in its certificate.
        network_id: The same for all members of one network, and for no other's.
        sites: The sites' names in order, with those that are revoked. A site's folder lists only
            those that there were when it was made.
        quorum: How many sites must be present for training to go on.
        revoked: The places in `sites` of those that are revoked. Only the coordinator knows any.
        address: Where a site dials, or where the coordinator listens.
        largest_message: The most bytes that it sends or accepts in one message.
        timeout: The seconds of silence after which it takes a connection for dead.
        study: The study's file, or None if the network has none.
        study_digests: A digest of each setting in the study.
        serials: At the coordinator, the serial number of each site's newest certificate.
        format: The version of the network's folders. With 1, runs have release 0.2.0's defaults.
        stated_quorum: The quorum as it was given, or None for all the sites that are not revoked.
        log: The file that records what it sends, if not `sent.jsonl` in its folder.
        proxy: The HTTP proxy that a site dials through, if any.
    """

    folder: Path
    name: str
    network_id: str
    sites: tuple[str, ...]
    quorum: int
    revoked: frozenset[int]
    address: str
    largest_message: int
    timeout: float
    study: Path | None
    study_digests: dict[str, str] = dataclasses.field(repr=False)
    serials: tuple[str, ...] = dataclasses.field(repr=False)
    format: int = settings.FORMAT
    stated_quorum: int | None = None
    log: Path | None = None
    proxy: Proxy | None = None

    @property
    def authority_fingerprint(self) -> str:
        """That of the authority's key. Members compare it, to know that they share one network."""
        return certificates.holder_fingerprint((self.folder / settings.TRUSTED).read_bytes())

    @property
    def key_fingerprint(self) -> str:
        """That of its own key, and so of the request that it made."""
        return certificates.holder_fingerprint((self.folder / settings.CERTIFICATE).read_bytes())

    @property
    def is_coordinator(self) -> bool:
        """Whether it is the coordinator, and not a site."""
        return self.name == settings.COORDINATOR

    @property
    def index(self) -> int | None:
        """Its place in `sites`, or None if it is the coordinator."""
        return None if self.is_coordinator else self.sites.index(self.name)


Source = Member | str | os.PathLike[str]
"""A member, or its folder."""


def load_member(
    folder: str | os.PathLike[str], address: str | None = None, *, proxy: str | None = None
) -> Member:
    """Reads a member's folder, and checks its key and its certificate.

    Args:
        folder: One of the folders that `create_network` made.
        address: A host and a port, in place of the folder's. A site dials it, and the coordinator
            listens on it. By default the coordinator listens on all of its host's interfaces,
            unless the network's address is a loopback one.
        proxy: `http://host:port` or `http://user:password@host:port`. A site then dials through
            it by CONNECT, and leaves the coordinator's name for it to resolve.

    Returns:
        What the folder says.

    Raises:
        FileNotFoundError: If it is not a member's folder, or has lost a file.
        ValueError: If a file is damaged, or was written by a later release, or if the address or
            the proxy is not valid.
        PermissionError: If others than its owner have access to the key. Its group may read a
            key that nobody may write.
        Refused: If the certificate is missing, expired, foreign or another member's.
    """
    folder = Path(folder).absolute()
    found = settings.read_settings(folder)
    name = found["member"]
    _, authority = checked_credentials(folder, name)
    if address is None:
        address = _listening(found["address"]) if name == settings.COORDINATOR else found["address"]
    settings.split_address(address)
    if proxy is not None and name == settings.COORDINATOR:
        raise ValueError("the coordinator only listens, so it takes no proxy")
    study = folder / settings.STUDY if found["has_study"] else None
    return Member(
        folder=folder,
        name=name,
        network_id=certificates.identity(authority).serial,
        address=address,
        largest_message=found["largest_message"],
        timeout=found["timeout"],
        study=study,
        study_digests=digests(study),
        format=found["format"],
        stated_quorum=found["quorum"],
        proxy=None if proxy is None else Proxy.parse(proxy),
        **_roster(folder, found, found["quorum"]),
    )


def in_study(member: Member, file: Path, quorum: int | None, timeout: float) -> Member:
    """The member as it takes part in another study than the one in its folder."""
    # A site does not know of the sites that were added after it.
    if member.is_coordinator and (quorum or 0) > len(member.sites):
        raise ValueError(f"the quorum is {quorum}, but there are only {len(member.sites)} sites")
    return with_current_roster(
        dataclasses.replace(
            member,
            study=file,
            study_digests=digests(file),
            format=settings.FORMAT,
            stated_quorum=quorum,
            timeout=timeout,
        )
    )


def as_member(source: Source) -> Member:
    return source if isinstance(source, Member) else load_member(source)


def with_current_roster(member: Member) -> Member:
    """The coordinator, after the sites that have been added, renewed or revoked since it loaded."""
    roster = _roster(member.folder, settings.read_settings(member.folder), member.stated_quorum)
    if roster["sites"][: len(member.sites)] != member.sites:
        raise ValueError(f"{member.folder / settings.SETTINGS} has lost or moved a site")
    return dataclasses.replace(member, **roster)


def checked_credentials(folder: Path, name: str) -> tuple[Credentials, bytes]:
    """A member's key and certificate, and its authority's certificate.

    TLS refuses a bad certificate without saying why, so its holder looks for the cause first.
    """
    file = folder / settings.CERTIFICATE
    if not file.exists():
        raise Refused(f"{name} has no certificate: {file} is missing")
    if not (folder / settings.KEY).exists():
        raise FileNotFoundError(
            f"{folder} has no {settings.KEY}. If {name} made its own key, copy this folder's files "
            "into the one that holds the key, and name that one"
        )
    own = Credentials(read_key(folder / settings.KEY), file.read_bytes())
    authority = (folder / settings.TRUSTED).read_bytes()
    _identity(folder / settings.TRUSTED, authority)
    holder = _identity(file, own.certificate)
    if not certificates.issued_by(own.certificate, authority):
        raise Refused(f"{file} is foreign: this network's authority did not issue it")
    if holder.name != name:
        raise Refused(f"{name} can't pose as {holder.name}, whose certificate is in {file}")
    if lapse := holder.lapse():
        raise Refused(f"the certificate {file} {lapse}. The network's authority can renew it")
    if not certificates.key_fits(own):
        raise Refused(f"{folder / settings.KEY} is not the key of the certificate {file}")
    return own, authority


def read_key(file: Path) -> bytes:
    # Kubernetes gives a secret to a container's user as root's file with mode 0440, by its group.
    if (mode := file.stat().st_mode & 0o777) & 0o077 and mode != 0o440:
        raise PermissionError(
            f"others than its owner have access to the key: chmod 600 {file}, or mount it with "
            "mode 0400 or 0440"
        )
    return file.read_bytes()


def write_key(folder: Path, key: bytes) -> None:
    # A temporary file is its owner's alone from the start.
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as stream:
        stream.write(key)
        stream.flush()
        os.fsync(stream.fileno())
    os.replace(stream.name, folder / settings.KEY)


def _identity(file: Path, certificate: bytes) -> certificates.Identity:
    try:
        return certificates.identity(certificate)
    except ValueError as error:
        raise ValueError(f"{file} is not a certificate that fastkl issued: {error}") from error


def _roster(folder: Path, found: dict[str, Any], quorum: int | None) -> dict[str, Any]:
    sites, revoked = tuple(found["sites"]), frozenset[int]()
    serials: tuple[str, ...] = ()
    if found["member"] == settings.COORDINATOR:
        serials, listed = tuple(found["serials"][s] for s in sites), settings.read_revoked(folder)
        revoked = frozenset(site for site, serial in enumerate(serials) if serial in listed)
    quorum = quorum or max(len(sites) - len(revoked), 1)
    return {"sites": sites, "serials": serials, "revoked": revoked, "quorum": quorum}


def _listening(address: str) -> str:
    host, port = settings.split_address(address)
    loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    return address if loopback else f"[::]:{port}"
