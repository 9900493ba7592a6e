"""Does averaging predictions over KLAdam's posterior calibrate them better than its mean?"""

from collections.abc import Callable

import torch
from torch import Tensor

import fastkl

TEMPERATURES = 0.01, 0.1, 1.0
DRAWS = 16
BINS = 15


def measure(
    optimizer: fastkl.KLAdam, logits: Callable[[], Tensor], labels: Tensor, batch: int, seed: int
) -> dict[str, tuple[float, float, float]]:
    """The scores of each way to predict. `logits` runs the optimizer's model."""
    found = {"the mean": scores(logits().softmax(1), labels)}
    for temperature in TEMPERATURES:
        generator, draws = torch.Generator().manual_seed(seed), []
        for _ in range(DRAWS):
            with optimizer.sample(temperature, batch_size=batch, generator=generator):
                draws.append(logits().softmax(1))
        name = f"{DRAWS} draws at temperature {temperature:g}"
        found[name] = scores(torch.stack(draws).mean(0), labels)
    return found


def scores(probabilities: Tensor, labels: Tensor) -> tuple[float, float, float]:
    """Accuracy in per cent, negative log-likelihood, and expected calibration error."""
    confidence, predicted = probabilities.double().max(1)
    correct = (predicted == labels).double()
    bins = (confidence * BINS).long().clamp(max=BINS - 1)
    gaps = torch.bincount(bins, confidence - correct)
    nll = -probabilities.gather(1, labels[:, None]).log().mean()
    return 100 * correct.mean().item(), nll.item(), gaps.abs().sum().item() / len(labels)
