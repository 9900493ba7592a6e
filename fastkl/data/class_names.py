"""Finds labels that only look like classes: misspellings, lists of findings and measurements."""

import functools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher

from fastkl.checks import abridged
from fastkl.data.walking import folded

_RARER = 3
"""How many times rarer than its like a label must be, for a wrong letter to count as a slip."""
_COMMONEST = 100
"""So many labels are compared with all the others."""
_cached = functools.lru_cache(2 * _COMMONEST)
_IDLE = re.compile(r"[\u0300-\u036f _\";:!?]|(?<!\d)[.,]|[.,](?!\d)|(?<=[^\W\d])-(?=\w)|\b0+(?=\d)")
"""Accents, and punctuation and zeros that say nothing. Signs and decimal points do."""
_MARKUP = re.compile(r"</?[a-z]+>|&nbsp;|\*\*|\x1b\[[\d;]*m")
_CODE = re.compile(r"\d+[a-z]?|\b(?:[ivx]+[a-d]?|[a-z])\b|[-+<>=≤≥*]")
_PREFIXES = (
    *("a", "ab", "ad", "an", "un", "in", "im", "ir", "non", "dys", "fe", "pre", "post", "bi"),
    *("uni", "tri", "hypo", "hyper", "micro", "macro", "intra", "inter", "extra", "endo", "ecto"),
)
_SEPARATOR = re.compile(r"[|,;/&]|(?<!\d)\+| and ")
_MEASURE = re.compile(r"[<>]? ?(-?\d+(?:[.,]\d+)?) ?(?:%|[cmµμ]?m[23l]?|ml|k?g|hu|y|years?|days?)?")
_MOST_GRADES = 10
_MOST_WITH_FRACTIONS = 5
"""As in a dementia rating of 0, 0.5, 1, 2 or 3."""


def misspellings(counts: Counter[str]) -> Iterator[tuple[str, str]]:
    """Each label that is probably a slip, with the commoner one that was meant."""
    names = sorted(counts, key=lambda name: (-counts[name], len(name)))
    firsts: dict[str, str] = {}
    for place, name in enumerate(names):
        if (meant := firsts.setdefault(_plain(name) or name, name)) != name:
            yield name, meant
        for common in names[: min(place, _COMMONEST)]:
            if resemble(name, common, rare=_RARER * counts[name] <= counts[common]):
                yield name, common


def resemble(one: str, other: str, rare: bool = True) -> bool:
    """Whether they are a letter or two apart, and not as grade1 and grade2, or hypo and hyper."""
    if abs(len(one) - len(other)) > 2 or len(set(one.lower()) ^ set(other.lower())) > 4:
        return False
    a, b = _plain(one), _plain(other)
    if a == b:
        return bool(a)
    codes = _codes(one), _codes(other)
    if (codes[0] != codes[1] and (all(codes) or not rare)) or _stems(one) & _stems(other):
        return False
    length = max(len(a), len(b))
    edits = length - sum(block.size for block in SequenceMatcher(None, a, b).get_matching_blocks())
    # Far fewer real words differ by a dropped or a swapped letter than by a changed one.
    if edits == 1 and (len(a) != len(b) or sorted(a) == sorted(b)):
        return length >= 6 or (rare and length >= 3 and not other.isupper() and b.isascii())
    return rare and edits <= (length >= 5) + (length >= 8)


@_cached
def _plain(name: str) -> str:
    bare = _MARKUP.sub("", unicodedata.normalize("NFD", folded(name)))
    return _IDLE.sub("", bare).replace(",", ".")


def _words(name: str) -> str:
    return folded(re.sub(r"(?<=[a-z])(?=[A-Z])|_|(?<=\w)-(?=\w)", " ", name))


@_cached
def _codes(name: str) -> list[str]:
    return _CODE.findall(_words(name))


def _stems(name: str) -> set[str]:
    """The name, and what is left of it without the prefix of one of its words."""
    words = _words(name)
    starts = [found.start() for found in re.finditer(r"\b\w", words)]
    return {words[:at] + words[at:].removeprefix(each) for at in starts for each in _PREFIXES}


def lists(counts: Counter[str]) -> Iterator[str]:
    """The labels that join others, or that are another's parts in a different order."""
    parts = {name: _parts(name) for name in counts}
    alone = {found[0] for found in parts.values() if len(found) == 1}
    orders = Counter(frozenset(found) for found in set(parts.values()))
    for name, found in parts.items():
        words = set(folded(name).split())
        joins = len(found) > 1 and (alone & set(found) or orders[frozenset(found)] > 1)
        if (joins or (len(words) > 1 and words <= alone)) and not _MEASURE.fullmatch(name):
            yield name


def _parts(name: str) -> tuple[str, ...]:
    parts = (part.strip(" []()'\"") for part in _SEPARATOR.split(folded(name)))
    return tuple(filter(None, parts))


def are_measured(counts: Counter[str]) -> bool:
    """Many whole numbers are classes only if they count from 0 or 1, and are about as common."""
    found = [_MEASURE.fullmatch(folded(name)) for name in counts]
    values = [float(each[1].replace(",", ".")) for each in found if each]
    if not all(value.is_integer() for value in values):
        return len(values) > _MOST_WITH_FRACTIONS
    if len(values) <= _MOST_GRADES:
        return False
    numbered = min(values) <= 1 and max(values) <= 1.1 * len(values)
    return not numbered or not 1 < max(counts.values()) <= 20 * min(counts.values())


def require_spelt_alike(counts: Counter[str], examples: dict[str, str], setting: str) -> None:
    for name, meant in misspellings(counts):
        raise ValueError(
            f"{name!r}, the label of {examples[name]}, seems to be a misspelling of {meant!r}. "
            f"Correct it, or if they do differ, give {setting}"
        )


def require_classes(counts: Counter[str], examples: dict[str, str], in_table: bool) -> None:
    """`examples` has an image for each label. Nobody makes a folder for each measurement."""
    if in_table and are_measured(counts):
        raise ValueError(
            f"the labels {abridged(sorted(counts), 5)} seem to be measured numbers, and fastkl "
            "does no regression. Group them into classes, or if they are classes, give classes"
        )
    for name in lists(counts) if in_table else ():
        raise ValueError(
            f"{name!r}, the label of {examples[name]}, seems to be a list of findings. Put | "
            "between them, or if it is one class, give classes"
        )
    require_spelt_alike(counts, examples, "classes")
    lone = [name for name, count in counts.items() if count == 1]
    if in_table and lone and max(counts.values()) >= 10:
        warnings.warn(f"only one row has {abridged(lone)}. Is it a class?", stacklevel=2)


def tally(labelled: Iterator[tuple[str, str]]) -> tuple[Counter[str], dict[str, str]]:
    """From labels with their images: each one's count and an example, whatever its case."""
    counts, examples, spellings = Counter[str](), dict[str, str](), dict[str, str]()
    for label, image in labelled:
        name = label if label in counts else spellings.setdefault(folded(label), label)
        counts[name] += 1
        examples.setdefault(name, image)
    return counts, examples
