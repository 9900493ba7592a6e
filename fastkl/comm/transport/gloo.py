"""The default transport: torch.distributed, with gloo groups for each pair of processes."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastkl.comm.transport.rendezvous import Rendezvous

# A timeout inside gloo closes the connection, so deadlines are kept elsewhere.
_FOREVER = timedelta(days=20)
_AT_ONCE = timedelta(milliseconds=1)
_SLOT_TAG, _DIRECT_TAG, _UNUSED_TAG = range(3)
_SLOTS, _SLOT_BYTES = 64, 1 << 17
_THROUGH_SLOTS = 16 * _SLOT_BYTES


class GlooTransport:
    """A `Transport` between the ranks of torch's default process group."""

    def __init__(self, timeout: float) -> None:
        self.rendezvous = Rendezvous(timeout)
        self.rank, self.size = self.rendezvous.rank, self.rendezvous.size

    def open(self, rank: int, timeout: float) -> GlooChannel:
        store = dist.PrefixStore(str(sorted((self.rank, rank))), self.rendezvous.store)
        return GlooChannel(store, self.rank < rank, timeout)

    def close(self) -> None:
        if self.rendezvous.started_group and dist.is_initialized():
            dist.destroy_process_group()


class GlooChannel:
    """A `Channel` with process groups of its own, so that it fails alone.

    Each direction has a group. On a shared one, gloo's notice that this end is ready to receive
    would queue behind what this end is sending, and the two transfers would take turns.

    Gloo sends nothing before that notice, which would cost a round trip for each header and for
    what follows it. So receives into some slots are always posted, and the start of every buffer
    goes through them. The rest goes straight to its place, and its notice travels meanwhile.
    """

    def __init__(self, store: dist.Store, first: bool, timeout: float) -> None:
        own, self._other = (0, 1) if first else (1, 0)
        groups: list[Any] = [
            dist.ProcessGroupGloo(
                dist.PrefixStore(f"from {sender}", store), own, 2, timedelta(seconds=timeout)
            )
            for sender in (0, 1)
        ]
        self._outgoing, self._incoming = groups[own], groups[self._other]
        slots = torch.empty(_SLOTS, _SLOT_BYTES, dtype=torch.uint8, device="cpu")
        self._posted = deque((slot, self._post(slot, _SLOT_TAG)) for slot in slots)

    def send(self, buffers: Sequence[memoryview]) -> None:
        works = []
        for pieces, rest in map(_split, buffers):
            works += [self._outgoing.send([piece], self._other, _SLOT_TAG) for piece in pieces]
            works += [self._outgoing.send([part], self._other, _DIRECT_TAG) for part in rest]
        for work in works:
            work.wait(_FOREVER)

    def receive(self, buffers: Sequence[memoryview]) -> None:
        split = list(map(_split, buffers))
        direct = [self._post(part, _DIRECT_TAG) for _, rest in split for part in rest]
        for piece in (piece for pieces, _ in split for piece in pieces):
            slot, work = self._posted.popleft()
            _wait(work)
            piece.numpy()[:] = slot.numpy()[: len(piece)]
            self._posted.append((slot, self._post(slot, _SLOT_TAG)))
        for work in direct:
            _wait(work)

    def _post(self, buffer: Tensor, tag: int) -> Any:
        """An error is kept for its turn, so that what came before the break is still read."""
        try:
            return self._incoming.recv([buffer], self._other, tag)
        except RuntimeError as error:
            return error

    def close(self) -> None:
        """Lets a receive time out, which makes gloo close the connection and wake its threads."""
        for group in (self._outgoing, self._incoming):
            with contextlib.suppress(RuntimeError):
                unused = torch.empty(1, device="cpu")
                group.recv([unused], self._other, _UNUSED_TAG).wait(_AT_ONCE)


def _split(buffer: memoryview) -> tuple[Sequence[Tensor], list[Tensor]]:
    """The pieces that go through slots, and the rest if there is any."""
    data = torch.frombuffer(buffer, dtype=torch.uint8)
    rest = [data[_THROUGH_SLOTS:]] if len(data) > _THROUGH_SLOTS else []
    return data[:_THROUGH_SLOTS].split(_SLOT_BYTES), rest


def _wait(work: Any) -> None:
    if isinstance(work, RuntimeError):
        raise work
    work.wait(_FOREVER)
