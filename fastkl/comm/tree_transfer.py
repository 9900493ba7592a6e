"""One round's chunks on their way up a spanning tree and back down, between processes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from fastkl.comm.errors import out_of_step
from fastkl.comm.reduction import Digests, Reduction, require_same_digests
from fastkl.comm.transport.frames import Header, Kind
from fastkl.comm.transport.link_set import LinkSet
from fastkl.sums import Sum
from fastkl.tree import SpanningTree


class TreeTransfer(ABC):
    """Each chunk goes on as soon as it is complete, so all hops work at once, in both directions.

    No buffer is written while it is still being sent: a client starts a round only when it has
    all of the last one's total, and its parent can't add a chunk before it has sent its own.
    """

    def __init__(self, rank: int, tree: SpanningTree, reduction: Reduction) -> None:
        self._rank, self._reduction = rank, reduction
        self._parent, self._children = tree.parents[rank], tree.children[rank]
        self._chunks = reduction.format.chunks
        self._added = self._returned = 0
        self._received: dict[int, Sum] = {}
        self._total: Sum | None = None

    @abstractmethod
    def _has_chunk(self, sender: int) -> bool: ...

    @abstractmethod
    def _wait_for_chunk(self, senders: Sequence[int]) -> None:
        """Returns once one of them has sent one."""

    @abstractmethod
    def _next_chunk(self, sender: int, number: int) -> tuple[Digests, Tensor]:
        """The sender's digests, and a whole message's bytes on the host with the chunk in place."""

    @abstractmethod
    def _send(self, targets: Sequence[int], number: int, data: Tensor) -> None:
        """Sends one chunk of a whole message's bytes."""

    def advance(self, finished_from: int, before_adding: Callable[[], object]) -> None:
        """Does what it can without waiting. The last chunk stays, since it needs the step."""
        while self._can_return():
            self._return_next()
        while self._can_add() and self._chunks[self._added].elements.start >= max(finished_from, 1):
            before_adding()
            self._add_next()

    def finish(self) -> Sum:
        while self._returned < len(self._chunks):
            self._wait()
            if self._can_return():
                self._return_next()
            if self._can_add():
                self._add_next()
        assert self._total is not None
        return self._total

    def _can_add(self) -> bool:
        return self._added < len(self._chunks) and all(map(self._has_chunk, self._children))

    def _can_return(self) -> bool:
        return self._parent is not None and self._has_chunk(self._parent)

    def _wait(self) -> None:
        adding = self._added < len(self._chunks)
        # A child whose chunk has come may fall silent, so it must leave the list.
        awaited = [child for child in self._children if adding and not self._has_chunk(child)]
        awaited += [] if self._parent is None else [self._parent]
        if not (self._can_add() or self._can_return()):
            self._wait_for_chunk(awaited)

    def _add_next(self) -> None:
        number = self._added
        received = [self._take(child, number)[1] for child in self._children]
        own = self._reduction.add(self._chunks[number], received)
        self._added += 1
        if self._parent is None:
            self._pass_down(own.data, own)
        else:
            self._send([self._parent], number, own.data)

    def _return_next(self) -> None:
        assert self._parent is not None
        self._pass_down(*self._take(self._parent, self._returned))

    def _pass_down(self, data: Tensor, total: Sum) -> None:
        self._send(self._children, self._returned, data)
        self._total, self._returned = total, self._returned + 1

    def _digests(self, number: int) -> Digests:
        digests = self._reduction.digests
        return digests if number == len(self._chunks) - 1 else digests._replace(step=0)

    def _take(self, sender: int, number: int) -> tuple[Tensor, Sum]:
        """The bytes as they came, and the message in them as the kernels can reach it."""
        theirs, data = self._next_chunk(sender, number)
        require_same_digests(self._rank, self._digests(number), sender, theirs)
        sums, part = self._reduction.format, self._chunks[number].bytes
        if sender not in self._received:
            on_host = sums.read(data)
            self._received[sender] = on_host if sums.device.type == "cpu" else sums.allocate()
        message = self._received[sender]
        if message.data is not data:
            message.data[part] = data[part]
        return data, message


class LinkTransfer(TreeTransfer):
    """Over links, whose threads put each chunk in its place."""

    def __init__(
        self, rank: int, tree: SpanningTree, links: LinkSet, epoch: int, reduction: Reduction
    ) -> None:
        super().__init__(rank, tree, reduction)
        self._links, self._epoch = links, epoch

    def _has_chunk(self, sender: int) -> bool:
        return bool(self._links[sender].chunks)

    def _wait_for_chunk(self, senders: Sequence[int]) -> None:
        awaited = [self._links[sender] for sender in senders]

        def changed() -> bool:
            return any(link.chunks or link.control_messages for link in awaited)

        self._links.wait("sum", awaited, changed, time.monotonic())
        for link in awaited:
            if link.control_messages and not link.chunks:
                raise out_of_step(self._rank, link.member)

    def _next_chunk(self, sender: int, number: int) -> tuple[Digests, Tensor]:
        header, (data,), _ = self._links[sender].chunks.popleft()
        if (header.epoch, *header.exchange) != (self._epoch, self._reduction.round, number):
            raise out_of_step(self._rank, sender)
        return Digests(header.model_digest, header.step_digest), data

    def _send(self, targets: Sequence[int], number: int, data: Tensor) -> None:
        part, digests = self._chunks[number].bytes, self._digests(number)
        header = Header(
            Kind.CHUNK, part.stop - part.start, epoch=self._epoch, round=self._reduction.round,
            part=number, offset=part.start, whole_length=len(data),
            model_digest=digests.model, step_digest=digests.step,
        )  # fmt: skip
        for target in targets:
            self._links[target].send_frame(header, [data[part]])
