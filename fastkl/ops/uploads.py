"""Small tables on their way to a device, without making the host wait."""

import numpy as np
import torch
from torch import Tensor

_RESERVE = 1 << 21
"""Bytes of pinned memory held ready for a capture: a table of over 20,000 parameters."""


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, a copy is queued on the stream."""
    host = torch.from_numpy(array.copy())
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


class Captures:
    """What CUDA graphs read at every replay. Nothing says when one is gone, so it is never freed.

    Memory can't be pinned during a capture, so each step before one sets some aside.
    """

    def __init__(self) -> None:
        self.kept: list[object] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def replenish(self) -> None:
        if len(self._free) < _RESERVE:
            self._free = torch.empty(2 * _RESERVE, dtype=torch.uint8, device="cpu").pin_memory()

    def pinned(self, array: np.ndarray) -> Tensor:
        if array.nbytes > len(self._free):
            raise RuntimeError("one CUDA graph can't capture so many steps or parameters")
        source = torch.from_numpy(array.flatten())
        host = self._free[: array.nbytes].view(source.dtype).copy_(source)
        self._free = self._free[-(-array.nbytes // 16) * 16 :]
        self.kept.append(host)
        return host


CAPTURES = Captures()
