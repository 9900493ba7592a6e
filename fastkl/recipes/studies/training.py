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
from fastkl.comm import DivergenceError
from fastkl.graph import Graph
from fastkl.recipes import schedule
from fastkl.recipes.batches import Batches
from fastkl.recipes.loop import TrainingLoop
from fastkl.recipes.methods import DECENTRALIZED
from fastkl.recipes.studies.images import LabelledImages

# torch's own, so that the mark to reach owes nothing to this library.
CENTRALIZED: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "CentralizedAdam": torch.optim.Adam,
    "CentralizedSGD": partial(torch.optim.SGD, momentum=0.9),
}


@dataclass(frozen=True)
class Scenario:
    """A graph, and how the data is shared out over it."""

    graph: Graph
    alpha: float = 0.01
    imbalance: float = 1.0
    gossip_every: int = 1
    samples_per_step: int = 128
    """Over all clients together."""


class StudyRun:
    """A method's clients on a scenario. A centralized method has one client, with all the data.

    The seed fixes the initial weights, the partition and the batches, whatever the method.
    """

    def __init__(
        self,
        method: str,
        scenario: Scenario,
        make_model: Callable[[], nn.Module],
        images: LabelledImages,
        lr: float,
        seed: int,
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
            graph, options = scenario.graph, {"gossip_every": scenario.gossip_every}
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
        indices = schedule.batch_indices(self._parts, steps, self._batch_size, self._seed)
        batches = Batches(*self.images, indices, self.images.pixels.device)
        loop = TrainingLoop(batches, clients.backward, self.optimizers, self.lr, check_losses=True)
        for step in range(steps):
            try:
                loop.step(step)
            except DivergenceError:
                return
            yield step + 1


@torch.no_grad()
def logits(model: nn.Module, images: LabelledImages) -> Tensor:
    return torch.cat([model(pixels) for pixels in images.pixels.split(250)])


def accuracy(model: nn.Module, images: LabelledImages) -> float:
    """In per cent."""
    return 100 * (logits(model, images).argmax(1) == images.labels).double().mean().item()
