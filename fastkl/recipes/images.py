"""The experiments' images, held in memory as normalised tensors."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

VALIDATION_SIZE = 5000


class Images(NamedTuple):
    pixels: Tensor
    labels: Tensor

    def take(self, indices: Tensor) -> "Images":
        return Images(self.pixels[indices], self.labels[indices])


class Splits(NamedTuple):
    train: Images
    validation: Images
    test: Images


def digits() -> Splits:
    """The 8×8 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI)."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    images = Images(torch.tensor(bunch.images).float()[:, None], torch.tensor(bunch.target))
    rest, test = _hold_out(images, 400)
    return _normalised(*_hold_out(rest, 0), test)


def halved(name: str, root: Path) -> Splits:
    """ "fashion-mnist" or "cifar100" at half resolution, with a validation split held out."""
    train, test = (_read(name, root, split) for split in ("train", "test"))
    return _normalised(*_hold_out(train, min(VALIDATION_SIZE, len(train.labels) // 5)), test)


def _read(name: str, root: Path, split: str) -> Images:
    from torchvision import datasets

    folder = root / name / split
    if folder.is_dir():
        found = datasets.ImageFolder(str(folder))
        pixels, labels = np.stack([np.asarray(image) for image, _ in found]), found.targets
    else:
        source = {"fashion-mnist": datasets.FashionMNIST, "cifar100": datasets.CIFAR100}[name]
        try:
            found = source(str(root), train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise FileNotFoundError(
                f"can't download {name} ({error}). Put torchvision's files for it in {root}, or "
                f"one folder of images per class in {root / name / 'train'} and beside it in test"
            ) from error
        pixels, labels = np.asarray(found.data), found.targets
    channels_last = torch.from_numpy(pixels.reshape(*pixels.shape[:3], -1))
    halves = F.avg_pool2d(channels_last.permute(0, 3, 1, 2).float(), 2)
    return Images(halves, torch.as_tensor(labels))


def _hold_out(images: Images, count: int) -> tuple[Images, Images]:
    order = torch.randperm(len(images.labels), generator=torch.Generator().manual_seed(0))
    return images.take(order[count:]), images.take(order[:count])


def _normalised(train: Images, *others: Images) -> Splits:
    mean, deviation = train.pixels.mean(), train.pixels.std()
    return Splits(*(Images((x - mean) / deviation, labels) for x, labels in (train, *others)))
