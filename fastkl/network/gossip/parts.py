"""A message that is too large for the network, such as a model, travels in parts."""

import io
import math
import secrets
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastkl.comm import codec

LARGEST_WHOLE = 2**34
"""In bytes. It bounds what one sender can make another hold."""


def cut(value: Any, largest: int) -> Iterator[Any]:
    """The messages to send for it, which are usually itself alone."""
    text, tensors = codec.encode(value)
    room = largest // 2  # The rest is for the text.
    if sum(tensor.nbytes for tensor in tensors) <= room:
        yield value
        return
    data = bytearray().join(codec.host_bytes(tensors, copy=False))
    pieces = [text, *torch.frombuffer(data, dtype=torch.uint8).split(room)]
    head = {"kind": "part", "of": secrets.token_hex(8), "count": len(pieces)}
    for piece in pieces:
        yield {**head, "piece": piece}


class Joiner:
    """Undoes `cut`. It forgets a message that a broken connection has left incomplete."""

    def __init__(self) -> None:
        self._begun: dict[int | None, tuple[str, str, list[Tensor]]] = {}

    def whole(self, sender: int | None, message: Any) -> Any:
        """The message that this one is or completes, or else None. Raises ValueError."""
        name, text, pieces = self._begun.get(sender, ("", "", []))
        match message:
            case {"kind": "part", "of": str(of), "piece": str(piece)}:
                self._begun[sender] = of, piece, []
            case {"kind": "part", "of": str(of), "count": int(count), "piece": Tensor() as piece}:
                if (count - 2) * piece.nbytes > LARGEST_WHOLE:
                    raise ValueError(f"{count} parts, of a message that may have 16 GiB")
                if of and of == name:
                    pieces.append(piece)
                    if 1 + len(pieces) >= count:
                        del self._begun[sender]
                        return _decoded(text, b"".join(map(codec.as_bytes, pieces)))
            case _:
                return message
        return None


def _decoded(text: str, data: bytes) -> Any:
    stream, sizes = io.BytesIO(data), list[int]()
    codec.decode(text, lambda dtype, shape: sizes.append(math.prod(shape) * dtype.itemsize))
    if sum(sizes) != len(data):
        raise ValueError("parts that do not hold their tensors")

    def read(dtype: torch.dtype, shape: list[int]) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if tensor.numel():
            stream.readinto(codec.as_bytes(tensor))
        # torch assumes that a bool's byte is 0 or 1.
        return tensor.view(torch.uint8) != 0 if dtype == torch.bool else tensor

    return codec.decode(text, read)
