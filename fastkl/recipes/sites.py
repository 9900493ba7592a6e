"""A run's data: held once, with each client's share as indices into it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastkl import data
from fastkl.data import ImageSet
from fastkl.data.imageset import as_floats
from fastkl.data.listing import TEST_SHARE
from fastkl.data.loading import load_splits
from fastkl.recipes.config import Config

CENTRE, SPREAD = 0.5, 0.25
"""Models see (pixel − CENTRE) / SPREAD. These are fixed, since statistics would leak."""
_OFFSET = torch.tensor(-CENTRE / SPREAD)
_AREA_GROUPS = 8
_PIECE = 256


class Share(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, images: ImageSet, indices: np.ndarray) -> None:
        self.images, self.indices = images, torch.from_numpy(indices)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return model_inputs(self.images, self.indices[index])

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        inputs, targets = self[indices]
        return list(zip(inputs.unbind(), targets.unbind(), strict=True))


def model_inputs(images: ImageSet, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`indices` may have any shape."""
    pixels = images.pixels.index_select(0, indices.flatten()).view(
        *indices.shape, *images.pixels.shape[1:]
    )
    white = 255 if pixels.dtype == torch.uint8 else 1
    inputs, targets = pixels.float(), images.targets[indices]
    # One pass, in place: this runs in every step.
    torch.add(_OFFSET, inputs, alpha=1 / (white * SPREAD), out=inputs)
    return inputs, targets if images.classes else targets.float()


@dataclass(frozen=True)
class Sites:
    names: Sequence[str]
    train: list[Share]
    test: list[Share]
    """Each client's have its mix of classes, and its corruptions."""
    groups: np.ndarray
    """Each training sample's class, or for masks its quantile of marked area."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train[0].images.pixels.shape[1:])

    @property
    def classes(self) -> int:
        """0 for masks."""
        return len(self.train[0].images.classes)

    def description(self) -> dict[str, Any]:
        """What a run's folder keeps."""
        areas = [f"area {group + 1}" for group in range(_AREA_GROUPS)]
        labels = list(self.train[0].images.classes) or areas
        clients = [
            {
                "name": name,
                "counts": np.bincount(
                    self.groups[train.indices.numpy()], minlength=len(labels)
                ).tolist(),
                "train": [train.images.names[index] for index in train.indices.tolist()],
                "test": [test.images.names[index] for index in test.indices.tolist()],
            }
            for name, train, test in zip(self.names, self.train, self.test, strict=True)
        ]
        return {"shape": list(self.shape), "labels": labels, "clients": clients}


def prepare(config: Config) -> Sites:
    train, test = _splits(config.data, config.root, config.size, config.samples, config.validation)
    if not len(test):
        raise ValueError(f"{config.root} has too few images to hold any out for testing")
    groups, test_groups = _groups(train, train), _groups(test, train)
    if train.sites is not None and test.sites is not None:
        names = list(train.site_names)
        parts, test_parts = (
            _by_owner(each.numpy(), len(names)) for each in (train.sites, test.sites)
        )
    else:
        names = [f"client {client}" for client in range(config.client_count)]
        parts = data.dirichlet_partition(
            groups, len(names), config.alpha, imbalance=config.imbalance, seed=config.seed
        )
        test_parts = _matching(test_groups, groups, parts, config.seed)
    if empty := [name for name, part in zip(names, parts, strict=True) if not len(part)]:
        raise ValueError(f"{empty[0]} is left with no training images")
    if config.jpeg_clients > len(names):
        raise ValueError(
            f"jpeg_clients is {config.jpeg_clients}, but there are {len(names)} clients"
        )
    train, test = _corrupted(train, parts, config, 0), _corrupted(test, test_parts, config, 1)
    return Sites(
        names, [Share(train, p) for p in parts], [Share(test, p) for p in test_parts], groups
    )


@functools.lru_cache(maxsize=2)
def _loaded(source: str, root: str, size: int | None) -> list[ImageSet]:
    return load_splits(source, root, ("train", "test"), size)


def _splits(
    source: str, root: str, size: int | None, samples: int | None, validation: bool
) -> list[ImageSet]:
    """The same for every seed."""
    splits = _loaded(source, root, size)
    if validation:
        order, held = _shuffled(splits[0]), round(TEST_SHARE * len(splits[0]))
        splits = [splits[0].take(order[held:]), splits[0].take(order[:held])]
    return [
        each.take(_shuffled(each)[:samples]) if samples and samples < len(each) else each
        for each in splits
    ]


def _shuffled(images: ImageSet) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).permutation(len(images)))


def _groups(images: ImageSet, train: ImageSet) -> np.ndarray:
    if images.classes:
        return images.targets.numpy()
    areas, basis = (np.count_nonzero(each.targets.numpy(), (1, 2, 3)) for each in (images, train))
    return np.searchsorted(np.quantile(basis, np.arange(1, _AREA_GROUPS) / _AREA_GROUPS), areas)


def _matching(
    test_groups: np.ndarray, groups: np.ndarray, parts: list[np.ndarray], seed: int
) -> list[np.ndarray]:
    """A test sample goes to the owner of a random training sample of its class."""
    rng, owners = np.random.default_rng(seed), np.empty(len(groups), np.int64)
    for client, part in enumerate(parts):
        owners[part] = client
    chosen = np.empty(len(test_groups), np.int64)
    for group in np.unique(test_groups):
        candidates, members = owners[groups == group], test_groups == group
        chosen[members] = rng.choice(candidates if len(candidates) else owners, members.sum())
    return _by_owner(chosen, len(parts))


def _by_owner(owners: np.ndarray, clients: int) -> list[np.ndarray]:
    return [np.flatnonzero(owners == client) for client in range(clients)]


def _corrupted(images: ImageSet, parts: list[np.ndarray], config: Config, split: int) -> ImageSet:
    if not (config.noise or config.site_shift or config.jpeg_clients):
        return images
    pixels = torch.empty(images.pixels.shape, dtype=torch.float16)
    shifts = np.random.default_rng(config.seed).uniform(-1, 1, (len(parts), 2)) * config.site_shift
    seeds = np.random.default_rng([config.seed, split])
    for client, (part, (gamma, contrast)) in enumerate(zip(parts, shifts, strict=True)):
        for indices in torch.from_numpy(part).split(_PIECE):
            piece = as_floats(images.pixels[indices])
            if config.site_shift:
                piece = data.gamma_contrast(piece, math.exp(gamma), math.exp(-abs(contrast)))
            if client < config.jpeg_clients:
                piece = data.jpeg(piece, config.jpeg_quality)
            if config.noise:
                piece = data.add_noise(piece, config.noise, seed=int(seeds.integers(2**32)))
            pixels[indices] = piece.half()
    return replace(images, pixels=pixels)
