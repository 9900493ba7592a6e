"""A client in a process of its own."""

import atexit
import contextlib
import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastkl import checks
from fastkl.comm import collectives
from fastkl.comm.link import Kind, Link, encode
from fastkl.comm.peer import (
    Counts,
    Exchange,
    Letter,
    Peer,
    PeerError,
    Terms,
    checked_graph,
    require_same_terms,
)
from fastkl.comm.rendezvous import Rendezvous
from fastkl.comm.wire import Wire
from fastkl.consensus import Model, named_tensors
from fastkl.graph import Graph

_MOST_TIMEOUTS = 3
"""A neighbour that says it is waiting for another is given this many timeouts in all."""


def connect(
    graph: Graph,
    samples: int | None = None,
    *,
    timeout: float = 300,
    on_failure: str = "raise",
    initial_weights: str = "check",
) -> "DistributedPeer":
    """This process's peer. Every rank must call it, and rank i is client i of `graph`.

    Args:
        samples: this client's number of training samples.
        timeout: the seconds of silence after which a neighbour counts as stalled. It must outlast
            a neighbour's slowest step, evaluation or save.
        on_failure: "raise" or "continue", when a neighbour is dead, stalled or not finite.
        initial_weights: "check" that all are equal, or copy "rank0"'s as the optimizer is built.
    """
    own = {
        "graph": checked_graph(graph).digest,
        "on_failure": checks.choice("on_failure", on_failure, ("raise", "continue")),
        "initial_weights": checks.choice("initial_weights", initial_weights, ("check", "rank0")),
        "use of samples=": samples is not None,
    }
    if samples is not None:
        samples = checks.integer("samples (this client's own count)", samples, 0)
    meeting = Rendezvous(checks.positive("timeout", timeout))
    terms, names, counts = zip(*meeting.gather([own, graph.name, samples]), strict=True)
    for rank, other in enumerate(terms):
        if other["graph"] != own["graph"]:
            raise ValueError(
                f"clients {meeting.rank} and {rank} disagree on the graph: "
                f"{graph.name} against {names[rank]}"
            )
        require_same_terms(meeting.rank, own, rank, other)
    if graph.size != meeting.size:
        raise ValueError(f"{graph} has {graph.size} clients, but {meeting.size} ranks are running")
    checked = None if samples is None else checks.sample_counts(counts, graph.size)
    return DistributedPeer(graph, meeting, checked, on_failure, timeout, initial_weights)


