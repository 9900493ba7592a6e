"""Imports what an extra installs, when it is first needed."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Makes an import that fails within it say how to install the module."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with an extra of fastkl: in a clone, pip install '.[{extra}]'"
        ) from error


def require(module: str, extra: str = "privacy") -> Any:
    """The module, or an error that says how to install it."""
    with needing(extra):
        return importlib.import_module(module)


@functools.cache
def monai() -> Any:
    """Importing it would replace the program's way of showing warnings with its own."""
    with warnings.catch_warnings(action="ignore"):
        return require("monai", "volumes")
