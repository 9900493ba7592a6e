"""The checkpoints and the ledger of one party: the server, or a client."""

import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastkl.privacy import Ledger
from fastkl.storage import files
from fastkl.storage.checkpoints import CheckpointStore, load_own

_LEGACY = "v1-"
_RUN = re.compile(rf"({_LEGACY})?[0-9a-f]{{32}}")
_ADVICE = "restore it from a backup"
_LEDGER_BYTES = 1 << 14
"""Several times what one takes."""


class RoundCheckpoints:
    """One party's `round-<n>.pt` files and its ledger. Without a folder, nothing is saved.

    Clients save a round before the server does, so the server's newest is one that all have. A
    client saves only when its state has changed. Call `resume` before anything else.

    Attributes:
        run: Tells this run from every other, also from one with the same settings.
        round: The round of the checkpoint that was resumed, if any.
    """

    def __init__(self, folder: Path | None, party: str) -> None:
        self._party = party
        self._store = None if folder is None else CheckpointStore(folder, party, "round", _ADVICE)
        self._ledger_file = None if self._store is None else self._store.folder / "ledger.pt"
        self._ledger: Ledger | None = None
        self.run: str | None = None
        self.round: int | None = None

    @property
    def legacy(self) -> bool:
        """Whether the run began in format 1, whose files name neither their run nor their owner."""
        return self.run is not None and self.run.startswith(_LEGACY)

    def resume(self, run: str | None = None, until: int | None = None) -> dict[str, Any] | None:
        """Checks the folder, and gives its newest checkpoint, if it has one.

        The server passes nothing, and finds the run in its folder or starts one. A client passes
        the server's run and round. A later checkpoint is from a round that was never completed,
        and is set aside.
        """
        if run is not None:
            self._join(run)
        if (store := self._store) is None:
            self.run = self.run or secrets.token_hex(16)
            return None
        with store.guard.reading():
            rounds = store.numbers()
            self.run = self.run or self._find_run([*map(store.file, rounds)])
            self._check_labels(store, rounds)
            completed = rounds if until is None else _completed(store, rounds, until)
            self.round = max(completed, default=None)
            content = self._newest(store, completed)
        if until is not None and completed != rounds:
            store.abandon_after(until)
        if run is None and content is not None:
            # The id is written down before a client learns it: moving the folder would change it.
            unnamed = files.label_of(store.file(rounds[-1])) is None
            if unnamed and os.access(store.folder, os.W_OK):
                self.save(rounds[-1], content)
        return content

    def load(self) -> dict[str, Any] | None:
        """The newest checkpoint, which must be this run's."""
        return None if self._store is None else self._newest(self._store, self._store.numbers())

    def save(self, round: int, content: dict[str, Any]) -> None:
        if self._store is not None:
            assert self.run is not None
            self._store.save(self.run, round, content, obsolete=lambda rounds: rounds[:-2])

    def claim(self) -> None:
        """Raises FolderConflict if another has written here. If not, its next write will."""
        if self._store is not None:
            with self._store.guard.writing():
                pass

    def require_room(self) -> None:
        """Raises OSError if the disk would not take a ledger."""
        if self._store is not None:
            files.write(probe := self._store.folder / "room", bytes(_LEDGER_BYTES))
            probe.unlink()

    def ledger(self, budget: float | None, delta: float, *, must_exist: bool) -> Ledger:
        """Opens this party's ledger. Call it before the first `save`, which then implies one."""
        assert self.run is not None
        file = self._ledger_file
        if file is not None and must_exist and not file.exists():
            raise FileNotFoundError(f"{file} is missing, so what has been spent is unknown")
        if self._ledger is None:
            self._ledger = _GuardedLedger(
                self.claim, budget, delta, file=file, run=self.run, owner=self._party
            )
        if file is not None and not file.exists():
            self.claim()
            self._ledger.load_state_dict(self._ledger.state_dict())
        return self._ledger

    def _join(self, run: str) -> None:
        if not isinstance(run, str) or not _RUN.fullmatch(run):
            raise ValueError(f"the server named the run {run!r:.60}, which is no run's id")
        if self.run not in (None, run):
            raise ValueError(
                f"{self._party} is in the run {self.run}, but the server is in another run: {run}"
            )
        self.run = run

    def _newest(self, store: CheckpointStore, rounds: list[int]) -> dict[str, Any] | None:
        return store.load(self.run, rounds[-1], legacy=self.legacy) if rounds else None

    def _find_run(self, checkpoints: list[Path]) -> str:
        """The ledger and the older checkpoint come first, so that a stray newest one is blamed."""
        held = [file for file in (self._ledger_file, *checkpoints) if file and file.exists()]
        for file in held:
            if label := files.label_of(file):
                return str(label.get("run"))
        return _LEGACY + files.fingerprint(held[0]) if held else secrets.token_hex(16)

    def _check_labels(self, store: CheckpointStore, rounds: list[int]) -> None:
        """Of all the files. Only one whose label is wrong is read whole, to find the cause."""

        def fits(file: Path, wanted: files.Label) -> bool:
            label = files.label_of(file)
            return self.legacy if label is None else label == wanted

        ledger, own = self._ledger_file, {"run": self.run, "owner": self._party}
        if ledger and ledger.exists() and not fits(ledger, own):
            load_own(ledger, own, "without it, what has been spent is unknown", legacy=self.legacy)
        for round in rounds:
            if not fits(store.file(round), store.label(self.run, round)):
                store.load(self.run, round, legacy=self.legacy)


def _completed(store: CheckpointStore, rounds: list[int], until: int) -> list[int]:
    """Those of a client's rounds that the server has saved too."""
    later = sum(round > until for round in rounds)
    # Only a client that arrived in the unfinished round has nothing older.
    if later > 1 or (later and rounds[0] > until + 1):
        raise ValueError(f"{store.folder} is at round {rounds[-1]}, but the server at {until}")
    return rounds[: len(rounds) - later]


class _GuardedLedger(Ledger):
    """Refuses a stale writer before it has spent anything."""

    def __init__(self, claim: Callable[[], None], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._claim = claim

    def charge(
        self, noise_multiplier: float, rounds: int = 1, *, sampling_rate: float = 1.0
    ) -> None:
        self._claim()
        super().charge(noise_multiplier, rounds, sampling_rate=sampling_rate)
