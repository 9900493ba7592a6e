"""A member's record of what it sent to whom.

The first messages of each kind get a line each. Later ones are counted, in one line for each kind,
receiver and day, which is rewritten in place. So the file hardly grows, and is exact after a crash.
"""

import dataclasses
import datetime
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any, BinaryIO

from fastkl.comm import codec
from fastkl.network.member import Member
from fastkl.network.messages import Outgoing
from fastkl.network.settings import SENT

FORMAT = 2
"""Format 1 has no lines that count."""
IN_FULL = 100
"""How many messages of one kind to one receiver get a line of their own, in each process."""
_LONGEST_CONTENT = 2000
_DIGITS = re.compile("[0-9]+")

LogFile = str | os.PathLike[str] | None
"""Where the log is kept. None is `sent.jsonl` in the member's folder."""


@dataclasses.dataclass
class _Tally:
    """A line that counts. Its fields have fixed widths, so that it never has to move."""

    opening: str
    offset: int = 0
    line: bytes = b""
    messages: int = 0
    size: int = 0

    def add(self, size: int, now: str) -> None:
        self.messages, self.size = self.messages + 1, self.size + size
        counts = f'"until": "{now}", "messages": {self.messages:12}, "bytes": {self.size:18}'
        self.line = f"{self.opening}, {counts}}}\n".encode()


class SentLog:
    """Records each message as JSON, before it is sent. Only its owner can read the file."""

    def __init__(self, member: Member, file: LogFile) -> None:
        self._file = Path(file or member.log or member.folder / SENT).absolute()
        self._lock = threading.Lock()
        self._listed = Counter[Hashable]()
        self._tallies: dict[Hashable, _Tally] = {}
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._open("a+b").close()
        except OSError as error:
            raise OSError(f"can't keep the log of what is sent in {self._file}: {error}") from error

    def message(self, what: str, to: list[str], message: Outgoing) -> None:
        """With its JSON, and its tensors' dtypes and shapes. Long content is cut, as a string."""
        text = codec.readable(message.text)
        whole = json.loads(text, parse_constant=str)
        content = whole if len(text) <= _LONGEST_CONTENT else f"{text[:_LONGEST_CONTENT]}…"
        self._add(what, _form(whole), to, message.size, {"content": content})

    def record(self, what: str, to: list[str], size: int, **more: Any) -> None:
        self._add(what, (more.get("from"), _form(more)), to, size, more)

    def _add(
        self, what: str, form: Hashable, to: list[str], size: int, more: dict[str, Any]
    ) -> None:
        name = _DIGITS.sub("#", what)
        with self._lock:
            now = _now().isoformat(timespec="milliseconds")
            entry = {"format": FORMAT, "time": now, "to": to, "what": what}
            # By receiver, since a coordinator that samples its sites has endless sets of them.
            keys = [(name, form, receiver) for receiver in to]
            if any(self._listed[key] < IN_FULL for key in keys):
                self._append(f"{json.dumps({**entry, 'bytes': size, **more})}\n".encode())
                self._listed.update(keys)
                return
            with self._open("r+b") as stream:
                for key in keys:
                    tally = self._tallies.pop(daily := (key, now[:10]), None)
                    if tally and _holds(stream, tally):
                        tally.add(size, now)
                        stream.seek(tally.offset)
                        stream.write(tally.line)
                    else:
                        opening = {**entry, "to": [key[2]], "what": name, **more}
                        tally = _Tally(json.dumps(opening)[:-1])
                        tally.add(size, now)
                        tally.offset = self._append(tally.line)
                    self._tallies[daily] = tally

    def _append(self, line: bytes) -> int:
        """Returns where the line begins."""
        with self._open("a+b") as stream:
            stream.seek(max(stream.tell() - 1, 0))
            # A full disk may have cut the last line off.
            stream.write(line if stream.read(1) in b"\n" else b"\n" + line)
            stream.flush()
            return stream.tell() - len(line)

    def _open(self, mode: str) -> BinaryIO:
        # Opened each time, so that the file can be rotated, and threads and processes share it.
        def opener(file: str, flags: int) -> int:
            return os.open(file, flags | os.O_CREAT, 0o600)

        return open(self._file, mode, opener=opener)  # type: ignore[return-value]


def _holds(stream: BinaryIO, tally: _Tally) -> bool:
    """It does not once the file has been rotated."""
    return os.pread(stream.fileno(), len(tally.line), tally.offset) == tally.line


def _form(value: Any) -> Hashable:
    """What messages of one kind share: fields, types, and tensors' dtypes and rough shapes."""
    match value:
        case {"tensor": [str(dtype), list(shape)]} if len(value) == 1:
            return dtype, tuple(len(str(side)) for side in shape)
        case dict():
            return frozenset((_DIGITS.sub("#", key), _form(each)) for key, each in value.items())
        case list():
            return "list", frozenset(map(_form, value))
    return type(value).__name__


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
