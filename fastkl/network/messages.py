"""A message: JSON values and tensors, cut into chunks and put together again."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastkl.comm.transport.frames import as_bytes
from fastkl.network.errors import ProtocolError
from fastkl.network.frames import CHUNK_BYTES, LARGEST_HEAD, RawFrame, parsed

_TENSOR = "\0tensor"
_MOST_TENSORS, _MOST_DIMENSIONS = 100_000, 64
_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2"),
    )
}

Copies = dict[int, tuple[Tensor, memoryview]]
"""Tensors and their bytes by `id`, so that several messages can share one copy."""


class Outgoing:
    """A message to send, on any number of connections.

    Args:
        value: JSON values and tensors.
        largest: The most bytes that it may have.
        to: The sites that it is relayed to, if any.
        copy: Whether to copy the tensors, so that the caller may change them at once.
        copies: Those that other messages have made already. It is added to.
    """

    def __init__(
        self,
        value: Any,
        largest: int,
        to: list[int] | None = None,
        copy: bool = True,
        copies: Copies | None = None,
    ) -> None:
        tensors: list[Tensor] = []

        def set_aside(tensor: Any) -> dict[str, Any]:
            if not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise TypeError(f"a message holds only JSON values and tensors, not a {kind}")
            dtype = str(tensor.dtype).removeprefix("torch.")
            if dtype not in _DTYPES or tensor.layout != torch.strided:
                raise TypeError(f"a message can't hold a tensor of {dtype} in {tensor.layout}")
            tensors.append(tensor)
            return {_TENSOR: [dtype, tensor.shape]}

        self.text = json.dumps(value, default=set_aside, separators=(",", ":"))
        self.head = f'{{"to":{json.dumps(to)},"value":{self.text}}}'.encode()
        self.tensor_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        self.size = len(self.head) + self.tensor_bytes
        if self.size > largest:
            raise ValueError(f"can't send {_too_large(self.size, largest)}")
        if len(self.head) > LARGEST_HEAD or len(tensors) > _MOST_TENSORS:
            raise ValueError(
                f"a message holds at most {LARGEST_HEAD} bytes of JSON and {_MOST_TENSORS} "
                f"tensors, not {len(self.head)} and {len(tensors)}: use a few large tensors"
            )
        copies = {} if copies is None else copies
        for tensor in tensors:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor, _host_bytes(tensor, copy)
        self._buffers = [copies[id(tensor)][1] for tensor in tensors]

    def chunks(self) -> Iterator[list[memoryview]]:
        """The tensors' bytes. Small tensors share a chunk."""
        parts, room = [], CHUNK_BYTES
        for buffer in self._buffers:
            while len(buffer):
                parts.append(buffer[:room])
                buffer, room = buffer[room:], room - len(parts[-1])
                if not room:
                    yield parts
                    parts, room = [], CHUNK_BYTES
        if parts:
            yield parts


class Incoming:
    """A message whose head has arrived. Its tensors take no memory before `allocate`.

    Attributes:
        to: The sites that it is relayed to, if any.
        size: Its bytes in all.
        missing: The bytes that are still to come.
        value: What it holds, once it is allocated and nothing is missing.
    """

    def __init__(self, head: RawFrame, largest: int) -> None:
        self._head, sizes = bytes(head.body), list[int]()
        found = self._parse(lambda dtype, shape: sizes.append(math.prod(shape) * dtype.itemsize))
        self.to: list[int] | None = found["to"]
        self.missing = sum(sizes)
        self.size = len(self._head) + self.missing
        if self.size > largest:
            raise ProtocolError(_too_large(self.size, largest))
        if len(sizes) > _MOST_TENSORS:
            raise ProtocolError(f"a message of {len(sizes)} tensors")
        if self.to is not None and any(type(site) is not int for site in self.to):
            raise ProtocolError("a message for sites that are not numbers")
        self.value: Any = None
        self._empty: deque[memoryview] = deque()
        self._flags: list[Tensor] = []

    def allocate(self) -> None:
        def empty(dtype: torch.dtype, shape: list[int]) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            if tensor.numel():
                self._empty.append(as_bytes(tensor.view(-1)))
            if dtype == torch.bool:
                self._flags.append(tensor)
            return tensor

        self.value = self._parse(empty)["value"]

    def fill(self, chunk: RawFrame) -> None:
        """Counts a chunk, and copies it into the tensors if they are allocated."""
        rest = chunk.body
        if not 0 < len(rest) <= min(self.missing, CHUNK_BYTES):
            raise ProtocolError("a chunk that does not fit its message")
        self.missing -= len(rest)
        while self._empty and len(rest):
            target = self._empty.popleft()
            count = min(len(target), len(rest))
            target[:count], rest = rest[:count], rest[count:]
            if count < len(target):
                self._empty.appendleft(target[count:])
        if not self.missing:
            for flags in self._flags:  # torch assumes that a bool's byte is 0 or 1.
                flags.view(torch.uint8).clamp_(max=1)

    def _parse(self, make: Callable[[torch.dtype, list[int]], Any]) -> dict[str, Any]:
        def restored(entry: dict[str, Any]) -> Any:
            if _TENSOR not in entry:
                return entry
            match entry[_TENSOR]:
                case [str(dtype), list(shape)] if dtype in _DTYPES and _is_shape(shape):
                    return make(_DTYPES[dtype], shape)
            raise ProtocolError("a tensor without a valid dtype and shape")

        return parsed(self._head, restored, to=list | None, value=object)


def readable(message: Outgoing) -> str:
    """Its JSON, with {"tensor": [dtype, shape]} for each tensor."""
    return message.text.replace(json.dumps(_TENSOR), '"tensor"')


def _is_shape(shape: list[Any]) -> bool:
    if len(shape) > _MOST_DIMENSIONS or any(type(n) is not int or n < 0 for n in shape):
        return False
    # An empty tensor's other sides must not overflow its strides.
    return math.prod(max(n, 1) for n in shape) < 2**58


def _host_bytes(tensor: Tensor, copy: bool) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    plain = tensor.detach().resolve_conj().resolve_neg()
    host = plain.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
    # A tensor with one element counts as contiguous at any stride.
    return as_bytes(host.as_strided([host.numel()], [1]))


def _too_large(size: int, largest: int) -> str:
    return f"a message of {size} bytes, where the network's largest_message is {largest}"
