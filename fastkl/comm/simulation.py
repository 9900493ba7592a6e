"""A whole network in one process. Letters are handed over, never copied."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastkl import checks
from fastkl.comm.peer import (
    Counts,
    Envelope,
    Exchange,
    Peer,
    PeerError,
    RunConfig,
    checked_graph,
    require_same_config,
)
from fastkl.consensus import Model
from fastkl.graph import Graph

_LOCKSTEP = (
    "Every client needs an optimizer, and all must take the same number of steps: "
    "peer.batches(loader) sees to that"
)


def simulate(
    graph: Graph, samples: Iterable[int] | None = None, *, on_failure: str = "raise"
) -> list["SimulatedPeer"]:
    """One peer per client of `graph`.

    Args:
        samples: each client's number of training samples. Without them the clients count
            equally, and KLAdam, whose precision grows with the samples, is refused.
        on_failure: "raise" or "continue", when a link is cut, or a client dead or not finite.
    """
    size = checked_graph(graph).size
    checks.choice("on_failure", on_failure, ("raise", "continue"))
    counts = None if samples is None else checks.sample_counts(samples, size)
    network = _Network(size)
    return [SimulatedPeer(graph, rank, counts, on_failure, network) for rank in range(size)]


class _Network:
    def __init__(self, size: int) -> None:
        self.size = size
        self.letters: list[dict[Exchange, Envelope]] = [{} for _ in range(size)]
        self.terms: dict[int, dict[int, RunConfig]] = defaultdict(dict)
        self.waiting: dict[Exchange, dict[int, Callable[[], None]]] = defaultdict(dict)
        self.lengths: dict[int, int] = {}
        self.peers: dict[int, Peer] = {}
        self.dead: set[int] = set()
        self.cut: set[tuple[int, int]] = set()
        self.dropped: set[tuple[int, int]] = set()
        self.complete: Exchange | None = None
        """The last exchange that every client was seen to have posted."""

    def release(self, exchange: Exchange) -> None:
        """Lets every client proceed once all have posted. One's error does not stop the rest."""
        if len(self.waiting[exchange]) < self.size - len(self.dead):
            return
        errors = []
        for _, proceed in sorted(self.waiting.pop(exchange).items()):
            try:
                proceed()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]


class SimulatedPeer(Peer):
    def __init__(
        self, graph: Graph, rank: int, counts: Counts, on_failure: str, network: _Network
    ) -> None:
        super().__init__(graph, rank, counts, on_failure)
        self._network = network
        network.peers[rank] = self
        self.lost_edges = network.dropped

    def cut(self, neighbour: int) -> None:
        """Injects a fault: the link to `neighbour` carries nothing more, either way."""
        if neighbour not in self.graph.neighbours(self.rank):
            raise ValueError(f"client {neighbour} is not a neighbour of client {self.rank}")
        self._network.cut |= {(self.rank, neighbour), (neighbour, self.rank)}

    def kill(self) -> None:
        """Injects a fault: this client is gone, and must not step again."""
        self.restart()
        self._network.dead.add(self.rank)
        for exchange in list(self._network.waiting):
            self._network.release(exchange)

    def restart(self) -> None:
        network = self._network
        network.letters[self.rank].clear()
        network.complete = None
        for agreed in network.terms.values():
            agreed.pop(self.rank, None)
        for waiting in network.waiting.values():
            waiting.pop(self.rank, None)

    def average(self, model: Model) -> Model:
        raise TypeError("in a simulation all the models are at hand: use fastkl.average(models)")

    def average_buffers(self, model: nn.Module) -> None:
        raise TypeError("in a simulation, use fastkl.average_buffers(models)")

    def close(self) -> None:
        """A simulation holds nothing open."""

    def sync_initial_weights(self, params: Sequence[Tensor]) -> None:
        """A simulation checks the initial weights, and leaves copying them to the caller."""

    def steps_held(self, held_by: Callable[[int], Iterable[int]]) -> Mapping[int, Iterable[int]]:
        return {rank: held_by(rank) for rank in range(self.graph.size)}

    def check_consistent(self, step: int, terms: RunConfig, device: torch.device) -> None:
        agreed = self._network.terms[step]
        other = next((rank for rank in agreed if rank != self.rank), None)
        if other is not None:
            require_same_config(self.rank, terms, other, agreed[other])
        agreed[self.rank] = terms if other is None else agreed[other]

    def ask_neighbours(self, read: Callable[[Any], Any]) -> dict[int, Any]:
        peers = (self._network.peers.get(j) for j in self.graph.neighbours(self.rank))
        return {peer.rank: read(peer.user) for peer in peers if peer and peer.user is not None}

    def require_ready(self) -> None:
        if self.rank in self._network.dead:
            raise PeerError(f"client {self.rank} was killed, and can't step", self.rank)
        for exchange, waiting in self._network.waiting.items():
            if self.rank in waiting:
                clients = set(range(self.graph.size)) - self._network.dead
                raise self._out_of_step(min(clients - set(waiting)), exchange)

    def send(self, exchange: Exchange, letter: Envelope) -> None:
        letters = self._network.letters[self.rank]
        letters[exchange] = letter
        if len(letters) > 2:
            del letters[min(letters)]

    def when_sent(self, exchange: Exchange, proceed: Callable[[], None]) -> None:
        self._network.waiting[exchange][self.rank] = proceed
        self._network.release(exchange)

    def _receive(
        self, exchange: Exchange, senders: Sequence[int]
    ) -> tuple[dict[int, Envelope], dict[int, PeerError]]:
        network = self._network
        if exchange != network.complete:
            for client, letters in enumerate(network.letters):
                if exchange not in letters and client not in network.dead:
                    raise self._out_of_step(client, exchange)
            network.complete = exchange
        failures = {}
        for sender in senders:
            if sender in network.dead:
                failures[sender] = PeerError(f"client {sender} is dead", sender)
            elif (self.rank, sender) in network.cut:
                failures[sender] = PeerError(f"the link to client {sender} is cut", sender)
        return {j: network.letters[j][exchange] for j in senders if j not in failures}, failures

    def _out_of_step(self, client: int, exchange: Exchange) -> PeerError:
        return PeerError(
            f"client {self.rank} can't step again: client {client} has not taken its step of "
            f"round {exchange.round}. {_LOCKSTEP}",
            client,
        )

    def _disconnect(self, neighbour: int) -> None:
        """A lost neighbour's letters are simply not read."""

    def _mean_length(self, length: int) -> Callable[[], float]:
        network = self._network
        network.lengths[self.rank] = length

        def mean() -> float:
            if len(network.lengths) < network.size:
                raise RuntimeError(
                    "call batches() on every peer before reading any, or give it a number of steps"
                )
            return sum(network.lengths.values()) / network.size

        return mean
