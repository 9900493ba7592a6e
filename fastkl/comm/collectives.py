"""Operations on the whole network, made of control messages between neighbours."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkl.comm.errors import PeerError
from fastkl.comm.transport.frames import Kind, decode, encode
from fastkl.comm.transport.link_set import LinkSet


class Tree(NamedTuple):
    """One client's place in a spanning tree."""

    parent: int | None
    children: list[int]


def spanning_tree(rank: int, neighbours: Mapping[int, Sequence[int]]) -> Tree:
    """`rank`'s place in the breadth-first tree from the lowest client."""
    root = min(neighbours)
    parents: dict[int, int | None] = {root: None}
    order = [root]
    for client in order:
        for other in neighbours[client]:
            if other not in parents and client in neighbours.get(other, ()):
                parents[other] = client
                order.append(other)
    return Tree(parents.get(rank), [child for child in order if parents[child] == rank])


class Collectives:
    """Every process must make the same calls in the same order.

    Args:
        rank: This process.
        links: Its neighbours.
        drop: Is given a neighbour that fails, and removes it from `links`. Without it, the
            neighbour's PeerError is raised.
    """

    def __init__(
        self, rank: int, links: LinkSet, drop: Callable[[int, PeerError], None] | None = None
    ) -> None:
        self._rank, self._links, self._drop = rank, links, drop

    def gather(self, topic: str, value: Any) -> dict[int, Any]:
        """Every reachable process's JSON value, by flooding.

        Pass k brings the values from k hops away, so a pass that brings none is the last.
        """
        known = {self._rank: decode(encode(value))}
        news, active = dict(known), list(self._links)
        while active:
            payload, finished = encode([topic, list(news.items())]), not news
            for neighbour in active:
                self._send(neighbour, payload)
            news = {}
            for neighbour in list(active):
                received = self._receive(neighbour)
                their_topic, entries = (topic, []) if received is None else decode(received)
                if their_topic != topic:
                    raise ValueError(
                        f"client {self._rank} is in {topic} while client {neighbour} is in "
                        f"{their_topic}: every client must make the same calls in the same order"
                    )
                news |= {rank: entry for rank, entry in entries if rank not in known}
                if finished or not entries:
                    active.remove(neighbour)
            known |= news
        return dict(sorted(known.items()))

    def gather_neighbours(self, value: Any) -> dict[int, Any]:
        """The JSON value of every neighbour that is still there."""
        payload = encode(value)
        for neighbour in self._links:
            self._send(neighbour, payload)
        replies = {j: self._receive(j) for j in list(self._links)}
        return {j: decode(reply) for j, reply in replies.items() if reply is not None}

    def all_reduce(self, tree: Tree, vector: Tensor) -> Tensor | None:
        """Adds the vectors on the way up the tree, and hands all the root's sum.

        Returns None if a client was lost on the way, which an empty message passes on.
        """
        total: Tensor | None = vector
        for child in tree.children:
            part = self._receive_vector(child, vector)
            total = None if total is None or part is None else total.add_(part)
        if tree.parent is not None:
            self._send_vector(tree.parent, total)
        return self.broadcast(tree, total, vector)

    def broadcast(self, tree: Tree, vector: Tensor | None, like: Tensor) -> Tensor | None:
        """The root's vector, or None if a client was lost on the way."""
        if tree.parent is not None:
            vector = self._receive_vector(tree.parent, like)
        for child in tree.children:
            self._send_vector(child, vector)
        return vector

    def _send_vector(self, neighbour: int, vector: Tensor | None) -> None:
        self._send(neighbour, (torch.empty(0) if vector is None else vector).view(torch.uint8))

    def _receive_vector(self, neighbour: int, like: Tensor) -> Tensor | None:
        payload = self._receive(neighbour)
        return None if payload is None or len(payload) != like.nbytes else payload.view(like.dtype)

    def _send(self, neighbour: int, payload: Tensor) -> None:
        if link := self._links.get(neighbour):
            # The neighbour's message may be queued behind an envelope that is waiting for room.
            link.release()
            link.send(Kind.CONTROL, payload)

    def _receive(self, neighbour: int) -> Tensor | None:
        """None if the neighbour has been dropped."""
        if neighbour not in self._links:
            return None
        try:
            return self._links.receive(neighbour, "collective", time.monotonic())
        except PeerError as error:
            if self._drop is None:
                raise
            self._drop(neighbour, error)
            return None
