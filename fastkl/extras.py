"""Imports what an extra installs, when it is first needed."""

import importlib
from typing import Any


def require(module: str, extra: str = "privacy") -> Any:
    """The module, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with an extra of fastkl: in a clone, pip install '.[{extra}]'"
        ) from error
