"""How far apart the sites are. These read exact data, so what they return is not private."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fastkl import checks
from fastkl.consensus import normalised
from fastkl.federated.alignment.moments import Moments
from fastkl.federated.trainer import fetch, flattened


class Disparity(NamedTuple):
    """The terms of FedAlign's eq. 42, with its four constants at 1."""

    mean: float
    variance: float
    skewness: float
    kurtosis: float

    @property
    def total(self) -> float:
        return sum(self)


def disparity(moments: Iterable[Moments], weights: Any = None) -> Disparity:
    """The sites' mean distance from `Moments.average(moments, weights)`."""
    moments = list(moments)
    centre = Moments.average(moments, weights).stacked()
    gaps = torch.stack([each.stacked() - centre for each in moments])
    terms = torch.cat([gaps[:, :2].square(), gaps[:, 2:].abs()], 1)
    return Disparity(*terms.sum(2).mean(0).tolist())


class Decomposition(NamedTuple):
    """Theorem 1: a site's expected squared distance from the noised global gradient, by term."""

    drift: float
    """‖gₖ − g‖², between expected gradients."""
    local_variance: float
    covariance: float
    """−2 Σⱼ wⱼ tr Cov(g̃ₖ, g̃ⱼ)."""
    global_variance: float
    noise: float

    @property
    def total(self) -> float:
        return sum(self)


def decompose(
    model: nn.Module | Sequence[nn.Module],
    loss: Callable[[Any, Any], Tensor],
    datasets: Sequence[Dataset],
    *,
    batch_size: int = 10,
    draws: int = 32,
    noise_std: float = 0.0,
    seed: int = 0,
) -> list[Decomposition]:
    """Each site's terms, over `draws` random batches. It holds two gradients per site.

    Args:
        model: one for all, or one per site with the same parameters, such as behind an Alignment.
    """
    models = [model] * len(datasets) if isinstance(model, nn.Module) else list(model)
    sizes = [len(dataset) for dataset in datasets]  # type: ignore[arg-type]
    if len(models) != len(sizes) or not all(sizes) or not sizes:
        raise ValueError(f"there are {len(models)} models for data sets of sizes {sizes}")
    checks.integer("batch_size", batch_size)
    checks.integer("draws", draws, 2)
    checks.non_negative("noise_std", noise_std)
    generator = torch.Generator().manual_seed(checks.integer("seed", seed, 0))
    means = products = torch.zeros((), dtype=torch.float64)
    for _ in range(draws):
        batches = [torch.randint(size, (batch_size,), generator=generator) for size in sizes]
        sites = zip(models, datasets, batches, strict=True)
        gradients = torch.stack([_gradient(*site, loss) for site in sites])
        means, products = means + gradients / draws, products + gradients @ gradients.T / draws
    weights = torch.tensor(normalised(sizes, len(sizes)), dtype=torch.float64)
    covariance = products - means @ means.T
    drifts = (means - weights @ means).square().sum(1)
    shared = float(weights @ covariance @ weights), means.shape[1] * noise_std**2
    return [
        Decomposition(float(drift), float(row[site]), float(-2 * row @ weights), *shared)
        for site, (drift, row) in enumerate(zip(drifts, covariance, strict=True))
    ]


def _gradient(
    model: nn.Module, dataset: Dataset, indices: Tensor, loss: Callable[[Any, Any], Tensor]
) -> Tensor:
    params = [param for param in model.parameters() if param.requires_grad]
    inputs, targets = fetch(dataset, indices.tolist(), params[0].device)
    # Copies, so that BatchNorm's statistics stay as they are.
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    value = loss(torch.func.functional_call(model, buffers, (inputs,)), targets)
    gradients = torch.autograd.grad(value, params, materialize_grads=True)
    return flattened(gradients, torch.float64).cpu()
