"""Shows how far a study is, and at the coordinator who is connected."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

from rich.console import Group, RenderableType
from rich.filesize import decimal

from fastkl.cli import terminal
from fastkl.cli.tables import progress_text
from fastkl.network import SiteStatus, Status
from fastkl.training.config import Config

_HEADER = "Site", "State", "Sent", "Received", "Delay"


class StatusDisplay:
    """A terminal gets a view that keeps changing. A log gets it after each evaluation."""

    def __init__(self, config: Config) -> None:
        self._unit = "round" if config.federated else "step"
        self._place = ""
        self._status: Callable[[], Status] | None = None
        self._is_live, self._shown = terminal.is_terminal(), contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._is_live:
            self._shown.enter_context(terminal.live(self._view))
        return self

    def __exit__(self, *error: object) -> None:
        self._shown.close()

    def follow(self, status: Callable[[], Status]) -> None:
        self._status = status

    def watch(self, done: int, total: int, line: dict[str, Any] | None) -> None:
        """A total of 0 is unknown."""
        self._place = f"{self._unit} {done}" + (f"/{total}" if total else "")
        if line is None:
            return
        # To the stream that Live has replaced, so that the line goes above the view.
        print(f"{self._place}  {progress_text(line)}".rstrip(), flush=True)
        if self._status is not None and not self._is_live:
            terminal.show_table(_HEADER, _rows(self._status()))

    def _view(self) -> RenderableType:
        if self._status is None:
            return terminal.text(self._place)
        status = self._status()
        present = sum(site.connected for site in status.sites)
        heading = f"{self._unit} {status.round}, with {present} of {len(status.sites)} sites"
        table = terminal.table(_HEADER, _rows(status))
        return Group(terminal.text(f"{heading}  {status.note}"), table)


def _rows(status: Status) -> Iterator[list[str]]:
    for site in status.sites:
        delay = "–" if site.delay is None else f"{1000 * site.delay:.0f} ms"
        yield [site.name, _state(site), decimal(site.bytes_from), decimal(site.bytes_to), delay]


def _state(site: SiteStatus) -> str:
    return "revoked" if site.revoked else "connected" if site.connected else "away"
