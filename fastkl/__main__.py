import importlib.util
import sys


def main() -> None:
    if importlib.util.find_spec("typer") is None:
        sys.exit("The fastkl command needs the recipes extra. In a clone: pip install '.[recipes]'")
    from fastkl.cli import app

    app(prog_name="fastkl")


if __name__ == "__main__":
    main()
