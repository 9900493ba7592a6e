"""Works out from all of a folder's masks which value marks which class."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastkl.checks import abridged
from fastkl.data import masks
from fastkl.data.imageset import IGNORE_INDEX
from fastkl.data.listing import ImageFile
from fastkl.data.masks import MaskValue

_USUAL_IGNORE = 255
_FULL = {1, 254, 255, 65535, "#010101", "#fefefe", "#ffffff"}
"""What different tools write for the one class of a binary mask."""


def infer(
    root: Path, entries: Sequence[ImageFile], classes: int | None, ignore: MaskValue | None
) -> tuple[tuple[MaskValue, ...], MaskValue | None]:
    """Each class's value, or none for binary masks, and the value to ignore."""
    found = _values_by_site(root, entries, isinstance(ignore, str))
    if found is None:
        if ignore is not None or (classes or 2) > 2:
            raise ValueError(
                f"the masks in {root} are JPEG or blurred, so they can mark only one class, and "
                "nothing to ignore. Save exact values as PNG"
            )
        return (), None
    sets = [each for site in found.values() for each in site]
    values = sorted({value for each in sets for value in each} - {ignore}, key=masks.code_of)
    marks = [value for value in values if masks.code_of(value)]
    alone = all(len([v for v in each if masks.code_of(v)]) <= 1 for each in sets)
    binary = alone and (len(marks) <= 1 or _FULL.issuperset(marks))
    if binary and ignore is None and (classes or 2) == 2:
        return (), None
    indexed = len(marks) > 1 and marks[-1] == _USUAL_IGNORE and masks.code_of(marks[0]) < 20
    if ignore is None and indexed and masks.code_of(marks[-2]) < 2 * max(len(marks), 20):
        ignore = values.pop()
        warnings.warn(
            f"the masks hold {abridged(values)} and 255, which is taken to mean ignore. To say so "
            "give ignore=255, and to make it a class give mask_values",
            stacklevel=2,
        )
    if classes and set(values) <= set(range(classes)) - {ignore}:
        return tuple(range(classes)), ignore
    if not 2 <= len(values) <= IGNORE_INDEX or (classes and classes != len(values)):
        raise ValueError(
            f"the masks in {root} hold the values {abridged(values)}, but "
            + (f"there are {classes} classes" if classes else "must mark 2 to 255 classes")
            + ". Give mask_values, with the value of each class"
        )
    _warn_of_sites_apart(found, {values[0], ignore})
    return tuple(values), ignore


def _values_by_site(
    root: Path, entries: Sequence[ImageFile], by_colour: bool
) -> dict[str, set[frozenset[MaskValue]]] | None:
    """The sets of values that masks hold. None if some are blurred, which makes all binary."""
    # Each mask's values as pairs of an index or grey value, and a colour. -1 stands for neither.
    pairs: dict[str, set[frozenset[tuple[int, int]]]] = defaultdict(set)
    palette: set[tuple[int, int]] = set()
    for entry in entries:
        mask = masks.decode(root / entry.mask)
        if mask.lossy:
            return None
        numbers = mask.codes if mask.indices is None else mask.indices
        present, first = np.unique(numbers, return_index=True)
        if len(present) > 4 and masks.is_blurred(mask) and not masks.marks_several(mask):
            return None
        if len(present) > IGNORE_INDEX + 1 or (len(present) > 64 and masks.is_blurred(mask)):
            raise ValueError(
                f"can't use {root / entry.mask}: it holds {len(present)} values, as a photo does, "
                "or a mask of several classes that was blurred. Resize masks by nearest neighbour"
            )
        shown = masks.colours(mask).ravel()[first].tolist()
        unnumbered = mask.coloured and mask.indices is None
        own = frozenset(
            zip([-1] * len(shown) if unnumbered else present.tolist(), shown, strict=True)
        )
        pairs[entry.site].add(own)
        by_colour |= unnumbered
        if mask.indices is not None:
            palette |= own
    by_colour |= _palette_is_unreliable(palette, root)
    return {
        site: {
            frozenset(masks.colour_name(colour) if by_colour else n for n, colour in each)
            for each in sets
        }
        for site, sets in pairs.items()
    }


def _palette_is_unreliable(palette: set[tuple[int, int]], root: Path) -> bool:
    """Whether files number the same colours differently, as image optimisers leave them."""
    if len({index for index, _ in palette}) < len(palette):
        return True
    if any(index and not colour for index, colour in palette) and dict(palette).get(0):
        raise ValueError(
            f"the palette of the masks in {root} shows index 0 in a colour and another as black, "
            "so either may be the background. Give mask_values, with the background first"
        )
    return False


def _warn_of_sites_apart(
    found: dict[str, set[frozenset[MaskValue]]], common: set[MaskValue | None]
) -> None:
    marks = {site: frozenset().union(*sets) - common for site, sets in found.items()}
    for site, own in marks.items():
        others = frozenset().union(*(each for name, each in marks.items() if name != site))
        if own and others and not own & others:
            warnings.warn(
                f"only the masks of {site} hold {abridged(sorted(own, key=masks.code_of))}, so "
                "those are classes of their own. All sites must mark a class with one value",
                stacklevel=2,
            )
