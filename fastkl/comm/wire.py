"""Moves tensors over one edge. Each edge has groups of its own, so it fails alone."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A timeout inside gloo closes the connection, so deadlines are kept elsewhere.
_FOREVER = timedelta(days=20)
_AT_ONCE = timedelta(milliseconds=1)
_UNUSED_TAG = 99


class Wire:
    """Tensors go through gloo, by way of the host, unless they are on `nccl_device`.

    One thread may send while another receives; both calls block.
    """

    def __init__(self, store: dist.Store, first: bool, timeout: float) -> None:
        self._store = store
        self._own, self._other = (0, 1) if first else (1, 0)
        self.nccl_device: torch.device | None = None
        self._nccl: dict[str, Any] = {}
        self._aborted = False
        self._gloo: dict[str, Any] = {
            verb: dist.ProcessGroupGloo(prefixed, self._own, 2, timedelta(seconds=timeout))
            for verb, prefixed in self._directions("gloo")
        }

    def use_nccl(self, device: torch.device) -> None:
        """Both ends must call it."""
        self.nccl_device = device
        for verb, prefixed in self._directions("nccl"):
            options = dist.ProcessGroupNCCL.Options()
            self._nccl[verb] = dist.ProcessGroupNCCL(prefixed, self._own, 2, options)
            # The first transfer builds the communicator, which two threads must not do at once.
            self._transfer(verb, [torch.zeros(1, device=device)], 0)

    def _directions(self, library: str) -> Iterator[tuple[str, dist.Store]]:
        """Each has a group. On a shared one, the word that this end is ready to receive would
        queue behind what it is sending, and the two transfers would take turns."""
        for sender in (0, 1):
            verb = "send" if sender == self._own else "recv"
            yield verb, dist.PrefixStore(f"{library} from {sender}", self._store)

    def send(self, tensors: Sequence[Tensor], ready: torch.cuda.Event | None = None) -> None:
        """The first tensor is a header. `ready` marks when the device has written the others."""
        with _side_stream(tensors[-1].device, ready):
            if tensors[-1].device != self.nccl_device:
                tensors = [tensor.cpu() for tensor in tensors]
            self._transfer("send", tensors, 0)

    def receive_header(self, header: Tensor) -> None:
        self._transfer("recv", [header], 0)

    def receive(self, tensors: Sequence[Tensor]) -> None:
        with _side_stream(tensors[0].device, None):
            self._transfer("recv", tensors, 1)

    def _transfer(self, verb: str, tensors: Sequence[Tensor], first_tag: int) -> None:
        works = []
        for tag, tensor in enumerate(tensors, first_tag):
            group = (self._nccl if tensor.is_cuda else self._gloo)[verb]
            works.append(getattr(group, verb)([tensor], self._other, tag))
        for work, tensor in zip(works, tensors, strict=True):
            work.wait() if tensor.is_cuda else work.wait(_FOREVER)

    def sever(self) -> None:
        """Closes the connections, which wakes any thread that is blocked on one with an error."""
        for group in self._gloo.values():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], self._other, _UNUSED_TAG).wait(_AT_ONCE)
        if self._nccl and not self._aborted:
            self._aborted = True
            for group in self._nccl.values():
                group.abort()


def mark(tensor: Tensor) -> torch.cuda.Event | None:
    """An event after all the work queued so far on a CUDA tensor's stream."""
    return torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None


@contextlib.contextmanager
def _side_stream(device: torch.device, ready: torch.cuda.Event | None) -> Iterator[None]:
    """Keeps a transfer off the stream that computes, so that the two overlap."""
    if device.type != "cuda":
        yield
        return
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        if ready is not None:
            stream.wait_event(ready)
        yield
    stream.synchronize()
