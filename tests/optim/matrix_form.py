"""Two rules with a row per client. test_equations.py shows that the optimizers equal them, and
they are quick enough to run on every graph."""

import numpy as np

from fastkl.optim import corrected_adam as rule
from fastkl.optim import stability


def corrected_adam(graph, gradient, rates, size, weight_decay=0.0, local=1, every=8):
    """`gradient(step, x)` gives every client's, and `rates` a learning rate per step.

    It mixes right after publishing. The next gradient is still taken at what was published.
    """
    k, c, rho, kappa, mu, a = stability.derive(*graph.laplacian_range)
    c *= 0.99 ** (every * local / 2)
    w = graph.matrix().numpy()
    x, h, m, v, y, d, bank = np.zeros((7, graph.size, size))
    for t, lr in enumerate(rates, 1):
        g = gradient(t - 1, h)
        v = np.maximum(0.99 * v + 0.01 * g**2, rho * v - 1e4 * g**2)
        s = np.sqrt(v / (1 - 0.99**t)) + 1e-8
        share = 0.1 / (1 - 0.9 * (1 - 0.1 * a) ** ((t - 1) / local))
        share = min(share, max(0.1, 0.001 / (local * lr)))
        bank = bank + share * lr * (g / s + weight_decay * x)
        x = h = x - (1 - share) * m / local
        if t % local:
            continue
        if t // local <= rule.WARM_UP_ROUNDS or t // local % every == 0:
            edges, v = w * np.minimum(s.T[:, None], s.T[..., None]), w @ v
            degrees = edges.sum(2).T
        step = bank + y / s + d
        h = x - step
        pull, flow = w @ h - h, (edges @ h.T[..., None])[..., 0].T - degrees * h
        x, y, d = h + k * pull, rho * y - c * flow, mu * d - kappa * pull
        m, bank = m + a * (step - k * pull - share * m), 0
    return h


def euclidean_adam(graph, gradient, rates, size):
    w = graph.matrix().numpy()
    x, m, v = np.zeros((3, graph.size, size))
    for t, lr in enumerate(rates, 1):
        g = gradient(t - 1, x)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        x = w @ x - lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return x
