"""Files that a crash leaves whole or absent, and that carry a format version and a checksum."""

import contextlib
import hashlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

Label = Mapping[str, str | int | None]
"""What a file is: its "run", its "owner", and for a checkpoint its "round" or "step"."""

# A seal is the comment of torch's zip archive, so that torch.load still reads the file. It holds
# the label as JSON, the label's length, and the CRC-32 of every byte before that CRC.
_SEAL_END = re.compile(rb"\nfastkl ([0-9a-f]{4}) ([0-9a-f]{8})")
_SEAL_END_LENGTH, _CRC_LENGTH = 21, 8
_CHUNK = 1 << 20
_OF_A_VOLUME = {"lost+found", ".snapshot", ".snapshots", ".zfs"}


def names_in(folder: Path) -> set[str]:
    """Without what a file system keeps at the top of a fresh volume. A missing folder has none."""
    return set(os.listdir(folder)) - _OF_A_VOLUME if folder.exists() else set()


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
        # torch.save hides a failed write, or a signal, behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, KeyboardInterrupt | SystemExit):
            raise cause from None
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


def save(file: Path, version: int, content: dict[str, Any], label: Label) -> None:
    """Saves tensors and plain values under a seal, if `load` could read them back."""
    # Numbered files share one name, so that the next checkpoint replaces one that was cut off.
    numbered = label.keys() & {"round", "step"}
    with replacing(file, "partial" if numbered else f"{file.name}.partial") as stream:
        torch.save({**content, "format": version}, stream)
        stream.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(stream):
            raise TypeError(f"a state_dict holds {unsafe}, which a resume would refuse to unpickle")
        text = json.dumps(dict(label)).encode()
        # An archive ends with the length of its comment.
        stream.seek(-2, os.SEEK_END)
        stream.write((len(text) + _SEAL_END_LENGTH).to_bytes(2, "little"))
        stream.write(text + b"\nfastkl %04x " % len(text))
        stream.write(_crc(stream, stream.tell()))


def load(file: Path, version: int, advice: str) -> tuple[dict[str, Any], Label | None]:
    """Reads what `save` wrote onto the CPU, and its label, which format 1 lacks.

    `advice` says what to do about a damaged file.
    """
    try:
        with file.open("rb") as stream:
            label = _label(stream)
            if not (_records_intact(stream) if label is None else _seal_intact(stream)):
                raise ValueError("it is damaged, since its checksum does not match")
            stream.seek(0)
            content = torch.load(stream, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Damage shows as any error that a zip or pickle reader has.
        raise ValueError(f"can't read {file}; {advice}: {error}") from error
    require_format(file, content, version)
    if label is None and content["format"] != 1:
        raise ValueError(
            f"can't read {file}; {advice}: it has lost its checksum, so it is damaged or was "
            "saved again by another program"
        )
    return content, label


def label_of(file: Path) -> Label | None:
    """A file's label, without reading or checking the rest. None if it has none that is legible."""
    with file.open("rb") as stream:
        return _label(stream)


def require_label(file: Path, found: Label, wanted: Label) -> None:
    """Refuses a file that belongs elsewhere. What is None in `wanted` may be anything."""
    for key, value in wanted.items():
        if value is not None and found.get(key) != value:
            cause = {"run": "is from another run", "owner": "belongs to another owner"}
            raise ValueError(
                f"{file} {cause.get(key, 'was renamed')}: its {key} is {found.get(key)}, "
                f"not {value}"
            )


def fingerprint(file: Path) -> str:
    """Stands in for the run of a format-1 file. It is the same after a restore to that place."""
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256")
    digest.update(os.fsencode(file.resolve()))
    return digest.hexdigest()[:32]


def _label(stream: BinaryIO) -> Label | None:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - _SEAL_END_LENGTH))
    end = _SEAL_END.fullmatch(stream.read())
    if end is None:
        return None
    length = int(end[1], 16)
    stream.seek(max(0, size - _SEAL_END_LENGTH - length))
    try:
        label = json.loads(stream.read(length))
    except ValueError:
        return None
    return label if isinstance(label, dict) else None


def _seal_intact(stream: BinaryIO) -> bool:
    return _crc(stream, stream.seek(-_CRC_LENGTH, os.SEEK_END)) == stream.read()


def _records_intact(stream: BinaryIO) -> bool:
    """Format 1 has only the CRCs of the archive's records, which torch.load does not check."""
    with zipfile.ZipFile(stream) as archive:
        # They are all zero after torch.serialization.set_crc32_options(False).
        return not any(record.CRC for record in archive.infolist()) or archive.testzip() is None


def _crc(stream: BinaryIO, length: int) -> bytes:
    """Of the stream's first bytes, at whose end it leaves the stream."""
    stream.seek(0)
    crc = 0
    for start in range(0, length, _CHUNK):
        crc = zlib.crc32(stream.read(min(_CHUNK, length - start)), crc)
    return b"%08x" % crc


def require_format(source: object, content: Any, version: int) -> None:
    """Refuses content whose "format" is not from 1 to `version`. `source` names it in the error."""
    found = content.get("format") if isinstance(content, dict) else None
    if found is None:
        raise ValueError(f"{source} was not saved by fastkl: it has no format version")
    if found not in range(1, version + 1):
        raise ValueError(f"{source} has format version {found}: upgrade fastkl")
