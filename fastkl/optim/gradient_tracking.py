from fastkl.comm import Peer
from fastkl.graph import Graph
from fastkl.ops import Phase
from fastkl.optim.gossip_sgd import MIX, MomentumOptimizer


class GradientTracking(MomentumOptimizer):
    """Steps along a gossiped estimate of the network's mean gradient. It sends two vectors."""

    phases = (
        Phase("track", ("tracker", "last_gradient"), gradient=True, publishes=True),
        Phase("track_step", ("tracker", "momentum_buffer"), mixes="tracker", publishes=True),
        MIX,
    )

    def _adopt(self, peer: Peer) -> Graph:
        if peer.on_failure == "continue":
            raise ValueError(
                'GradientTracking refuses on_failure="continue": a lost client would bias the '
                "others' trackers for good. Use QGM or KLAdam, or restart from a checkpoint"
            )
        return super()._adopt(peer)
