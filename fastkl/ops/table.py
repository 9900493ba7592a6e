"""The pointer table through which kernels reach parameters and gradients where torch put them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastkl.ops.work import Pass

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
"""A dtype's code is its position."""

# csrc/step.h (Row) and fastkl_kernels/driver.py read these columns.
PARAM, GRAD, OFFSET, COUNT, GROUP, FROZEN, PARAM_WALK, GRAD_WALK, PARAM_DTYPE, GRAD_DTYPE = range(
    10
)

_NOWHERE = 16
"""Stands in for an empty tensor's address, since 0 means that there is no gradient."""


class Table:
    """One row per parameter.

    A tensor that is not contiguous has a walk: an index into `walks`, which there holds its
    number of dimensions and then each one's size and stride, innermost first.
    """

    def __init__(self, work: Pass) -> None:
        tensors, layout = work.tensors, work.tensors.layout
        walks = [0]
        rows = []
        for index, (param, grad) in enumerate(zip(tensors.params, work.grads, strict=True)):
            pair = param, param if grad is None else grad
            place = layout.offsets[index], layout.counts[index], tensors.groups[index]
            walk_starts = [_append_walk(tensor, walks) for tensor in pair]
            codes = [DTYPES.index(tensor.dtype) for tensor in pair]
            rows.append([0, 0, *place, tensors.frozen[index], *walk_starts, *codes])
        self.rows = np.array(rows, dtype=np.int64).reshape(-1, GRAD_DTYPE + 1)
        self.walks = np.array(walks, dtype=np.int64)
        self._reaches = [
            [_reach(tensor) for tensor in each] for each in (tensors.params, work.grads)
        ]
        self._addresses: list[list[int] | None] = [None, None]

    def refresh(self, work: Pass) -> None:
        """Reads the addresses again. A step's later phases ask only which gradients exist."""
        self._follow(PARAM, work.tensors.params)
        if work.phase.gradient or self._addresses[GRAD] is None:
            self._follow(GRAD, work.grads)

    def _follow(self, column: int, tensors: Sequence[Tensor | None]) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() or _NOWHERE for tensor in tensors]
        if addresses == self._addresses[column]:
            return
        # A storage that is resized moves, so only new addresses need checking.
        for index, (tensor, bytes) in enumerate(zip(tensors, self._reaches[column], strict=True)):
            if tensor is not None and not has_storage_for(tensor, bytes):
                raise ValueError(f"parameter {index} or its gradient has no storage, or too little")
        self.rows[:, column] = self._addresses[column] = addresses


def _append_walk(tensor: Tensor, walks: list[int]) -> int:
    if tensor.is_contiguous():
        return 0
    dimensions: list[list[int]] = []
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride(), strict=True))):
        if dimensions and stride == dimensions[-1][0] * dimensions[-1][1]:
            dimensions[-1][0] *= size
        elif size > 1:
            dimensions.append([size, stride])
    start = len(walks)
    walks += [len(dimensions), *(number for dimension in dimensions for number in dimension)]
    return start


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _reach(tensor: Tensor | None) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor is None or not tensor.numel():
        return 0
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.itemsize


def has_storage_for(tensor: Tensor, bytes: int) -> bool:
    """`untyped_storage().resize_()` can take memory from under a tensor."""
    storage = tensor.untyped_storage()
    return not bytes or 0 < tensor.data_ptr() <= storage.data_ptr() + storage.nbytes() - bytes
