import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastkl import checks
from fastkl.comm import Envelope, Peer
from fastkl.graph import Graph
from fastkl.ops import Phase, Settings
from fastkl.optim.base import GossipOptimizer, Options
from fastkl.optim.euclidean_adam import ADAM_STATE
from fastkl.optim.gossip import Gossip
from fastkl.optim.hyperparameters import Betas


class KLAdam(GossipOptimizer):
    """KL-barycentric gossip. Each client is a diagonal Gaussian over the weights, whose precision
    is `prior_precision` plus the network's number of samples times Adam's second moment.

    Without a peer it is AdamW.

    Args:
        geometry: "expectation" takes the forward-KL barycenter, "natural" the reverse-KL one.
        precision_every: after the first 100 rounds, send the precision only in every kth.
        mixing: "size" pulls harder toward clients with more samples, instead of weighting
            their gradients.
    """

    _sends_moment = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        peer: Peer | None = None,
        geometry: str = "expectation",
        prior_precision: float = 1.0,
        backend: str = "auto",
        precision_every: int = 1,
        mixing: str = "graph",
        **options: Unpack[Options],
    ) -> None:
        self.geometry = checks.choice("geometry", geometry, ("expectation", "natural"))
        self.prior_precision = checks.positive("prior_precision", prior_precision)
        self.precision_every = checks.integer("precision_every", precision_every)
        self.mixing = checks.choice("mixing", mixing, ("graph", "size"))
        if mixing == "size" and options.get("weighting") == "clients":
            raise ValueError('mixing="size" weights by samples, so weighting can\'t be "clients"')
        self.phases = (Phase(geometry, ADAM_STATE, gradient=True, mixes="weights", publishes=True),)
        self._samples: int | None = None
        self._sampling = False
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, peer, backend, **options)

    def variance(self, param: Tensor, *, samples: int | None = None) -> Tensor:
        """The posterior variance of each weight of `param`.

        `samples` is the size of the training set. With a peer it is already known.
        """
        self._refresh()
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return self._variance(param, group, samples)
        raise ValueError("this tensor is not one of the optimizer's parameters")

    def _variance(self, param: Tensor, group: Mapping[str, Any], samples: int | None) -> Tensor:
        count = self._samples if samples is None else checks.integer("samples", samples)
        if count is None:
            raise ValueError("without a peer, give the size of the training set as samples=")
        state = self.state[param]
        bias = 1 - float(group["betas"][1]) ** float(state["step"])
        return 1 / (self.prior_precision + count / (bias or 1) * state["exp_avg_sq"])

    @contextlib.contextmanager
    def sample(
        self,
        temperature: float = 1.0,
        *,
        samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Iterator[None]:
        """Inside the block, the weights are a draw from the posterior. Then they are put back.

        `temperature` multiplies the variance. Frozen and never updated weights stay as they are.
        """
        checks.positive("temperature", temperature)
        tensors = self._refresh()
        drawn = [
            (param, self.param_groups[group], param.detach().clone())
            for param, group in zip(tensors.params, tensors.groups, strict=True)
            if param.requires_grad and self.state[param]["step"]
        ]
        was_sampling, self._sampling = self._sampling, True
        try:
            with torch.no_grad():
                for param, group, _ in drawn:
                    deviation = (temperature * self._variance(param, group, samples)).sqrt()
                    param.copy_(torch.normal(param.to(deviation), deviation, generator=generator))
            yield
        finally:
            self._sampling = was_sampling
            with torch.no_grad():
                for param, _, mean in drawn:
                    param.copy_(mean)

    def _adopt(self, peer: Peer) -> Graph:
        counts = peer.sample_counts
        if counts is None:
            raise ValueError(
                "KLAdam's precision grows with the number of samples: "
                "give samples= to simulate() or connect()"
            )
        self._samples = sum(counts)
        graph = super()._adopt(peer)
        if self.mixing == "size":
            if 0 in counts or not graph.undirected:
                raise ValueError('mixing="size" needs an undirected graph, and no empty client')
            self._counts = np.array(counts, dtype=np.float64)
        return graph

    def _share_of(self, peer: Peer) -> float:
        return 1.0 if self.mixing == "size" else super()._share_of(peer)

    def _rule_options(self) -> dict[str, Any]:
        names = "geometry", "prior_precision", "precision_every", "mixing"
        return {name: getattr(self, name) for name in names}

    def _moment_is_due(self, gossip: Gossip) -> bool:
        return gossip.moment_is_due(self.precision_every)

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        if self._sampling:
            raise RuntimeError("step() inside sample() would be undone: leave the block first")
        settings = super()._settings(group)
        if self._samples is None:
            return settings
        return settings._replace(prior=self.prior_precision, samples=self._samples)

    def _weigh(self, round: int, letters: Mapping[int, Envelope]) -> dict[int, float]:
        if self.mixing != "size":
            return super()._weigh(round, letters)
        assert self.peer is not None
        weights = size_weights(self.peer.graph, self._counts, self.peer.rank, round)
        return {sender: weight for sender, weight in weights.items() if sender in letters}


def size_weights(graph: Graph, counts: np.ndarray, client: int, round: int) -> dict[int, float]:
    """Edge (i, j) pulls i with weight 2·wᵢⱼ·Nⱼ/(Nᵢ + Nⱼ).

    Where that would leave a client a negative self weight, both ends of its edges scale down
    alike, which keeps Nᵢ/N stationary.
    """

    def unscaled(i: int) -> dict[int, float]:
        sources = graph.sources(i, round)
        return {j: float(2 * w * counts[j] / (counts[i] + counts[j])) for j, w in sources.items()}

    def scale(i: int) -> float:
        return 1 / max(1.0, sum(unscaled(i).values()))

    own = scale(client)
    return {j: weight * min(own, scale(j)) for j, weight in unscaled(client).items()}
