"""The losses, and accuracy, Dice and IoU."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastkl.recipes.sites import Share

Sums = dict[str, float]
_PIXELS_AT_ONCE = 1 << 17


def loss_for(classes: int) -> Callable[[Tensor, Tensor], Tensor]:
    return F.cross_entropy if classes else mask_loss


def mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy plus each image's soft Dice loss."""
    logits = logits.float()
    predicted, truth = logits.sigmoid().flatten(1), masks.flatten(1)
    dice = (2 * (predicted * truth).sum(1) + 1) / ((predicted + truth).sum(1) + 1)
    return F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice.mean()


def per_image(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Accuracy in per cent; or Dice and IoU, which are 1 where both masks are empty."""
    if targets.dim() == 1:
        return {"accuracy": 100.0 * (outputs.argmax(1) == targets)}
    predicted, truth = (outputs > 0).flatten(1), targets.bool().flatten(1)
    both, either = (predicted & truth).sum(1), (predicted | truth).sum(1)
    return {
        "dice": (2 * both / (both + either)).nan_to_num(1),
        "iou": (both / either).nan_to_num(1),
    }


@torch.no_grad()
def sums(model: nn.Module, share: Share) -> Sums:
    """Each metric summed over the images, and their count."""
    device, was_training = next(model.parameters()).device, model.training
    totals: Sums = {"images": len(share)}
    size = max(1, _PIXELS_AT_ONCE // math.prod(share.images.pixels.shape[2:]))
    model.eval()
    for first in range(0, len(share), size):
        inputs, targets = share[first : first + size]
        for name, values in per_image(model(inputs.to(device)), targets.to(device)).items():
            totals[name] = totals.get(name, 0) + float(values.double().sum())
    model.train(was_training)
    return totals


def summary(clients: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Overall, and for each client. A client without test images has no scores."""
    names = sorted({name for client in clients for name in client} - {"images"})
    images = sum(client.get("images", 0) for client in clients)
    return {
        **{name: sum(client.get(name, 0) for client in clients) / images for name in names},
        "clients": [
            {name: client[name] / client["images"] for name in names if name in client}
            for client in clients
        ],
    }
