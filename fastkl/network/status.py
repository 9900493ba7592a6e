"""What a coordinator can tell of its network."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SiteStatus:
    """One site, as the coordinator sees it. Bytes are counted since the coordinator started.

    Attributes:
        name: The site's name.
        connected: Whether it is connected now.
        revoked: Whether its certificate is revoked.
        bytes_from: How many bytes it has sent, without those of TLS and TCP.
        bytes_to: How many it has been sent.
        delay: The seconds of its last heartbeat's round trip, or None if there is none to give.
    """

    name: str
    connected: bool
    revoked: bool
    bytes_from: int
    bytes_to: int
    delay: float | None


@dataclasses.dataclass(frozen=True)
class Status:
    """A network at one moment.

    Attributes:
        round: The round that the run has reached.
        note: What the run is doing, if it has said.
        quorum: How many sites must be present for training to go on.
        sites: Each site, in order.
    """

    round: int
    note: str
    quorum: int
    sites: list[SiteStatus]
