"""One simulated training run on images in memory."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastkl
from fastkl.graph import Graph
from fastkl.recipes import schedule
from fastkl.recipes.methods import DECENTRALIZED
from fastkl.recipes.studies.images import Images

# torch's own, so that the mark to reach owes nothing to this library.
CENTRALIZED: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "CentralizedAdam": torch.optim.Adam,
    "CentralizedSGD": partial(torch.optim.SGD, momentum=0.9),
}


@dataclass(frozen=True)
class Scenario:
    graph: Graph
    alpha: float = 0.01
    imbalance: float = 1.0
    gossip_every: int = 1
    samples_per_step: int = 128
    """Over all clients together."""


class Run:
    """A method's clients on a scenario. A centralized method has one client, with all the data.

    The seed fixes the initial weights, the partition and the batches, whatever the method.
    """

    def __init__(
        self,
        method: str,
        scenario: Scenario,
        make_model: Callable[[], nn.Module],
        images: Images,
        lr: float,
        seed: int,
        **options: Any,
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = make_model()
        self.images, self.lr = images, lr
        if method in CENTRALIZED:
            parts = [np.arange(len(images.labels))]
            self.models = [model]
            self.optimizers: list[Any] = [CENTRALIZED[method](model.parameters(), lr=lr)]
        else:
            graph, options["gossip_every"] = scenario.graph, scenario.gossip_every
            parts = fastkl.data.dirichlet_partition(
                images.labels, graph.size, scenario.alpha, imbalance=scenario.imbalance, seed=seed
            )
            peers = fastkl.simulate(graph, samples=[len(part) for part in parts])
            self.models = [copy.deepcopy(model) for _ in peers]
            self.optimizers = [
                DECENTRALIZED[method].optimizer(model.parameters(), lr=lr, peer=peer, **options)
                for model, peer in zip(self.models, peers, strict=True)
            ]
        self._parts, self._seed = parts, seed
        self._batch_size = scenario.samples_per_step // len(parts)

    def train(self, steps: int) -> Iterator[int]:
        """Follows a cosine schedule, and yields the count after each step. Stops if it diverges."""
        clients = fastkl.Clients(self.models, F.cross_entropy, batched=len(self.models) > 1)
        batches = schedule.batch_indices(self._parts, steps, self._batch_size, self._seed)
        for step, indices in enumerate(batches):
            pixels, labels = self.images.take(indices)
            if not clients.backward(list(zip(pixels, labels, strict=True))).isfinite().all():
                return
            for optimizer in self.optimizers:
                optimizer.param_groups[0]["lr"] = self.lr * schedule.cosine(step, steps)
                try:
                    optimizer.step()
                except fastkl.PeerError:
                    return
                optimizer.zero_grad()
            yield step + 1


@torch.no_grad()
def logits(model: nn.Module, images: Images) -> Tensor:
    return torch.cat([model(pixels) for pixels in images.pixels.split(250)])


def accuracy(model: nn.Module, images: Images) -> float:
    """In per cent."""
    return 100 * (logits(model, images).argmax(1) == images.labels).double().mean().item()
