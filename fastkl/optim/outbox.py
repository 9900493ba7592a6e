"""A client's own messages. There are two of each, so one is written while the other is read."""

from collections.abc import Callable

import torch

from fastkl.flat import Layout, zeros
from fastkl.messages import HEADER, Message


class Outbox:
    def __init__(
        self, layout: Layout, dtype: torch.dtype, device: torch.device, with_moment: bool
    ) -> None:
        self.layout, self.dtype, self.device = layout, dtype, device
        self._mains = [zeros(HEADER + layout.size, dtype, device) for _ in range(2)]
        self._moments = [zeros(layout.size, dtype, device) for _ in range(2 * with_moment)]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in (*self._mains, *self._moments))

    @property
    def last(self) -> Message:
        """The last main vector written, and the last moment, which may be older."""
        return Message(self._mains[0], self._moments[0] if self._moments else None)

    def spare(self, with_moment: bool) -> Message:
        return Message(self._mains[1], self._moments[1] if with_moment else None)

    def keep(self, message: Message) -> None:
        """Makes a spare message, now written, the last."""
        self._mains.reverse()
        if message.moment is not None:
            self._moments.reverse()

    def copy_from(self, message: Message) -> None:
        for own, other in zip(self.last, message, strict=True):
            if own is not None and other is not None:
                own.copy_(other)


def finiteness(message: Message) -> Callable[[], bool]:
    """Says whether a message is finite, as far as is known without waiting for the device."""
    flag = message.not_finite
    if not flag.is_cuda:
        finite = not flag.item()
        return lambda: finite
    with torch.cuda.device(flag.device):
        copy, copied = flag.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
    return lambda: not (copied.query() and copy.item())
