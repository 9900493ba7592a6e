"""Brings each step's samples to the device, without making the host wait for it."""

import logging
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastkl.recipes.augmentation import crop_and_flip

logger = logging.getLogger(__name__)

Batch = tuple[Tensor, Tensor]
Preprocess = Callable[[Tensor, Tensor], Batch]
_SHARE_OF_FREE_MEMORY = 0.25
"""The rest is left for activations and messages, which are not allocated yet."""


class BatchSource(Protocol):
    """Gives every client's (inputs, targets) for each step of a run."""

    steps: int

    def __getitem__(self, step: int) -> list[Batch]: ...


class DeviceImages:
    """Images and targets that are kept on the device if they fit, and otherwise on the host.

    `other_bytes` is the size of what the caller will keep in the same place, `home`.
    """

    def __init__(
        self, pixels: Tensor, targets: Tensor, device: torch.device, other_bytes: int = 0
    ) -> None:
        size = pixels.nbytes + targets.nbytes + other_bytes
        self.device, self.home = device, device if _fits(size, device) else pixels.device
        self._pixels, self._targets = pixels.to(self.home), targets.to(self.home)
        logger.info("%.0f MB of training data are kept on %s", size / 1e6, self.home)

    def take(self, indices: Tensor) -> Batch:
        """Those samples' pixels and targets, on the device."""
        indices = upload(indices, self.home)
        pixels, targets = (each.index_select(0, indices) for each in (self._pixels, self._targets))
        return upload(pixels, self.device), upload(targets, self.device)


class DeviceDataset(Dataset[Batch]):
    """One client's samples for a Federation, which draws its batches itself."""

    def __init__(
        self,
        take: Callable[[Tensor], Batch],
        indices: Tensor,
        preprocess: Preprocess,
        patients: Tensor | None = None,
    ) -> None:
        """`indices` chooses among the samples that `take` gives, and among their `patients`."""
        self._take, self._indices, self._preprocess = take, indices, preprocess
        self.patients = None if patients is None else patients[indices].tolist()

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Batch]:
        inputs, targets = self._preprocess(*self._take(self._indices[indices]))
        return list(zip(inputs.unbind(), targets.unbind(), strict=True))


class Batches:
    """Gives every client's (inputs, targets) for a step of a run that is drawn in advance.

    Args:
        pixels: all the images, as [N, C, H, W].
        targets: their classes or masks.
        indices: which samples to take, as [steps, clients, batch size].
        device: where the batches are wanted.
        preprocess: is given a step's pixels and targets, on the device.
        crops: from `augmentation.draw`, for each of the indices.
    """

    def __init__(
        self,
        pixels: Tensor,
        targets: Tensor,
        indices: Tensor,
        device: torch.device,
        preprocess: Preprocess = lambda *batch: batch,
        crops: Tensor | None = None,
    ) -> None:
        self.steps, _, self._batch_size = indices.shape
        other_bytes = indices.nbytes + (0 if crops is None else crops.nbytes)
        self.images = DeviceImages(pixels, targets, device, other_bytes)
        self._indices, self._preprocess = indices.flatten(1).to(self.images.home), preprocess
        self._crops = None if crops is None else crops.flatten(1, 2).to(self.images.home)

    def __getitem__(self, step: int) -> list[Batch]:
        pixels, targets = self.images.take(self._indices[step])
        crops = None if self._crops is None else self._crops[step]
        return for_clients(pixels, targets, crops, self._preprocess, self._batch_size)


def for_clients(
    pixels: Tensor, targets: Tensor, crops: Tensor | None, preprocess: Preprocess, size: int
) -> list[Batch]:
    """Augments and preprocesses a step's samples on their device, and shares them out."""
    if crops is not None:
        crops = upload(crops, pixels.device)
        pixels = crop_and_flip(pixels, crops)
        if targets.dim() == pixels.dim():
            targets = crop_and_flip(targets, crops)
    inputs, targets = preprocess(pixels, targets)
    return list(zip(inputs.split(size), targets.split(size), strict=True))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory is only queued, and torch keeps that memory until it is done."""
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)


def _fits(size: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    return size <= _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
