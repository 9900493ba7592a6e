"""A client's connection to its neighbours."""

from fastkl.comm.distributed import DistributedPeer, connect
from fastkl.comm.peer import Exchange, Letter, Peer, PeerError
from fastkl.comm.simulation import SimulatedPeer, simulate

__all__ = [
    "DistributedPeer",
    "Exchange",
    "Letter",
    "Peer",
    "PeerError",
    "SimulatedPeer",
    "connect",
    "simulate",
]
