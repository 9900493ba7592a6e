"""What a model is asked to do: its inputs, its loss, its metrics, and how to read its output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastkl.data import ImageSet

_AREA_GROUPS = 8


@dataclass(frozen=True)
class Preprocessing:
    """Models see (pixel − mean) / std. Both are fixed, since the data's statistics would leak."""

    mean: float = 0.5
    std: float = 0.25

    def __call__(
        self, pixels: Tensor, memory_format: torch.memory_format = torch.preserve_format
    ) -> Tensor:
        """A model's float32 inputs, from pixels as an ImageSet holds them."""
        white = 255 if pixels.dtype == torch.uint8 else 1
        inputs = pixels.to(torch.float32, memory_format=memory_format, copy=True)
        # One pass, in place: this runs in every step.
        offset = inputs.new_full((), self.normalise(0))
        return torch.add(offset, inputs, alpha=1 / (white * self.std), out=inputs)

    def normalise(self, pixel: float) -> float:
        return (pixel - self.mean) / self.std

    def to_pixels(self, inputs: Tensor) -> Tensor:
        """The inverse, as uint8."""
        return ((inputs * self.std + self.mean).clamp(0, 1) * 255).round().byte()

    def __str__(self) -> str:
        return f"(pixel - {self.mean}) / {self.std}, with pixels in [0, 1]"


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Everything in a run that depends on the kind of target."""

    default_model: ClassVar[str]
    has_masks: ClassVar[bool]
    target_dtype: ClassVar[torch.dtype]
    preprocessing: Preprocessing = Preprocessing()

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of logits for an image, or for a pixel."""

    @property
    @abstractmethod
    def group_names(self) -> list[str]:
        """The names of the numbers that `groups` gives."""

    @abstractmethod
    def groups(self, targets: Tensor, train_targets: Tensor) -> np.ndarray:
        """Each sample's group, by which a partition skews the clients."""

    @abstractmethod
    def output_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the logits for one image."""

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over a batch."""

    @abstractmethod
    def predict(self, logits: Tensor) -> Tensor:
        """A batch's predictions, in the form of an ImageSet's targets."""

    @abstractmethod
    def metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each metric's value for each image."""

    def preprocess(
        self,
        pixels: Tensor,
        targets: Tensor,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> tuple[Tensor, Tensor]:
        """What the model and the loss take, from what an ImageSet holds."""
        return self.preprocessing(pixels, memory_format), targets.to(self.target_dtype)


@dataclass(frozen=True)
class Classification(Task):
    """One class for each image, trained by cross-entropy and scored by accuracy in per cent."""

    default_model = "cnn"
    has_masks = False
    target_dtype = torch.int64
    classes: tuple[str, ...]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def group_names(self) -> list[str]:
        return list(self.classes)

    def groups(self, targets: Tensor, train_targets: Tensor) -> np.ndarray:
        return targets.numpy()

    def output_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        return (self.outputs,)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": 100.0 * (self.predict(logits) == targets)}


@dataclass(frozen=True)
class Segmentation(Task):
    """One binary mask for each image, scored by Dice and IoU."""

    default_model = "unet"
    has_masks = True
    target_dtype = torch.float32

    @property
    def outputs(self) -> int:
        return 1

    @property
    def group_names(self) -> list[str]:
        return [f"area {group + 1}" for group in range(_AREA_GROUPS)]

    def groups(self, targets: Tensor, train_targets: Tensor) -> np.ndarray:
        """Masks have no classes, so the groups are quantiles of the marked area."""
        areas, basis = (np.count_nonzero(t.numpy(), (1, 2, 3)) for t in (targets, train_targets))
        return np.searchsorted(np.quantile(basis, np.arange(1, _AREA_GROUPS) / _AREA_GROUPS), areas)

    def output_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        return (self.outputs, *image_shape[1:])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy plus each image's soft Dice loss."""
        logits = logits.float()
        predicted, truth = logits.sigmoid().flatten(1), targets.flatten(1)
        dice = (2 * (predicted * truth).sum(1) + 1) / ((predicted + truth).sum(1) + 1)
        return F.binary_cross_entropy_with_logits(logits, targets) + 1 - dice.mean()

    def predict(self, logits: Tensor) -> Tensor:
        return logits > 0

    def metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Both are 1 where the predicted and the true mask are empty."""
        predicted, truth = self.predict(logits).flatten(1), targets.bool().flatten(1)
        both, either = (predicted & truth).sum(1), (predicted | truth).sum(1)
        return {
            "dice": (2 * both / (both + either)).nan_to_num(1),
            "iou": (both / either).nan_to_num(1),
        }


def task_for(images: ImageSet) -> Task:
    return Classification(tuple(images.classes)) if images.classes else Segmentation()
