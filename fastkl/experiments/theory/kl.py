"""Lemma 1 and Theorem 1 of the KL paper, as its supplement states them.

They are about its eq. 15, x ← Wx − ρg, which KLAdam follows if it has no momentum and an ε that
drowns √v̂. The cases named KLAdam have Adam's usual settings, which the proofs do not cover.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastkl import topology
from fastkl.comm import simulate
from fastkl.experiments.theory.claims import Claim, Finding
from fastkl.optim import KLAdam

Gradient = Callable[[Tensor], Tensor]
"""From the clients' weights to their gradients, with a row for each client."""

_EXCESS = "f − f*"
STEP = Claim("Lemma 1", "Disagreement", "Step size ρ")
GAP = Claim("Lemma 1", "Disagreement", "Spectral gap 1 − Δ")
EQUATION_22 = Claim("Theorem 1, convex (eq. 22)", _EXCESS, "Sum of the step sizes")
CONVEX = Claim("Theorem 1, convex", _EXCESS, "Steps T")
LINEAR = Claim("Theorem 1, strongly convex", _EXCESS, "Steps × ρμ", log_x=False)
NEIGHBOURHOOD = Claim("Theorem 1, strongly convex", f"Final {_EXCESS}", "ρ/(1 − Δ)")

CLIENTS = 4
SKEW = torch.tensor([[3.0], [-1], [-1], [-1]], dtype=torch.float64)
"""Each client's gradient at the optimum, which is 0 in every problem."""
_CURVATURE = torch.tensor([[1.5], [1], [0.5], [1]], dtype=torch.float64)
"""Its mean is 1, so f = x²/2 and μ = 1."""
RATES = np.array([0.02, 0.01, 0.005, 0.0025])
GAPS = np.array([1 / 8, 1 / 16, 1 / 32, 1 / 64])
_RATE, _GAP, _SAMPLES = 0.005, 0.25, 40_000
_COPIES = 512
"""Each weight is a problem of its own, so a mean over them is an expectation."""
_HUGE = 2.0**40


def findings() -> list[Finding]:
    return [*lemma_1(), *convex(), *strongly_convex()]


def lemma_1() -> Iterator[Finding]:
    """Linear losses, whose gradients are bounded as the lemma assumes."""

    def disagreement(skew: float, noise: float, rate: float, gap: float, adam: bool) -> float:
        rates = [rate] * round(8 / gap)
        *_, x = descend(lambda _: skew * SKEW, rates, gap, noise=noise, adam=adam)
        return float((x - x.mean(0)).square().sum(0).mean())

    for case, adam in ("Skew and noise", False), ("KLAdam, skew and noise", True):
        found = [disagreement(1, 1, rate, _GAP, adam) for rate in RATES]
        yield STEP.slope(case, RATES, found, "≥", 2)
    for case, skew, noise, adam in (
        ("Noise", 0, 1, False),
        ("Skew", 1, 0, False),
        ("KLAdam, skew and noise", 1, 1, True),
    ):
        found = [disagreement(skew, noise, _RATE, gap, adam) for gap in GAPS]
        yield GAP.slope(case, GAPS, found, "≥", -1)


def convex() -> Iterator[Finding]:
    """f = x⁴/4, which is smooth where the weights go, under the paper's schedule ρ₀/(t + τ)."""
    rates, steps = 1 / (np.arange(4000) + 20), np.array([250, 500, 1000, 2000, 4000])
    path = descend(lambda x: x**3 + SKEW, rates.tolist(), _GAP, start=1)
    excess = np.array([float(x.mean()) ** 4 / 4 for x in path])[steps - 1]
    yield EQUATION_22.slope("x⁴, skew", rates.cumsum()[steps - 1], excess, "≤", -1)
    yield CONVEX.slope("x⁴, skew", steps, excess, "≤", -1)


def strongly_convex() -> Iterator[Finding]:
    """Quadratics whose curvatures and centres differ between the clients."""

    def gradient(x: Tensor) -> Tensor:
        return _CURVATURE * x + SKEW

    def excess(x: Tensor) -> float:
        return float(x.mean(0).square().mean() / 2)

    def final(rate: float, gap: float, **options: Any) -> float:
        *_, x = descend(gradient, [rate] * round(5 / rate), gap, **options)
        return excess(x)

    # It starts far away, so that the fit ends before the neighbourhood is reached.
    rates = np.full(round(4 / _RATE), _RATE)
    path = [excess(x) for x in descend(gradient, rates.tolist(), _GAP, start=100, noise=1)]
    yield LINEAR.slope("Skew and noise", rates.cumsum(), path, "≤", -1)
    found = [final(_RATE, gap) for gap in GAPS[::-1]]
    yield NEIGHBOURHOOD.slope("Skew, by Δ", _RATE / GAPS[::-1], found, "≥", 1)
    found = [final(rate, _GAP, noise=1) for rate in RATES]
    yield NEIGHBOURHOOD.slope("Skew and noise, by ρ", RATES / _GAP, found, "≥", 1)
    # The more samples, the smaller a client's variance is beside the spread between the clients.
    for samples, every in (400, 1), (_SAMPLES, 1), (_SAMPLES, 32):
        options = {"noise": 1, "adam": True, "samples": samples, "precision_every": every}
        found = [final(rate, _GAP, **options) for rate in RATES]
        case = f"KLAdam, N = {samples:,}" + (f", precision every {every}" if every > 1 else "")
        yield NEIGHBOURHOOD.slope(case, RATES / _GAP, found, "≥", 1)


def ring(gap: float) -> topology.Graph:
    """A ring with its edges weakened to that spectral gap, so that the clients stay as many."""
    plain, identity = topology.ring(CLIENTS), torch.eye(CLIENTS, dtype=torch.float64)
    return topology.from_matrix(identity.lerp(plain.matrix(), gap / plain.spectral_gap))


def descend(
    gradient: Gradient,
    rates: Sequence[float],
    gap: float,
    *,
    start: float = 0,
    noise: float = 0,
    adam: bool = False,
    samples: int = _SAMPLES,
    precision_every: int = 1,
) -> Iterator[Tensor]:
    """The clients' weights after each step. `noise` is the deviation of a gradient's."""
    generator = torch.Generator().manual_seed(0)
    peers = simulate(ring(gap), [samples // CLIENTS] * CLIENTS)
    params = [torch.full((_COPIES if noise else 1,), start, dtype=torch.float64) for _ in peers]
    options: dict[str, Any] = {} if adam else {"betas": (0, 0.999), "eps": _HUGE}
    optimizers = [
        KLAdam([param.requires_grad_()], peer=peer, precision_every=precision_every, **options)
        for param, peer in zip(params, peers, strict=True)
    ]
    x = torch.stack(params).detach()
    for rate in rates:
        gradients = gradient(x) + noise * torch.randn(x.shape, generator=generator)
        for param, optimizer, own in zip(params, optimizers, gradients, strict=True):
            param.grad = own
            optimizer.param_groups[0]["lr"] = rate if adam else rate * _HUGE
            optimizer.step()
        x = torch.stack(params).detach()
        yield x
