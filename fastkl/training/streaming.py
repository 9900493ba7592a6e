"""Batches that are read from files or transformed on the host, ahead of their step."""

import math
import os
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fastkl.data import Images
from fastkl.data.streaming import read_ahead
from fastkl.training.batches import Batch, BatchSource, Preprocess, upload
from fastkl.training.transforms import Transforms

Reader = Callable[[Tensor], Batch]
"""Gives the pixels and targets of the samples with those indices."""
_STREAM = 3
"""Keeps the transforms' draws apart from the others that the run's seed makes."""
_MOST_WORKERS = 4
_PIXELS_AT_ONCE = 1 << 17
_WORTH_WORKERS = 500


def default_workers() -> int:
    return min(_MOST_WORKERS, (os.cpu_count() or 1) - 1)


def in_order(images: Images, indices: Tensor | None = None) -> Iterator[Batch]:
    """Those samples as they are stored, or all of them, in batches that suit an evaluation."""
    indices = torch.arange(len(images)) if indices is None else indices
    size = max(1, _PIXELS_AT_ONCE // math.prod(images.shape[1:]))
    workers = default_workers() if len(indices) > _WORTH_WORKERS else 0
    return images.batches(indices.split(size) if len(indices) else [], workers)


class HostImages:
    """Like DeviceImages, for a Federation, which seeds torch's random stream itself."""

    def __init__(self, read: Reader, transforms: Transforms | None, device: torch.device) -> None:
        self._read, self._transforms, self._device = read, transforms, device

    def take(self, indices: Tensor) -> Batch:
        pixels, targets = self._read(indices)
        if self._transforms is not None:
            pixels, targets = self._transforms(pixels, targets)
        return upload(pixels, self._device), upload(targets, self._device)


class StepDataset:
    """Item i holds step i's samples for `clients`, whose indices are [steps, clients, batch]."""

    def __init__(
        self,
        read: Reader,
        transforms: Transforms | None,
        indices: Tensor,
        clients: list[int],
        seed: int,
    ) -> None:
        self._read, self._transforms, self.indices = read, transforms, indices
        self._clients, self._seed = clients, seed

    def __getitem__(self, step: int) -> Batch:
        pixels, targets = zip(*(self._of(step, k) for k in range(len(self._clients))), strict=True)
        return torch.cat(pixels), torch.cat(targets)

    def _of(self, step: int, place: int) -> Batch:
        """The same in any process. Reading may be random too, as a volume's patch is."""
        rng = np.random.default_rng([self._seed, _STREAM, step, self._clients[place]])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**32)))
            batch = self._read(self.indices[step, place])
            return batch if self._transforms is None else self._transforms(*batch)


class StreamedBatches(BatchSource):
    """Like Batches. The result does not depend on the number of workers."""

    def __init__(
        self,
        dataset: StepDataset,
        device: torch.device,
        preprocess: Preprocess,
        crops: Tensor | None,
        workers: int,
    ) -> None:
        super().__init__(dataset.indices.shape, device, preprocess, crops)
        self._dataset, self._workers = dataset, workers
        self._next_step = -1
        self._ahead: Iterator[Batch] = iter(())

    def _read(self, step: int) -> Batch:
        if step != self._next_step:
            steps = range(step, self.steps)
            self._ahead = read_ahead(self._dataset.__getitem__, steps, self._workers)
        self._next_step = -1  # An error ends the reading.
        batch = next(self._ahead)
        if step + 1 < self.steps:
            self._next_step = step + 1
        else:
            self._ahead = iter(())  # This ends the workers.
        return batch
