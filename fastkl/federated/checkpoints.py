"""The checkpoints of one party: the server, or a client."""

from pathlib import Path
from typing import Any

from fastkl import files

FORMAT_VERSION = 1


class RoundCheckpoints:
    """One party's `round-<n>.pt` files. Without a folder, nothing is saved.

    Clients save a round before the server does, so the server's newest is one that all have. A
    client saves only when its state has changed.
    """

    def __init__(self, folder: Path | None, party: str) -> None:
        self._folder = None if folder is None else folder / party

    @property
    def ledger_file(self) -> Path | None:
        return None if self._folder is None else self._folder / "ledger.pt"

    def save(self, round: int, content: dict[str, Any]) -> None:
        if self._folder is not None:
            files.save(self._file(round), FORMAT_VERSION, content)
            for old in self._rounds()[:-2]:
                self._file(old).unlink()

    def load(self, until: int | None = None) -> dict[str, Any] | None:
        """The newest, up to a round. Later ones are from a round that was never completed."""
        rounds = self._rounds()
        usable = [round for round in rounds if until is None or round <= until]
        if len(rounds) - len(usable) > 1 or (rounds and not usable):
            raise ValueError(f"{self._folder} is at round {rounds[-1]}, but the server at {until}")
        for later in rounds[len(usable) :]:
            self._file(later).replace(self._file(later).with_suffix(".abandoned"))
        if not usable:
            return None
        return files.load(self._file(usable[-1]), FORMAT_VERSION, "restore it from a backup")

    def _file(self, round: int) -> Path:
        assert self._folder is not None
        return self._folder / f"round-{round}.pt"

    def _rounds(self) -> list[int]:
        found = [] if self._folder is None else self._folder.glob("round-*.pt")
        numbers = (file.stem.removeprefix("round-") for file in found)
        return sorted(int(number) for number in numbers if number.isdecimal())
