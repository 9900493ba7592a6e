"""The published data sets that are known by name."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from fastkl import extras
from fastkl.checks import abridged
from fastkl.data import memory, splitting, walking
from fastkl.data.imageset import Images, ImageSet
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader

logger = logging.getLogger(__name__)

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
NAMES = *_TORCHVISION, "kvasir-seg"


def kvasir_folder(root: Path) -> Path:
    folder = walking.subfolder(root, "kvasir-seg") or root
    if not walking.subfolder(folder, "images"):
        raise FileNotFoundError(
            "Kvasir-SEG is for research and education only, so download it yourself from "
            f"https://datasets.simula.no/kvasir-seg/ and unzip it in {root}, which should then "
            "hold Kvasir-SEG/images and Kvasir-SEG/masks"
        )
    return folder


@dataclass(frozen=True)
class Published:
    """Like a Datalist, for torchvision's own files."""

    name: str
    root: Path
    _parts: dict[str, ImageSet] = field(default_factory=dict, compare=False)

    def fingerprint(self, samples: int | None, validation: bool) -> str:
        digest, (train, test) = hashlib.sha256(), map(self._part, ("train", "test"))
        for tensor in (train.pixels, test.pixels, train.targets, test.targets):
            digest.update(tensor.numpy().data)
        return digest.hexdigest()

    def read(self, wanted: Sequence[str], options: LoadOptions) -> list[Images]:
        options.require_no_masks()
        if options.window is not None:
            raise ValueError(f"a window is for deep images, and those of {self.name} have 8 bits")
        sets: list[Images] = [self._split(split, options) for split in wanted]
        self._parts.clear()  # The sets may be a small part of them.
        return sets

    def _split(self, split: str, options: LoadOptions) -> ImageSet:
        images = self._part("train" if options.validation else split)
        if options.validation and split != "all":
            images = images.take(images.hold_out()[split == "test"])
        if options.samples and options.samples < len(images):
            images = images.take(torch.from_numpy(splitting.sampled(len(images), options.samples)))
        if options.classes:
            known = {walking.folded(name): number for number, name in enumerate(options.classes)}
            if lacking := [name for name in images.classes if walking.folded(name) not in known]:
                raise ValueError(f"classes lacks {abridged(lacking)}, which {self.name} has")
            numbers = torch.tensor([known[walking.folded(name)] for name in images.classes])
            images = replace(images, targets=numbers[images.targets], classes=list(options.classes))
        channels, height, width = images.shape
        reader = options.adapt(options.reader_for((width, height), channels))
        return replace(images, pixels=_as_read_by(reader, images.pixels), reader=reader)

    def _part(self, split: str) -> ImageSet:
        if split not in self._parts:
            self._parts[split] = _from_torchvision(self.name, self.root, split)
        return self._parts[split]


def _from_torchvision(name: str, root: Path, split: str) -> ImageSet:
    with extras.needing("recipes"):
        from torchvision import datasets

    logger.info("reading %s's %s split through torchvision", name, split)
    sides = (True, False) if split == "all" else (split == "train",)
    try:
        parts = [getattr(datasets, _TORCHVISION[name])(root, train=t, download=True) for t in sides]
    except (OSError, RuntimeError) as error:
        raise FileNotFoundError(
            f"can't download {name} ({error}). Put torchvision's files for it in {root}, or "
            f"one folder of images per class in {root / name / 'train'} and beside it in test"
        ) from error
    pixels = torch.cat([torch.as_tensor(part.data) for part in parts])
    pixels = pixels.reshape(*pixels.shape[:3], -1).permute(0, 3, 1, 2).contiguous()
    targets = torch.cat([torch.as_tensor(part.targets) for part in parts])
    names = [str(index) for index in range(len(pixels))]
    return ImageSet(pixels, targets, names, list(parts[0].classes))


def _as_read_by(reader: ImageReader, pixels: Tensor) -> Tensor:
    if reader.shape != pixels.shape[1:]:
        memory.require_room(len(pixels) * reader.nbytes, len(pixels), reader)
        pixels = torch.cat([_converted(piece.float(), reader) for piece in pixels.split(256)])
    return pixels if reader.dtype == torch.uint8 else pixels / 255


def _converted(pixels: Tensor, reader: ImageReader) -> Tensor:
    from torchvision.transforms.v2.functional import rgb_to_grayscale

    if reader.channels != pixels.shape[1]:
        pixels = rgb_to_grayscale(pixels, reader.channels)
    mode = "area" if reader.height < pixels.shape[2] else "bilinear"
    return F.interpolate(pixels, reader.shape[1:], mode=mode).round_().byte()
