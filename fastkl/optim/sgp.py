from collections.abc import Mapping
from typing import Any

from fastkl.comm import Envelope, Peer
from fastkl.graph import Graph
from fastkl.ops import Settings
from fastkl.optim.gossip_sgd import GossipSGD, MomentumOptimizer


class SGP(MomentumOptimizer):
    """Stochastic gradient push (Assran et al., 2019), for directed and time-varying graphs.

    The parameters hold push-sum's ratio x/w, so the model is ready to evaluate at any time.
    """

    phases = GossipSGD.phases

    @property
    def mass(self) -> float:
        """The push-sum weight w. The clients' masses add up to their number."""
        return 1.0 if self._gossip is None else self._gossip.progress.mass

    def _adopt(self, peer: Peer) -> Graph:
        if peer.on_failure == "continue" and not peer.graph.undirected:
            raise ValueError(
                'SGP refuses on_failure="continue" on a directed graph, where a lost link can '
                "drain a client's mass. Use an undirected graph, or restart from a checkpoint"
            )
        return peer.graph.for_push_sum

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        settings = super()._settings(group)
        return settings._replace(lr=settings.lr / self.mass)

    def _weigh(self, round: int, letters: Mapping[int, Envelope]) -> dict[int, float]:
        assert self._gossip is not None
        shares = super()._weigh(round, letters)
        masses = {sender: share * letters[sender].mass for sender, share in shares.items()}
        kept = self.mass * (1 - sum(self._gossip.targets(round).values()))
        self._gossip.progress.mass = kept + sum(masses.values())
        return {sender: mass / self.mass for sender, mass in masses.items()}
