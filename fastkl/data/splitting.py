"""Chooses the images that are held out, or sampled. A patient is never divided."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

TEST_SHARE = 0.2


def test_positions(
    names: Sequence[str], classes: Sequence[str], patients: Sequence[str]
) -> set[int]:
    """A fifth of each class, chosen by the names of the patients, or else of the files."""

    def digest(index: int) -> bytes:
        key = patients[index] or os.path.splitext(names[index])[0]
        return hashlib.sha256(key.encode()).digest()

    return _held(sorted(range(len(names)), key=digest), classes, patients, TEST_SHARE)


def hold_out(
    classes: Sequence[Hashable], patients: Sequence[str] | None, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """The positions that are kept and those that are held out, the same for every seed."""
    count = len(classes)
    order = shuffled(count)
    if not patients or not any(patients):
        return order[round(share * count) :], order[: round(share * count)]
    held = np.isin(order, list(_held(order.tolist(), classes, patients, share)))
    return order[~held], order[held]


def sampled(count: int, samples: int | None) -> np.ndarray:
    return shuffled(count)[:samples] if samples and samples < count else np.arange(count)


def shuffled(count: int) -> np.ndarray:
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
