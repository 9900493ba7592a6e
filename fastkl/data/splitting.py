"""The second step: chooses the samples that are held out. A group is never divided."""

import hashlib
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby

import numpy as np

from fastkl.data.samples import Sample, Splits, in_order, joined
from fastkl.data.walking import folded

TEST_SHARE = 0.2


def split(samples: Iterable[Sample], site: str = "", released: bool = False) -> Splits:
    """Each site's samples as they were given, or else with a fifth of each class for testing.

    The names within a site's folder choose that fifth, so it is the same under any site's name.
    With `site`, the samples' root is that one site's folder. `released` is for the runs of release
    0.2.0, in which the site's name counted.
    """
    splits: Splits = {"train": [], "test": []}
    for _, members in groupby(samples, lambda sample: sample.site):
        own = in_order(members)
        held = set() if own[0].split else _fifth(own, site, released)
        for index, sample in enumerate(own):
            splits[sample.split or ("test" if index in held else "train")].append(sample)
    return splits


def _fifth(samples: list[Sample], site: str, released: bool) -> set[int]:
    firsts = {sample.name: sample for sample in samples if sample.group == sample.name}

    def digest(index: int) -> bytes:
        first = firsts.get(samples[index].group, samples[index])
        key = first.patient or os.path.splitext((site and f"{site}/") + first.name)[0]
        return hashlib.sha256(key.removeprefix(prefix).encode()).digest()

    prefix = f"{samples[0].site}/" if samples[0].site and not released else ""
    classes = [sys.intern(folded(sample.label)) for sample in samples]
    return _held(sorted(range(len(samples)), key=digest), classes, _groups(samples), TEST_SHARE)


def _groups(samples: list[Sample]) -> list[str]:
    return [sample.group or sample.patient for sample in samples]


def used(
    splits: Splits,
    samples: int | None,
    validation: bool,
    as_one: bool = False,
    released: bool = False,
) -> Splits:
    """The part that a run reads. With `validation`, its test split is a part of train."""
    if validation:
        train = splits["train"]
        strata = [(sample.site, folded(sample.label)) for sample in train]
        sites = None if released else [sample.site for sample in train]
        parts = hold_out(strata, _groups(train), TEST_SHARE, sites)
        splits = {name: [train[i] for i in part] for name, part in zip(splits, parts, strict=True)}
    if as_one:
        splits = {"all": in_order(joined(splits))}
    return {name: [own[i] for i in sampled(len(own), samples)] for name, own in splits.items()}


def hold_out(
    classes: Sequence[Hashable],
    patients: Sequence[str] | None,
    share: float,
    sites: Sequence[Hashable] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The positions that are kept and those that are held out, the same for every seed.

    With `sites`, each site's are those that it would choose alone.
    """
    if sites and len({*sites}) > 1:
        kept, held = [], []
        for site in dict.fromkeys(sites):
            own = [index for index, each in enumerate(sites) if each == site]
            parts = hold_out(
                [classes[i] for i in own], patients and [patients[i] for i in own], share
            )
            kept.append(np.take(own, parts[0]))
            held.append(np.take(own, parts[1]))
        return np.concatenate(kept), np.concatenate(held)
    count = len(classes)
    order = _shuffled(count)
    if not patients or not any(patients):
        return order[round(share * count) :], order[: round(share * count)]
    taken = np.isin(order, list(_held(order.tolist(), classes, patients, share)))
    return order[~taken], order[taken]


def sampled(count: int, samples: int | None) -> np.ndarray:
    return _shuffled(count)[:samples] if samples and samples < count else np.arange(count)


def _shuffled(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)


def _held(
    order: Iterable[int], classes: Sequence[Hashable], patients: Sequence[str], share: float
) -> set[int]:
    """Takes patients in that order, while they bring their class nearer to its share.

    A patient with several classes counts for the rarest, which most needs to be on both sides.
    """
    sizes, images = Counter(classes), Counter(filter(None, patients))
    rarest: dict[str, Hashable] = {}
    for patient, name in zip(patients, classes, strict=True):
        if patient and sizes[name] < sizes[rarest.setdefault(patient, name)]:
            rarest[patient] = name
    missing: dict[Hashable, float] = defaultdict(float)
    for patient, name in zip(patients, classes, strict=True):
        missing[rarest.get(patient, name)] += 1
    missing = {name: share * size for name, size in missing.items()}
    held: set[int] = set()
    decided: dict[str, bool] = {}
    for index in order:
        patient = patients[index]
        taken = decided.get(patient)
        if taken is None:
            name, size = rarest.get(patient, classes[index]), images.get(patient, 1)
            taken = size < 2 * missing[name]
            missing[name] -= size * taken
            if patient:
                decided[patient] = taken
        if taken:
            held.add(index)
    return held
