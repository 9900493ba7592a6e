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
from fastkl.comm.link import Kind, Link, decode, encode
from fastkl.comm.neighbourhood import Neighbourhood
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
from fastkl.comm.rendezvous import Rendezvous
from fastkl.comm.wire import Wire
from fastkl.consensus import Model, named_tensors
from fastkl.graph import Graph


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
        require_same_config(meeting.rank, own, rank, other)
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
        self._copies_weights = initial_weights == "rank0"
        self._started_group = meeting.started_group
        self._epoch = 0
        """Counts restarts, so that a letter from before one is not read after it."""
        self._restarted = True
        self._deferred: tuple[Exchange, Envelope] | None = None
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
        self._around = Neighbourhood(self.rank, self._links, timeout, self._lose)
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
        self._around.close()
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
        self._set_to_mean("average_buffers()", model.buffers())

    def _set_to_mean(self, topic: str, candidates: Iterable[Tensor]) -> None:
        tensors = [tensor for tensor in candidates if tensor.is_floating_point()]
        with self._failing_together():
            tree = self._tree_for(topic, tensors)
            # The last element counts the clients.
            vector = _flattened([*tensors, torch.ones(1)])
            total = collectives.reduce(self._around, tree, vector)
        if total is None:
            raise PeerError(f"a client was lost in the middle of {topic}")
        _unflatten(total[:-1] / total[-1], tensors)

    # What an optimizer calls.

    def sync_initial_weights(self, params: Sequence[Tensor]) -> None:
        if self._copies_weights:
            with self._failing_together():
                tree, own = (
                    self._tree_for("the optimizer's constructor", params),
                    _flattened(params),
                )
                first = collectives.broadcast(self._around, tree, own, own)
                if first is None:
                    raise PeerError("a client was lost while the initial weights were copied")
            _unflatten(first, params)

    def restart(self) -> None:
        self._restarted, self._deferred = True, None
        self._around.release_letters()

    def check_consistent(self, step: int, terms: RunConfig, device: torch.device) -> None:
        with self._failing_together():
            own = {"step": step, "loading of a checkpoint": self._restarted, **terms}
            self._require_same(collectives.gather(self._around, "its first step", own))
            if self._may_use_nccl:
                self._start_nccl(device)
        self._epoch += self._restarted
        self._restarted = False
        if self._deferred is not None:
            self.send(*self._deferred)
            self._deferred = None

    def _start_nccl(self, device: torch.device) -> None:
        """NCCL needs a GPU for every rank. Otherwise messages go through the host."""
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        gpus = list(collectives.gather(self._around, "its first step", gpu).values())
        if None not in gpus and len(set(gpus)) == len(gpus):
            self._may_use_nccl = False
            for link in self._links.values():
                link.wire.use_nccl(device)
            # No letter may start while a communicator is still being built.
            collectives.gather(self._around, "its first step", None)

    def ask_neighbours(self, read: Callable[[Any], Any]) -> dict[int, Any]:
        with self._failing_together():
            for neighbour in self._links:
                self._around.send_parcel(neighbour, encode(read(self.user)))
            replies = {j: self._around.receive_parcel(j) for j in list(self._links)}
        return {j: decode(reply) for j, reply in replies.items() if reply is not None}

    def require_ready(self) -> None:
        if self._failure is not None:
            message = f"this peer has stopped: {self._failure}"
            raise PeerError(message, getattr(self._failure, "rank", None)) from self._failure
        if self._closed:
            raise RuntimeError("this peer is closed")

    def send(self, exchange: Exchange, letter: Envelope) -> None:
        if self._restarted:
            self._deferred = exchange, letter
            return
        targets = self.graph.targets(self.rank, exchange.round)
        self._targets = [j for j in targets if j in self._links]
        self._around.release_letters()
        if self._failure is None:
            for neighbour in self._targets:
                self._links[neighbour].send_letter(self._epoch, exchange, letter)

    def when_sent(self, exchange: Exchange, proceed: Callable[[], None]) -> None:
        proceed()

    def receive(
        self, exchange: Exchange, own: Envelope
    ) -> tuple[dict[int, Envelope], PeerError | None]:
        if isinstance(self._failure, PeerError):
            return {}, self._failure
        with self._failing_together():
            letters, error = super().receive(exchange, own)
        if error is not None:
            self._stop(error)
        return letters, error

    def steps_held(self, held_by: Callable[[int], Iterable[int]]) -> Mapping[int, Iterable[int]]:
        with self._failing_together():
            return collectives.gather(self._around, "resume()", list(held_by(self.rank)))

    def _mean_length(self, length: int) -> Callable[[], float]:
        with self._failing_together():
            lengths = collectives.gather(self._around, "batches()", length)
        return lambda: sum(lengths.values()) / len(lengths)

    def _receive(
        self, exchange: Exchange, senders: Sequence[int]
    ) -> tuple[dict[int, Envelope], dict[int, PeerError]]:
        letters, failures, start = {}, {}, time.monotonic()
        for neighbour, link in self._links.items():
            try:
                if neighbour in senders:
                    letters[neighbour] = self._around.letter_from(
                        link, self._epoch, exchange, start
                    )
                # The buffer of the exchange before this one is about to be written again.
                self._around.flush(link, int(neighbour in self._targets), start)
            except PeerError as error:
                letters.pop(neighbour, None)
                failures[neighbour] = error
        for link in list(self._links.values()):
            while link.losses:
                self._learn_of_loss(link.losses.popleft())
        return letters, failures

    def _disconnect(self, neighbour: int) -> None:
        self._links.pop(neighbour).close(0)

    def _learn_of_loss(self, edge: tuple[int, int]) -> None:
        if edge not in self.lost_edges:
            self._around.tell_all(Kind.LOSS, encode(edge))
            super()._learn_of_loss(edge)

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
        self._around.say_goodbye(error)

    def _lose(self, neighbour: int, error: PeerError) -> None:
        if self.on_failure == "raise":
            raise error
        self._drop(neighbour, error)

    def _tree_for(self, topic: str, tensors: Sequence[Tensor]) -> collectives.Tree:
        models = collectives.gather(
            self._around, topic, {"model": [list(t.shape) for t in tensors]}
        )
        self._require_same(models)
        # A gather of its own, since the first may have found that a neighbour is gone.
        neighbours = collectives.gather(self._around, topic, list(self._links))
        return collectives.spanning_tree(self.rank, neighbours)

    def _require_same(self, terms: Mapping[int, Any]) -> None:
        for rank, other in terms.items():
            require_same_config(self.rank, terms[self.rank], rank, other)


def _flattened(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).to("cpu", torch.float64) for tensor in tensors])


@torch.no_grad()
def _unflatten(vector: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
