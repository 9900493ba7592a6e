"""The two protocols to implement in order to carry fastkl's messages some other way."""

from collections.abc import Sequence
from typing import Protocol

from fastkl import checks


class Channel(Protocol):
    """A two-way connection to one other process, which delivers bytes reliably and in order.

    fastkl calls `send` from one background thread and `receive` from another, at the same time.
    Both may block without limit, because fastkl keeps the deadlines. An exception from either, of
    any type, closes the channel and becomes the cause of a `PeerError` in the training thread.

    The receiver always knows the length of the next buffer, and no buffer is empty. So a channel
    may be a plain stream of bytes, or may carry each buffer as one message.
    """

    def send(self, buffers: Sequence[memoryview]) -> None:
        """Sends the buffers in order.

        Args:
            buffers: Bytes in host memory. They may be overwritten once this returns, so a channel
                that queues them must copy them.
        """

    def receive(self, buffers: Sequence[memoryview]) -> None:
        """Fills each buffer with the next one that the other end sent.

        Args:
            buffers: Writable bytes. Those of one `send` may be asked for in several calls.

        Raises:
            Exception: Of any type, if the connection has ended.
        """

    def close(self) -> None:
        """Ends the connection, without waiting for the other end.

        It is called once, from any thread. It must make a blocked `send` or `receive` raise, at
        this end and at the other.
        """


class Transport(Protocol):
    """One process's means of opening channels to the others.

    Pass one as `transport=` to `fastkl.connect`, and torch.distributed is not used at all.

    Attributes:
        rank: This process's number, from 0 to `size` − 1.
        size: The number of processes.
    """

    rank: int
    size: int

    def open(self, rank: int, timeout: float) -> Channel:
        """Opens the channel to another process, which makes the matching call.

        Every process opens its channels in order of rank, so this may wait for the other end.

        Args:
            rank: The other process.
            timeout: The seconds after which to give up waiting for it, and raise.

        Returns:
            This process's end of the channel.
        """

    def close(self) -> None:
        """Frees whatever the transport holds. It is called once, after the channels are closed."""


def checked_transport(transport: Transport) -> Transport:
    for name in ("rank", "size", "open", "close"):
        if not hasattr(transport, name):
            raise TypeError(
                f"transport must be a fastkl.comm.Transport, but this {type(transport).__name__} "
                f"has no {name}"
            )
    rank = checks.integer("transport.rank", transport.rank, 0)
    if rank >= checks.integer("transport.size", transport.size):
        raise ValueError(f"transport.rank is {rank}, but transport.size is only {transport.size}")
    return transport
