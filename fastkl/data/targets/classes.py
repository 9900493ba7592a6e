"""A class for each image, from its folder or from labels.csv. Case and spacing do not count."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fastkl.checks import abridged
from fastkl.data import cells, class_names, formats, table, walking
from fastkl.data.options import LoadOptions
from fastkl.data.samples import Sample, Splits, joined
from fastkl.data.targets import Target
from fastkl.data.walking import folded, subfolder

_UNREAD_IMAGES = (
    *(".heic", ".heif", ".avif", ".jp2", ".nii", ".nrrd", ".mha", ".mhd", ".svs", ".ndpi", ".npy"),
    *walking.ARCHIVES,
)
_LIKE_A_MASK = "_mask", "-mask"
_LIKE_A_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?)(set|data)?(?![a-z])"
)


class Classes(Target):
    def samples(self, root: Path, folder: Path, site: str) -> list[Sample]:
        images = subfolder(folder, "images")
        if images and table.beside(images):
            found = [Sample(path, site=site) for path in walking.images(images, root)]
            return table.applied(found, root, images, True, self.columns)
        if images and (masks := subfolder(folder, "masks")) and _stems(images) & _stems(masks):
            raise ValueError(f'{folder} holds images and masks: its layout is "masks"')
        if images and site and len(walking.folders(folder)) == 1:
            raise FileNotFoundError(f"{images} needs labels.csv or masks beside it")
        if self.columns.headers and not site:
            raise FileNotFoundError(f"columns is for a table, and {folder} has no CSV file")
        return _in_class_folders(root, folder, site)

    def classes(self, listed: Splits, used: Splits, options: LoadOptions) -> list[str]:
        options.require_no_masks()
        examples, given = {sample.label: sample.name for sample in joined(listed)}, options.classes
        known = {folded(name): name for name in given or sorted(examples, reverse=True)}
        for label, name in examples.items():
            if given and folded(label) not in known:
                raise ValueError(f"the class {label!r} of {name} is not among {abridged(given)}")
            if not given and cells.is_missing(label) and label not in name.split("/"):
                raise ValueError(
                    f"the label of {name} is {label!r}. Remove its row, or name it in classes"
                )
        if not given and not self.columns.released:
            in_table = any(label not in name.split("/") for label, name in examples.items())
            found = class_names.tally((sample.label, sample.name) for sample in joined(listed))
            class_names.require_classes(*found, in_table)
        names, trained = list(given or sorted(known.values())), {s.label for s in listed["train"]}
        known_in_train, fault = {*map(folded, trained)}, ""
        if len(names) < 2:
            fault = (
                f"every image is of the one class {names[0]!r}. Give a folder for each class, or "
                "labels.csv beside a folder called images"
            )
        elif not given and (untrained := [n for n in names if folded(n) not in known_in_train]):
            fault = (
                f"the classes {abridged(untrained)} have test images and no training images. "
                "Check their spelling, or give classes"
            )
        if fault and options.strict:
            raise ValueError(fault)
        if fault:
            warnings.warn(fault, stacklevel=2)
        if "train" in used and (lost := sorted(trained - {s.label for s in used["train"]})):
            warnings.warn(
                f"the training images chosen include none of {abridged(lost)}", stacklevel=2
            )
        return names

    def labels(self, samples: list[Sample], classes: Sequence[str]) -> Tensor:
        numbers = {folded(name): number for number, name in enumerate(classes)}
        return torch.tensor([numbers[folded(s.label)] for s in samples], dtype=torch.int64)


TARGET = Classes()


def _stems(folder: Path) -> set[str]:
    return {walking.stem(name).removesuffix("_mask") for name in walking.children(folder)}


def _in_class_folders(root: Path, folder: Path, site: str) -> list[Sample]:
    samples, classes = [], walking.folders(folder)
    for child in classes:
        label = walking.text(child.name)
        found = [Sample(path, label, site=site) for path in walking.images(child, root)]
        if not found:
            if unread := [f for f in child.rglob("*") if f.suffix.lower() in _UNREAD_IMAGES]:
                raise ValueError(f"the class {child} has no image that is read, only {unread[0]}")
            warnings.warn(f"{child} holds no images, and is no class", stacklevel=2)
        samples += found
    if not samples:
        raise FileNotFoundError(
            f"found no images in {folder}: it needs a folder for each class, or labels.csv beside "
            f"a folder called images, with files that end in {', '.join(formats.by_extension())}"
        )
    walking.warn_of_loose_files(folder, "class")
    _check_class_folders(folder, classes, samples)
    return samples


def _check_class_folders(folder: Path, classes: list[Path], samples: list[Sample]) -> None:
    """Looks for the signs that these folders are splits, sites or masks, and not classes."""
    names = sorted({sample.label for sample in samples})
    below = [{folded(each.name) for each in walking.folders(child)} for child in classes]
    kinds = {found[1] for name in names if (found := _LIKE_A_SPLIT.search(name.lower()))}
    if len(kinds) == len(names) and any(below):
        raise ValueError(
            f"{folder}: {abridged(names)} seem to be splits, not classes. Name them train and test"
        )
    for child, inner in zip(classes, below, strict=True):
        if "images" in inner and ("masks" in inner or table.beside(child / "images")):
            raise ValueError(f'{child} seems to be a site, not a class: that layout is "sites"')
    shared = sorted(name for name, n in Counter(n for ns in below for n in ns).items() if n > 1)
    if shared:
        warnings.warn(
            f"{folder}: the classes are {abridged(names)}, though several hold {abridged(shared)}. "
            'If they are sites, the layout is "sites". If splits, put train and test outermost',
            stacklevel=2,
        )
    if masks := [s.name for s in samples if walking.stem(s.image.lower())[-5:] in _LIKE_A_MASK]:
        warnings.warn(
            f"{abridged(masks, 3)} seem to be masks, but are read as images", stacklevel=2
        )
