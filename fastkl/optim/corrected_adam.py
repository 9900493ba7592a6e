from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastkl import checks
from fastkl.comm import Peer
from fastkl.graph import Graph
from fastkl.ops import Phase, Settings
from fastkl.optim import stability
from fastkl.optim.base import GossipOptimizer, Options
from fastkl.optim.gossip import Gossip
from fastkl.optim.hyperparameters import Betas

_V, _M, _Y, _D, _BANK = "exp_avg_sq", "movement", "correction", "carry", "bank"
_STEP = Phase("corrected_step", (_V, _M, _Y, _D), (_Y, _D), gradient=True, publishes=True)
_MIX = Phase("corrected_mix", (_M, _Y, _D), mixes="weights")
_MIX_MOMENT = replace(_MIX, state=(*_MIX.state, _V))
_LOCAL_STEP = Phase("corrected_bank", (_V, _M, _BANK), (_M,), gradient=True)


class CorrectedAdam(GossipOptimizer):
    """Adam with a gossiped correction that cancels the client's own skew, so that the network
    settles where the pooled gradient is zero. It needs a fixed undirected graph.

    Args:
        betas: the share of a step that is momentum, and the second moment's decay.
        precision_every: after the first 100 rounds, send the second moment only in every kth.
    """

    phases = _STEP, _MIX
    _sends_moment = _holds_moment = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        peer: Peer | None = None,
        backend: str = "auto",
        precision_every: int = 8,
        **options: Unpack[Options],
    ) -> None:
        self.precision_every = checks.integer("precision_every", precision_every)
        self.constants = stability.Constants()
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, peer, backend, **options)

    def _adopt(self, peer: Peer) -> Graph:
        graph = peer.graph
        if graph.period > 1 or not graph.undirected:
            raise ValueError(
                f"CorrectedAdam is stable only on a fixed undirected graph, and {graph} is "
                f"{'time-varying' if graph.period > 1 else 'directed'}: use KLAdam, QGM or SGP"
            )
        if peer.on_failure == "continue":
            raise ValueError(
                'CorrectedAdam refuses on_failure="continue": its constants and corrections '
                "hold only for the whole graph. Use QGM or KLAdam, or restart from a checkpoint"
            )
        self.constants = stability.derive(*graph.laplacian_range)
        if self.gossip_every > 1:
            self.phases = replace(_STEP, state=(*_STEP.state, _BANK)), _MIX
        return super()._adopt(peer)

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
        return {"precision_every": self.precision_every}

    def _phases_of_step(self, talks: bool, with_moment: bool) -> Sequence[Phase]:
        if talks:
            return self.phases[0], _MIX_MOMENT if with_moment else _MIX
        return (_STEP if self.peer is None else _LOCAL_STEP,)

    def _moment_is_due(self, gossip: Gossip) -> bool:
        return gossip.moment_is_due(self.precision_every)

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        lr, beta1, beta2, eps, weight_decay, gain, *_ = super()._settings(group)
        c = self.constants
        return Settings(
            lr,
            beta1,
            beta2,
            # The correction is divided by √v + ε even where there has been no gradient.
            max(eps, 1e-20),
            weight_decay,
            gain,
            mixing=c.mixing,
            correction=c.correction * self._staleness(beta2),
            retention=c.retention,
            acceleration=c.acceleration,
            persistence=c.persistence,
            rate=c.rate,
            spread=1.0 if self.peer is None else 1 / self.gossip_every,
        )
