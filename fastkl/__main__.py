"""Starts the `fastkl` command, or says which extra it lacks."""

import sys


def main() -> None:
    try:
        from fastkl.cli import app

        app(prog_name="fastkl")
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. The command needs an extra: in a clone, pip install '.[recipes]'")


if __name__ == "__main__":
    main()
