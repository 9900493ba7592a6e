"""A client's place in the rounds: what it has sent, and what it must hear before going on."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastkl.comm import Envelope, Exchange, Peer, PeerError
from fastkl.flat import Layout
from fastkl.graph import Graph
from fastkl.messages import Message
from fastkl.ops import Inbox, Tensors
from fastkl.optim.outbox import Outbox, finiteness

WARM_UP_ROUNDS = 100
"""The second moment changes fastest at the start, so these rounds all carry it."""

Weigh = Callable[[int, Mapping[int, Envelope]], dict[int, float]]
"""From a round and the letters that came, to the weight of each."""


@dataclass
class Progress:
    """The numbers that a checkpoint keeps beside the tensors."""

    steps: int = 0
    bytes_sent: int = 0
    mass: float = 1.0
    moment_round: int | None = None
    """The round in which the outbox's moment was written."""
    unread: bool = False
    """Whether the last round's messages have yet to be mixed."""


class Gossip:
    def __init__(
        self, peer: Peer, graph: Graph, every: int, *, sends_moment: bool, holds_moment: bool
    ) -> None:
        """With `holds_moment`, a message without a moment is read with the last one sent."""
        self.peer, self.graph, self.every = peer, graph, every
        self.sends_moment, self.holds_moment = sends_moment, holds_moment
        self.progress = Progress()
        self.outbox: Outbox | None = None
        self.midway = False
        """Whether the client has published, and waits for the others to finish its step."""
        self.whole = True
        """False once an error has made a step end without one of its messages."""
        self._letter: Envelope | None = None
        self._agreed_on: object = None

    @property
    def round(self) -> int:
        """The round that the next step belongs to."""
        return self.progress.steps // self.every

    @property
    def next_step_talks(self) -> bool:
        return (self.progress.steps + 1) % self.every == 0

    def moment_is_due(self, every: int) -> bool:
        first = self.holds_moment and self.progress.moment_round is None
        return first or self.round < WARM_UP_ROUNDS or (self.round + 1) % every == 0

    def begin(self, progress: Progress, outbox: Outbox | None) -> None:
        """Starts afresh, or from a checkpoint, whose unread message is posted again."""
        self.peer.user = self
        self.peer.restart()
        self.progress, self.outbox = progress, outbox
        self._agreed_on, self.midway, self.whole = None, False, True
        if progress.unread:
            self._post(Exchange(self.round - 1))

    def require_ready(self) -> None:
        if self.peer.user is not self:
            raise RuntimeError(
                f"client {self.peer.rank}'s peer has been given to a newer optimizer. "
                "A peer serves one: use parameter groups, or a second network"
            )
        self.peer.require_ready()

    def prepare(
        self,
        tensors: Tensors,
        dtype: torch.dtype,
        device: torch.device,
        terms: Callable[[], Mapping[str, Any]],
    ) -> None:
        """Checks that all clients train the same thing: at the start, and when that changes."""
        layout = tensors.layout
        if self._agreed_on != (layout, dtype):
            found = {
                "graph": self.peer.graph.digest,
                **terms(),
                "model": [list(shape) for shape in layout.shapes],
                "message dtype": str(dtype),
            }
            if self.progress.steps == 0:
                found["initial weights"] = _digest(tensors.params)
            self.peer.check_consistent(self.progress.steps, found, device)
            self._agreed_on = layout, dtype
        self._fit(layout, dtype, device)

    def _fit(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        """Keeps the outbox in step with the parameters. Messages for other ones are void."""
        old = self.outbox
        if old is not None and (old.layout, old.dtype, old.device) == (layout, dtype, device):
            return
        self.outbox = Outbox(layout, dtype, device, self.sends_moment)
        if old is not None and (old.layout.shapes, old.dtype) == (layout.shapes, dtype):
            self.outbox.copy_from(old.last)
            return
        if self.progress.unread:
            assert self._letter is not None
            self.peer.receive(Exchange(self.round - 1), self._letter)
        self.progress.unread, self.progress.moment_round = False, None

    def spare(self, with_moment: bool) -> Message:
        assert self.outbox is not None
        return self.outbox.spare(with_moment)

    def send(self, exchange: Exchange, message: Message) -> None:
        assert self.outbox is not None
        self.outbox.keep(message)
        if message.moment is not None:
            self.progress.moment_round = exchange.round
        size = sum(vector.nbytes for vector in message if vector is not None)
        self.progress.bytes_sent += size * len(self.targets(exchange.round))
        self._post(exchange)

    def targets(self, round: int) -> dict[int, float]:
        everyone = self.graph.targets(self.peer.rank, round)
        return {j: weight for j, weight in everyone.items() if j not in self.peer.lost}

    def _post(self, exchange: Exchange) -> None:
        assert self.outbox is not None
        message, fresh = self.outbox.last, self.progress.moment_round == exchange.round
        if not fresh and not self.holds_moment:
            message = Message(message.main)
        self._letter = Envelope(message, fresh, self.progress.mass, finiteness(message))
        self.peer.send(exchange, self._letter)

    def receive(self, exchange: Exchange, weigh: Weigh) -> tuple[Inbox, PeerError | None]:
        assert self.outbox is not None
        assert self._letter is not None
        letters, error = self.peer.receive(exchange, self._letter)
        for sender, letter in letters.items():
            if letter.message.main.shape != self.outbox.last.main.shape:
                raise PeerError(f"client {sender} has other parameters than this one", sender)
        weights = weigh(exchange.round, letters)
        device = self.outbox.device
        messages = [letters[sender].message.to(device) for sender in weights]
        return Inbox(self._letter.message.to(device), messages, list(weights.values())), error


def _digest(params: Sequence[Tensor]) -> str:
    digest = hashlib.sha256()
    for param in params:
        # float64 holds every dtype's values, so clients may differ in precision.
        digest.update(param.detach().to("cpu", torch.float64).numpy().tobytes())
    return digest.hexdigest()
