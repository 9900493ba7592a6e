"""Gossip over plain sockets, without torch.distributed or torchrun.

Run with: python examples/custom_channel.py
"""

import itertools
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import torch

import fastkl

GRAPH, SAMPLES, STEPS = fastkl.topology.ring(3), [100, 200, 300], 20


class SocketChannel:
    """A fastkl.comm.Channel: the connection to one other process."""

    def __init__(self, connection):
        self.connection = connection

    def send(self, buffers):
        for buffer in buffers:
            self.connection.sendall(buffer)

    def receive(self, buffers):
        for buffer in buffers:
            while buffer:
                count = self.connection.recv_into(buffer)
                if count == 0:
                    raise EOFError("the other end has closed the connection")
                buffer = buffer[count:]

    def close(self):
        self.connection.shutdown(socket.SHUT_RDWR)  # Unlike close(), this wakes a blocked call.


class SocketTransport:
    """A fastkl.comm.Transport. Its sockets are connected already; yours might dial in open()."""

    def __init__(self, rank, size):
        self.rank, self.size, self.connections = rank, size, {}

    def open(self, rank, timeout):
        return SocketChannel(self.connections[rank])

    def close(self):
        for connection in self.connections.values():
            connection.close()


def connected_transports(size):
    transports = [SocketTransport(rank, size) for rank in range(size)]
    for one, other in itertools.combinations(transports, 2):
        one.connections[other.rank], other.connections[one.rank] = socket.socketpair()
    return transports


def train(peers):
    """Trains the clients that are in this process. Each pulls the weights toward its own rank."""
    weights = [torch.linspace(-1, 1, 1000).requires_grad_() for _ in peers]
    optimizers = [fastkl.KLAdam([w], lr=0.1, peer=p) for w, p in zip(weights, peers, strict=True)]
    for _ in range(STEPS):
        for w, optimizer in zip(weights, optimizers, strict=True):
            optimizer.zero_grad()
            (w - optimizer.peer.rank).square().sum().backward()
            optimizer.step()
    return [w.tolist() for w in weights]


def client(transport):
    with fastkl.connect(GRAPH, SAMPLES[transport.rank], transport=transport) as peer:
        return train([peer])[0]


if __name__ == "__main__":
    with ProcessPoolExecutor(GRAPH.size, multiprocessing.get_context("spawn")) as processes:
        over_sockets = list(processes.map(client, connected_transports(GRAPH.size)))
    print("equal to the simulation:", over_sockets == train(fastkl.simulate(GRAPH, SAMPLES)))
