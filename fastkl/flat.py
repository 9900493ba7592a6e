"""Where each parameter lives in a flat buffer, and how a message is laid out.

A flat buffer holds every tensor in row-major order, whatever its strides, so clients whose
parameters have different memory formats can still exchange messages.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16
"""Every tensor starts at a multiple of this many elements, so vector loads are aligned."""

_CACHE_LINE, _PAGE = 64, 4096
# Buffers that all start alike within a page compete for the same few ways of a cache.
_starts = count(0, 5 * _CACHE_LINE)


class Layout:
    def __init__(self, shapes: Iterable[Sequence[int]]) -> None:
        self.shapes = tuple(tuple(shape) for shape in shapes)
        self.counts = tuple(math.prod(shape) for shape in self.shapes)
        padded = (-(-size // ALIGNMENT) * ALIGNMENT for size in self.counts)
        *offsets, self.size = accumulate(padded, initial=0)
        self.offsets = tuple(offsets)

    def view(self, buffer: Tensor, index: int) -> Tensor:
        """Parameter `index`'s part of a flat buffer, in the parameter's shape."""
        return buffer.narrow(0, self.offsets[index], self.counts[index]).view(self.shapes[index])


def state_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """The dtype of state and arithmetic: float32, or float64 if any parameter is."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def zeros(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat buffer. On a CPU its memory is NumPy's, which torch can't resize under a kernel."""
    with torch.inference_mode(False):
        if device.type != "cpu" or not length:
            return torch.zeros(length, dtype=dtype, device=device)
        size = length * dtype.itemsize
        memory = np.zeros(size + _PAGE, np.uint8)
        start = (next(_starts) - memory.ctypes.data) % _PAGE
        return torch.from_numpy(memory[start : start + size]).view(dtype)
