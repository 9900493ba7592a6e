"""What a hub tells the coordinator. For each site they come as Joined, any messages, and Left."""

from typing import Any, NamedTuple

from fastkl.comm.errors import PeerError


class Joined(NamedTuple):
    """A site has connected, and has said `hello`."""

    site: int
    hello: Any


class Offered(NamedTuple):
    """With a server: a site has a large message ready, and waits for `Hub.grant`."""

    site: int


class Received(NamedTuple):
    """A site's message has arrived whole."""

    site: int
    value: Any


class Left(NamedTuple):
    """A site's connection has ended. There is no `error` if the site closed it in good order."""

    site: int
    reason: str
    error: PeerError | None


Event = Joined | Offered | Received | Left
