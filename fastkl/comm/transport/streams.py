"""Copies from a GPU to the host, off the stream that computes, so that the two overlap."""

import functools

import torch
from torch import Tensor


def written(tensor: Tensor) -> torch.cuda.Event | None:
    """An event after all the work queued so far on a CUDA tensor's current stream."""
    return torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None


def to_host(tensor: Tensor) -> Tensor:
    """Whatever writes the tensor must have finished."""
    if not tensor.is_cuda:
        return tensor.cpu()
    with torch.cuda.stream(_copy_stream(tensor.device)):
        return tensor.cpu()


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # torch hands out each priority's 32 streams in turn, and process groups take theirs from the
    # default priority. A stream from there could be the very one on which NCCL is blocked.
    return torch.cuda.Stream(device, priority=-1)
