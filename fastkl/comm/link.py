"""One edge's conversation. A thread sends and another receives, so training need not wait."""

import contextlib
import enum
import json
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkl.comm.peer import Envelope, Exchange, PeerError
from fastkl.comm.wire import Wire, mark
from fastkl.flat import zeros
from fastkl.messages import HEADER, Message

_DTYPES = torch.uint8, torch.float32, torch.float64, torch.bfloat16
_LETTERS_HELD = 2
"""One is being mixed while the next arrives. A sender further ahead has to wait."""


class Kind(enum.IntEnum):
    LETTER = 0
    PARCEL = 1  # bytes for a collective
    WAITING = 2  # the sender is alive, and held up by someone else
    LOSS = 3  # an edge has been dropped
    GOODBYE = 4
    MANIFEST = 5  # of the envelopes that follow


class Header(NamedTuple):
    kind: int
    length: int = 0
    dtype: int = 0
    by_nccl: int = 0
    epoch: int = 0
    round: int = 0
    part: int = 0
    has_moment: int = 0
    moment_follows: int = 0
    mass: float = 0.0

    @property
    def exchange(self) -> Exchange:
        return Exchange(self.round, self.part)


class _Arrival(NamedTuple):
    header: Header
    message: Message
    finite: bool
    manifest: bytes


