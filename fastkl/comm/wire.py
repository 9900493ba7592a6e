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
_UNUSED_TAG = 99


class Wire:
    """Host tensors go through gloo. CUDA tensors go through NCCL if `nccl_device` is given, and
    otherwise through the host. One thread may send while another receives; both calls block."""

    def __init__(
        self, store: dist.Store, first: bool, timeout: float, nccl_device: torch.device | None
    ) -> None:
        own, self._other = (0, 1) if first else (1, 0)
        self.nccl_device = nccl_device
        self._gloo: Any = dist.ProcessGroupGloo(store, own, 2, timedelta(seconds=timeout))
        # One group for each direction, or a send would wait behind a receive.
        self._nccl: dict[int, Any] = {}
        if nccl_device is not None:
            for sender in (0, 1):
                group = dist.ProcessGroupNCCL(dist.PrefixStore(f"from {sender}", store), own, 2)
                self._nccl[sender] = group
                # The first transfer builds the communicator, which two threads must not do at once.
                transfer = group.send if sender == own else group.recv
                transfer([torch.zeros(1, device=nccl_device)], self._other, 0).wait()

    def send(self, tensors: Sequence[Tensor], ready: torch.cuda.Event | None = None) -> None:
        """The first tensor is a header. `ready` marks when the device has written the others."""
        with _side_stream(tensors[-1].device, ready):
            if self.nccl_device is None:
                tensors = [tensor.cpu() for tensor in tensors]
            self._transfer("send", self._nccl.get(1 - self._other), tensors, 0)

    def receive_header(self, header: Tensor) -> None:
        self._transfer("recv", None, [header], 0)

    def receive(self, tensors: Sequence[Tensor]) -> None:
        with _side_stream(tensors[0].device, None):
            self._transfer("recv", self._nccl.get(self._other), tensors, 1)

    def _transfer(self, verb: str, nccl: Any, tensors: Sequence[Tensor], first_tag: int) -> None:
        works = [
            getattr(nccl if tensor.is_cuda else self._gloo, verb)([tensor], self._other, tag)
            for tag, tensor in enumerate(tensors, first_tag)
        ]
        for work, tensor in zip(works, tensors, strict=True):
            work.wait() if tensor.is_cuda else work.wait(_FOREVER)

    def sever(self) -> None:
        """Closes the connection, which wakes any thread that is blocked on it with an error."""
        with contextlib.suppress(RuntimeError):
            self._gloo.recv([torch.empty(1)], self._other, _UNUSED_TAG).wait(
                timedelta(milliseconds=1)
            )
        while self._nccl:
            self._nccl.popitem()[1].abort()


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
