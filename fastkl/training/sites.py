"""A run's data: held once, with each client's part as indices into it."""

import functools
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastkl import checks, data
from fastkl.data import ImageReader, Images, ImageSet
from fastkl.data.imageset import as_floats
from fastkl.data.loading import Source, find
from fastkl.data.options import LoadOptions
from fastkl.data.targets.volumes import Volumes
from fastkl.data.volumes.reader import VolumeReader
from fastkl.data.volumes.stream import VolumeStream
from fastkl.training import networks, streaming, validation
from fastkl.training.config import VOLUME_SETTINGS, Config
from fastkl.training.folder import TODAY, Earlier
from fastkl.training.normalisation import Normalisation
from fastkl.training.task import (
    BinarySegmentation,
    Classification,
    Findings,
    Segmentation,
    Task,
    VolumeSegmentation,
)

logger = logging.getLogger(__name__)

RELEASED_WINDOW = 0, 65535
"""Before format 3, a deep image was divided by 65,535."""
_PIECE = 256
_READING = "channels", "classes", "window", "mask_values", "ignore", "samples", "validation"


class ClientDataset(Dataset[tuple[Tensor, Tensor]]):
    """One client's samples of a split, preprocessed for the model. A slice gives a batch."""

    def __init__(self, images: Images, indices: np.ndarray, task: Task) -> None:
        self.images, self.indices, self.task = images, torch.from_numpy(indices), task

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        indices = self.indices[index]
        images = self.images
        read = images.overviews if isinstance(images, VolumeStream) else images.read
        inputs, targets = self.task.preprocess(*read(indices.flatten()))
        return (inputs, targets) if indices.dim() else (inputs[0], targets[0])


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
    reader: ImageReader
    fingerprint: str
    validation: Sequence[ClientDataset] = ()
    """Each client's, under `select`. They are among the training images, and in no part of them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.reader.shape)

    @property
    def streamed(self) -> bool:
        return not isinstance(self.train[0].images, ImageSet)

    @property
    def in_memory(self) -> tuple[Tensor, Tensor]:
        """All the training pixels and targets, unless they are streamed."""
        images = self.train[0].images
        assert isinstance(images, ImageSet)
        return images.pixels, images.targets

    @property
    def read(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """Gives the pixels and targets of the training samples with those indices."""
        images = self.train[0].images
        return images.patches.draw if isinstance(images, VolumeStream) else images.read

    @property
    def has_volumes(self) -> bool:
        return isinstance(self.reader, VolumeReader)

    @property
    def test_patients(self) -> Tensor | None:
        """A number for the patient of each client's test images, in order."""
        numbers = patient_numbers(self.test[0].images)
        return None if numbers is None else torch.cat([numbers[t.indices] for t in self.test])

    def require_readable(self) -> None:
        """Before a run begins: mending a streamed file afterwards would make it other data."""
        if self.streamed:
            logger.info("reading every image once, to find any that is damaged")
            # The training volumes have been read, for their patches.
            for part in [self.test] if self.has_volumes else [self.train, self.test]:
                for _ in streaming.in_order(part[0].images):
                    pass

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
        for client, held in zip(clients, self.validation, strict=False):
            client["validation"] = [held.images.names[index] for index in held.indices.tolist()]
        return {"shape": list(self.shape), "labels": labels, "clients": clients}


def patient_numbers(images: Images) -> Tensor | None:
    if images.patients is None:
        return None
    # An image without a patient is not the patient of all other such images.
    pairs = zip(images.patients, images.names, strict=True)
    patients = [patient or f"/{name}" for patient, name in pairs]
    return torch.from_numpy(np.unique(patients, return_inverse=True)[1])


def fingerprint_of(config: Config, earlier: Earlier = TODAY) -> str:
    with warnings.catch_warnings(action="ignore"):  # Loading gives them.
        source = _source(config, earlier)
        return source.fingerprint(config.samples, config.validation)


def _source(config: Config, earlier: Earlier, site: str = "") -> Source:
    table, select = config.table, config.select
    return find(config.data, config.root, site, earlier.split, columns=table, select=select)


def prepare(config: Config, earlier: Earlier = TODAY, site: str = "") -> Sites:
    """Loads the data, shares it out among the clients, and corrupts it as the settings say.

    With `site`, the root is that one site's folder.
    """
    source = _source(config, earlier, site)
    config.suited_to(isinstance(getattr(source, "target", None), Volumes))
    fingerprint = source.fingerprint(config.samples, config.validation)
    train, test = _splits(source, fingerprint, config, earlier)
    if not len(test) and not site:
        raise ValueError(f"{config.root} has too few images to hold any out for testing")
    if config.privacy == "patient" or config.whole_patients:
        _require_patients(train)
    task = _task_for(train, networks.normalisation(config.model))
    measures, test_measures = _measures(train), _measures(test)
    groups, test_groups = task.groups(measures, measures), task.groups(test_measures, measures)
    if train.sites is not None and test.sites is not None:
        names = list(train.site_names)
        parts, test_parts = (
            _by_owner(each.numpy(), len(names)) for each in (train.sites, test.sites)
        )
    else:
        names = [f"client {client}" for client in range(config.client_count)]
        parts = _shared_out(train, groups, config)
        test_parts = _matching(test_groups, groups, parts, config.seed)
    whole, held = parts, list[np.ndarray]()
    if config.select:
        parts, held = validation.set_aside(source, train, whole)
    if empty := [name for name, part in zip(names, parts, strict=True) if not len(part)]:
        raise ValueError(f"{empty[0]} is left with no training images")
    if config.jpeg_clients > len(names):
        raise ValueError(
            f"jpeg_clients is {config.jpeg_clients}, but there are {len(names)} clients"
        )
    train, test = _corrupted(train, whole, config, 0), _corrupted(test, test_parts, config, 1)
    logger.info("%d training and %d test images, at %d clients", len(train), len(test), len(names))
    assert train.reader is not None
    return Sites(
        task,
        names,
        [ClientDataset(train, part, task) for part in parts],
        [ClientDataset(test, part, task) for part in test_parts],
        groups,
        train.reader,
        fingerprint,
        [ClientDataset(train, part, task) for part in held],
    )