class Link:
    def __init__(self, rank: int, wire: Wire) -> None:
        self.rank = rank
        self.changed = threading.Condition()
        """Guards the public attributes, and is notified when one changes."""
        self.letters: deque[_Arrival] = deque()
        self.parcels: deque[Tensor] = deque()
        self.losses: deque[tuple[int, int]] = deque()
        self.last_heard = time.monotonic()
        self.letters_unsent = 0
        self.ended: PeerError | None = None
        """Why nothing more will come."""
        self.said_goodbye = False

        self.wire = wire
        self._jobs: queue.SimpleQueue[tuple[Kind, list[Tensor], Any]] = queue.SimpleQueue()
        self._closing = False
        self._moment_sent_in: int | None = None
        self._manifest_sent = self._manifest = b""
        self._letters_held = 0
        self._in_use: Tensor | None = None
        self._moment: Tensor | None = None
        self._spare: list[tuple[Tensor, torch.cuda.Event | None]] = []
        self._threads = [
            threading.Thread(target=loop, daemon=True, name=f"fastkl-{rank}")
            for loop in (self._send_all, self._listen)
        ]
        for thread in self._threads:
            thread.start()

    def send_letter(self, epoch: int, exchange: Exchange, letter: Envelope) -> None:
        if letter.manifest != self._manifest_sent:
            self._manifest_sent = letter.manifest
            self.send(Kind.MANIFEST, torch.tensor(list(letter.manifest), dtype=torch.uint8))
        main, moment = letter.message
        follows = moment is not None and (letter.fresh or self._moment_sent_in != epoch)
        if follows:
            self._moment_sent_in = epoch
        by_nccl = main.device == self.wire.nccl_device
        header = Header(
            Kind.LETTER, len(main), _DTYPES.index(main.dtype), by_nccl, epoch, *exchange,
            moment is not None, follows, letter.mass,
        )  # fmt: skip
        with self.changed:
            self.letters_unsent += 1
        self._enqueue(header, [main, moment] if moment is not None and follows else [main])

    def send(self, kind: Kind, payload: Tensor | None = None) -> None:
        """`payload` is bytes on the host."""
        tensors = [payload] if payload is not None and len(payload) else []
        self._enqueue(Header(kind, sum(map(len, tensors))), tensors)

    def _enqueue(self, header: Header, tensors: list[Tensor]) -> None:
        if self.ended is None or header.kind == Kind.GOODBYE:
            encoded = torch.tensor([float(field) for field in header], dtype=torch.float64)
            ready = mark(tensors[0]) if tensors else None
            self._jobs.put((Kind(header.kind), [encoded, *tensors], ready))

    def open_letter(self) -> tuple[Header, Envelope]:
        """Takes the oldest letter. Its buffers are the caller's, who must `release` them."""
        arrival = self.letters.popleft()
        self._in_use, moment = arrival.message
        if moment is not None:
            self._recycle(self._moment)
            self._moment = moment
        message = Message(self._in_use, self._moment if arrival.header.has_moment else None)
        return arrival.header, Envelope(
            message, True, arrival.header.mass, lambda: arrival.finite, arrival.manifest
        )

    def release(self) -> None:
        with self.changed:
            if self._in_use is not None:
                self._recycle(self._in_use)
                self._in_use = None
                self._letters_held -= 1
                self.changed.notify_all()

    def _recycle(self, buffer: Tensor | None) -> None:
        if buffer is not None:
            with self.changed:
                self._spare = [*self._spare[-3:], (buffer, mark(buffer))]

    def say_goodbye(self, error: PeerError | None = None) -> None:
        """Follows whatever is still to be sent. The neighbour answers once it has it all."""
        with self.changed:
            self._closing = True
            self.changed.notify_all()
        self.send(Kind.GOODBYE, encode(error and [str(error), error.rank]))

    def close(self, deadline: float) -> None:
        """Waits for the goodbyes until `deadline`, then cuts the connection."""
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self.say_goodbye()
        self.wire.sever()
        for thread in self._threads:
            thread.join(1.0)

    def _listen(self) -> None:
        try:
            self._receive_all()
        except RuntimeError as error:
            failure = PeerError(f"client {self.rank} is dead, or its link is down", self.rank)
            failure.__cause__ = error
            self._end(failure)

    def _end(self, reason: PeerError, goodbye: bool = False) -> None:
        self.send(Kind.GOODBYE, encode(None))
        with self.changed:
            self.ended, self.said_goodbye = reason, goodbye
            self.changed.notify_all()

    def _send_all(self) -> None:
        kind = None
        # The receiver reports a broken link, after whatever has arrived before the break.
        with contextlib.suppress(RuntimeError):
            while kind != Kind.GOODBYE:
                kind, tensors, ready = self._jobs.get()
                self.wire.send(tensors, ready)
                with self.changed:
                    self.letters_unsent -= kind == Kind.LETTER
                    self.changed.notify_all()

    def _receive_all(self) -> None:
        encoded = torch.empty(len(Header._fields), dtype=torch.float64)
        while True:
            self.wire.receive_header(encoded)
            *integers, mass = encoded.tolist()
            header = Header._make([*map(int, integers), mass])
            if header.kind == Kind.LETTER:
                self._receive_letter(header)
                continue
            payload = torch.empty(header.length, dtype=torch.uint8)
            if header.length:
                self.wire.receive([payload])
            if header.kind == Kind.GOODBYE:
                return self._hear_goodbye(decode(payload))
            with self.changed:
                if header.kind == Kind.PARCEL:
                    self.parcels.append(payload)
                elif header.kind == Kind.MANIFEST:
                    self._manifest = payload.numpy().tobytes()
                elif header.kind == Kind.LOSS:
                    self.losses.append(tuple(decode(payload)))
                self.last_heard = time.monotonic()
                self.changed.notify_all()

    def _hear_goodbye(self, error: Sequence[Any] | None) -> None:
        if error is not None:
            return self._end(PeerError(*error))
        reason = (
            f"client {self.rank} has left. If it has fewer batches than this one, "
            "loop over peer.batches(loader), which gives all the same number"
        )
        self._end(PeerError(reason, self.rank), goodbye=True)

    def _receive_letter(self, header: Header) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self._letters_held < _LETTERS_HELD or self._closing)
            self._letters_held += 1
            lengths = [header.length, header.length - HEADER][: 1 + header.moment_follows]
            buffers = [self._buffer(length, header) for length in lengths]
        for _, ready in buffers:
            if ready is not None:
                ready.synchronize()
        message = Message(*(buffer for buffer, _ in buffers))
        self.wire.receive([buffer for buffer, _ in buffers])
        arrival = _Arrival(header, message, not message.not_finite.item(), self._manifest)
        with self.changed:
            self.letters.append(arrival)
            self.last_heard = time.monotonic()
            self.changed.notify_all()

    def _buffer(self, length: int, header: Header) -> tuple[Tensor, torch.cuda.Event | None]:
        dtype = _DTYPES[header.dtype]
        device = (header.by_nccl and self.wire.nccl_device) or torch.device("cpu")
        for index, (buffer, _) in enumerate(self._spare):
            if (len(buffer), buffer.dtype, buffer.device) == (length, dtype, device):
                return self._spare.pop(index)
        buffer = zeros(length, dtype, device)
        return buffer, mark(buffer)


def encode(value: Any, convert: Callable[[Any], Any] | None = None) -> Tensor:
    """JSON, so that nothing received is ever unpickled."""
    text = json.dumps(value, default=convert)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def decode(payload: Tensor, restore: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    return json.loads(payload.numpy().tobytes(), object_hook=restore)
