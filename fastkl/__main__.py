"""Starts the `fastkl` command, or says which extra it lacks."""

import sys


def main() -> None:
    try:
        from fastkl.cli import app, terminal

        # For good, since a traceback is printed after the command has ended.
        sys.stderr = sys.stderr and terminal.PlainStream(sys.stderr)
        app(prog_name="fastkl")
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. The command needs an extra: in a clone, pip install '.[recipes]'")


if __name__ == "__main__":
    main()
