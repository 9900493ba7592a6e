"""Files that a crash leaves whole or absent, and that carry a format version."""

import contextlib
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch


@contextlib.contextmanager
def replacing(file: Path, partial_name: str = "partial") -> Iterator[BinaryIO]:
    """Writes beside `file`, and takes its place once the bytes are on the disk.

    The default name lets the next checkpoint in a folder overwrite one that a crash cut off.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(partial_name)
    try:
        with partial.open("w+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
    except Exception as error:
        partial.unlink(missing_ok=True)
        # torch.save hides a failed write behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or cause.errno is None:
            raise
        raise OSError(cause.errno, f"can't write {file}: {cause.strerror}") from error
    partial.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write(file: Path, content: bytes) -> None:
    """Replaces `file`. Other processes may write other files in its folder meanwhile."""
    with replacing(file, f"{file.name}.partial") as stream:
        stream.write(content)


def save(file: Path, version: int, content: dict[str, Any]) -> None:
    """Saves tensors and plain values with a format version, if `load` could read them back."""
    with replacing(file) as stream:
        torch.save({"format": version, **content}, stream)
        stream.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(stream):
            raise TypeError(f"a state_dict holds {unsafe}, which a resume would refuse to unpickle")


def load(file: Path, version: int, advice: str) -> dict[str, Any]:
    """Reads what `save` wrote, onto the CPU. `advice` says what to do about a damaged file."""
    try:
        content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"can't read {file}; {advice}: {error}") from error
    require_format(file, content, version)
    return content


def require_format(source: object, content: Any, version: int) -> None:
    """Refuses content whose "format" is not from 1 to `version`. `source` names it in the error."""
    found = content.get("format") if isinstance(content, dict) else None
    if found is None:
        raise ValueError(f"{source} was not saved by fastkl: it has no format version")
    if found not in range(1, version + 1):
        raise ValueError(f"{source} has format version {found}: upgrade fastkl")
