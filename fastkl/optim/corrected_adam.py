"""Gossip that cancels each client's skew."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastkl import checks
from fastkl.comm import Peer
from fastkl.ops import GroupScalars, Phase
from fastkl.ops import reference_rules as rules
from fastkl.optim import stability
from fastkl.optim.base import BackendName, GossipOptimizer, Weighting
from fastkl.optim.engine import docstrings
from fastkl.optim.engine.gossip import Gossip
from fastkl.optim.engine.hyperparameters import Betas
from fastkl.topology.graph import Graph

WARM_UP_ROUNDS = 100
"""The memory of v, at this rule's default β₂."""

_V, _M, _Y, _D, _BANK = "exp_avg_sq", "movement", "correction", "carry", "bank"
_STEP = Phase(
    rules.corrected_step, (_V, _M, _Y, _D),
    gradient=True, mixes="weights", publishes=True, moment=True, kernel="corrected_step",
)  # fmt: skip
# With gossip_every above 1, a round is a local step that mixes, any others, and a banked step.
_MIXING_LOCAL_STEP = Phase(
    rules.corrected_bank, (_V, _M, _BANK, _Y, _D),
    gradient=True, mixes="weights", moment=True, kernel="corrected_bank",
)  # fmt: skip
_LOCAL_STEP = Phase(
    rules.corrected_bank, (_V, _M, _BANK), gradient=True, read_only=(_M,), kernel="corrected_bank"
)
_BANKED_STEP = replace(_STEP, state=(*_STEP.state, _BANK))


@docstrings.shared
class CorrectedAdam(GossipOptimizer):
    """Adam with a gossiped correction y that cancels each client's own skew.

    The network settles where the pooled gradient is zero. Each gradient moves the weights only a
    little, and most of a step is momentum that the neighbours share. With s = √v̂ + ε:

        move x, m, y and the carry d by Σ wᵢⱼ(xⱼ − x), from the last round's messages
        x ← x − (1 − β₁)·lr·(g/s + weight_decay·x) − β₁m − y/s − d
        send x

    β₁ starts low while m builds up, so at rates up to 0.001 the first steps have their full
    length. The transfer overlaps the next forward and backward pass. It needs a fixed undirected
    graph, and refuses a peer with `on_failure="continue"`. It outlives a site under `fastkl.join`.

    Args:
        {params}
        betas: The share of a step that is momentum, and the second moment's decay rate.
        eps: Added to the denominator, for stability.
        weight_decay: Decoupled from the gradient, as in AdamW.
        precision_every: After the first 100 rounds, send the second moment only in every kth.
        {network}
        {flags}

    Raises:
        {raises}

    Examples:
        >>> model = torch.nn.Linear(4, 2)
        >>> peer = fastkl.simulate(fastkl.topology.ring(1), samples=[100])[0]
        >>> optimizer = fastkl.CorrectedAdam(model.parameters(), peer=peer)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.steps
        1
    """

    phases = (_STEP,)
    # Each sums to zero over the clients, which only holds for the graph that it was built on.
    reset_on_change = _Y, _D
    _holds_moment = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        peer: Peer | None = None,
        backend: BackendName = "auto",
        precision_every: int = 8,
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
        self.precision_every = checks.integer("precision_every", precision_every)
        self.constants = stability.Constants()
        # AdamW's default rate. Longer first steps pull skewed clients too far apart.
        self.longest_own_step = 1e-3
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, defaults, peer, backend, maximize=maximize, weighting=weighting,
            gossip_every=gossip_every, message_dtype=message_dtype, capturable=capturable,
        )  # fmt: skip

    def _validate_peer(self, peer: Peer) -> Graph:
        graph = peer.graph
        if graph.period > 1 or not graph.undirected:
            raise ValueError(
                f"CorrectedAdam is stable only on a fixed undirected graph, and {graph} is "
                f"{'time-varying' if graph.period > 1 else 'directed'}: use KLAdam, QGM or SGP"
            )
        if peer.on_failure == "continue":
            raise ValueError(
                'CorrectedAdam refuses on_failure="continue": its constants and corrections '
                "hold only for the whole graph. Use QGM or KLAdam, or fastkl.join, "
                "or restart from a checkpoint"
            )
        self.constants = stability.derive(*graph.laplacian_range)
        if self.gossip_every > 1:
            self.phases = (_BANKED_STEP,)
        return super()._validate_peer(peer)

    def _check_group(self, group: Mapping[str, Any]) -> None:
        super()._check_group(group)
        if self.peer is not None and self._staleness(float(group["betas"][1])) < 0.5:
            raise ValueError(
                f"with betas[1] = {group['betas'][1]}, the second moment can fall too far in the "
                f"{self.precision_every * self.gossip_every} steps between two messages of it, and "
                "CorrectedAdam can't stay stable: raise betas[1], or lower precision_every or "
                "gossip_every"
            )

    def _staleness(self, beta2: float) -> float:
        """The least that √v can be, as a share of what the neighbours last heard of it."""
        return beta2 ** (self.precision_every * self.gossip_every / 2)

    def _rule_options(self) -> dict[str, Any]:
        return {"precision_every": self.precision_every, "longest_own_step": self.longest_own_step}

    def _options_left_to_checkpoint(self) -> dict[str, float]:
        return {"longest_own_step": 0.0}

    def _phases_of_step(self, communicates: bool) -> Sequence[Phase]:
        if communicates or self._gossip is None:
            return self.phases
        return (_MIXING_LOCAL_STEP if self._gossip.progress.unread else _LOCAL_STEP,)

    def _moment_is_due(self, gossip: Gossip) -> bool:
        return gossip.moment_is_due(self.precision_every, WARM_UP_ROUNDS)

    def _scalars(self, group: Mapping[str, Any]) -> GroupScalars:
        lr, beta1, beta2, eps, weight_decay, grad_scale, *_ = super()._scalars(group)
        c, spread = self.constants, 1.0 if self.peer is None else 1 / self.gossip_every
        return GroupScalars(
            lr,
            beta1,
            beta2,
            # The correction is divided by √v + ε even where there has been no gradient.
            max(eps, 1e-20),
            weight_decay,
            grad_scale,
            mixing=c.mixing,
            correction=c.correction * self._staleness(beta2),
            retention=c.retention,
            acceleration=c.acceleration,
            persistence=c.persistence,
            rate=c.rate,
            spread=spread,
            fresh_moments=self._gossip is not None and self._gossip.last_round_had_moment,
            longest_own_step=spread * self.longest_own_step,
        )
