"""Norms and noisy sums in C++ and CUDA. CUDA's are queued on torch's current stream."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fastkl import _C
from fastkl.ops.aggregate.noise import Noise
from fastkl.ops.memory import has_storage_for
from fastkl.ops.uploads import upload


def unavailable_reason(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    with torch.cuda.device(device):
        reason = _C.cuda_unavailable_reason(torch.cuda.current_device())
    return reason and f"can't run: {reason}"


def norms(vectors: Sequence[Tensor]) -> Tensor:
    first = vectors[0]
    parts = first.new_zeros(len(vectors), _C.NORM_PARTS, dtype=torch.float64)
    table = _table(vectors, first)
    with _place(first.device) as place:
        _C.sum_squares(_rows(table, first), parts.data_ptr(), place)
    return parts.sum(1).sqrt_()


def weighted_sum(
    total: Tensor, accumulate: bool, vectors: Sequence[Tensor], scales: Tensor, noise: Noise
) -> None:
    _require_fit(total, total)
    table = _table(vectors, total)
    scales = scales.to(total.device, torch.float64).reshape(len(vectors)).contiguous()
    deviations = upload(np.array(noise.deviations, dtype=np.float64), total.device)
    with _place(total.device) as place:
        _C.weighted_sum(
            _rows(table, total),
            scales.data_ptr(),
            total.data_ptr(),
            accumulate,
            noise.key,
            noise.first_stream,
            deviations.data_ptr(),
            len(deviations),
            noise.hardened,
            place,
        )


def _table(vectors: Sequence[Tensor], like: Tensor) -> Tensor:
    if isinstance(vectors, Tensor) and vectors.is_contiguous() and has_storage_for(vectors):
        # A matrix's rows are all alike, and short ones take longer to check than to add.
        _require_fit(vectors[0], like)
        addresses = vectors.data_ptr() + like.nbytes * np.arange(len(vectors), dtype=np.int64)
    else:
        for vector in vectors:
            _require_fit(vector, like)
        addresses = np.array([vector.data_ptr() for vector in vectors], dtype=np.int64)
    return upload(addresses, like.device)


def _require_fit(vector: Tensor, like: Tensor) -> None:
    """The kernels take raw addresses, so a vector that doesn't fit must never reach them."""
    if (
        vector.dtype not in (torch.float32, torch.float64)
        or (vector.dtype, vector.shape, vector.device) != (like.dtype, like.shape, like.device)
        or not vector.is_contiguous()
        or vector.data_ptr() % vector.itemsize
        or not has_storage_for(vector)
    ):
        raise ValueError("the kernels need dense vectors of one dtype, length and device")


def _rows(table: Tensor, like: Tensor) -> tuple[int, int, int, bool]:
    return table.data_ptr(), len(table), like.numel(), like.dtype == torch.float64


@contextlib.contextmanager
def _place(device: torch.device) -> Iterator[tuple[int, int]]:
    if device.type == "cpu":
        yield -1, torch.get_num_threads()
    else:
        with torch.cuda.device(device):
            yield device.index, torch.cuda.current_stream(device).cuda_stream
