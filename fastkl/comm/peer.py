"""What an optimizer needs of a network, and what happens when a neighbour fails."""

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from fastkl import checks
from fastkl.checks import abridged
from fastkl.comm.envelope import Envelope, Exchange
from fastkl.comm.errors import DivergenceError, PeerError
from fastkl.comm.reduction import Reduction
from fastkl.nn.consensus import Model
from fastkl.topology.graph import Graph

Batch = TypeVar("Batch")
RunConfig = Mapping[str, Any]
Counts = tuple[int, ...] | None
OnFailure = Literal["raise", "continue"]
Received = tuple[dict[int, Envelope], dict[int, PeerError]]
"""The envelopes that came, and the errors of the neighbours that failed, both by rank."""

FIRST_STEP = "the first step's checks"


class Peer(ABC):
    """One client's end of a network. Get one from `fastkl.simulate`, `connect` or `join`.

    A training script passes it to an optimizer, and uses `batches`, `batches_until`, `average`,
    `average_buffers` and `close`. The other methods are for the optimizer to call.

    Args:
        graph: The network.
        rank: This client's number in it.
        counts: Every client's number of samples, if they were given.
        on_failure: "raise" or "continue", when a neighbour fails.

    Attributes:
        graph: The network.
        rank: This client's number in it.
        sample_counts: Every client's number of samples, or None if they were not given.
        on_failure: "raise" or "continue", when a neighbour fails.
        lost: The neighbours that were dropped under `on_failure="continue"`.
        lost_edges: Every dropped edge that this client has heard of.
        user: Identifies the optimizer that this peer serves, which is the last one built on it.
    """

    def __init__(self, graph: Graph, rank: int, counts: Counts, on_failure: OnFailure) -> None:
        self.graph = graph
        self.rank = rank
        self.sample_counts = counts
        self.on_failure = on_failure
        self.lost: set[int] = set()
        self.lost_edges: set[tuple[int, int]] = set()
        self.user: Any = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(client {self.rank} of {self.graph})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a peer, or an optimizer that has one, can't be copied or pickled: "
            "save optimizer.state_dict() instead"
        )

    def batches(self, loader: Iterable[Batch], steps: int | None = None) -> Iterator[Batch]:
        """Gives every client the same number of batches, so that all take the same steps.

        A short loader starts over, and a long one is cut. After each pass, a sampler that has
        `set_epoch` is given the next epoch. Every client must call this.

        Args:
            loader: This client's batches.
            steps: How many to give. The default is the mean length of all clients' loaders,
                rounded up.

        Returns:
            An iterator over exactly `steps` batches.

        Raises:
            TypeError: `steps` is not given, and the loader has no length.
            ValueError: While iterating, if the loader is empty or can be read only once.

        Examples:
            >>> short, long = fastkl.simulate(fastkl.topology.ring(2))
            >>> streams = short.batches(range(2)), long.batches(range(6))
            >>> [list(stream) for stream in streams]
            [[0, 1, 0, 1], [0, 1, 2, 3]]
        """
        if steps is not None:
            steps = checks.integer("steps", steps, 0)
            return _repeat(loader, lambda: steps, self.rank)
        if not isinstance(loader, Sized):
            raise TypeError("this loader has no length, so give batches() a number of steps")
        mean = self._mean_length(len(loader))
        return _repeat(loader, lambda: math.ceil(mean()), self.rank)

    def batches_until(self, loader: Iterable[Batch], steps: int) -> Iterator[Batch]:
        """Gives batches until this peer's optimizer has taken a number of steps.

        Steps before a checkpoint count, and so do those that a returning site has missed.

        Args:
            loader: This client's batches. It starts over as often as is needed.
            steps: The value of `optimizer.steps` at which to stop.

        Returns:
            An iterator over the batches.

        Raises:
            RuntimeError: The peer has no optimizer yet.
            ValueError: While iterating, if the loader is empty or can be read only once.

        Examples:
            >>> (peer,) = fastkl.simulate(fastkl.topology.ring(1))
            >>> optimizer = fastkl.RelayAdam([torch.zeros(2, requires_grad=True)], peer=peer)
            >>> for batch in peer.batches_until("ab", 3):
            ...     optimizer.step()
            >>> batch, optimizer.steps
            ('a', 3)
        """
        steps = checks.integer("steps", steps, 0)
        if self.user is None:
            raise RuntimeError("batches_until() counts an optimizer's steps: build that first")

        def from_this_step() -> Iterator[Batch]:
            if self.user.steps and isinstance(loader, Sized):
                _set_epoch(loader, lambda _: self.user.steps // max(len(loader), 1))
            yield from _cycle(loader, lambda: self.user.steps >= steps, self.rank)

        return from_this_step()

    def receive(
        self, exchange: Exchange, own: Envelope
    ) -> tuple[dict[int, Envelope], PeerError | None]:
        """Waits for the neighbours' envelopes of an exchange.

        A failure is returned rather than raised, so that the optimizer can finish its step first.

        Args:
            exchange: An exchange for which `send` has been called.
            own: The envelope that this client sent in it.

        Returns:
            The usable envelopes by sender, and the error to raise, if there is one. Their vectors
                stay valid until this peer next communicates.
        """
        senders = [j for j in self.graph.sources(self.rank, exchange.round) if j not in self.lost]
        envelopes, failures = self._receive(exchange, senders)
        for sender in [j for j, envelope in envelopes.items() if not envelope.finite()]:
            del envelopes[sender]
            reason = f"client {sender} sent a message that is not finite in round {exchange.round}"
            failures[sender] = DivergenceError(reason, sender)
        if not own.finite():
            reason = f"client {self.rank} has weights that are not finite in round {exchange.round}"
            error: PeerError = DivergenceError(reason, self.rank)
            if self.on_failure == "raise":
                return envelopes, error
            failures = {j: error for j in self.graph.neighbours(self.rank) if j not in self.lost}
            envelopes = {}
        for neighbour, error in failures.items():
            if self.on_failure == "raise":
                return envelopes, error
            self._drop(neighbour, error)
        return envelopes, None

    def _drop(self, neighbour: int, reason: PeerError) -> None:
        self.lost.add(neighbour)
        warnings.warn(f"client {self.rank} goes on without {neighbour}: {reason}", stacklevel=2)
        self._record_lost_edge((min(self.rank, neighbour), max(self.rank, neighbour)))

    def _record_lost_edge(self, edge: tuple[int, int]) -> None:
        """Warns when more than one part of the graph may still be training."""
        self.lost_edges.add(edge)
        parts = self.graph.parts(without=self.lost_edges)
        own = next(part for part in parts if self.rank in part)
        if len(own) == 1 or sum(len(part) > 1 for part in parts) > 1:
            warnings.warn(
                f"the network has split: clients {abridged(own)} go on apart from the rest",
                stacklevel=2,
            )

    # What only some peers have a use for.

    def close(self) -> None:  # noqa: B027
        """Delivers what is left to send, and disconnects. Leaving the process does the same.

        If a channel has failed and no call has raised its error yet, this warns of it.
        """

    def sync_initial_weights(self, params: Sequence[Tensor]) -> None:  # noqa: B027
        """Copies client 0's weights, if `connect` was asked to. A new optimizer calls it.

        Args:
            params: The optimizer's parameters, which may be overwritten.

        Raises:
            PeerError: A client failed.
            ValueError: The clients' parameters differ in shape.
        """

    def when_sent(self, exchange: Exchange, proceed: Callable[[], None]) -> None:
        """Runs the rest of a step once an exchange can be received.

        In a simulation that is when all clients have sent, which may be in another client's step.

        Args:
            exchange: An exchange for which `send` has been called.
            proceed: The rest of the step.
        """
        proceed()

    def relay_early(  # noqa: B027
        self, reduction: Reduction, finished_from: int, before_adding: Callable[[], object]
    ) -> None:
        """Does what it can of `relay` during a backward pass, without waiting.

        Args:
            reduction: This client's part in the round, which `relay` is given later.
            finished_from: The place in the sum from which on the gradients are finished.
            before_adding: Is called before each chunk is added.
        """

    # What differs between peers.

    @abstractmethod
    def ask(
        self, topic: str, read: Callable[["Peer"], Any], ranks: Iterable[int] | None = None
    ) -> dict[int, Any]:
        """Reads a value at the clients. Every client must call it at the same point.

        Args:
            topic: Names that point.
            read: Takes a peer that is in this process, and returns a JSON value.
            ranks: The clients whose values this one needs. The default is all.

        Returns:
            Their values by rank, apart from those of clients that can't be reached.
        """

    @abstractmethod
    def restart(self) -> None:
        """Forgets what this client has sent, because it has a new optimizer or a checkpoint."""

    @abstractmethod
    def check_consistent(self, step: int, run_config: RunConfig, device: torch.device) -> None:
        """Checks that all clients train the same thing. Every client must call it.

        Args:
            step: The number of steps that this client has taken.
            run_config: The settings that all must share, as JSON values.
            device: Where this client's messages are.

        Raises:
            ValueError: Another client has other settings, or is at another step.
        """

    @abstractmethod
    def require_ready(self) -> None:
        """Checks that this client may take a step now.

        Raises:
            PeerError: The network has failed, or a simulated client is ahead of the others.
            RuntimeError: The peer is closed.
        """

    @abstractmethod
    def send(self, exchange: Exchange, envelope: Envelope) -> None:
        """Starts sending an envelope to this round's neighbours.

        Args:
            exchange: The exchange that it belongs to.
            envelope: Its vectors must stay untouched until the next exchange has been received.
        """

    @abstractmethod
    def _receive(self, exchange: Exchange, senders: Sequence[int]) -> Received:
        """The envelopes that came, and why the others did not."""

    @abstractmethod
    def relay(self, reduction: Reduction) -> None:
        """Sums along the graph's spanning tree, and has every client step on the total.

        In a simulation that happens once all clients have called it.

        Args:
            reduction: This client's part in the round.

        Raises:
            PeerError: A client has failed or is out of step, or the total is not finite.
            ValueError: The clients differ in what they train, or in a hyperparameter.
        """

    @abstractmethod
    def average(self, model: Model) -> Model:
        """Averages all clients' models without disturbing training. Every client must call it.

        If clients have been lost, the mean is over those that are still connected to this one.

        Args:
            model: This client's model.

        Returns:
            A new model with the mean of the parameters and buffers. What `fastkl.average` takes
                from the first model, such as integer buffers, is here this client's own.

        Raises:
            PeerError: A client failed.
            ValueError: The clients' models differ in shape, or are still lazy.
            TypeError: This is a simulation, where `fastkl.average` does the job.
        """

    @abstractmethod
    def average_buffers(self, model: nn.Module) -> None:
        """Averages buffers, such as BatchNorm's statistics, in place. Every client must call it.

        Args:
            model: This client's model. Only its floating-point and complex buffers change.

        Raises:
            PeerError: A client failed.
            ValueError: The clients' buffers differ in shape.
            TypeError: This is a simulation, where `fastkl.average_buffers` does the job.
        """

    @abstractmethod
    def _mean_length(self, length: int) -> Callable[[], float]: ...


def require_same_config(
    rank: int | str, run_config: RunConfig, other_rank: int | str, other: RunConfig
) -> None:
    """Raises ValueError on the first setting that differs. A party is a rank or a description."""
    for name in (*run_config, *other):
        mine, theirs = run_config.get(name), other.get(name)
        if mine == theirs:
            continue
        pair = f"{'clients ' * isinstance(rank, int)}{rank} and {other_rank}"
        if name == "initial weights":
            raise different_starts(pair)
        if name == "model" and mine is not None and theirs is not None:
            raise ValueError(f"{pair} have different models: {_first_difference(mine, theirs)}")
        raise ValueError(f"{pair} disagree on the {name}: {mine} against {theirs}")


def different_starts(pair: str) -> ValueError:
    return ValueError(
        f"{pair} start from different weights. Seed them alike or copy one model; "
        'connect(..., initial_weights="rank0") copies for you, and so does join'
    )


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
    yield from itertools.islice(_cycle(loader, lambda: False, rank), steps())


def _set_epoch(loader: Any, following: Callable[[int], int]) -> None:
    """Without it, a DistributedSampler gives the same order in every pass."""
    holders = loader, getattr(loader, "batch_sampler", None)
    for sampler in (getattr(holder, "sampler", None) for holder in holders):
        if sampler is not None and hasattr(sampler, "set_epoch") and hasattr(sampler, "epoch"):
            return sampler.set_epoch(following(sampler.epoch))


def _cycle(loader: Iterable[Batch], done: Callable[[], bool], rank: int) -> Iterator[Batch]:
    while not done():
        empty = True
        for batch in loader:
            if empty:  # This pass's order is drawn by now, and the pass may never reach its end.
                _set_epoch(loader, lambda last: last + 1)
            empty = False
            yield batch
            if done():
                return
        if empty:
            raise ValueError(f"client {rank}'s loader is empty, or can be read only once")
