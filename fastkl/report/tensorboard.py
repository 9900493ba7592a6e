"""Mirrors a run's metrics.jsonl as TensorBoard's events."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastkl.training.folder import RunFolder
from fastkl.training.train import ProgressCallback

FOLDER = "tensorboard"


@contextlib.contextmanager
def mirroring(folder: RunFolder, watch: ProgressCallback, on: bool) -> Iterator[ProgressCallback]:
    """Gives `watch`, which if `on` also keeps the events up to date."""
    if not on:
        yield watch
        return
    with contextlib.closing(_Mirror(folder)) as mirror:

        def watching(done: int, total: int, line: dict[str, Any] | None) -> None:
            if line is not None or mirror.lines is None:
                mirror.update()
            watch(done, total, line)

        yield watching
        mirror.update()


class _Mirror:
    """Events can't be taken back, so it starts anew if a resume has replaced any line."""

    def __init__(self, folder: RunFolder) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ModuleNotFoundError as error:
            raise ValueError(
                f"--tensorboard needs {error.name}: in a clone, pip install '.[tensorboard]'"
            ) from None
        self._folder, self._open = folder, SummaryWriter
        self._writer: SummaryWriter | None = None
        self.lines: list[dict[str, Any]] | None = None
        """Those that it has written, once it has looked."""

    def update(self) -> None:
        written, self.lines = self.lines or [], self._folder.metrics()
        try:
            if self.lines:
                self._write(written, self.lines)
        except OSError as error:
            # A full disk must not end a study for the sake of a copy.
            warnings.warn(f"can't write TensorBoard's events: {error}", stacklevel=1)
            self.close()

    def _write(self, written: list[dict[str, Any]], lines: list[dict[str, Any]]) -> None:
        if self._writer is None or lines[: len(written)] != written:
            self.close()
            for file in (self._folder.path / FOLDER).glob("events.out.tfevents.*"):
                file.write_bytes(b"")  # Deleting it would stall a TensorBoard that is reading it.
            # purge_step makes that one forget what it has read.
            self._writer, written = self._open(self._folder.path / FOLDER, purge_step=0), []
        sites = [client["name"] for client in self._folder.read("partition.json")["clients"]]
        start = time.time() - lines[-1]["seconds"]
        for line in lines[len(written) :]:
            for tag, value in _scalars(line, sites):
                self._writer.add_scalar(tag, value, line["step"], start + line["seconds"])
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(OSError):  # It repeats the error of a write that failed.
                writer.close()


def _scalars(line: Mapping[str, Any], sites: Sequence[str]) -> Iterator[tuple[str, float]]:
    """As accuracy and accuracy/north, which TensorBoard shows side by side."""
    tagged = {name: value for name, value in line.items() if name not in ("step", "seconds")}
    for site, own in zip(sites, line.get("clients", ()), strict=False):
        tagged |= {f"{name}/{site}": value for name, value in own.items()}
    return ((tag, value) for tag, value in tagged.items() if isinstance(value, float))
