"""One image of a folder, and what belongs to it."""

from collections.abc import Iterable
from typing import NamedTuple

from fastkl.data.walking import text

TRAIN_NAMES = "train", "training"
VALIDATION_NAMES = "val", "valid", "validation"
TEST_NAMES = "test", "testing", *VALIDATION_NAMES
"""In order of preference, where there are several."""
IGNORE_INDEX = 255
"""The class number of a mask's ignored pixels."""
UNKNOWN = -1
"""The target of a finding that is blank or uncertain."""
UNCERTAIN = "?"
"""Stands before such a finding in a list."""


class Sample(NamedTuple):
    """Paths are relative to the root, and are strings: a Path takes several times the memory."""

    image: str
    label: str = ""
    mask: str = ""
    site: str = ""
    patient: str = ""
    split: str = ""
    """Empty unless a folder or a table gives it."""
    group: str = ""
    """The name of the first sample that this must stay with: its patient's, or a copy of it."""
    findings: str = ""
    """In place of a label, as in "Edema|?Mass"."""
    validation: bool = False
    """Whether a folder or a table sets it aside, in the training split, for choosing a model."""

    @property
    def name(self) -> str:
        return text(self.image)


Splits = dict[str, list[Sample]]


def in_order(samples: Iterable[Sample]) -> list[Sample]:
    return sorted(samples, key=lambda sample: sample.name)


def are_one_sites(samples: Iterable[Sample]) -> bool:
    """One site of a study may lack any class, since the others can teach it."""
    sites = {sample.site for sample in samples}
    return len(sites) == 1 and sites != {""}


def joined(splits: Splits) -> list[Sample]:
    return [sample for samples in splits.values() for sample in samples]
