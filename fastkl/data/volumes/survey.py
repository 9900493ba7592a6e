"""Finds the one reader that suits a folder's cases, and refuses the cases that it can't pair."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastkl.checks import abridged
from fastkl.data.options import LoadOptions
from fastkl.data.samples import Sample, Splits, are_one_sites, joined
from fastkl.data.volumes import cases, decathlon, grid, intensity
from fastkl.data.volumes.cases import Case
from fastkl.data.volumes.reader import VolumeReader, marks_in

logger = logging.getLogger(__name__)

_LARGEST_PATCH = 128 * 128 * 64
_STEP = 8
"""A patch's sides are its multiples, so that a U-Net can halve them."""
_MOST_FAULTS = 10


def described(root: Path, samples: Sequence[Sample]) -> decathlon.Description:
    """By each dataset.json from the root down to the folders of images."""
    images = {Path(sample.image).parent for sample in samples}
    return decathlon.described(sorted({root / above for each in images for above in each.parents}))


def reader(root: Path, used: Splits, options: LoadOptions) -> VolumeReader:
    """It opens every header, and reads every mask. The training cases give the geometry."""
    samples, given = joined(used), options.reader
    if given is not None and not isinstance(given, VolumeReader):
        raise ValueError(f"{root} holds volumes, but the model is for flat images")
    if options.size or options.channels:
        raise ValueError("size and channels are not for volumes")
    stated = described(root, samples)
    named = options.modalities or stated.modalities
    modalities = given.modalities if given else named or _modalities(root / samples[0].image)
    grids = _grids(root, samples, modalities)[: len(used.get("train") or samples)]
    found = given
    if found is None:
        spacing = options.spacing or [
            float(f"{each:.4g}") for each in np.median([g.upright.spacing for g in grids], 0)
        ]
        patch = options.patch or _patch(np.median([g.shape_at(spacing) for g in grids], 0), spacing)
        values = _mask_values(root, samples, options, list(stated.classes))
        found = VolumeReader.of(patch, spacing, modalities, options.window, values, options.ignore)
    _require_same_meanings(stated, found, options.classes or ())
    logger.info(
        "%s is read at %s mm, in patches of %s",
        *(abridged(modalities), grid.sides(found.spacing), grid.sides(found.patch)),
    )
    return found


def _modalities(path: Path) -> list[str]:
    case = Case(path)
    if len(case.parts) > 1:
        return [cases.channel_name(path, part) for part in case.parts]
    pairs = zip(case.modalities, case.values(), strict=True)
    return [stated or ("CT" if intensity.shows_air(values) else "MR") for stated, values in pairs]


def _grids(root: Path, samples: Sequence[Sample], modalities: Sequence[str]) -> list[grid.Grid]:
    """Names several faulty cases at once, since mending them one run at a time is slow."""
    grids, faults = [], []
    for sample in samples:
        try:
            case = Case(root / sample.image, modalities)
            with cases.naming(case.path):
                case.grid.require_same(Case(root / sample.mask).grid, "its mask")
            grids.append(case.grid)
        except ValueError as error:
            faults.append(str(error))
        if len(faults) == _MOST_FAULTS:
            break
    if faults:
        raise ValueError("\n".join(faults))
    return grids


def _require_same_meanings(
    stated: decathlon.Description, reader: VolumeReader, classes: Sequence[str]
) -> None:
    """Other words are allowed, but the same word at another place is a mistake."""
    for own, wanted in (
        (stated.classes, dict(zip(map(int, reader.mask_values), classes, strict=False))),
        (dict(enumerate(stated.modalities)), dict(enumerate(reader.modalities))),
    ):
        for number, name in wanted.items():
            places = [place for place, other in own.items() if other.casefold() == name.casefold()]
            if places and number not in places:
                raise ValueError(f"dataset.json numbers {name} {places[0]}, and not {number}")


def _patch(shape: np.ndarray, spacing: Sequence[float]) -> list[int]:
    """The typical case, cut down where it is longest in millimetres."""
    sides = np.maximum(shape // _STEP, 1).astype(int) * _STEP
    while math.prod(sides) > _LARGEST_PATCH:
        sides[np.argmax(sides * spacing * (sides > _STEP))] -= _STEP
    return sides.tolist()


def _mask_values(
    root: Path, samples: Sequence[Sample], options: LoadOptions, stated: Sequence[int]
) -> Sequence[int | str]:
    used: dict[str, set[int]] = defaultdict(set)
    for sample in samples:
        used[sample.site].update(set(marks_in(root / sample.mask)[1]) - {options.ignore})
    every, count = sorted(set().union(*used.values())), len(options.classes or ())
    values: Sequence[int | str] = [value for value in stated if value != options.ignore]
    values = options.mask_values or (range(count) if set(values) <= set(range(count)) else values)
    if not values:
        _require_values_in_common(used)
        values = sorted({0, *every})
    if not set(every) - {values[0]} and not are_one_sites(samples):
        raise ValueError(f"every mask is empty, {root / samples[0].mask} among them")
    if not set(every) <= set(values) or count not in (0, len(values)):
        raise ValueError(
            f"the masks in {root} hold {abridged(every)}, but the {count or len(values)} classes "
            f"are marked by {abridged(values)}. Give mask_values, or ignore"
        )
    for site, own in used.items():
        if lacking := [value for value in values[1:] if value not in own]:
            warnings.warn(
                f"no mask of {site or root} holds {abridged(lacking)}. If that is there but was "
                "not outlined, the model is taught that it is background",
                stacklevel=2,
            )
    return values


def _require_values_in_common(used: dict[str, set[int]]) -> None:
    """As when one site marks an organ 1 and another 255."""
    for site, own in used.items():
        others = set().union(*(each for name, each in used.items() if name != site)) - {0}
        if own - {0} and others and not own & others:
            raise ValueError(
                f"the masks of {site} hold {abridged(sorted(own - {0}))}, and those of the other "
                f"sites {abridged(sorted(others))}. Mark a class with one value at all sites, or "
                "if these are different classes, give mask_values"
            )
