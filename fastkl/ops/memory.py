"""How much memory a tensor spans, and whether its storage has that much."""

from torch import Tensor


def byte_extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if not tensor.numel():
        return 0
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.itemsize


def has_storage_for(tensor: Tensor) -> bool:
    """`untyped_storage().resize_()` can take memory from under a tensor."""
    extent = byte_extent(tensor)
    start = int(tensor.storage_offset()) * tensor.itemsize
    return not extent or start + extent <= tensor.untyped_storage().nbytes()
