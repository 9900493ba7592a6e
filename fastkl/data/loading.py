"""A data set by its name, or a folder by its layout."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import torch
from torch.nn import functional as F

from fastkl import checks
from fastkl.data import listing
from fastkl.data.imageset import ImageSet

logger = logging.getLogger(__name__)

Source = Literal[
    "cifar10", "cifar100", "mnist", "fashion-mnist", "kvasir-seg", "classes", "masks", "sites"
]
_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
LAYOUTS = "classes", "masks", "sites"
SOURCES = get_args(Source)


def load(
    name_or_layout: Source,
    root: str | os.PathLike[str],
    split: Literal["train", "test"],
    *,
    size: int | None = None,
) -> ImageSet:
    """Reads a standard data set, or a folder of your own images, into memory.

    It needs the `recipes` extra.

    Args:
        name_or_layout: The name of a data set that is kept in `root`: `"cifar10"`, `"cifar100"`,
            `"mnist"` and `"fashion-mnist"` are downloaded if they are absent, and `"kvasir-seg"`
            is not. Or the layout of `root` itself: `"classes"` has a folder for each class,
            `"masks"` has the folders `images` and `masks`, and `"sites"` has a folder for each
            site in either of those layouts.
        root: The folder.
        split: `"train"` or `"test"`. Without folders of those names, a fifth of each class is
            the test split, chosen by the files' names.
        size: The side of the square that images are resized to. By default they keep their size
            if all have the same one, and otherwise become 224×224.

    Returns:
        That split's images and targets.

    Raises:
        FileNotFoundError: If the folder lacks that layout, an image has no mask or a mask no
            image, or a data set can't be downloaded.
        ValueError: If an argument is unknown, a file can't be used, or the images would take over
            half of the machine's memory. The message names the file.

    Examples:
        >>> import pathlib, tempfile
        >>> from PIL import Image
        >>> with tempfile.TemporaryDirectory() as root:
        ...     for name in ("cat", "dog"):
        ...         pathlib.Path(root, name).mkdir()
        ...         for number in range(5):
        ...             Image.new("RGB", (40, 30)).save(f"{root}/{name}/{number}.png")
        ...     images = fastkl.data.load("classes", root, "train", size=16)
        >>> images.classes, images.pixels.shape
        (['cat', 'dog'], torch.Size([8, 3, 16, 16]))
    """
    return load_splits(
        name_or_layout, root, [checks.choice("split", split, ("train", "test"))], size
    )[0]


def load_splits(
    source: str, root: str | os.PathLike[str], splits: Sequence[str], size: int | None
) -> list[ImageSet]:
    """Like `load`, but lists the folder only once for several splits."""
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

    logger.info("reading %s's %s split through torchvision", name, split)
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
