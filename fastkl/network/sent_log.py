"""A member's record of what it sent to whom."""

import datetime
import json
import os
from pathlib import Path
from typing import Any

from fastkl.comm import codec
from fastkl.network.member import Member
from fastkl.network.messages import Outgoing
from fastkl.network.settings import SENT

FORMAT = 1
_LONGEST_CONTENT = 2000

LogFile = str | os.PathLike[str] | None
"""Where the log is kept. None is `sent.jsonl` in the member's folder."""


class SentLog:
    """Appends a line of JSON for each message, before it is sent. Only its owner can read it."""

    def __init__(self, member: Member, file: LogFile) -> None:
        self._file = Path(file or member.log or member.folder / SENT).absolute()
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")
        except OSError as error:
            raise OSError(f"can't keep the log of what is sent in {self._file}: {error}") from error

    def message(self, what: str, to: list[str], message: Outgoing) -> None:
        """With its JSON, and its tensors' dtypes and shapes. Long content is cut, as a string."""
        text = codec.readable(message.text)
        short = len(text) <= _LONGEST_CONTENT
        content = json.loads(text, parse_constant=str) if short else f"{text[:_LONGEST_CONTENT]}…"
        self.record(what, to, message.size, content=content)

    def record(self, what: str, to: list[str], size: int, **more: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        entry = {"format": FORMAT, "time": now, "to": to, "what": what, "bytes": size, **more}
        self._append(f"{json.dumps(entry)}\n".encode())

    def _append(self, line: bytes) -> None:
        # Opened each time, so that the file can be rotated, and threads and processes share it.
        with open(self._file, "ab", opener=lambda f, flags: os.open(f, flags, 0o600)) as stream:
            stream.write(line)
