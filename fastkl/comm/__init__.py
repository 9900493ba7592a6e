"""A client's connection to its neighbours."""

from fastkl.comm.distributed import DistributedPeer, connect
from fastkl.comm.peer import DivergenceError, Envelope, Exchange, Peer, PeerError
from fastkl.comm.server_channel import ServerChannel, launched_with_peers
from fastkl.comm.simulation import SimulatedPeer, simulate

__all__ = [
    "DistributedPeer",
    "DivergenceError",
    "Envelope",
    "Exchange",
    "Peer",
    "PeerError",
    "ServerChannel",
    "SimulatedPeer",
    "connect",
    "launched_with_peers",
    "simulate",
]
