"""How errors and warnings reach the terminal."""

import contextlib
import warnings
from collections.abc import Iterator

import typer

from fastkl import PeerError


@contextlib.contextmanager
def as_messages(on_interrupt: str = "Interrupted.") -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: typer.echo(f"Warning: {message}", err=True)
            yield
    except (OSError, ValueError, PeerError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        typer.echo(on_interrupt, err=True)
        raise typer.Exit(130) from None
