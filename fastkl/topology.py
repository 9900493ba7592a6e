"""Communication graphs. Undirected ones get Metropolis weights, 1 / (1 + max(degᵢ, degⱼ))."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from fastkl import checks
from fastkl.graph import TOLERANCE, Graph, Links

__all__ = [
    "Graph",
    "complete",
    "exponential",
    "from_edges",
    "from_matrix",
    "from_rounds",
    "ring",
    "star",
    "torus",
    "tree",
    "two_rings",
]

MOST_CLIENTS = 100_000
MOST_CLIENTS_COMPLETE = 2_000

Edges = Iterable[Sequence[int]]


def ring(n: int) -> Graph:
    return _undirected(f"ring({n})", n, _cycle(np.arange(_size(n))))


def two_rings(n: int) -> Graph:
    """Two rings of half the clients each, with a gateway edge between their first clients."""
    first, second = np.array_split(np.arange(_size(n)), 2)
    gateway = np.array([[0, len(first) % n]])
    edges = np.concatenate([_cycle(first), _cycle(second), gateway])
    return _undirected(f"two_rings({n})", n, edges)


def tree(n: int) -> Graph:
    """A binary tree: client i's parent is (i − 1) // 2."""
    children = np.arange(1, _size(n))
    return _undirected(f"tree({n})", n, np.stack([children, (children - 1) // 2], 1))


def star(n: int) -> Graph:
    """Client 0 is the hub."""
    leaves = np.arange(1, _size(n))
    return _undirected(f"star({n})", n, np.stack([leaves, 0 * leaves], 1))


def complete(n: int) -> Graph:
    edges = np.triu_indices(_size(n, MOST_CLIENTS_COMPLETE), 1)
    return _undirected(f"complete({n})", n, np.stack(edges, 1))


def torus(rows: int, cols: int) -> Graph:
    """A grid whose rows and columns are rings. Client r·cols + c sits in row r, column c."""
    n = _size(checks.integer("rows", rows) * checks.integer("cols", cols))
    grid = np.arange(n).reshape(rows, cols)
    edges = np.concatenate([_cycle(line) for line in (*grid, *grid.T)])
    return _undirected(f"torus({rows}, {cols})", n, edges)


def exponential(n: int) -> Graph:
    """The one-peer exponential graph: in round t, client i sends to client i + 2^(t mod ⌈log₂n⌉).

    It is directed, time-varying and doubly stochastic.
    """
    clients = np.arange(_size(n))
    hops = [2**power for power in range(max(1, (len(clients) - 1).bit_length()))]
    rounds = [_even(n, np.stack([clients, (clients + hop) % n], 1)) for hop in hops]
    return Graph(f"exponential({n})", rounds)


def from_edges(n: int, edges: Edges, *, directed: bool = False) -> Graph:
    """A graph from pairs of clients. A repeated edge counts once.

    A directed edge is (sender, receiver), and each sender splits its weight evenly.
    """
    return _from_pairs(f"from_edges({n}, ...)", n, [edges], directed)


def from_rounds(n: int, rounds: Iterable[Edges], *, directed: bool = False) -> Graph:
    """A time-varying graph that cycles through lists of edges. Their union must be connected."""
    return _from_pairs(f"from_rounds({n}, ...)", n, rounds, directed)


def from_matrix(w: Any) -> Graph:
    """A graph from weights: w[i][j] is the weight that client i gives client j.

    Columns must sum to 1. Every optimizer but SGP needs rows that sum to 1 too.
    """
    try:
        weights = torch.as_tensor(w, dtype=torch.float64).numpy(force=True)
    except (TypeError, ValueError) as error:
        raise ValueError(f"w must be a square matrix of numbers: {error}") from None
    if weights.ndim != 2 or weights.shape[0] != weights.shape[1] or not weights.size:
        raise ValueError(f"w must be a square matrix, but its shape is {weights.shape}")
    n = len(weights)
    for i, j in np.argwhere(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise ValueError(f"weights must be finite and non-negative; w[{i}][{j}] is {weights[i, j]}")
    for j in np.flatnonzero(abs(weights.sum(0) - 1) > TOLERANCE)[:1]:
        raise ValueError(f"column {j} of w sums to {weights[:, j].sum():.7g}, not 1")
    receivers, senders = np.nonzero(weights * (1 - np.eye(n)))
    links = Links.sorted(n, receivers, senders, weights[receivers, senders])
    graph = Graph(f"from_matrix({n}×{n})", [links])
    if not weights.diagonal().any() and np.sort(abs(np.linalg.eigvals(weights)))[-2] > 1 - 1e-9:
        raise ValueError("w is periodic, so the clients would never agree: use (w + I) / 2")
    return graph


def _size(n: int, most: int = MOST_CLIENTS) -> int:
    if checks.integer("the number of clients", n) > most:
        raise ValueError(f"this graph is limited to {most:,} clients, not {n:,}")
    return int(n)


def _cycle(clients: np.ndarray) -> np.ndarray:
    return np.stack([clients, np.roll(clients, -1)], 1)


def _distinct(n: int, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Receivers and senders without loops and repeats, which the smallest rings would have."""
    senders, receivers = edges[edges[:, 0] != edges[:, 1]].T
    return np.divmod(np.unique(receivers * n + senders), n)


def _even(n: int, edges: np.ndarray) -> Links:
    return Links.split_evenly(int(n), *_distinct(n, edges))


def _metropolis(n: int, edges: np.ndarray) -> Links:
    receivers, senders = _distinct(n, np.concatenate([edges, edges[:, ::-1]]))
    degrees = np.bincount(receivers, minlength=n)
    weights = 1 / (1 + np.maximum(degrees[receivers], degrees[senders]))
    return Links.sorted(int(n), receivers, senders, weights)


def _undirected(name: str, n: int, edges: np.ndarray) -> Graph:
    return Graph(name, [_metropolis(n, edges)], metropolis=True)


def _from_pairs(name: str, n: int, rounds: Iterable[Edges], directed: bool) -> Graph:
    weigh = _even if directed else _metropolis
    links = [weigh(n, _checked_edges(_size(n), edges)) for edges in rounds]
    if not links:
        raise ValueError("rounds is empty: give at least one list of edges")
    return Graph(name, links, metropolis=not directed)


def _checked_edges(n: int, edges: Edges) -> np.ndarray:
    pairs = []
    for edge in edges:
        pair = np.asarray(edge)
        if pair.shape != (2,) or pair.dtype.kind not in "iu":
            raise ValueError(f"an edge must be a pair of client numbers, not {edge!r}")
        a, b = pair.tolist()
        if not (0 <= a < n and 0 <= b < n):
            raise ValueError(f"edge ({a}, {b}) names a client outside 0 to {n - 1}")
        if a == b:
            raise ValueError(f"edge ({a}, {b}) joins a client to itself; self weights are implied")
        pairs.append((a, b))
    return np.array(pairs, dtype=np.int64).reshape(-1, 2)
