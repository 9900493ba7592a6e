"""Compares two members' studies by what they mean, whatever their comments, order and spacing."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastkl.network.certificates import spoken
from fastkl.storage.settings import read_toml


def digests(study: Path | None) -> dict[str, str]:
    """A digest of each setting in a TOML file, under its dotted key."""
    if study is None:
        return {}
    return {key: _digest(value) for key, value in _settings(read_toml(study), "")}


def fingerprint(study_digests: dict[str, str]) -> str:
    return spoken(_digest(study_digests))


def differences(one: dict[str, str], other: dict[str, Any]) -> list[str]:
    """The keys of the settings in which two results of `digests` differ."""
    return sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))


def _settings(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        name = prefix + (json.dumps(key) if "." in key or '"' in key else key)
        if isinstance(value, dict) and value:
            yield from _settings(value, f"{name}.")
        else:
            yield name, value


def _digest(value: Any) -> str:
    text = json.dumps(_plain(value), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any) -> Any:
    """With 1 for 1.0."""
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
