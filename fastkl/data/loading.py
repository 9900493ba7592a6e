"""A data set by its name, or a folder by its layout."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn import functional as F

from fastkl import checks
from fastkl.data import listing
from fastkl.data.imageset import ImageSet

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
LAYOUTS = "classes", "masks", "sites"
SOURCES = *_TORCHVISION, "kvasir-seg", *LAYOUTS


def load(
    name_or_layout: str, root: str | os.PathLike[str], split: str, *, size: int | None = None
) -> ImageSet:
    """The "train" or "test" images, in memory.

    Args:
        name_or_layout: "cifar10", "cifar100", "mnist", "fashion-mnist" or "kvasir-seg", kept in
            `root`; or the layout of `root` itself: "classes", "masks" or "sites".
        size: the side to resize to. By default images keep their size, or get 224 if it varies.
    """
    return load_splits(
        name_or_layout, root, [checks.choice("split", split, ("train", "test"))], size
    )[0]


def load_splits(
    source: str, root: str | os.PathLike[str], splits: Sequence[str], size: int | None
) -> list[ImageSet]:
    from fastkl.data import folders

    checks.choice("the data", source, SOURCES)
    folder = Path(root).expanduser()
    if size is not None:
        checks.integer("size", size)
    if source == "kvasir-seg":
        source, folder = "masks", _kvasir_folder(folder)
    elif source in _TORCHVISION:
        places = listing.subfolder(folder, source), folder
        found = [place for place in places if place and listing.subfolder(place, "train")]
        if not found:
            return [_from_torchvision(source, folder, split, size) for split in splits]
        source, folder = "classes", found[0]
    return folders.read(listing.of_layout(source, folder), splits, size)


def _kvasir_folder(root: Path) -> Path:
    folder = listing.subfolder(root, "kvasir-seg") or root
    if not listing.subfolder(folder, "images"):
        raise FileNotFoundError(
            "Kvasir-SEG is for research and education only, so download it yourself from "
            f"https://datasets.simula.no/kvasir-seg/ and unzip it in {root}, which should then "
            "hold Kvasir-SEG/images and Kvasir-SEG/masks"
        )
    return folder


def _from_torchvision(name: str, root: Path, split: str, size: int | None) -> ImageSet:
    from torchvision import datasets

    from fastkl.data.folders import require_room

    try:
        found = getattr(datasets, _TORCHVISION[name])(root, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise FileNotFoundError(
            f"can't download {name} ({error}). Put torchvision's files for it in {root}, or "
            f"one folder of images per class in {root / name / 'train'} and beside it in test"
        ) from error
    pixels = torch.as_tensor(found.data)
    pixels = pixels.reshape(*pixels.shape[:3], -1).permute(0, 3, 1, 2).contiguous()
    if size is not None and size != pixels.shape[2]:
        require_room((*pixels.shape[:2], size, size), 1)
        mode = "area" if size < pixels.shape[2] else "bilinear"
        pieces = (F.interpolate(piece.float(), size, mode=mode) for piece in pixels.split(256))
        pixels = torch.cat([piece.round_().byte() for piece in pieces])
    names = [str(index) for index in range(len(pixels))]
    return ImageSet(pixels, torch.as_tensor(found.targets), names, list(found.classes))
