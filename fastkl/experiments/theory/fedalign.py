"""Propositions 1 to 4 and Theorem 2 of the FedAlign paper, as its supplement states them.

In the propositions, a site is a grid of quantiles, so its gradients' mean and variance are exact.
Their terms for privacy's noise are left out: those cancel, or are only added.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fastkl import federated, privacy
from fastkl.experiments.theory.claims import Claim, Finding
from fastkl.federated import Alignment, FedAlign, FedSGD, Moments

Gradient = Callable[[Tensor], Tensor]
"""From the samples to each one's gradient, for a model with one weight."""

_DRIFT, _NORM = "Drift ‖gₖ − g‖²", "Mean of ‖∇F‖²"
MEAN = Claim("Proposition 1", _DRIFT, "Distance from the common mean")
VARIANCE = Claim("Proposition 2", "Gradient's variance", "Input's variance")
SKEWNESS = Claim("Proposition 3", _DRIFT, "Distance from the common skewness")
KURTOSIS = Claim("Proposition 4", "Variance, over a Gaussian's", "κ − 3", False, False)
PRINTED = Claim("Theorem 2", _NORM, "Rounds T")
CORRECTED = Claim("Theorem 2, with Γ outside ηL", _NORM, "Rounds T")

_QUANTILES = 4000
SIZES, BATCH = (10, 30), 10
STEP, ROUNDS = 0.02, 150
WIDTH = 100
"""The weights of the model that is noised."""
NOISE = federated.PaperPrivacy(20, 1e-5, clip=2, seed=0)


def findings() -> list[Finding]:
    return [*proposition_1(), *proposition_2(), *proposition_3(), *proposition_4(), *theorem_2()]


def proposition_1() -> Iterator[Finding]:
    """Drift is at most ‖H‖²‖μₖ − μ‖², where H is the gradient's slope in the input, here at μ."""
    distances = np.geomspace(0.01, 1, 5)
    pairs = [(1 + d + 2 * gaussian(), 1 - d + gaussian()) for d in distances]
    bounds = [federated.disparity(map(Moments.of, pair)).mean for pair in pairs]
    # Both have H = 1 at μ = 1.
    for name, gradient in ("x", lambda x: x), ("x²/2", lambda x: x**2 / 2):
        found = [_drift(gradient, *pair) for pair in pairs]
        yield MEAN.bound(f"Gradient {name}, unequal variances", distances, found, bounds)


def proposition_2() -> Iterator[Finding]:
    """The variance is at most L²(tr Σ + ‖μ‖²). The logistic loss's gradient has L = 1/4."""
    sites = [deviation * gaussian() for deviation in np.geomspace(0.1, 10, 5)]
    moments = [Moments.of(site) for site in sites]
    variances = [float(each.variance) for each in moments]
    bounds = [float(each.variance + each.mean**2) / 16 for each in moments]
    for case, classes in ("Logistic loss, one class", 1), ("Logistic loss, two classes", 2):
        labels = torch.arange(_QUANTILES)[:, None] % classes
        found = [_variance(site.sigmoid() - labels) for site in sites]
        yield VARIANCE.bound(case, variances, found, bounds)


def proposition_3() -> Iterator[Finding]:
    """Drift grows as |γₖ − γ|², between a Gaussian and log-normals with its mean and variance."""
    plain = gaussian()
    skewed = [(shape * plain).exp() for shape in np.geomspace(0.02, 0.32, 5)]
    pairs = [(Alignment.fit(site, Moments.of(plain), 2)(site), plain) for site in skewed]
    distances = [federated.disparity(map(Moments.of, pair)).skewness for pair in pairs]
    found = [_drift(torch.sigmoid, *pair) for pair in pairs]
    yield SKEWNESS.slope("Logistic loss", distances, found, "=", 2)


def proposition_4() -> Iterator[Finding]:
    """The variance is a Gaussian's times 1 + (κ − 3)/4, at sites aligned to several kurtoses."""
    plain = gaussian()
    targets = [Moments(*torch.tensor([0, 1, 0, kurtosis])) for kurtosis in (3, 4, 5, 6)]
    sites = [Alignment.fit(plain, target)(plain) for target in targets]
    excess = [float(Moments.of(site).kurtosis) - 3 for site in sites]
    for case, power in ("Gradient x", 1), ("Gradient x²", 2):
        found = [_variance(site**power) / _variance(plain**power) for site in sites]
        yield KURTOSIS.slope(case, excess, found, "=", 0.25)


