"""What a model is asked to do: its inputs, its loss, and how to read its output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastkl.data import IGNORE_INDEX
from fastkl.data.samples import UNKNOWN
from fastkl.training.normalisation import Normalisation

_AREA_GROUPS = 8

Outcomes = dict[str, Tensor]
"""A row for each scored image, from which every metric follows. It holds no pixel and no name."""


@dataclass(frozen=True)
class Task(ABC):
    """Everything in a run that depends on the kind of target."""

    kind: ClassVar[str]
    default_model: ClassVar[str]
    has_masks: ClassVar[bool]
    has_findings: ClassVar[bool] = False
    target_dtype: ClassVar[torch.dtype] = torch.int64
    classes: tuple[str, ...]
    normalisation: Normalisation = field(default_factory=Normalisation)
    class_weights: Tensor | None = field(default=None, compare=False)
    """On the model's device. A loss is a plain mean of weighted terms: torch's own divides by the
    batch's weights, which would cancel them at a site that has one class."""
    thresholds: tuple[float, ...] = ()
    """A probability for each class, if they were chosen on validation images."""

    @property
    def outputs(self) -> int:
        """The number of logits for an image, or for a pixel."""
        return len(self.classes)

    @property
    @abstractmethod
    def group_names(self) -> list[str]:
        """The names of the groups by which a partition skews the clients."""

    @abstractmethod
    def groups(self, measures: np.ndarray, train_measures: np.ndarray) -> np.ndarray:
        """Each sample's group, from its class number, its findings or its mask's marked area."""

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
    def outcomes(self, logits: Tensor, targets: Tensor) -> Outcomes:
        """What is kept of a scored batch."""

    def probabilities(self, logits: Tensor) -> Tensor:
        """Along dimension 1, one for each of `classes`."""
        return logits.softmax(1)

    def preprocess(
        self,
        pixels: Tensor,
        targets: Tensor,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> tuple[Tensor, Tensor]:
        """What the model and the loss take, from what an ImageSet holds."""
        return self.normalisation(pixels, memory_format), targets.to(self.target_dtype)

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, self.class_weights, reduction="none")


@dataclass(frozen=True)
class Classification(Task):
    """One class for each image, trained by cross-entropy."""

    kind = "classes"
    default_model = "cnn"
    has_masks = False

    @property
    def group_names(self) -> list[str]:
        return list(self.classes)

    def groups(self, measures: np.ndarray, train_measures: np.ndarray) -> np.ndarray:
        return measures

    def output_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        return (self.outputs,)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.class_weights is None:
            return F.cross_entropy(logits, targets)
        return self._cross_entropy(logits, targets).mean()

    def predict(self, logits: Tensor) -> Tensor:
        if not self.thresholds:
            return logits > 0 if self.has_findings else logits.argmax(1)
        probabilities = self.probabilities(logits.double())
        return decided(probabilities, self.thresholds, exclusive=not self.has_findings)

    def outcomes(self, logits: Tensor, targets: Tensor) -> Outcomes:
        found = {"logits": logits.float(), "targets": targets.long()}
        return found | {"decisions": self.predict(logits)} if self.thresholds else found


@dataclass(frozen=True)
class Findings(Classification):
    """Any number of the classes for each image. One that is not known counts nowhere."""

    kind = "findings"
    has_findings = True
    target_dtype = torch.float32

    @property
    def group_names(self) -> list[str]:
        return [*self.classes, "(none)"]

    def groups(self, measures: np.ndarray, train_measures: np.ndarray) -> np.ndarray:
        """An image goes by its rarest finding."""
        counts = np.where(measures == 1, (train_measures == 1).sum(0), np.inf)
        return np.where((measures == 1).any(1), counts.argmin(1), self.outputs)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """It is divided by all the entries, so that an image's term depends on no other image."""
        weights = (targets != UNKNOWN).float()
        if self.class_weights is not None:
            weights = torch.where(targets == 1, self.class_weights, weights)
        losses = F.binary_cross_entropy_with_logits(
            logits.float(), targets.clamp(min=0), reduction="none"
        )
        return (weights * losses).mean()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


@dataclass(frozen=True)
class Segmentation(Task):
    """A class for each pixel, or IGNORE_INDEX. The first class is the background."""

    kind = "masks"
    default_model = "unet"
    has_masks = True

    @property
    def group_names(self) -> list[str]:
        return [f"area {group + 1}" for group in range(_AREA_GROUPS)]

    def groups(self, measures: np.ndarray, train_measures: np.ndarray) -> np.ndarray:
        """A mask has no one class, so the groups are quantiles of the marked area."""
        edges = np.quantile(train_measures, np.arange(1, _AREA_GROUPS) / _AREA_GROUPS)
        return np.searchsorted(edges, measures)

    def output_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        return (self.outputs, *image_shape[1:])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy, plus the soft Dice loss of each image and class but the background."""
        logits, counted = logits.float(), targets != IGNORE_INDEX
        losses = self._cross_entropy(logits, (targets * counted)[:, 0]) * counted[:, 0]
        cross_entropy = losses.sum() / counted.sum().clamp(min=1)
        numbers = torch.arange(1, self.outputs, device=targets.device).view(-1, 1, 1)
        predicted, truth = logits.softmax(1)[:, 1:] * counted, targets == numbers
        return cross_entropy + 1 - _soft_dice(predicted.flatten(2), truth.flatten(2)).mean()

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(1, keepdim=True).byte()

    def outcomes(self, logits: Tensor, targets: Tensor) -> Outcomes:
        """The pixels of each class: the true ones, the predicted ones, and those that are both."""
        truth, predicted = targets.flatten(1).long(), self.predict(logits).flatten(1).long()
        counted = truth != IGNORE_INDEX

        def count(numbers: Tensor, where: Tensor) -> Tensor:
            counts = numbers.new_zeros(len(numbers), len(self.classes))
            return counts.scatter_add_(1, numbers * where, where.long())

        return {
            "true": count(truth, counted),
            "predicted": count(predicted, counted),
            "hits": count(truth, truth == predicted),
        }


@dataclass(frozen=True)
class BinarySegmentation(Segmentation):
    """Masks of one class with nothing to ignore, which need one logit for each pixel."""

    kind = "binary masks"
    target_dtype = torch.float32
    classes: tuple[str, ...] = ("background", "foreground")

    @property
    def outputs(self) -> int:
        return 1

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy plus each image's soft Dice loss."""
        logits, weights = logits.float(), self.class_weights
        if weights is not None:
            weights = torch.where(targets > 0, weights[1], weights[0])
        dice = _soft_dice(logits.sigmoid().flatten(1), targets.flatten(1))
        return F.binary_cross_entropy_with_logits(logits, targets, weights) + 1 - dice.mean()

    def predict(self, logits: Tensor) -> Tensor:
        return logits > 0

    def probabilities(self, logits: Tensor) -> Tensor:
        return torch.cat([-logits, logits], 1).sigmoid()


TASKS = {task.kind: task for task in (Classification, Findings, Segmentation, BinarySegmentation)}


def decided(probabilities: Tensor, thresholds: Sequence[float], exclusive: bool) -> Tensor:
    """The classes above their thresholds, or the one that is the largest multiple of its own."""
    ratios = probabilities / probabilities.new_tensor(thresholds)
    return ratios.argmax(1) if exclusive else ratios > 1


def _soft_dice(predicted: Tensor, truth: Tensor) -> Tensor:
    return (2 * (predicted * truth).sum(-1) + 1) / ((predicted + truth).sum(-1) + 1)
