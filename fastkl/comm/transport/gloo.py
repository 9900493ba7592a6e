"""The default transport: torch.distributed, with gloo groups for each pair of processes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fastkl.comm.transport.rendezvous import Rendezvous

# A timeout inside gloo closes the connection, so deadlines are kept elsewhere.
_FOREVER = timedelta(days=20)
_AT_ONCE = timedelta(milliseconds=1)
_TAG, _UNUSED_TAG = 0, 1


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

    def send(self, buffers: Sequence[memoryview]) -> None:
        self._transfer(self._outgoing.send, buffers)

    def receive(self, buffers: Sequence[memoryview]) -> None:
        self._transfer(self._incoming.recv, buffers)

    def _transfer(self, start: Callable[..., Any], buffers: Sequence[memoryview]) -> None:
        tensors = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers]
        for work in [start([tensor], self._other, _TAG) for tensor in tensors]:
            work.wait(_FOREVER)

    def close(self) -> None:
        """Lets a receive time out, which makes gloo close the connection and wake its threads."""
        for group in (self._outgoing, self._incoming):
            with contextlib.suppress(RuntimeError):
                unused = torch.empty(1, device="cpu")
                group.recv([unused], self._other, _UNUSED_TAG).wait(_AT_ONCE)
