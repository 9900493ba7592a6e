"""A run's data: held once, with each client's part as indices into it."""

import functools
import logging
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
from fastkl.recipes.task import Task, task_for

logger = logging.getLogger(__name__)

_PIECE = 256


class ClientDataset(Dataset[tuple[Tensor, Tensor]]):
    """One client's samples of a split, preprocessed for the model."""

    def __init__(self, images: ImageSet, indices: np.ndarray, task: Task) -> None:
        self.images, self.indices, self.task = images, torch.from_numpy(indices), task

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        indices, pixels = self.indices[index], self.images.pixels
        # index_select is several times as fast as indexing.
        chosen = pixels.index_select(0, indices.flatten()).view(*indices.shape, *pixels.shape[1:])
        return self.task.preprocess(chosen, self.images.targets[indices])


@dataclass(frozen=True)
class Sites:
    """Every client's name, training samples and test samples."""

    task: Task
    names: Sequence[str]
    train: list[ClientDataset]
    test: list[ClientDataset]
    """A client's test images have its mix of classes, and its corruptions."""
    groups: np.ndarray
    """Each training sample's group, as the task gives it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train[0].images.pixels.shape[1:])

    def description(self) -> dict[str, Any]:
        """What a run's folder keeps."""
        labels = self.task.group_names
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
    """Loads the data, shares it out among the clients, and corrupts it as the settings say."""
    train, test = _splits(config.data, config.root, config.size, config.samples, config.validation)
    if not len(test):
        raise ValueError(f"{config.root} has too few images to hold any out for testing")
    task = task_for(train)
    groups, test_groups = (task.groups(each.targets, train.targets) for each in (train, test))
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
    logger.info("%d training and %d test images, at %d clients", len(train), len(test), len(names))
    return Sites(
        task,
        names,
        [ClientDataset(train, part, task) for part in parts],
        [ClientDataset(test, part, task) for part in test_parts],
        groups,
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
