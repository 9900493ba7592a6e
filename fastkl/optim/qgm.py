from fastkl.ops import Phase
from fastkl.optim.gossip_sgd import MomentumOptimizer


class QGM(MomentumOptimizer):
    """Quasi-global momentum (Lin et al., 2021): momentum follows movement, mixing included."""

    phases = (
        Phase("qgm_step", ("momentum_buffer",), gradient=True, publishes=True),
        Phase("qgm_mix", ("momentum_buffer",), mixes="weights"),
    )
