"""A gossip rule of your own, in one file: exact diffusion (Yuan et al., 2019), with momentum.

Run with: torchrun --nproc-per-node 2 examples/custom_rule.py
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastkl
from fastkl.optim import MomentumOptimizer, Phase


def descend(c, momentum, correction):
    if c.grad is not None:
        momentum = c.group["momentum"] * momentum + c.grad + c.group["weight_decay"] * c.x
        c.x = c.x - c.lr * momentum
    c.x = c.x + correction
    return momentum, correction


def mix(c, correction):
    move = c.pull(c.x) / 2  # A full move can be unstable.
    c.x = c.x + move
    return (correction + move,)


class ExactDiffusion(MomentumOptimizer):
    """Each client adds up how far its neighbours have pulled it, and repeats that in every step.

    The sum grows until it cancels the pull of the client's own data, so the clients come to agree
    however their data differ. It assumes that every step communicates.
    """

    phases = (
        Phase(descend, ("momentum", "correction"), gradient=True, publishes=True),
        Phase(mix, ("correction",), mixes="weights"),
    )


if __name__ == "__main__":
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(0)
    labels = torch.randint(10, (2000,))
    inputs = torch.randn(10, 20)[labels] + torch.randn(2000, 20)
    own = labels % ranks == rank  # Each site sees only some of the classes.
    loader = DataLoader(TensorDataset(inputs[own], labels[own]), batch_size=16, shuffle=True)
    model = nn.Linear(20, 10)

    peer = fastkl.connect(fastkl.topology.ring(ranks), samples=len(loader.dataset))
    optimizer = ExactDiffusion(model.parameters(), lr=0.02, peer=peer)
    for x, y in peer.batches(loader, steps=150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    final = peer.average(model)

    if rank == 0:
        print(f"accuracy {(final(inputs).argmax(1) == labels).float().mean():.3f}")
