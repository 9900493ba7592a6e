from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastkl.comm import Peer
from fastkl.ops import Phase
from fastkl.optim.base import GossipOptimizer, Options
from fastkl.optim.hyperparameters import Betas

ADAM_STATE = "exp_avg", "exp_avg_sq"


class EuclideanAdam(GossipOptimizer):
    """Averages weights with the neighbours, then takes an AdamW step with private moments."""

    phases = (Phase("euclidean", ADAM_STATE, gradient=True, mixes="weights", publishes=True),)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        peer: Peer | None = None,
        backend: str = "auto",
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, peer, backend, **options)
