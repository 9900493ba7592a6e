"""Run with: torchrun --nproc-per-node 2 examples/ddp.py"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
labels = torch.randint(10, (2000,))
inputs = torch.randn(10, 20)[labels] + torch.randn(2000, 20)
own = labels % ranks == rank  # Each site sees only some of the classes.
loader = DataLoader(TensorDataset(inputs[own], labels[own]), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 10))

torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(4):
    with model.join():
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
final = model.module
torch.distributed.destroy_process_group()

if rank == 0:
    print(f"accuracy {(final(inputs).argmax(1) == labels).float().mean():.3f}")
