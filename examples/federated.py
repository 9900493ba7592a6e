"""Run with: python examples/federated.py, or torchrun --nproc-per-node 2 examples/federated.py"""

import functools

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fastkl.federated import FedAlign, Federation, Privacy


def site_data(site, count=4000):
    """Stands in for reading a site's own files. Its scanner has a gamma of its own."""
    generator = torch.Generator().manual_seed(site + count)
    labels = torch.randint(4, (count,), generator=generator)
    images = 0.6 * torch.rand(count, 1, 4, 4, generator=generator)
    images[torch.arange(count), 0, labels] += 0.4
    return TensorDataset(images ** (0.5 + site), labels)


def accuracy(site, model):
    images, labels = site_data(site, 500).tensors
    return (model(images).argmax(1) == labels).float().mean().item()


torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(16, 4))
datasets = [functools.partial(site_data, site) for site in range(2)]
federation = Federation(
    model,
    nn.functional.cross_entropy,
    datasets,
    FedAlign(),
    rounds=10,
    batch_size=400,
    lr=0.5,
    privacy=Privacy("record", epsilon=3, delta=1e-5),
    secure=True,
)
for _ in federation.run():
    pass
scores = federation.evaluate(accuracy)

if federation.is_server:
    print(federation.guarantee)
    print(f"accuracy {min(scores.values()):.3f}")
