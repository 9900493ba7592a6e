"""What travels over a channel: frames, each a header of fixed size and the bytes it announces."""

import enum
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkl.comm.envelope import Exchange

DTYPES = torch.uint8, torch.float32, torch.float64, torch.bfloat16
_FORMAT = struct.Struct("<BqB?qqq??qBdqqII")
HEADER_BYTES = _FORMAT.size


class Kind(enum.IntEnum):
    """What a frame holds."""

    ENVELOPE = 0
    CONTROL = 1  # a control message: part of a collective, or of a server's request or its reply
    HEARTBEAT = 2  # the sender is alive, and is waiting for someone
    LOST_EDGE = 3
    GOODBYE = 4  # the sender's last words, with the error that ended the sender's run, if any
    MANIFEST = 5  # of the envelopes that follow
    CHUNK = 6  # part of a relayed sum
    RECEIPT = 7  # the last frame: the other end's goodbye has come, and so all that it sent


class Header(NamedTuple):
    """The start of a frame. Only envelopes and chunks use the fields after `length`."""

    kind: int
    length: int = 0
    dtype: int = 0
    by_nccl: bool = False
    """Whether the vectors travel through NCCL, so that the header is the whole frame."""
    epoch: int = 0
    """Counts restarts, so that an envelope from before one is not read after it."""
    round: int = 0
    part: int = 0
    has_moment: bool = False
    moment_follows: bool = False
    """False if the moment is the one that the receiver already holds."""
    moment_length: int = 0
    moment_dtype: int = 0
    mass: float = 0.0
    offset: int = 0
    """Where a chunk belongs in its message, which has `whole_length` bytes."""
    whole_length: int = 0
    model_digest: int = 0
    step_digest: int = 0

    @property
    def exchange(self) -> Exchange:
        return Exchange(self.round, self.part)

    @property
    def vectors(self) -> list[tuple[int, torch.dtype]]:
        """The length and dtype of each vector that follows."""
        main, moment = (self.length, self.dtype), (self.moment_length, self.moment_dtype)
        announced = [main, moment] if self.moment_follows else [main]
        return [(length, DTYPES[dtype]) for length, dtype in announced]

    def pack(self) -> memoryview:
        return memoryview(bytearray(_FORMAT.pack(*self)))

    @classmethod
    def unpack(cls, packed: memoryview) -> "Header":
        kind, *rest = _FORMAT.unpack(packed)
        return cls(Kind(kind), *rest)


def as_bytes(vector: Tensor) -> memoryview:
    """The memory of a contiguous vector on the host."""
    return vector.view(torch.uint8).numpy().data


def encode(value: Any, convert: Callable[[Any], Any] | None = None) -> Tensor:
    """JSON, so that nothing received is ever unpickled."""
    text = json.dumps(value, default=convert)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def decode(payload: Tensor, restore: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    return json.loads(payload.numpy().tobytes(), object_hook=restore)
