"""The inputs of benchmarks/private_accuracy.py, which are computed once and kept."""

import timm
import torch
from torch.nn import functional as F

from fastkl import data

BACKBONE, SIZE = "resnet18.a1_in1k", 64
VALIDATION = 5000


def mnist(images):
    """At 14×14, and scaled by constants, since statistics of the data would not be private."""
    return F.avg_pool2d(images.float() / 255, 2) * 4 - 0.5


@torch.no_grad()
def cifar10(images):
    """A frozen backbone's features. Each image is normalised by itself."""
    backbone = timm.create_model(BACKBONE, pretrained=True, num_classes=0).eval()
    backbone.to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(backbone.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    features = []
    for batch in images.split(100):
        batch = F.interpolate((batch.float() / 255 - mean) / std, SIZE, mode="bilinear")
        features.append(backbone(batch.contiguous(memory_format=torch.channels_last)))
    return F.layer_norm(torch.cat(features), [backbone.num_features])


def splits(name, root, folder):
    """The inputs and labels for "train", "validation" and "test"."""
    file = folder / f"{name}.pt"
    if not file.exists():
        prepare = {"mnist": mnist, "cifar10": cifar10}[name]
        sets = {split: data.load(name, root, split) for split in ("train", "test")}
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({split: (prepare(s.pixels), s.targets) for split, s in sets.items()}, file)
    found = torch.load(file)
    inputs, labels = found["train"]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    parts = {"train": order[VALIDATION:], "validation": order[:VALIDATION]}
    return found | {split: (inputs[part], labels[part]) for split, part in parts.items()}
