"""A server's mailbox at the coordinator, and its counterpart at a site."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastkl.comm.codec import Copies
from fastkl.comm.errors import PeerError
from fastkl.comm.server_channel import ServerMailbox
from fastkl.network.errors import Disconnected, Refused
from fastkl.network.events import Joined, Left, Offered
from fastkl.network.hub import Hub
from fastkl.network.uplink import Uplink

UPLOADS_IN_FLIGHT = 8
"""How many large replies the coordinator receives or holds at a time."""
_FINAL = PeerError, FloatingPointError
"""The errors with which the sites stop too."""
_LONGEST_NAP = 0.2
"""A wait counts for no more seconds, so that a coordinator that was stopped blames no site."""


@dataclasses.dataclass
class _Reply:
    """One that a site owes."""

    seconds_left: float
    offered: bool = False
    granted: bool = False
    arrived: bool = False
    value: Any = None
    failure: PeerError | None = None


class HubMailbox(ServerMailbox):
    """A site counts only between an `admit` that returns it and the end of that connection.

    Attributes:
        lost: The sites that are not admitted, which at first is all.
        late: Those that have been dropped for not replying in time.
    """

    def __init__(self, hub: Hub, timeout: float) -> None:
        self.hub, self._timeout = hub, timeout
        self.lost = set(range(len(hub.member.sites)))
        self.late: set[int] = set()
        self._arrived: set[int] = set()
        self._replies: dict[int, _Reply] = {}
        self._owed: dict[int, int] = {}
        """For each admitted site, how many requests it has not answered."""

    def admit(self, wait: float) -> list[int]:
        deadline = time.monotonic() + wait
        while self._pump(0 if self._arrived else deadline - time.monotonic()):
            pass
        admitted, self._arrived = sorted(self._arrived), set()
        self.lost.difference_update(admitted)
        self._owed.update(dict.fromkeys(admitted, 0))
        return admitted

    def drop(self, client: int, reason: str, final: bool = False) -> None:
        self.hub.drop(client, reason, final)
        self._lose(client, PeerError(reason))
        if (reply := self._replies.get(client)) is not None:
            reply.value, reply.failure = None, PeerError(reason)

    @contextlib.contextmanager
    def scatter(self, request: str, arguments: Mapping[int, Any]) -> Iterator[None]:
        self._replies = {}
        while self._pump(0):
            pass
        replies = {client: _Reply(self._timeout) for client in arguments}
        copies: Copies = {}
        alike: dict[int, list[int]] = {}
        for client, own in arguments.items():
            if client in self.lost:
                replies[client].failure = PeerError("it is not connected")
            else:
                alike.setdefault(id(own), []).append(client)
        for clients in alike.values():
            self.send(clients, request, [request, arguments[clients[0]]], copies)
        self._replies = replies
        try:
            yield
        finally:
            # The caller has left its loop. A site must not wait for ever to send its reply.
            for client, reply in replies.items():
                if reply.offered and not reply.granted and reply.failure is None:
                    self.hub.grant(client)
            replies.clear()

    def send(
        self, ranks: Sequence[int], name: str, value: Any, copies: Copies | None = None
    ) -> None:
        self.hub.send(ranks, value, name, copies)
        for site in ranks:
            self._owed[site] += 1

    def take(self, rank: int, name: str, what: str = "collective") -> Any:
        """Waits for one reply, while the next few arrive beside it."""
        reply = self._replies[rank]
        while not reply.arrived and reply.failure is None:
            self._grant(rank)
            before, nap = time.monotonic(), min(max(reply.seconds_left, 0), _LONGEST_NAP)
            heard = self._pump(nap)
            waited = min(time.monotonic() - before, nap) if heard else nap
            for each in self._replies.values():
                each.seconds_left -= waited
            if not heard and reply.seconds_left <= 0:
                self.late.add(rank)
                self.drop(rank, f"it did not reply within {self._timeout:g} s")
        del self._replies[rank]
        if reply.failure is not None:
            raise reply.failure
        return reply.value

    def close(self, error: BaseException | None, text: str) -> None:
        """Any other error is an accident of the coordinator's own, such as a full disk."""
        accident = isinstance(error, Exception) and not isinstance(error, _FINAL)
        self.hub.close(None if accident else error, text)

    def _grant(self, awaited: int) -> None:
        """Asks for the replies that are ready, keeping one place for the one that is awaited."""
        alive = {c: reply for c, reply in self._replies.items() if reply.failure is None}
        room = UPLOADS_IN_FLIGHT - 1 - sum(r.granted for c, r in alive.items() if c != awaited)
        for client, reply in alive.items():
            if reply.offered and not reply.granted and (client == awaited or room > 0):
                room -= client != awaited
                reply.granted, reply.seconds_left = True, self._timeout
                self.hub.grant(client)

    def _pump(self, timeout: float) -> bool:
        """Takes in one event of the hub's. Returns whether there was one within `timeout`."""
        if (event := self.hub.next_event(timeout)) is None:
            return False
        site, owed = event.site, self._owed.get(event.site, 0)
        # A reply to a call that the server left early is thrown away.
        reply = self._replies.get(site) if owed == 1 else None
        if isinstance(event, Joined):
            self._arrived.add(site)
        elif isinstance(event, Left):
            self._lose(site, event.error or PeerError(event.reason))
        elif not owed:
            name = self.hub.member.sites[site]
            self.drop(site, f"{name} sent a message that was not asked for", final=True)
        elif isinstance(event, Offered):
            if reply is None:
                self.hub.grant(site)
            else:
                reply.offered = True
        else:
            self._owed[site] -= 1
            if reply is not None:
                reply.arrived, reply.value = True, event.value
        return True

    def _lose(self, site: int, why: PeerError) -> None:
        """A reply that has arrived whole still counts: a site may leave once it has sent it."""
        self.lost.add(site)
        self._arrived.discard(site)
        self._owed.pop(site, None)
        if (reply := self._replies.get(site)) is not None and not reply.arrived:
            reply.failure = reply.failure or why


class UplinkMailbox(ServerMailbox):
    """It connects as often as need be, and waits without limit for a coordinator that is away."""

    def __init__(self, uplink: Uplink) -> None:
        self.uplink = uplink

    def send(self, ranks: Sequence[int], name: str, value: Any) -> None:
        """It is lost if the connection has ended since the request."""
        self.uplink.send(value, what=name, copy=False)
        self.uplink.flush()

    def take(self, rank: int, name: str, what: str = "collective") -> Any:
        """From the connection that is open now. One that has ended may have left a stale one."""
        while True:
            try:
                if (message := self.uplink.receive()) is not None and self.uplink.connected:
                    break
            except Disconnected:
                self.uplink.connect()
        match message.value:
            case [str(), dict()]:
                return message.value
        raise Refused("the coordinator sent a malformed message: it is not a request")

    def close(self, error: BaseException | None, text: str) -> None:
        self.uplink.close(error)
