"""KL-barycentric gossip."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastkl import checks
from fastkl.comm import Envelope, Peer
from fastkl.ops import GroupScalars
from fastkl.ops import reference_rules as rules
from fastkl.ops.flat import state_dtype
from fastkl.optim.base import BackendName, GossipOptimizer, Weighting
from fastkl.optim.engine import docstrings, hyperparameters
from fastkl.optim.engine.gossip import Gossip
from fastkl.optim.engine.hyperparameters import Betas
from fastkl.optim.euclidean_adam import ADAM_STEP
from fastkl.topology.graph import Graph

EXPECTATION = replace(ADAM_STEP, function=rules.expectation, moment=True, kernel="expectation")
NATURAL = replace(EXPECTATION, function=rules.natural, kernel="natural")

FLAT_PRIOR = 1e-16
"""A precision whose floor under √v̂ is at most Adam's usual ε, and whose inverse fits float32."""
PRECISION_EVERY = 32
WARM_UP_ROUNDS = 1000
"""The memory of v, at the default β₂. Sharing v seldom while it forms costs accuracy."""


@docstrings.shared
class KLAdam(GossipOptimizer):
    """KL-barycentric gossip: Adam in which clients average Gaussians over the weights.

    It follows "Beyond Euclidean Gossip: KL-Barycentric Consensus on Heterogeneous and Imbalanced
    Images" (CVPR 2026). A client's mean is its weights x. Its precision is λ₀ + N·v̂, where λ₀ is
    `prior_precision`, N the network's number of samples, and v̂ Adam's second moment. A step is:

        (x, v̂) ← the barycenter of the neighbours' Gaussians and its own
        m ← β₁m + (1 − β₁)(g + λ₀x/N);  v ← β₂v + (1 − β₂)g²
        x ← (1 − lr·weight_decay)·x − lr·m̂/(√(v̂ + λ₀/N) + ε)

    Without a peer it is AdamW. A peer must have been given `samples`.

    Args:
        {params}
        {adam}
        geometry: "expectation" takes the forward-KL barycenter, which matches the mixture's mean
            and variance. "natural" takes the reverse-KL one, which weights by precision.
        prior_precision: λ₀, the precision of a zero-mean Gaussian prior on every weight. It damps
            gradients below √(λ₀/N), and pulls the weights toward zero. By default a step has a
            flat prior, or that of a checkpoint that was loaded, and `variance` and `sample` fit
            one to each tensor in place of a flat one.
        precision_every: After the first 1,000 rounds, send the precision only in every kth round.
            The others average the weights alone, with half the traffic. By default k is 32, or
            that of a checkpoint that was loaded.
        mixing: "graph" uses the graph's weights. "size" pulls harder toward clients with more
            samples, instead of weighting their gradients.
        {network}
        {flags}

    Raises:
        {raises}

    Examples:
        >>> model = torch.nn.Linear(4, 2)
        >>> peer = fastkl.simulate(fastkl.topology.ring(1), samples=[100])[0]
        >>> optimizer = fastkl.KLAdam(model.parameters(), lr=1e-3, peer=peer)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.steps
        1
    """

    reset_on_change = ()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        peer: Peer | None = None,
        geometry: Literal["expectation", "natural"] = "expectation",
        prior_precision: float | None = None,
        backend: BackendName = "auto",
        precision_every: int | None = None,
        mixing: Literal["graph", "size"] = "graph",
        maximize: bool = False,
        weighting: Weighting = "samples",
        gossip_every: int = 1,
        message_dtype: torch.dtype | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        self._check_flags(amsgrad=amsgrad, differentiable=differentiable)
        self.geometry = checks.choice("geometry", geometry, ("expectation", "natural"))
        self._prior_is_default = prior_precision is None
        self._period_is_default = precision_every is None
        self.prior_precision = checks.positive(
            "prior_precision", FLAT_PRIOR if prior_precision is None else prior_precision
        )
        self.precision_every = checks.integer(
            "precision_every", PRECISION_EVERY if precision_every is None else precision_every
        )
        self.mixing = checks.choice("mixing", mixing, ("graph", "size"))
        if mixing == "size" and weighting == "clients":
            raise ValueError('mixing="size" weights by samples, so weighting can\'t be "clients"')
        self.phases = (EXPECTATION if geometry == "expectation" else NATURAL,)
        self._samples: int | None = None
        self._mean_square_weight = 1.0
        self._sampling = False
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, defaults, peer, backend, maximize=maximize, weighting=weighting,
            gossip_every=gossip_every, message_dtype=message_dtype, capturable=capturable,
        )  # fmt: skip

    def variance(self, param: Tensor, *, batch_size: int, samples: int | None = None) -> Tensor:
        """The posterior variance of each weight: 1 / (prior_precision + samples · batch_size · v̂).

        The loss must be the batch's mean negative log-likelihood. Near its optimum, batch_size · v̂
        is then one sample's Fisher information. The default prior is flat, which would bound no
        variance, so here its variance is the mean square of `param`.

        Args:
            param: One of the optimizer's parameters.
            batch_size: The samples in a step of one client, the same for all of them.
            samples: The size of the training set. With a peer it is already known.

        Returns:
            A tensor of `param`'s shape. A weight that was never updated has the prior's variance.

        Raises:
            ValueError: If `param` is not the optimizer's, or `samples` is needed and missing.
        """
        scale = self._precision_scale(batch_size, samples)
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return self._variance(param, group, scale)
        raise ValueError("this tensor is not one of the optimizer's parameters")

    def _precision_scale(self, batch_size: int, samples: int | None) -> float:
        count = self._samples if samples is None else checks.integer("samples", samples)
        if count is None:
            raise ValueError("without a peer, give the size of the training set as samples=")
        # The clients share v, which is of gradients that were weighted by the clients' sizes.
        return count * checks.integer("batch_size", batch_size) / self._mean_square_weight

    def _variance(self, param: Tensor, group: Mapping[str, Any], scale: float) -> Tensor:
        state = self.state.get(param, {})
        bias = 1 - float(group["betas"][1]) ** float(state.get("step", 0))
        second = state["exp_avg_sq"] if "exp_avg_sq" in state else torch.zeros_like(param)
        second = second.to(param.device, state_dtype([param, second]))
        flat = self._prior_is_default and self.prior_precision == FLAT_PRIOR
        prior = param.detach().to(second).square().mean() if flat else 1 / self.prior_precision
        return prior / (1 + prior * scale / (bias or 1) * second)

    @contextlib.contextmanager
    def sample(
        self,
        temperature: float = 1.0,
        *,
        batch_size: int,
        samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Iterator[None]:
        """Inside the block, the weights are a draw from the posterior. Then they are put back.

        Frozen and never updated weights stay as they are.

        Args:
            temperature: Multiplies the variance.
            batch_size: The samples in a step of one client, as in `variance`.
            samples: The size of the training set. With a peer it is already known.
            generator: The source of the random numbers.

        Yields:
            Nothing. Use the model inside the block.

        Raises:
            ValueError: If `temperature` is not positive, or `samples` is needed and missing.
        """
        checks.positive("temperature", temperature)
        scale, params = self._precision_scale(batch_size, samples), self._refresh()
        drawn = [
            (param, self.param_groups[group], param.detach().clone())
            for param, group in zip(params.params, params.groups, strict=True)
            if param.requires_grad and self.state[param]["step"]
        ]
        was_sampling, self._sampling = self._sampling, True
        try:
            with torch.no_grad():
                for param, group, _ in drawn:
                    deviation = (temperature * self._variance(param, group, scale)).sqrt()
                    param.copy_(torch.normal(param.to(deviation), deviation, generator=generator))
            yield
        finally:
            self._sampling = was_sampling
            with torch.no_grad():
                for param, _, mean in drawn:
                    param.copy_(mean)

    def _validate_peer(self, peer: Peer) -> Graph:
        counts = peer.sample_counts
        if counts is None:
            raise ValueError(
                "KLAdam's precision grows with the number of samples: "
                "give samples= to simulate() or connect(), or to join()"
            )
        self._samples = sum(counts)
        if self.weighting == "samples" and self.mixing == "graph":
            self._mean_square_weight = len(counts) * sum(n**2 for n in counts) / sum(counts) ** 2
        graph = super()._validate_peer(peer)
        if self.mixing == "size":
            if 0 in counts or not graph.undirected:
                raise ValueError('mixing="size" needs an undirected graph, and no empty client')
            sizes = np.array(counts, dtype=np.float64)
            self._size_weights = [
                size_weights(graph, sizes, peer.rank, round) for round in range(graph.period)
            ]
        return graph

    def _gradient_weight(self, peer: Peer) -> float:
        return 1.0 if self.mixing == "size" else super()._gradient_weight(peer)

    def _rule_options(self) -> dict[str, Any]:
        names = "geometry", "prior_precision", "precision_every", "mixing"
        return {name: getattr(self, name) for name in names}

    def _options_left_to_checkpoint(self) -> dict[str, float]:
        prior = {"prior_precision": 1.0} if self._prior_is_default else {}
        return prior | ({"precision_every": 1} if self._period_is_default else {})

    def _moment_is_due(self, gossip: Gossip) -> bool:
        return gossip.moment_is_due(self.precision_every, WARM_UP_ROUNDS)

    def _scalars(self, group: Mapping[str, Any]) -> GroupScalars:
        if self._sampling:
            raise RuntimeError("step() inside sample() would be undone: leave the block first")
        prior = () if self._samples is None else (self.prior_precision, self._samples)
        return hyperparameters.read(group, self._grad_weight, *prior)

    def _mixing_weights(self, round: int, envelopes: Mapping[int, Envelope]) -> dict[int, float]:
        if self.mixing != "size":
            return super()._mixing_weights(round, envelopes)
        weights = self._size_weights[round % len(self._size_weights)]
        return {sender: weight for sender, weight in weights.items() if sender in envelopes}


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
