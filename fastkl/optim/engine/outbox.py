"""A client's own messages. There are two of each, so one is written while the other is read."""

from collections.abc import Callable

import torch

from fastkl.messages import Message, MessageFormat


class Outbox:
    """The last message sent, and the buffers for the next."""

    def __init__(self, message_format: MessageFormat, with_moment: bool) -> None:
        self.format = message_format
        self.last = message_format.allocate(with_moment)
        """The last main vector written, and the last moment, which may be older."""
        self._spare = message_format.allocate(with_moment)
        self.unsent: frozenset[int] = frozenset()
        """Parameters that have joined the format since `last` was written."""

    @property
    def sent(self) -> frozenset[int]:
        """The parameters that `last` has values for."""
        return self.format.layout.members - self.unsent

    def spare(self, with_moment: bool) -> Message:
        return self._spare if with_moment else Message(self._spare.main)

    def keep(self, message: Message) -> None:
        """Makes a spare message, now written, the last."""
        last, self.unsent = self.last, frozenset()
        if message.moment is None:
            self.last = Message(message.main, last.moment)
            self._spare = Message(last.main, self._spare.moment)
        else:
            self.last, self._spare = message, last

    def converted(self, message_format: MessageFormat) -> "Outbox":
        """An outbox whose last message is this one's, in another layout or on another device."""
        new = Outbox(message_format, self.last.moment is not None)
        message_format.copy(new.last, self.last, self.format.layout)
        new.unsent = message_format.layout.members - self.sent
        return new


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
