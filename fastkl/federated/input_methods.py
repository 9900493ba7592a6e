"""The methods that change what the clients' models see."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from fastkl import checks
from fastkl.federated import inputs, release
from fastkl.federated.alignment import ORDERS, Alignment
from fastkl.federated.methods import Memory, Method, Survey
from fastkl.federated.moments import Moments
from fastkl.federated.protection import PaperPrivacy, Protection

_MOST_OUTSIDE = 0.05


@dataclass(frozen=True)
class FedAlign(Method):
    """Each client aligns its inputs to common moments, in training and at test.

    Args:
        order: which moments; see `Alignment.fit`.
        rho: the share of a client's samples that is set aside for statistics, and not trained on.
            By default all samples serve for both.
        target: public Moments, or "released" for the average of the clients'. The default is
            "released", but under `Privacy("client", ...)` a uniform distribution's.
        value_range: public bounds on the inputs. Private statistics clamp to them.
    """

    order: int | str = 4
    _: KW_ONLY
    rho: float | None = None
    target: Moments | str | None = None
    value_range: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        checks.choice("order", self.order, ORDERS)
        if self.rho is not None:
            checks.fraction("rho", self.rho)
        if not isinstance(self.target, Moments):
            checks.choice("target, unless it is a Moments,", self.target, ("released", None))
        if len(self.value_range) != 2 or not 0 < self._width < math.inf:
            raise ValueError(f"value_range must be a finite (low, high), not {self.value_range}")

    @property
    def _width(self) -> float:
        return self.value_range[1] - self.value_range[0]

    def _public_target(self, privacy: Protection | None) -> Moments | None:
        if isinstance(self.target, Moments):
            return self.target
        if self.target or not privacy or privacy.unit == "record":
            return None
        if isinstance(privacy, PaperPrivacy):
            return None
        return Moments(*torch.tensor([sum(self.value_range) / 2, self._width**2 / 12, 0, 1.8]))

    def releases(self, privacy: Protection) -> int:
        return (self._public_target(privacy) is None) + (privacy.unit == "record")

    def surveys(self) -> bool:
        return True

    def summarise(self, survey: Survey) -> Tensor | None:
        if self._public_target(survey.privacy) is not None:
            return None
        if survey.privacy is None:
            return Moments.of(survey.images).stacked().flatten()
        chebyshev = self._statistic(survey, "chebyshev", release.CHEBYSHEV)
        if survey.privacy.unit == "client":
            return chebyshev.flatten()
        return release.moments_from(chebyshev, self.value_range).stacked().flatten()

    def summary_bound(self, channels: int) -> float:
        return release.CHEBYSHEV.bound(channels)

    def conclude(self, mean: Tensor | None, privacy: Protection | None) -> Tensor:
        if (target := self._public_target(privacy)) is not None:
            return target.stacked()
        assert mean is not None
        if privacy is not None and privacy.unit == "client":
            return release.moments_from(mean.view(-1, 4), self.value_range).stacked()
        return mean.view(4, -1)

    def fit(self, survey: Survey, conclusion: Tensor) -> Alignment:
        target = Moments(*conclusion)
        if survey.privacy is None or survey.privacy.unit == "client":
            return Alignment.fit(survey.images, target, self.order)
        # A map fitted on exact data would let one record move every other's gradient.
        histogram = self._statistic(survey, "histogram", release.HISTOGRAM)
        points, masses = release.distribution_from(histogram, self.value_range)
        return Alignment.fit_distribution(points, masses, target, self.order)

    def _statistic(self, survey: Survey, name: str, statistic: release.Statistic) -> Tensor:
        """Computed, and at record level released, only once."""
        assert survey.privacy is not None
        if name not in survey.memory:
            self._warn_of_range(survey)
            mean = statistic.mean(survey.images, self.value_range, survey.samples)
            if survey.privacy.unit == "record":
                sensitivity = statistic.bound(len(mean)) / survey.samples
                mean = survey.noised(mean.flatten(), sensitivity).view_as(mean)
            survey.memory[name] = mean
        return survey.memory[name]

    def _warn_of_range(self, survey: Survey) -> None:
        piece = next(inputs.pieces(survey.images))
        if (piece != piece.clamp(*self.value_range)).double().mean() > _MOST_OUTSIDE:
            warnings.warn(
                f"many of client {survey.client}'s inputs lie outside value_range="
                f"{self.value_range}, and its statistics are clamped to it",
                stacklevel=2,
            )


@dataclass(frozen=True)
class FedRDN(Method):
    """Yan et al. (2025): each training image is normalised by a random client's mean and
    deviation, and each test image by its own client's. The clients share these exactly."""

    def check(self, privacy: Protection) -> None:
        raise ValueError("FedRDN shares exact statistics, which no ε covers: use FedAlign")

    def surveys(self) -> bool:
        return True

    def summarise(self, survey: Survey) -> Tensor:
        pairs = [
            torch.stack([piece.mean(2), piece.std(2, correction=0)], 1)
            for piece in inputs.pieces(survey.images)
        ]
        mean, deviation = torch.cat(pairs).mean(0)
        if not mean.isfinite().all():
            raise ValueError(f"client {survey.client}'s images hold a value that is not finite")
        # Its own row of a table. The third entry undoes the weight that the average gives the row.
        table = mean.new_zeros(len(survey.sizes), 3, len(mean))
        table[survey.client, 0] = mean
        table[survey.client, 1] = torch.where(deviation > 0, deviation, 1)
        table[survey.client, 2] = 1
        return table

    def conclude(self, mean: Tensor | None, privacy: Protection | None) -> Tensor:
        assert mean is not None
        table = mean[mean[:, 2, 0] > 0]
        return table[:, :2] / table[:, 2:]

    def fit(self, survey: Survey, conclusion: Tensor) -> Alignment:
        mean, deviation, _ = self.summarise(survey)[survey.client]
        points = torch.stack([mean - deviation, mean + deviation], 1)
        standard = Moments(*torch.tensor([0.0, 1, 0, 3]))
        return Alignment.fit_distribution(points, torch.full_like(points, 0.5), standard, 2)

    def training_inputs(self, inputs: Any, alignment: Alignment | None, shared: Memory) -> Any:
        pairs = shared["conclusion"]
        chosen = pairs[torch.randint(len(pairs), (len(inputs),))]
        dtype = inputs.dtype if inputs.is_floating_point() else torch.float32
        shape = (*chosen.shape, *[1] * (inputs.dim() - 2))
        mean, deviation = chosen.to(inputs.device, dtype).view(shape).unbind(1)
        return (inputs - mean) / deviation
