"""Reads the small files that people write or send: settings, studies, and a network's files."""

import json
import re
import tomllib
from itertools import accumulate
from pathlib import Path
from typing import Any

DEEPEST = 16
_TEXT = re.compile(
    r'"""(?:\\.|[^"\\]|"(?!""))*+"{0,5}|"(?:\\.|[^"\\\n])*+"?'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
"""Strings and comments, in which brackets and dots mean nothing."""


def read_toml(file: Path) -> dict[str, Any]:
    content = _within_limits(file, megabytes=1)
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{file} is not TOML in UTF-8: {error}") from None


def read_json(file: Path) -> Any:
    content = _within_limits(file, megabytes=8)  # Enough for the most sites that a network has.
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"can't read {file}: {error}") from None


def _within_limits(file: Path, megabytes: int) -> bytes:
    """Parsers recurse on brackets, and tomllib's memory grows as the square of a key's dots."""
    with file.open("rb") as stream:
        content = stream.read(megabytes * 10**6 + 1)
    if len(content) > megabytes * 10**6:
        raise ValueError(f"can't read {file}: it is over {megabytes} MB, the limit for settings")
    bare = _TEXT.sub("", content.decode("latin-1"))
    levels = accumulate(1 if found[0] in "[{" else -1 for found in re.finditer(r"[][{}]", bare))
    dotted = re.search(rf"(?:\.[^.,=\n]*+){{{DEEPEST}}}", bare)
    if dotted or any(level > DEEPEST for level in levels):
        raise ValueError(f"can't read {file}: it is nested over {DEEPEST} deep, the limit")
    return content
