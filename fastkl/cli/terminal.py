"""All that a command prints is plain text, so no file's or class's name can steer the terminal.

The standard streams are filtered as a whole. Only the tables and live displays that are made here
get past that filter, for their own styles.
"""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, RenderableType  # noqa: TID251
from rich.live import Live
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

# Controls, what reorders text or is invisible, and the bytes of a file's name that are not UTF-8.
# Joiners stay, since Persian and Indic names need them.
_NOT_PLAIN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff"
    r"\ud800-\udfff]"
)


def plain(text: str, encoding: str | None = None) -> str:
    """With Python's escapes, such as \\x1b, in place of what is not plain or can't be encoded."""
    text = _NOT_PLAIN.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding) if encoding else text


class PlainStream(io.TextIOBase):
    """It has no `buffer` and is no terminal, so that no library goes round it or sends styles."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # That is how typer tells text from bytes.
            raise TypeError("only text can be written")
        # A download's progress bar begins each write by returning to the start of its line.
        start = "\r" * text.startswith("\r")
        self.stream.write(start + plain(text[len(start) :], self.stream.encoding))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def close(self) -> None:
        """The stream is not its own."""

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.stream.encoding or "utf-8"


@contextlib.contextmanager
def plain_output() -> Iterator[None]:
    out, err = (stream and PlainStream(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


def is_terminal() -> bool:
    return _console(sys.stdout).is_terminal


def text(line: str) -> Text:
    """One line for a live display or a table. Its brackets are not markup."""
    return Text(plain(line, _console(sys.stdout).encoding).replace("\n", r"\n"))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    made = Table(box=None, pad_edge=False)
    for heading in header:
        made.add_column(text(heading))
    for row in rows:
        made.add_row(*map(text, row))
    return made


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    # Wide enough that no figure is cut short in a narrow terminal or a log.
    _console(sys.stdout, width=200).print(table(header, rows))


@contextlib.contextmanager
def live(view: Callable[[], RenderableType]) -> Iterator[None]:
    """Keeps a view made of `text` and `table` below what is printed."""
    console, both = _console(sys.stdout), _console(sys.stderr).is_terminal
    display = Live(
        console=console, get_renderable=view, transient=True, refresh_per_second=2,
        redirect_stderr=both,
    )  # fmt: skip
    # It replaces the streams with its own, which would obey escape codes.
    with display, plain_output():
        yield


@contextlib.contextmanager
def progress(shown: bool = True) -> Iterator[Progress]:
    """Bars on stderr, if that is a terminal. Their descriptions are markup, so never names."""
    console = _console(sys.stderr)
    hidden = not (shown and console.is_terminal)
    bars = Progress(console=console, transient=True, disable=hidden, redirect_stdout=is_terminal())
    with bars, plain_output():
        yield bars


def _console(stream: Any, width: int | None = None) -> Console:
    while inner := getattr(stream, "stream", None) or getattr(stream, "rich_proxied_file", None):
        stream = inner
    return Console(file=stream, width=width, markup=False, highlight=False, emoji=False)