def _splits(source: Source, fingerprint: str, config: Config, earlier: Earlier) -> list[Images]:
    """The same for every seed."""
    if config.corrupts and config.stream:
        raise ValueError(
            "noise, site_noise, site_shift and jpeg_clients need the images in memory: no stream"
        )
    options = {name: getattr(config, name) for name in (*_READING, *VOLUME_SETTINGS)}
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
    return _loaded(
        source,
        fingerprint,
        0 if config.size else networks.smallest_side(config.model),
        earlier.shape,
        version=1 if earlier.pixels else 2,
        size=config.size or networks.fixed_side(config.model),
        stream="auto" if config.stream is None and not config.corrupts else bool(config.stream),
        **options,
    )


@functools.lru_cache(maxsize=2)
def _loaded(
    source: Source, fingerprint: str, least_side: int, earlier: tuple[int, ...], **options: Any
) -> list[Images]:
    """The fingerprint is part of the key, so that a folder that has changed is read again."""

    def adapt(reader: ImageReader) -> ImageReader:
        if earlier and (reader.window or reader.shape != earlier):
            channels, height, width = earlier
            window = RELEASED_WINDOW if reader.window else None
            return ImageReader(width, height, channels, window, version=1)
        if max(reader.height, reader.width) < least_side:
            return replace(reader, width=least_side, height=least_side)
        return reader

    return source.read(("train", "test"), LoadOptions(strict=True, adapt=adapt, **options))


def _task_for(images: Images, normalisation: Normalisation) -> Task:
    if not images.has_masks:
        return (Findings if images.has_findings else Classification)(
            tuple(images.classes), normalisation
        )
    if isinstance(images, VolumeStream):
        return VolumeSegmentation(tuple(images.classes))
    if images.classes:
        return Segmentation(tuple(images.classes), normalisation)
    return BinarySegmentation(normalisation=normalisation)


def _measures(images: Images) -> np.ndarray:
    """Each sample's class number or findings, or its mask's marked area."""
    return (images.mask_counts()[:, 1:].sum(1) if images.labels is None else images.labels).numpy()


def _require_patients(images: Images) -> None:
    """An image without one may be any patient's, so it can't count as a patient of its own."""
    if images.patients is None:
        raise ValueError("no image has a patient: give labels.csv a patient column")
    pairs = zip(images.names, images.patients, strict=True)
    if lacking := [name for name, patient in pairs if not patient]:
        raise ValueError(f"{checks.abridged(lacking)} have no patient, in labels.csv or DICOM")


def _shared_out(images: Images, groups: np.ndarray, config: Config) -> list[np.ndarray]:
    """Each simulated client's training samples. A whole patient goes by its first image's group."""
    clients = config.client_count
    partition = functools.partial(
        data.dirichlet_partition,
        alpha=config.alpha,
        imbalance=config.imbalance,
        equal_sizes=config.equal_sizes,
        seed=config.seed,
    )
    if not config.whole_patients:
        return partition(groups, clients)
    assert images.patients is not None
    _, firsts, patients = np.unique(images.patients, return_index=True, return_inverse=True)
    if len(firsts) < clients:
        raise ValueError(f"{len(firsts)} patients are too few for {clients} clients")
    return [np.flatnonzero(np.isin(patients, own)) for own in partition(groups[firsts], clients)]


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


def _corrupted(images: Images, parts: list[np.ndarray], config: Config, split: int) -> Images:
    if not config.corrupts:
        return images
    assert isinstance(images, ImageSet)
    pixels = torch.empty(images.pixels.shape, dtype=torch.float16)
    shifts = np.random.default_rng(config.seed).uniform(-1, 1, (len(parts), 2)) * config.site_shift
    seeds = np.random.default_rng([config.seed, split])
    for client, (part, (gamma, contrast)) in enumerate(zip(parts, shifts, strict=True)):
        variance = config.noise + (config.site_noise * client / max(1, len(parts) - 1)) ** 2
        for indices in torch.from_numpy(part).split(_PIECE):
            piece = as_floats(images.pixels[indices])
            if config.site_shift:
                piece = data.gamma_contrast(piece, math.exp(gamma), math.exp(-abs(contrast)))
            if client < config.jpeg_clients:
                piece = data.jpeg(piece, config.jpeg_quality)
            if variance:
                piece = data.add_noise(piece, variance, seed=int(seeds.integers(2**32)))
            pixels[indices] = piece.half()
    return replace(images, pixels=pixels)
