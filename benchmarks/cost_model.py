"""What a network costs its busiest client, by graph and rule. Run it to print the table."""

import math
import time

from fastkl import topology

# Vectors in an average message, state vectors, and whether messages may hold a second moment.
RULES = {
    "KLAdam": (1 + 1 / 32, 2, True),
    "EuclideanAdam": (1, 2, False),
    "CorrectedAdam": (1.125, 4, True),
}


def vectors_sent(graph, rule):
    """Per round."""
    links = [graph.links(round) for round in range(graph.period)]
    most = max(sum(len(one.transposed.row(i)) for one in links) for i in range(graph.size))
    return RULES[rule][0] * most / graph.period


def vectors_held(graph, rule):
    """At most: the state, two outboxes, and for each sender two messages and the last moment."""
    _, state, moment = RULES[rule]
    rounds = range(graph.period)
    senders = max(len({j for r in rounds for j in graph.sources(i, r)}) for i in range(graph.size))
    return state + 2 * (1 + moment) + senders * (2 + 3 * moment)


def rounds_to_mix(graph):
    """Until disagreement has fallen a hundredfold."""
    if graph.spectral_gap > 1 - 1e-9:
        return graph.period
    return math.ceil(math.log(0.01) / math.log1p(-graph.spectral_gap))


def builders():
    def torus(n):
        rows = max(r for r in range(1, math.isqrt(n) + 1) if n % r == 0)
        return topology.torus(rows, n // rows)

    names = "ring", "two_rings", "tree", "star", "complete", "exponential"
    return {"torus": torus} | {name: getattr(topology, name) for name in names}


if __name__ == "__main__":
    sizes = 8, 100, 1000
    print("| Graph |", " | ".join(f"{n} clients" for n in sizes), "| Building 10,000 |")
    print("| --- " * (len(sizes) + 2) + "|")
    for name, build in builders().items():
        cells = [
            f"{vectors_sent(graph, 'KLAdam'):g}; {rounds_to_mix(graph):,}; "
            f"{vectors_held(graph, 'KLAdam'):,}"
            for graph in map(build, sizes)
        ]
        start = time.perf_counter()
        built = name != "complete" and build(10_000)
        took = f"{time.perf_counter() - start:.2f} s" if built else "refused"
        print(f"| {name} |", " | ".join(cells), f"| {took} |")
