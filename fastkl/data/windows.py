"""The range of values that deep images are scaled by, which is one for all of them."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastkl.data import decoding, splitting
from fastkl.data.listing import ImageFile

Window = tuple[float, float]
"""The values that become black and white."""
Extremes = dict[str, np.ndarray]
"""For each site, the lowest and the highest value of some of its images, as [N, 2]."""

_FILES_PER_SITE = 100
_LEAST_CONTRAST = 0.1
"""Of the window, that a site's typical image should span."""


def survey(root: Path, deep: Sequence[ImageFile]) -> Extremes:
    by_site = defaultdict(list)
    for entry in deep:
        by_site[entry.site].append(entry)
    extremes = {}
    for site, entries in by_site.items():
        chosen = splitting.sampled(len(entries), _FILES_PER_SITE)
        images = (decoding.read_image(root / entries[index].image).values for index in chosen)
        extremes[site] = np.array([(values.min(), values.max()) for values in images], float)
    return extremes


def infer(extremes: Extremes) -> Window:
    """Widens the values' range to a bit depth, so that other images of the kind fit it too."""
    found = np.concatenate(list(extremes.values()))
    low, high = float(found.min()), float(found.max())
    bottom, top = 0 - _power_of_two(-low), _power_of_two(high)
    if top > 1 and high <= top - 1 and (found == found.round()).all():
        top -= 1
    if low == high or high - low >= (top - bottom) / 4:
        return (bottom, top) if bottom < top else (0.0, 1.0)
    # Far from zero, as when Hounsfield units are stored with 32,768 added.
    step = _power_of_two(high - low) / 4
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 0.0


def check(extremes: Extremes, window: Window) -> None:
    """Warns of a site whose images would be nearly flat."""
    for site, found in extremes.items():
        spans = np.diff(found.clip(*window)) / (window[1] - window[0])
        if np.median(spans) < _LEAST_CONTRAST:
            low, high = np.median(found, 0)
            warnings.warn(
                f"a typical image{f' of {site}' if site else ''} has values from {low:g} to "
                f"{high:g}, which span under a tenth of the window {window[0]:g} to "
                f"{window[1]:g}. Give a window that suits the images, and store all in one unit",
                stacklevel=2,
            )
