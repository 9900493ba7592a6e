"""Scores a model on the clients' test images."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fastkl.recipes.sites import ClientDataset

_PIXELS_AT_ONCE = 1 << 17


@torch.no_grad()
def sums(model: nn.Module, dataset: ClientDataset) -> dict[str, float]:
    """Each of the task's metrics summed over the images, and their count."""
    device, was_training = next(model.parameters()).device, model.training
    totals: dict[str, float] = {"images": len(dataset)}
    size = max(1, _PIXELS_AT_ONCE // math.prod(dataset.images.pixels.shape[2:]))
    model.eval()
    for first in range(0, len(dataset), size):
        inputs, targets = (each.to(device) for each in dataset[first : first + size])
        for name, values in dataset.task.metrics(model(inputs), targets).items():
            totals[name] = totals.get(name, 0) + float(values.double().sum())
    model.train(was_training)
    return totals


def summary(clients: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """The means overall, and for each client. A client without test images has no scores."""
    names = sorted({name for client in clients for name in client} - {"images"})
    images = sum(client.get("images", 0) for client in clients)
    return {
        **{name: sum(client.get(name, 0) for client in clients) / images for name in names},
        "clients": [
            {name: client[name] / client["images"] for name in names if name in client}
            for client in clients
        ],
    }
