"""How errors, warnings and the log reach the terminal."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator

import typer

from fastkl.comm import PeerError, launched_with_peers
from fastkl.training.job import rank

# On a CPU, torch has no type of error for this.
_NO_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc")


def _say(message: str) -> None:
    """Further lines are indented, so a name with a line break can't pass for another message."""
    print(re.sub("\n(?!  )", "\n  ", message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def as_messages(on_interrupt: str = "Interrupted.") -> Iterator[None]:
    """Shows warnings, and errors that the user can mend, as messages without a traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say(f"Warning: {message}")
            # Older numpy says this because the commands flush denormals, as they mean to.
            warnings.filterwarnings("ignore", "The value of the smallest subnormal")
            yield
    except (OSError, ValueError, PeerError) as error:
        _say(f"Error: {error}")
        raise typer.Exit(1) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        typer.echo("Error: out of memory: give a smaller --size or --batch-size", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        typer.echo(on_interrupt, err=True)
        raise typer.Exit(130) from None


class _TerminalHandler(logging.Handler):
    """Looks up stderr for each record, since a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        # On a full disk, an error here would end the thread that serves a connection.
        with contextlib.suppress(OSError):
            _say(self.format(record))


@contextlib.contextmanager
def showing_log(level: int) -> Iterator[None]:
    """Prints fastkl's log from that level up, and no other library's."""
    logger, handler = logging.getLogger("fastkl"), _TerminalHandler()
    origin = f"rank {rank()} " if launched_with_peers() else ""
    handler.setFormatter(logging.Formatter(f"%(asctime)s {origin}%(name)s: %(message)s", "%X"))
    before = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


@contextlib.contextmanager
def showing_news() -> Iterator[None]:
    """Prints who connects, leaves or is refused, unless the whole log is shown already."""
    if logging.getLogger("fastkl").handlers:
        yield
        return
    logger, handler = logging.getLogger("fastkl"), _TerminalHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%X"))
    news = logging.getLogger("fastkl.network")
    before = news.level
    news.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        news.setLevel(before)
