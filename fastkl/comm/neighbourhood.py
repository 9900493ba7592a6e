"""A client's links taken together: waiting on them, and knowing when to stop waiting."""

import time
from collections.abc import Callable

from torch import Tensor

from fastkl.comm.link import Kind, Link
from fastkl.comm.peer import Envelope, Exchange, PeerError

_MOST_TIMEOUTS = 3
"""A neighbour that says it is waiting for another is given this many timeouts in all."""


class Neighbourhood:
    def __init__(
        self,
        rank: int,
        links: dict[int, Link],
        timeout: float,
        lose: Callable[[int, PeerError], None],
    ) -> None:
        """`lose` is told of a neighbour that fails in a collective. It raises, or drops it."""
        self.rank, self.links, self.timeout, self._lose = rank, links, timeout, lose

    def tell_all(self, kind: Kind, payload: Tensor) -> None:
        for link in self.links.values():
            link.send(kind, payload)

    def release_letters(self) -> None:
        for link in self.links.values():
            link.release()

    def say_goodbye(self, error: PeerError | None = None) -> None:
        for link in self.links.values():
            link.say_goodbye(error)

    def close(self) -> None:
        self.say_goodbye()
        deadline = time.monotonic() + self.timeout
        while self.links:
            self.links.popitem()[1].close(deadline)

    def letter_from(self, link: Link, epoch: int, exchange: Exchange, start: float) -> Envelope:
        while True:
            link.release()
            self._wait(link, lambda: bool(link.letters or link.parcels), start)
            if link.letters:
                header, letter = link.open_letter()
                if header.epoch < epoch:
                    continue
                if header.exchange == exchange:
                    return letter
            raise PeerError(
                f"client {link.rank} is out of step: it has gone on to something else while client "
                f"{self.rank} still trains. All must take the same number of steps, as "
                "peer.batches(loader) ensures, and call average() together",
                link.rank,
            )

    def flush(self, link: Link, in_flight: int, start: float) -> None:
        """Waits until at most `in_flight` letters are still to be sent."""
        self._wait(link, lambda: link.letters_unsent <= in_flight or link.said_goodbye, start)

    def send_parcel(self, neighbour: int, parcel: Tensor) -> None:
        if link := self.links.get(neighbour):
            link.release()
            link.send(Kind.PARCEL, parcel)

    def receive_parcel(self, neighbour: int) -> Tensor | None:
        """None if the neighbour has been dropped."""
        link = self.links.get(neighbour)
        if link is None:
            return None
        try:
            self._wait(link, lambda: bool(link.parcels), time.monotonic())
        except PeerError as error:
            self._lose(neighbour, error)
            return None
        return link.parcels.popleft()

    def _wait(self, link: Link, ready: Callable[[], bool], start: float) -> None:
        """Meanwhile the other neighbours hear that this client is alive, so they don't blame it."""
        patience = _MOST_TIMEOUTS * self.timeout
        next_word = start + self.timeout / 4

        def silent_at() -> float:
            return max(start, link.last_heard) + self.timeout

        while True:
            with link.changed:
                seconds = min(silent_at(), start + patience, next_word) - time.monotonic()
                link.changed.wait_for(lambda: ready() or link.ended is not None, seconds)
                if ready():
                    return
                if link.ended is not None:
                    raise link.ended
            now = time.monotonic()
            if now >= silent_at():
                raise _give_up(link, f"has been silent for {self.timeout:g} s")
            if now >= start + patience:
                raise _give_up(link, f"has been held up for {patience:g} s")
            if now >= next_word:
                next_word = now + self.timeout / 4
                for other in self.links.values():
                    if other is not link:
                        other.send(Kind.WAITING)


def _give_up(link: Link, how: str) -> PeerError:
    link.close(0)
    return PeerError(f"client {link.rank} {how}: it is stalled, or timeout is short", link.rank)
