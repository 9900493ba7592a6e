"""Operations on the whole network, made of messages between neighbours."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkl.comm.link import decode, encode
from fastkl.comm.neighbourhood import Neighbourhood


def gather(around: Neighbourhood, topic: str, value: Any) -> dict[int, Any]:
    """Every reachable client's JSON value, by flooding.

    Pass k brings the values from k hops away, so a pass that brings none is the last.
    """
    known = {around.rank: decode(encode(value))}
    news, listening = dict(known), list(around.links)
    while listening:
        parcel, finished = encode([topic, list(news.items())]), not news
        for neighbour in listening:
            around.send_parcel(neighbour, parcel)
        news = {}
        for neighbour in list(listening):
            received = around.receive_parcel(neighbour)
            their_topic, entries = (topic, []) if received is None else decode(received)
            if their_topic != topic:
                raise ValueError(
                    f"client {around.rank} is in {topic} while client {neighbour} is in "
                    f"{their_topic}: every client must make the same calls in the same order"
                )
            news |= {rank: entry for rank, entry in entries if rank not in known}
            if finished or not entries:
                listening.remove(neighbour)
        known |= news
    return dict(sorted(known.items()))


class Tree(NamedTuple):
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


def reduce(around: Neighbourhood, tree: Tree, vector: Tensor) -> Tensor | None:
    """Adds the vectors on the way up the tree, and hands all the root's sum.

    Returns None if a client was lost on the way, which an empty parcel passes on.
    """
    total: Tensor | None = vector
    for child in tree.children:
        part = _receive(around, child, vector)
        total = None if total is None or part is None else total.add_(part)
    if tree.parent is not None:
        _send(around, tree.parent, total)
    return broadcast(around, tree, total, vector)


def broadcast(
    around: Neighbourhood, tree: Tree, vector: Tensor | None, like: Tensor
) -> Tensor | None:
    if tree.parent is not None:
        vector = _receive(around, tree.parent, like)
    for child in tree.children:
        _send(around, child, vector)
    return vector


def _send(around: Neighbourhood, neighbour: int, vector: Tensor | None) -> None:
    around.send_parcel(neighbour, (torch.empty(0) if vector is None else vector).view(torch.uint8))


def _receive(around: Neighbourhood, neighbour: int, like: Tensor) -> Tensor | None:
    parcel = around.receive_parcel(neighbour)
    return None if parcel is None or len(parcel) != like.nbytes else parcel.view(like.dtype)
