"""What an optimizer needs of a network, and what happens when a neighbour fails."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from fastkl import checks
from fastkl.checks import abridged
from fastkl.consensus import Model
from fastkl.graph import Graph
from fastkl.messages import Message

Batch = TypeVar("Batch")
RunConfig = Mapping[str, Any]
Counts = tuple[int, ...] | None


class PeerError(RuntimeError):
    """A client is dead, stalled, out of step or not finite. `rank` says which."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class DivergenceError(PeerError):
    """A client's weights or message are not finite. `rank` says which."""


class Exchange(NamedTuple):
    """Names one exchange of messages. A round has one, or two under gradient tracking."""

    round: int
    part: int = 0


class Envelope(NamedTuple):
    message: Message
    fresh: bool
    """False if the message's moment is the one last sent, and need not travel again."""
    mass: float
    """The sender's push-sum weight."""
    finite: Callable[[], bool]
    """On a GPU it may learn of a bad message late, but the kernels skip one by themselves."""
    manifest: bytes = b""
    """Says which parameters the message holds, and in what memory order. It seldom changes."""


class Peer(ABC):
    """One client's end of a network. `fastkl.simulate` and `fastkl.connect` make them."""

    def __init__(self, graph: Graph, rank: int, counts: Counts, on_failure: str) -> None:
        self.graph = graph
        self.rank = rank
        self.sample_counts = counts
        """Every client's number of samples, if they were given."""
        self.on_failure = on_failure
        self.lost: set[int] = set()
        """Neighbours that were dropped under on_failure="continue"."""
        self.lost_edges: set[tuple[int, int]] = set()
        """Every dropped edge that this client has heard of."""
        self.user: object = None
        """Identifies the optimizer that this peer serves: the last one built on it."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(client {self.rank} of {self.graph})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a peer, or an optimizer that has one, can't be copied or pickled: "
            "save optimizer.state_dict() instead"
        )

    def batches(self, loader: Iterable[Batch], steps: int | None = None) -> Iterator[Batch]:
        """Exactly `steps` batches: a short loader starts over, and a long one is cut.

        By default `steps` is the mean length of all clients' loaders, rounded up.
        """
        if steps is not None:
            steps = checks.integer("steps", steps, 0)
            return _repeat(loader, lambda: steps, self.rank)
        if not isinstance(loader, Sized):
            raise TypeError("this loader has no length, so give batches() a number of steps")
        mean = self._mean_length(len(loader))
        return _repeat(loader, lambda: math.ceil(mean()), self.rank)

    def receive(
        self, exchange: Exchange, own: Envelope
    ) -> tuple[dict[int, Envelope], PeerError | None]:
        """The usable letters of an exchange by sender, and the error to raise, if any."""
        senders = [j for j in self.graph.sources(self.rank, exchange.round) if j not in self.lost]
        letters, failures = self._receive(exchange, senders)
        for sender in [j for j, letter in letters.items() if not letter.finite()]:
            del letters[sender]
            reason = f"client {sender} sent a message that is not finite in round {exchange.round}"
            failures[sender] = DivergenceError(reason, sender)
        if not own.finite():
            reason = f"client {self.rank} has weights that are not finite in round {exchange.round}"
            error = DivergenceError(reason, self.rank)
            if self.on_failure == "raise":
                return letters, error
            failures = {j: error for j in self.graph.neighbours(self.rank) if j not in self.lost}
            letters = {}
        for neighbour, error in failures.items():
            if self.on_failure == "raise":
                return letters, error
            self._drop(neighbour, error)
        return letters, None

    def _drop(self, neighbour: int, reason: PeerError) -> None:
        self.lost.add(neighbour)
        warnings.warn(f"client {self.rank} goes on without {neighbour}: {reason}", stacklevel=2)
        self._disconnect(neighbour)
        self._learn_of_loss((min(self.rank, neighbour), max(self.rank, neighbour)))

    def _learn_of_loss(self, edge: tuple[int, int]) -> None:
        """Warns when more than one part of the graph may still be training."""
        self.lost_edges.add(edge)
        parts = self.graph.parts(without=self.lost_edges)
        own = next(part for part in parts if self.rank in part)
        if len(own) == 1 or sum(len(part) > 1 for part in parts) > 1:
            warnings.warn(
                f"the network has split: clients {abridged(own)} go on apart from the rest",
                stacklevel=2,
            )

    @abstractmethod
    def sync_initial_weights(self, params: Sequence[Tensor]) -> None:
        """Called as an optimizer is built. It may overwrite the initial weights."""

    @abstractmethod
    def steps_held(self, held_by: Callable[[int], Iterable[int]]) -> Mapping[int, Iterable[int]]:
        """Every client's checkpoints, given a way to list those of a client in this process."""

    @abstractmethod
    def restart(self) -> None:
        """Forgets what this client has posted: it has a new optimizer or a checkpoint."""

    @abstractmethod
    def check_consistent(self, step: int, terms: RunConfig, device: torch.device) -> None:
        """Raises unless every client is at this step, on these terms."""

    @abstractmethod
    def ask_neighbours(self, read: Callable[[Any], Any]) -> dict[int, Any]:
        """`read(user)` at each neighbour, by rank. The values must be JSON.

        Every client calls it right after `check_consistent`. A neighbour that is lost, or in a
        simulation has no optimizer yet, is left out.
        """

    @abstractmethod
    def require_ready(self) -> None:
        """Raises if this client may not take a step now."""

    @abstractmethod
    def send(self, exchange: Exchange, letter: Envelope) -> None:
        """Starts sending. The buffers stay untouched until the next exchange is collected."""

    @abstractmethod
    def when_sent(self, exchange: Exchange, proceed: Callable[[], None]) -> None:
        """Calls `proceed` once it can collect an exchange, which may be in another's step."""

    @abstractmethod
    def _receive(
        self, exchange: Exchange, senders: Sequence[int]
    ) -> tuple[dict[int, Envelope], dict[int, PeerError]]:
        """The letters that came, and why the others did not."""

    @abstractmethod
    def average(self, model: Model) -> Model:
        """A new model with the mean of all clients' parameters and buffers."""

    @abstractmethod
    def average_buffers(self, model: nn.Module) -> None:
        """Sets the model's floating-point buffers, such as BatchNorm's statistics, to the mean."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _disconnect(self, neighbour: int) -> None: ...

    @abstractmethod
    def _mean_length(self, length: int) -> Callable[[], float]: ...


def require_same_config(
    rank: int | str, terms: RunConfig, other_rank: int | str, other: RunConfig
) -> None:
    """Each party is a client's rank, or a description."""
    for name in (*terms, *other):
        mine, theirs = terms.get(name), other.get(name)
        if mine == theirs:
            continue
        pair = f"{'clients ' * isinstance(rank, int)}{rank} and {other_rank}"
        if name == "initial weights":
            raise ValueError(
                f"{pair} start from different weights. Seed them alike or copy one model; "
                'connect(..., initial_weights="rank0") copies for you'
            )
        if name == "model" and mine is not None and theirs is not None:
            raise ValueError(f"{pair} have different models: {_first_difference(mine, theirs)}")
        raise ValueError(f"{pair} disagree on the {name}: {mine} against {theirs}")


def _first_difference(shapes: Sequence[Sequence[int]], others: Sequence[Sequence[int]]) -> str:
    for index, (shape, other) in enumerate(zip(shapes, others, strict=False)):
        if shape != other:
            return f"parameter {index} has shape {tuple(shape)} against {tuple(other)}"
    return f"{len(shapes)} parameters against {len(others)}"


def checked_graph(graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must come from fastkl.topology, not be a {type(graph).__name__}")
    return graph


def _repeat(loader: Iterable[Batch], steps: Callable[[], int], rank: int) -> Iterator[Batch]:
    remaining = steps()
    while remaining:
        before = remaining
        for batch in loader:
            yield batch
            remaining -= 1
            if not remaining:
                return
        if remaining == before:
            raise ValueError(f"client {rank}'s loader is empty, or can be read only once")
