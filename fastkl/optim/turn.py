"""One step of one client in a network: its phases, and the exchanges between them."""

import functools
from collections.abc import Callable, Sequence

from fastkl.comm import Exchange, PeerError
from fastkl.ops import Inbox, Pass
from fastkl.optim.gossip import Gossip, Weigh


class Turn:
    """In a simulation, what follows an exchange runs inside the last client's step."""

    def __init__(
        self,
        gossip: Gossip,
        passes: Sequence[Pass],
        with_moment: bool,
        run: Callable[[Pass], None],
        weigh: Weigh,
        require_unchanged: Callable[[], None],
    ) -> None:
        self._gossip, self._passes, self._with_moment = gossip, passes, with_moment
        self._run, self._weigh, self._require_unchanged = run, weigh, require_unchanged
        self._round, self._talks = gossip.round, gossip.next_step_talks

    def take(self) -> None:
        gossip, inbox = self._gossip, None
        if gossip.progress.unread:
            inbox, error = gossip.receive(Exchange(self._round - 1), self._weigh)
            if error is not None:
                raise error
        self._run_from(0, inbox)

    def _run_from(self, part: int, inbox: Inbox | None) -> None:
        gossip, work = self._gossip, self._passes[part]
        outbox = gossip.spare(self._with_moment) if self._talks and work.phase.publishes else None
        self._run(work._replace(inbox=inbox, outbox=outbox))
        if part == 0:
            gossip.progress.steps += 1
            gossip.progress.unread = self._talks and work.phase.mixes is not None
        exchange = Exchange(self._round, part)
        if outbox is not None:
            gossip.send(exchange, outbox)
        if part + 1 == len(self._passes):
            return
        if outbox is None:
            self._run_from(part + 1, None)
        else:
            gossip.midway = True
            gossip.peer.when_sent(exchange, functools.partial(self._resume, exchange))

    def _resume(self, exchange: Exchange) -> None:
        gossip = self._gossip
        gossip.midway, was_whole, gossip.whole = False, gossip.whole, False
        self._require_unchanged()
        inbox, error = gossip.receive(exchange, self._weigh)
        gossip.whole = was_whole and error is None
        # The step is finished without the failed neighbour, so that its state can be saved.
        try:
            self._run_from(exchange.part + 1, inbox)
        except PeerError as later:
            error = error or later
        if error is not None:
            raise error
