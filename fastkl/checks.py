"""Argument checks whose errors name the argument and its value."""

import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    return 0.0 if value == 0 and not isinstance(value, bool) else positive(name, value)


def fraction(name: str, value: Any, *, zero: bool = False, one: bool = False) -> float:
    """Strictly between 0 and 1, but for the ends that are allowed."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (0 < float(value) < 1 or (zero and value == 0) or (one and value == 1)):
        interval = f"{'[' if zero else '('}0, 1{']' if one else ')'}"
        raise ValueError(f"{name} must be in {interval}, not {value}")
    return float(value)


def choice(name: str, value: T, choices: Collection[T]) -> T:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def sample_counts(samples: Any, clients: int) -> tuple[int, ...]:
    """One count per client. A client may have no samples, and then only relays."""
    if not isinstance(samples, Iterable):
        raise TypeError(f"samples must be a list with a count for each client, not {samples!r}")
    values = samples.tolist() if hasattr(samples, "tolist") else list(samples)
    counts = tuple(integer(f"samples[{i}]", value, 0) for i, value in enumerate(values))
    if len(counts) != clients:
        raise ValueError(f"the graph has {clients} clients, but samples has {len(counts)} counts")
    if not any(counts):
        raise ValueError("no client has any samples")
    return counts


def abridged(items: Sequence[object], most: int = 10) -> str:
    rest = f", and {len(items) - most} more" if len(items) > most else ""
    return f"[{', '.join(map(str, items[:most]))}{rest}]"