def theorem_2() -> Iterator[Finding]:
    """The mean of ‖∇F‖² is at most 2Δ/(ηT) + ηL(σ² + Γ + σ²_DP), where eq. 40 gives Γ alone.

    Here L = 1, and the gradient depends on the inputs through their mean alone, so Γ is that term.
    """
    # Weighted by size, each problem's optimum is at w = 1/2.
    apart, alike = (-3.5, 0.5), (0.0, 0.0)
    for case, method, means, labels in (
        ("Inputs differ, aligned", FedAlign(label_aware=False), apart, alike),
        ("Inputs differ, means left", FedAlign("variance", label_aware=False), apart, alike),
        ("Labels differ, aligned", FedAlign(label_aware=False), alike, (5.0, -1.0)),
    ):
        sites = [
            TensorDataset(gaussian(size).float() + mean, torch.full((size, 1), label))
            for size, mean, label in zip(SIZES, means, labels, strict=True)
        ]
        rounds, found, descent, variance, disparity = _train(sites, method)
        yield PRINTED.bound(case, rounds, found, descent + STEP * (variance + disparity))
        yield CORRECTED.bound(case, rounds, found, descent + STEP * variance + disparity)

    sites = [TensorDataset(*torch.zeros(2, BATCH, WIDTH))] * 2
    rounds, found, descent, *_ = _train(sites, FedSGD(sampling_rate=1), NOISE)
    noise = NOISE.clip * privacy.paper_noise_multiplier(NOISE.epsilon_per_release, NOISE.delta)
    case = f"Eq. 44's noise on each of {WIDTH} weights"
    yield PRINTED.bound(case, rounds, found, descent + STEP * noise**2)


def gaussian(size: int = _QUANTILES) -> Tensor:
    """Its quantiles, as samples of one channel, scaled to a variance of exactly 1."""
    points = torch.special.ndtri((torch.arange(size, dtype=torch.float64) + 0.5) / size)
    return (points / points.std(correction=0))[:, None]


def _drift(gradient: Gradient, site: Tensor, other: Tensor) -> float:
    return float(gradient(site).mean() - gradient(torch.cat([site, other])).mean()) ** 2


def _variance(gradients: Tensor) -> float:
    return float(gradients.var(0, correction=0).sum())


class _Shift(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.weight


def _loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).square().sum(1).mean() / 2


def _train(
    sites: Sequence[TensorDataset],
    method: federated.Method,
    noise: federated.PaperPrivacy | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, float]:
    """Fits w in ‖x + w − y‖²/2, where x is the aligned input, with one local epoch in a round.

    Returns each T, the mean of ‖∇F‖² until then, 2Δ/(ηT), the least variance of a batch, and Γ.
    """
    sizes = np.array([len(site) for site in sites])
    # η is the length of a whole round, in which a larger site takes more steps.
    lr = STEP / float(np.average(sizes / BATCH, weights=sizes))
    model = _Shift(sites[0].tensors[0].shape[1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the noise is seeded, and the sites are few.
        federation = federated.Federation(
            model, _loss, sites, method, rounds=ROUNDS, batch_size=BATCH, lr=lr, momentum=0,
            privacy=noise, distributed=False,
        )  # fmt: skip
        path = [model.weight.detach().clone()]
        path += [model.weight.detach().clone() for _ in federation.run()]
    with torch.no_grad():
        model.weight.zero_()
        aligned = [federation.model_for(k)(site.tensors[0]) for k, site in enumerate(sites)]
    residuals = [x - site.tensors[1] for x, site in zip(aligned, sites, strict=True)]
    norms = (torch.stack(path[:-1]) + torch.cat(residuals).mean(0)).square().sum(1).numpy()
    rounds = np.arange(1, ROUNDS + 1)
    variance = min(map(_variance, residuals)) / BATCH
    disparity = federated.disparity(map(Moments.of, aligned), sizes.tolist()).mean
    # F − F* is ‖∇F‖²/2.
    return rounds, norms.cumsum() / rounds, norms[0] / (STEP * rounds), variance, disparity
