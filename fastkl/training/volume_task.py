"""The task of segmenting volumes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastkl import extras
from fastkl.data import IGNORE_INDEX
from fastkl.data.volumes.grid import classes_at
from fastkl.training.task import TASKS, Outcomes, Segmentation


@dataclass(frozen=True)
class VolumeSegmentation(Segmentation):
    """A class for each voxel. It trains on patches, and scores whole cases on their own grids."""

    kind = "volumes"
    default_model = "unet3d"
    target_dtype = torch.uint8

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy, plus the soft Dice loss of each patch and class but the background."""
        logits, counted = logits.float().contiguous(), targets != IGNORE_INDEX
        losses = self._cross_entropy(logits, (targets * counted)[:, 0].long()) * counted[:, 0]
        numbers = torch.arange(1, self.outputs, device=targets.device).view(-1, 1, 1, 1)
        dice = extras.monai().losses.DiceLoss()
        predicted, truth = logits.softmax(1)[:, 1:] * counted, (targets == numbers).float()
        return losses.sum() / counted.sum().clamp(min=1) + dice(predicted, truth)

    def outcomes(self, logits: Tensor, targets: Tensor) -> Outcomes:
        """Of one case: each class's voxels as for masks, and its Dice, or NaN if it has none."""
        (truth,), (own,) = targets, logits
        predicted = classes_at(own, truth.shape[1:])

        def count(numbers: Tensor) -> Tensor:
            return numbers.flatten().bincount(minlength=self.outputs)[None, : self.outputs]

        true, found = (
            count(truth),
            count(predicted.masked_fill(truth == IGNORE_INDEX, IGNORE_INDEX)),
        )
        hits = count(truth.masked_fill(truth != predicted, IGNORE_INDEX))
        return {"true": true, "predicted": found, "hits": hits, "dice": 2 * hits / (true + found)}


TASKS[VolumeSegmentation.kind] = VolumeSegmentation