class DistributedPeer(Peer):
    def __init__(
        self,
        graph: Graph,
        meeting: Rendezvous,
        counts: Counts,
        on_failure: str,
        timeout: float,
        initial_weights: str,
    ) -> None:
        super().__init__(graph, meeting.rank, counts, on_failure)
        self.timeout = timeout
        self._copies_weights = initial_weights == "rank0"
        self._started_group = meeting.started_group
        self._epoch = 0
        """Counts restarts, so that a letter from before one is not read after it."""
        self._restarted = True
        self._deferred: tuple[Exchange, Letter] | None = None
        self._targets: list[int] = []
        self._failure: BaseException | None = None
        self._closed = False
        self._may_use_nccl = "nccl" in dist.get_backend()
        self._links: dict[int, Link] = {}
        # Every rank takes its edges in one global order, so none waits in a circle.
        for neighbour in graph.neighbours(self.rank):
            store = dist.PrefixStore(str(sorted((self.rank, neighbour))), meeting.store)
            wire = Wire(store, self.rank < neighbour, timeout)
            self._links[neighbour] = Link(neighbour, wire)
        self._store = meeting.store  # Rank 0's may be the server, which others still need.
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Delivers what is left to send, and disconnects. Leaving the process does the same."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        for link in self._links.values():
            link.say_goodbye()
        deadline = time.monotonic() + self.timeout
        for link in self._links.values():
            link.close(deadline)
        self._links.clear()
        if self._started_group and dist.is_initialized():
            dist.destroy_process_group()

    def average(self, model: Model) -> Model:
        """A new model with the mean of all clients' parameters and buffers. All must call it.

        Training is not disturbed. After a loss, it is the mean over the clients still connected.
        """
        averaged = copy.deepcopy(model)
        averaged.zero_grad()
        self._set_to_mean("average()", named_tensors(averaged).values())
        return averaged

    def average_buffers(self, model: nn.Module) -> None:
        """Sets the model's floating-point buffers, such as BatchNorm's statistics, to the mean."""
        self._set_to_mean("average_buffers()", model.buffers())

    def _set_to_mean(self, topic: str, candidates: Iterable[Tensor]) -> None:
        tensors = [tensor for tensor in candidates if tensor.is_floating_point()]
        with self._failing_together():
            tree = self._tree_for(topic, tensors)
            # The last element counts the clients.
            vector = _flattened([*tensors, torch.ones(1)])
            total = collectives.reduce(self, tree, vector)
        if total is None:
            raise PeerError(f"a client was lost in the middle of {topic}")
        _unflatten(total[:-1] / total[-1], tensors)

    # What an optimizer calls.

    def welcome(self, params: Sequence[Tensor]) -> None:
        if self._copies_weights:
            with self._failing_together():
                tree, own = (
                    self._tree_for("the optimizer's constructor", params),
                    _flattened(params),
                )
                first = collectives.broadcast(self, tree, own, own)
                if first is None:
                    raise PeerError("a client was lost while the initial weights were copied")
            _unflatten(first, params)

    def restart(self) -> None:
        self._restarted, self._deferred = True, None
        for link in self._links.values():
            link.release()

    def agree(self, step: int, terms: Terms, device: torch.device) -> None:
        with self._failing_together():
            own = {"step": step, "loading of a checkpoint": self._restarted, **terms}
            self._require_same(collectives.gather(self, "its first step", own))
            if self._may_use_nccl:
                self._start_nccl(device)
        self._epoch += self._restarted
        self._restarted = False
        if self._deferred is not None:
            self.post(*self._deferred)
            self._deferred = None

    def _start_nccl(self, device: torch.device) -> None:
        """NCCL needs a GPU for every rank. Otherwise messages go through the host."""
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        gpus = list(collectives.gather(self, "its first step", gpu).values())
        if None not in gpus and len(set(gpus)) == len(gpus):
            self._may_use_nccl = False
            for link in self._links.values():
                link.wire.use_nccl(device)
            # No letter may start while a communicator is still being built.
            collectives.gather(self, "its first step", None)

    def require_ready(self) -> None:
        if self._failure is not None:
            message = f"this peer has stopped: {self._failure}"
            raise PeerError(message, getattr(self._failure, "rank", None)) from self._failure
        if self._closed:
            raise RuntimeError("this peer is closed")

    def post(self, exchange: Exchange, letter: Letter) -> None:
        if self._restarted:
            self._deferred = exchange, letter
            return
        targets = self.graph.targets(self.rank, exchange.round)
        self._targets = [j for j in targets if j in self._links]
        for neighbour, link in self._links.items():
            link.release()
            if neighbour in targets and self._failure is None:
                link.send_letter(self._epoch, exchange, letter)

    def when_posted(self, exchange: Exchange, proceed: Callable[[], None]) -> None:
        proceed()

    def collect(
        self, exchange: Exchange, own: Letter
    ) -> tuple[dict[int, Letter], PeerError | None]:
        if isinstance(self._failure, PeerError):
            return {}, self._failure
        with self._failing_together():
            letters, error = super().collect(exchange, own)
        if error is not None:
            self._stop(error)
        return letters, error

    def steps_held(self, held_by: Callable[[int], Iterable[int]]) -> Mapping[int, Iterable[int]]:
        with self._failing_together():
            return collectives.gather(self, "resume()", list(held_by(self.rank)))

    def _mean_length(self, length: int) -> Callable[[], float]:
        with self._failing_together():
            lengths = collectives.gather(self, "batches()", length)
        return lambda: sum(lengths.values()) / len(lengths)

    def _receive(
        self, exchange: Exchange, senders: Sequence[int]
    ) -> tuple[dict[int, Letter], dict[int, PeerError]]:
        letters, failures, start = {}, {}, time.monotonic()
        for neighbour, link in self._links.items():
            try:
                if neighbour in senders:
                    letters[neighbour] = self._letter_from(link, exchange, start)
                # The buffer of the exchange before this one is about to be written again.
                self._flush(link, int(neighbour in self._targets), start)
            except PeerError as error:
                letters.pop(neighbour, None)
                failures[neighbour] = error
        for link in list(self._links.values()):
            while link.losses:
                self._spread_loss(link.losses.popleft())
        return letters, failures

    def _letter_from(self, link: Link, exchange: Exchange, start: float) -> Letter:
        link.release()
        while True:
            self._wait(link, lambda: bool(link.letters or link.parcels), start)
            if link.letters:
                arrival, letter = link.open_letter()
                if arrival.epoch < self._epoch:
                    link.release()
                    continue
                if arrival.exchange == exchange:
                    return letter
            raise PeerError(
                f"client {link.rank} is out of step: it has gone on to something else while client "
                f"{self.rank} still trains. All must take the same number of steps, as "
                "peer.batches(loader) ensures, and call average() together",
                link.rank,
            )

    def _flush(self, link: Link, in_flight: int, start: float) -> None:
        self._wait(link, lambda: link.letters_unsent <= in_flight or link.said_goodbye, start)

    def _wait(self, link: Link, ready: Callable[[], bool], start: float) -> None:
        """Meanwhile the other neighbours hear that this client is alive, so they don't blame it."""
        next_word = start + self.timeout / 4
        while True:
            with link.changed:
                deadline = max(start, link.last_heard) + self.timeout
                deadline = min(deadline, start + _MOST_TIMEOUTS * self.timeout)
                seconds = min(deadline, next_word) - time.monotonic()
                link.changed.wait_for(lambda: ready() or link.ended is not None, seconds)
                if ready():
                    return
                if link.ended is not None:
                    raise link.ended
            if time.monotonic() >= deadline and link.last_heard + self.timeout <= deadline:
                self._give_up(link, f"has been silent for {self.timeout:g} s")
            if time.monotonic() >= start + _MOST_TIMEOUTS * self.timeout:
                self._give_up(link, f"has been held up for {_MOST_TIMEOUTS * self.timeout:g} s")
            if time.monotonic() >= next_word:
                next_word = time.monotonic() + self.timeout / 4
                for other in self._links.values():
                    if other is not link:
                        other.send(Kind.WAITING)

    def _give_up(self, link: Link, how: str) -> None:
        link.close(0)
        raise PeerError(f"client {link.rank} {how}: it is stalled, or timeout is short", link.rank)

    def _announce_loss(self, neighbour: int) -> None:
        self._links.pop(neighbour).close(0)
        self._spread_loss((min(self.rank, neighbour), max(self.rank, neighbour)))

    def _spread_loss(self, edge: tuple[int, int]) -> None:
        if edge not in self.lost_edges:
            self.lost_edges.add(edge)
            for link in self._links.values():
                link.send(Kind.LOSS, encode(edge))
            self._warn_if_split()

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """An error here leaves the conversation half done, so the neighbours are told to stop."""
        self.require_ready()
        try:
            yield
        except BaseException as error:
            self._stop(error)
            raise

    def _stop(self, error: BaseException) -> None:
        self._failure = error
        if not isinstance(error, PeerError):
            error = PeerError(f"client {self.rank} stopped: {error!r}", self.rank)
        for link in self._links.values():
            link.say_goodbye(error)

    # What the collectives call.

    def live_neighbours(self) -> list[int]:
        return list(self._links)

    def send_parcel(self, neighbour: int, parcel: Tensor) -> None:
        if neighbour in self._links:
            self._links[neighbour].release()
            self._links[neighbour].send(Kind.PARCEL, parcel)

    def receive_parcel(self, neighbour: int) -> Tensor | None:
        link = self._links.get(neighbour)
        if link is None:
            return None
        try:
            self._wait(link, lambda: bool(link.parcels), time.monotonic())
        except PeerError as error:
            if self.on_failure == "raise":
                raise
            self._drop(neighbour, error)
            return None
        return link.parcels.popleft()

    def _tree_for(self, topic: str, tensors: Sequence[Tensor]) -> collectives.Tree:
        models = collectives.gather(self, topic, {"model": [list(t.shape) for t in tensors]})
        self._require_same(models)
        # A gather of its own, since the first may have found that a neighbour is gone.
        neighbours = collectives.gather(self, topic, self.live_neighbours())
        return collectives.spanning_tree(self.rank, neighbours)

    def _require_same(self, terms: Mapping[int, Any]) -> None:
        for rank, other in terms.items():
            require_same_terms(self.rank, terms[self.rank], rank, other)


def _flattened(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).to("cpu", torch.float64) for tensor in tensors])


@torch.no_grad()
def _unflatten(vector: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
