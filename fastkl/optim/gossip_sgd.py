from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastkl.comm import Peer
from fastkl.ops import Phase
from fastkl.optim.base import GossipOptimizer, Options

MIX = Phase("mix", mixes="weights")


class MomentumOptimizer(GossipOptimizer):
    """The SGD family's arguments. `weight_decay` is added to the gradient, as in torch's SGD."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0,
        *,
        peer: Peer | None = None,
        backend: str = "auto",
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, peer, backend, **options)


class GossipSGD(MomentumOptimizer):
    """Takes an SGD step with private momentum, then averages weights with the neighbours."""

    phases = Phase("sgd_step", ("momentum_buffer",), gradient=True, publishes=True), MIX
