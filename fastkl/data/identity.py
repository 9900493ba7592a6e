"""Finds the samples that belong together: a patient's, a study's, and copies of one image."""

import contextlib
import hashlib
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from fastkl.data import formats
from fastkl.data.samples import Sample
from fastkl.data.walking import folded

_BLOCK = 1 << 14
_BLOCKS = 4


def identified(root: Path, samples: Sequence[Sample]) -> tuple[list[Sample], list[set[str]]]:
    """The samples with their patients and groups, and the files of each image that has copies.

    A table's patient overrules the file's, which anonymising may have made the same for all.
    Only files that seem alike are decoded. One that can't be read is refused when it is used.
    """
    found, alike, related = [], defaultdict(list), defaultdict(list)
    for index, sample in enumerate(samples):
        file, header = root / sample.image, None
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            header = formats.read_header(file)
        if header and not sample.patient:
            if patient := folded(header.patient):
                patient = f"{sample.site}/{patient}" if sample.site else patient
                sample = sample._replace(patient=sys.intern(patient))
            elif visit := header.study or header.series:
                related[sample.site, "visit", visit].append(index)
        if sample.patient:
            related[sample.site, "patient", sample.patient].append(index)
        if header:
            alike[hashlib.sha256(excerpt(file, *header.stored)).digest()].append(index)
        found.append(sample)
    copies = [
        same
        for indices in alike.values()
        if len(indices) > 1
        for same in _by_key(indices, [_pixels(root / found[i].image) for i in indices])
    ]
    # A site's split must not depend on the sites beside it, and a given split stays as it is.
    places = [(sample.site, sample.split) for sample in found] if copies else []
    linked = [own for same in copies for own in _by_key(same, [places[i] for i in same])]
    files = [{found[index].image for index in same} for same in copies]
    return _grouped(found, [*related.values(), *linked]), files


def excerpt(path: Path, start: int = 0, end: int | None = None) -> bytes:
    """The length of a file or of a part, and 64 KB spread over it."""
    with open(path, "rb") as file:
        length = (os.fstat(file.fileno()).st_size if end is None else end) - start
        if length <= _BLOCK * _BLOCKS:
            return b"%d:%b" % (length, os.pread(file.fileno(), length, start))
        starts = (start + (length - _BLOCK) * block // (_BLOCKS - 1) for block in range(_BLOCKS))
        return b"%d:%b" % (length, b"".join(os.pread(file.fileno(), _BLOCK, at) for at in starts))


def _pixels(file: Path) -> Hashable:
    """None if it is blank, since a model can learn nothing of one blank image from another."""
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        values = formats.read_image(file).values
        if (values != values[0, 0]).any():
            return values.shape, hashlib.sha256(values.tobytes()).digest()
    return None


def _by_key(indices: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    """Those that share a key other than None."""
    sets = defaultdict(list)
    for index, key in zip(indices, keys, strict=True):
        sets[key].append(index)
    return [same for key, same in sets.items() if key is not None and len(same) > 1]


def _grouped(samples: list[Sample], sets: Iterable[list[int]]) -> list[Sample]:
    """Joins the sets that overlap. A group is named after its first file."""
    parents: dict[int, int] = {}

    def top(index: int) -> int:
        while (parent := parents.setdefault(index, index)) != index:
            parents[index], index = parents[parent], parent
        return index

    for members in sets:
        tops = sorted({*map(top, members)}, key=lambda index: samples[index].name)
        parents |= dict.fromkeys(tops, tops[0])
    for index in list(parents):
        samples[index] = samples[index]._replace(group=samples[top(index)].name)
    return samples
