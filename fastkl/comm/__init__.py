"""A client's connection to its neighbours, and a server's to its clients."""

from fastkl.comm.distributed import DistributedPeer, connect
from fastkl.comm.envelope import Envelope, Exchange
from fastkl.comm.errors import DivergenceError, PeerError
from fastkl.comm.peer import Peer
from fastkl.comm.server_channel import ServerChannel, launched_with_peers
from fastkl.comm.simulation import SimulatedPeer, simulate
from fastkl.comm.transport.channel import Channel, Transport

__all__ = [
    "Channel",
    "DistributedPeer",
    "DivergenceError",
    "Envelope",
    "Exchange",
    "Peer",
    "PeerError",
    "ServerChannel",
    "SimulatedPeer",
    "Transport",
    "connect",
    "launched_with_peers",
    "simulate",
]
