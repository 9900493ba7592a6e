"""Several findings an image. Each is present, absent or not known."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastkl.checks import abridged
from fastkl.data import cells, class_names
from fastkl.data.options import LoadOptions
from fastkl.data.samples import UNCERTAIN, UNKNOWN, Sample, Splits, are_one_sites, joined
from fastkl.data.targets.classes import Classes
from fastkl.data.walking import folded

_NONE = "no finding", "no findings", "none"


class Findings(Classes):
    """It is no layout: a table of classes becomes one of findings, by `labels` or by its lists."""

    def classes(self, listed: Splits, used: Splits, options: LoadOptions) -> list[str]:
        options.require_no_masks()
        given, samples = self.columns.labels or options.classes or (), joined(listed)
        if options.classes and tuple(options.classes) != given:
            raise ValueError("labels names the findings, so leave classes out")
        counts, examples = class_names.tally((n, s.name) for s in samples for n, _ in _entries(s))
        wanted = {*map(folded, given)}
        others = [name for name in counts if folded(name) not in (*wanted, *_NONE)]
        for name in others:
            _check_unnamed(name, examples[name], [*given, "No Finding"] if given else [])
        if given:
            _check_named_somewhere(samples, given)
        else:
            class_names.require_spelt_alike(counts, examples, "labels")
            for name in class_names.lists(counts):
                raise ValueError(f"{name!r} of {examples[name]} needs | between its findings")
        names = list(given or sorted(others))
        # One site of a study may lack a finding, and so may the images that a model is tested on.
        if not options.reader and not are_one_sites(samples):
            train = self.labels(listed["train"] if options.strict else samples, names)
            _check_learnable(names, train, others, options.strict)
        return names

    def labels(self, samples: list[Sample], classes: Sequence[str]) -> Tensor:
        numbers = {folded(name): number for number, name in enumerate(classes)}
        rows: dict[str, list[int]] = {}
        for sample in samples:
            if sample.findings not in rows:
                row = rows[sample.findings] = [0] * len(classes)
                for name, value in _entries(sample):
                    if folded(name) in numbers:
                        row[numbers[folded(name)]] = value
        found = [rows[sample.findings] for sample in samples]
        return torch.tensor(found, dtype=torch.int8).view(len(samples), len(classes))


def are_listed(samples: list[Sample]) -> bool:
    """Whether a table has lists. A class's folder may have any name."""
    return any("|" in s.label and s.label not in s.name.split("/") for s in samples)


def of(sample: Sample) -> Sample:
    """It has no class, so the split is the same whichever findings are asked for."""
    return sample._replace(label="", findings=sample.label)


def _entries(sample: Sample) -> Iterator[tuple[str, int]]:
    for entry in filter(None, map(str.strip, sample.findings.split("|"))):
        name = entry.removeprefix(UNCERTAIN).strip() or entry
        yield name, 1 if name == entry else UNKNOWN


def _check_unnamed(name: str, example: str, given: Sequence[str]) -> None:
    """It would become a finding, or if `given` names those, count for their absence."""
    if cells.is_missing(name):
        raise ValueError(f"the label of {example} is {name!r}. Remove its row")
    parts = {folded(part).strip("[]'\" ") for part in re.split("[,;/+&]", name)}
    for meant in given:
        if class_names.resemble(name, meant) or folded(meant) in parts:
            raise ValueError(
                f"{name!r}, a label of {example}, seems to mean {meant!r}. Correct it, with | "
                "between findings, or add it to labels"
            )


def _check_named_somewhere(samples: list[Sample], given: Sequence[str]) -> None:
    """A site whose lists are in other words would seem to have only healthy patients."""
    seen: dict[str, set[str]] = defaultdict(set)
    for sample in {(sample.site, sample.findings): sample for sample in samples}.values():
        seen[sample.site] |= {folded(name) for name, _ in _entries(sample)} - {*_NONE}
    for site, names in seen.items():
        if names and names.isdisjoint(map(folded, given)):
            raise ValueError(
                f"the images{site and f' of {site}'} have {abridged(sorted(names), 30)}, and none "
                f"of the labels {abridged(given)}. If that is right, give each a column of zeros"
            )


def _check_learnable(names: list[str], train: Tensor, others: list[str], strict: bool) -> None:
    for value, state in ((1, "present"), (0, "absent")):
        seen = (train == value).any(0).tolist()
        if lacking := [name for name, some in zip(names, seen, strict=True) if not some]:
            fault = (
                f"{abridged(lacking)} are {state} in no training image: leave them out of labels"
            )
            if not value:
                fault += ", or write 0 where they are. A blank and -1 mean that it is not known"
            elif others:
                fault += f". The images have {abridged(sorted(others), 30)}"
            if strict:
                raise ValueError(fault)
            warnings.warn(fault, stacklevel=2)
