"""Run with: torchrun --nproc-per-node 2 examples/with_lightning.py"""

import os

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastkl

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
labels = torch.randint(10, (2000,))
inputs = torch.randn(10, 20)[labels] + torch.randn(2000, 20)
own = labels % ranks == rank
loader = DataLoader(TensorDataset(inputs[own], labels[own]), batch_size=16, shuffle=True)
network = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 10))
peer = fastkl.connect(fastkl.topology.ring(ranks), samples=len(loader.dataset))


class Classifier(lightning.LightningModule):
    """One site's model, whose optimizer talks to the other sites."""

    def __init__(self):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return fastkl.CorrectedAdam(self.parameters(), lr=0.02, peer=peer)


# One device, so that Lightning adds no DDP, and the same number of steps at every site.
trainer = lightning.Trainer(
    devices=1, plugins=LightningEnvironment(), max_steps=250, max_epochs=-1, barebones=True
)
trainer.fit(Classifier(), loader)
final = peer.average(network).cpu()

if rank == 0:
    print(f"accuracy {(final(inputs).argmax(1) == labels).float().mean():.3f}")
