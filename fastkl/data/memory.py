"""Whether images fit in memory."""

import contextlib
import os
from pathlib import Path

from fastkl.data.reader import ImageReader

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def total() -> int:
    """The machine's memory in bytes, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_bytes()))
    return min(limits)


def require_room(size: int, count: int, reader: ImageReader) -> None:
    if size > total() / 2:
        raise ValueError(
            f"{count} images of {reader.width}×{reader.height} need {size / 1e9:.1f} GB, which is "
            "over half of this machine's memory: give a smaller size, or stream a folder's images"
        )
