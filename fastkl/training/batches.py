"""Brings each step's samples to the device, without making the host wait for it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastkl.training.augmentation import crop_and_flip

logger = logging.getLogger(__name__)

Batch = tuple[Tensor, Tensor]
Preprocess = Callable[[Tensor, Tensor], Batch]
_SHARE_OF_FREE_MEMORY = 0.25
"""The rest is left for activations and messages, which are not allocated yet."""


class BatchSource(ABC):
    """Gives every client's (inputs, targets) for each step of a run that is drawn in advance."""

    def __init__(
        self, shape: torch.Size, device: torch.device, preprocess: Preprocess, crops: Tensor | None
    ) -> None:
        """`shape` is [steps, clients, batch size], and `crops` are from `augmentation.draw`."""
        self.steps, _, self._batch_size = shape
        self._device, self._preprocess = device, preprocess
        self._crops = None if crops is None else crops.flatten(1, 2)

    def __getitem__(self, step: int) -> list[Batch]:
        return self.finish(*self.load(step))

    def load(self, step: int) -> list[Tensor]:
        """What `finish` needs for that step, on the device."""
        crops = [] if self._crops is None else [self._crops[step]]
        return [upload(each, self._device) for each in (*self._read(step), *crops)]

    def finish(self, *loaded: Tensor) -> list[Batch]:
        """The same work on the device in every step, which a CUDA graph can hold."""
        crops = None if self._crops is None else loaded[-1]
        pixels, targets = self._samples(*(loaded if crops is None else loaded[:-1]))
        if crops is not None:
            pixels = crop_and_flip(pixels, crops)
            if targets.dim() == pixels.dim():
                targets = crop_and_flip(targets, crops)
        parts = (each.split(self._batch_size) for each in self._preprocess(pixels, targets))
        return list(zip(*parts, strict=True))

    @abstractmethod
    def _read(self, step: int) -> tuple[Tensor, ...]:
        """The arguments of `_samples`."""

    def _samples(self, *read: Tensor) -> Batch:
        return read[0], read[1]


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

    for_statistics: "DeviceDataset"
    """If set, what a method's statistics see of the same samples."""

    def __init__(
        self,
        take: Callable[[Tensor], Batch],
        indices: Tensor,
        preprocess: Preprocess,
        patients: Sequence[str] | None = None,
    ) -> None:
        """`indices` chooses among the samples that `take` gives, and among their `patients`."""
        self._take, self._indices, self._preprocess = take, indices, preprocess
        self.patients = None if patients is None else [patients[i] for i in indices.tolist()]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Batch]:
        inputs, targets = self._preprocess(*self._take(self._indices[indices]))
        return list(zip(inputs.unbind(), targets.unbind(), strict=True))


class Batches(BatchSource):
    """From images in memory.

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
        other_bytes = indices.nbytes + (0 if crops is None else crops.nbytes)
        self.images = DeviceImages(pixels, targets, device, other_bytes)
        home = self.images.home
        super().__init__(
            indices.shape, device, preprocess, crops if crops is None else crops.to(home)
        )
        self._indices, self._on_device = indices.flatten(1).to(home), home == device

    def _read(self, step: int) -> tuple[Tensor, ...]:
        indices = self._indices[step]
        return (indices,) if self._on_device else self.images.take(indices)

    def _samples(self, *read: Tensor) -> Batch:
        return self.images.take(*read) if self._on_device else super()._samples(*read)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory is only queued, and torch keeps that memory until it is done."""
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)


def _fits(size: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    return size <= _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
