"""A gossiping client: what it has sent, and what it must receive before going on."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from fastkl.comm import Envelope, Exchange, Peer, PeerError
from fastkl.ops import Inbox, ParamSet
from fastkl.ops.flat import Layout
from fastkl.ops.messages import Message, MessageFormat
from fastkl.optim.engine import manifest
from fastkl.optim.engine.manifest import Manifest, Requests
from fastkl.optim.engine.outbox import Outbox
from fastkl.optim.engine.rounds import ResumeState, Rounds
from fastkl.topology.graph import Graph

logger = logging.getLogger(__name__)

MixingWeights = Callable[[int, Mapping[int, Envelope]], dict[int, float]]
"""From a round and the envelopes that came, to the weight of each."""


class Gossip(Rounds):
    """Sends and receives for one optimizer.

    With `holds_moment`, a message without a moment is read with the last one sent.
    """

    def __init__(
        self, peer: Peer, graph: Graph, every: int, *, sends_moment: bool, holds_moment: bool
    ) -> None:
        self.graph = graph
        self.sends_moment, self.holds_moment = sends_moment, holds_moment
        self._sources = functools.cache(functools.partial(graph.sources, peer.rank))
        self._targets = functools.cache(functools.partial(graph.targets, peer.rank))
        super().__init__(peer, every)

    def _reset(self, state: ResumeState) -> None:
        super()._reset(state)
        self.outbox, self.trainable = state.outbox, state.trainable
        self.requests = None if state.requests is None else self._requests(state.requests)
        self._envelope: Envelope | None = None
        self._manifest = b""
        if state.outbox is not None:
            self._manifest = Manifest(state.outbox.format.layout, state.trainable).encode()
        self._manifest_sent = self._manifest
        self._seen: dict[int, tuple[bytes, Layout | None]] = {}
        """Each neighbour's last manifest, with its layout if that is not this client's."""

    def _requests(self, by_neighbour: Mapping[int, Iterable[int]]) -> Requests:
        return Requests(by_neighbour, self.peer.graph.undirected)

    @property
    def last_round_had_moment(self) -> bool:
        return self.progress.moment_round == self.round - 1

    @property
    def members(self) -> frozenset[int]:
        return frozenset() if self.outbox is None else self.outbox.format.layout.members

    def sources(self, round: int) -> Mapping[int, float]:
        return self._sources(round % self.graph.period)

    def targets(self, round: int) -> Mapping[int, float]:
        everyone, lost = self._targets(round % self.graph.period), self.peer.lost
        return {j: weight for j, weight in everyone.items() if j not in lost} if lost else everyone

    def moment_is_due(self, every: int, warm_up: int) -> bool:
        """The second moment changes fastest at the start, so the first rounds all carry it."""
        first = self.holds_moment and self.progress.moment_round is None
        return first or self.round < warm_up or (self.round + 1) % every == 0

    def begin(self, state: ResumeState) -> None:
        """A checkpoint's unread message is sent again."""
        super().begin(state)
        if state.progress.unread:
            self._send_last(Exchange(self.round - 1), self.last_round_had_moment)

    # Preparing.

    def prepare(
        self, params: ParamSet, dtype: torch.dtype, run_config: Mapping[str, Any]
    ) -> MessageFormat:
        """Fits the outbox to the parameters, and to what the neighbours need of them."""
        self._check_consistent(params, dtype, run_config)
        assert self.requests is not None
        layout = params.layout.only(params.trainable | self.requests.union())
        message_format = MessageFormat(layout, dtype, params.device)
        if self.outbox is None or self.outbox.format != message_format:
            self._replace_outbox(message_format)
        self.trainable, self.prepared = params.trainable, True
        self._manifest = Manifest(layout, params.trainable).encode()
        return message_format

    def _ask_others(self, params: ParamSet) -> None:
        neighbours = self.peer.graph.neighbours(self.peer.rank)
        trained = self._ask(neighbours, lambda other: sorted(ParamSet.trained(other.params)))
        if self.requests is None or self._consistent_on is not None:
            self.requests = self._requests(trained)

    def _replace_outbox(self, new: MessageFormat) -> None:
        old, self._seen = self.outbox, {}
        logger.info(
            "client %d's messages hold %d of its %d parameters",
            *(self.peer.rank, len(new.layout.members), len(new.layout.shapes)),
        )
        if old and (old.format.layout.shapes, old.format.dtype) == (new.layout.shapes, new.dtype):
            self.outbox = old.converted(new)
            return
        # Messages about other parameters are void.
        self.outbox = Outbox(new, self.sends_moment)
        if self.progress.unread:
            assert self._envelope is not None
            self.peer.receive(Exchange(self.round - 1), self._envelope)
        self.progress.unread, self.progress.moment_round = False, None

    # Sending and receiving.

    def send(self, exchange: Exchange, message: Message) -> None:
        assert self.outbox is not None
        self.outbox.keep(message)
        moment = message.moment
        if moment is not None:
            self.progress.moment_round = exchange.round
        elif self.holds_moment and self._manifest_sent != self._manifest:
            # The moment that the neighbours hold may be in another layout.
            moment = self.outbox.last.moment
        size = message.main.nbytes + (0 if moment is None else moment.nbytes)
        self.progress.bytes_sent += size * len(self.targets(exchange.round))
        self._send_last(exchange, moment is not None)

    def _send_last(self, exchange: Exchange, fresh: bool) -> None:
        assert self.outbox is not None
        last = self.outbox.last
        message = last if fresh or self.holds_moment else Message(last.main)
        mass, self._manifest_sent = self.progress.mass, self._manifest
        self._envelope = Envelope(message, fresh, mass, self.outbox.alarm.is_quiet, self._manifest)
        self.peer.send(exchange, self._envelope)

    def receive(
        self, exchange: Exchange, mixing_weights: MixingWeights
    ) -> tuple[Inbox, PeerError | None]:
        outbox, sent = self.outbox, self._envelope
        assert outbox is not None
        assert sent is not None
        envelopes, error = self.peer.receive(exchange, sent)
        own = Message(outbox.last.main) if sent.message.moment is None else outbox.last
        messages = {j: self._in_own_format(j, envelope, own) for j, envelope in envelopes.items()}
        weights = mixing_weights(exchange.round, envelopes)
        received = [messages[sender] for sender in weights]
        return Inbox(own, received, list(weights.values()), outbox.unsent), error

    def _in_own_format(self, sender: int, envelope: Envelope, own: Message) -> Message:
        """The slow path copies. What the sender left out reads as this client's own values."""
        assert self.outbox is not None
        own_format, message = self.outbox.format, envelope.message
        seen = self._seen.get(sender)
        if seen is None or seen[0] != envelope.manifest:
            seen = self._seen[sender] = envelope.manifest, self._learn(sender, envelope.manifest)
        layout = seen[1]
        if not (own_format if layout is None else own_format._replace(layout=layout)).fits(message):
            raise _other_parameters(sender)
        if layout is None:
            return message.to(own_format.device)
        converted = Message(own.main.clone(), None if own.moment is None else own.moment.clone())
        own_format.copy(converted, message, layout)
        return converted

    def _learn(self, sender: int, encoded: bytes) -> Layout | None:
        assert self.outbox is not None
        assert self.requests is not None
        layout = self.outbox.format.layout
        try:
            theirs = manifest.decode(encoded, layout.shapes)
        except ValueError as error:
            raise _other_parameters(sender) from error
        self.requests.learn(sender, theirs)
        self.prepared &= self.trainable | self.requests.union() == layout.members
        return None if theirs.layout == layout else theirs.layout


def _other_parameters(sender: int) -> PeerError:
    return PeerError(f"client {sender} has other parameters than this one", sender)
