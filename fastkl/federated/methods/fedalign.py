"""FedAlign."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from fastkl import checks
from fastkl.federated.alignment import Alignment, Moments, release
from fastkl.federated.alignment.maps import ORDERS, Order
from fastkl.federated.methods.statistics import StatisticsMethod, StatsContext
from fastkl.federated.protection import PaperPrivacy, Protection


@dataclass(frozen=True)
class FedAlign(StatisticsMethod):
    """FedAvg in which each client first maps its inputs to moments that all clients share.

    Each client fits an `Alignment` before the first round, and applies it in training and at test.
    It maps images, and floating-point features, whose dimension 1 it takes for the channels. Other
    inputs, such as token ids, are left as they are, with a warning.

    Args:
        order: Which moments are matched; see `Alignment.fit`.
        rho: The share of a client's samples that is set aside for statistics, and not trained on.
            By default all samples serve for both.
        target: The moments to align to: public `Moments`, or "released" for the average of the
            clients' own. The default is "released", except under `Privacy("client", ...)`, where
            it is the moments of a uniform distribution over `value_range`.
        value_range: Public bounds on the inputs. Under privacy, inputs are clamped to them when
            statistics are computed.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        >>> from fastkl.federated import FedAlign, Federation
        >>> datasets = [
        ...     torch.utils.data.TensorDataset(torch.rand(20, 1) + shift, torch.zeros(20, 1))
        ...     for shift in (0, 5)
        ... ]
        >>> loss = torch.nn.functional.mse_loss
        >>> run = Federation(torch.nn.Linear(1, 1), loss, datasets, FedAlign(order=2), rounds=1)
        >>> _ = list(run.run())
        >>> means = [run.model_for(k)[0](datasets[k].tensors[0]).mean() for k in range(2)]
        >>> torch.allclose(*means)
        True
    """

    order: Order = 4
    _: KW_ONLY
    rho: float | None = None
    target: Moments | Literal["released"] | None = None
    value_range: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        checks.choice("order", self.order, ORDERS)
        if self.rho is not None:
            checks.fraction("rho", self.rho)
        if not isinstance(self.target, Moments):
            checks.choice("target, unless it is a Moments,", self.target, ("released", None))
        if len(self.value_range) != 2 or not 0 < self._width < math.inf:
            raise ValueError(f"value_range must be a finite (low, high), not {self.value_range}")

    def client_statistics(self, context: StatsContext) -> Tensor | None:
        """Measures the client's moments, unless the target is public.

        Args:
            context: Gives the client's images, or bounded means of them.

        Returns:
            The moments as a vector, or at client level the Chebyshev means that stand for them.
                None if the target is public.
        """
        if self._public_target(context.privacy) is not None:
            return None
        if context.privacy is None:
            return Moments.of(context.images).stacked().flatten()
        chebyshev = context.bounded_mean(release.CHEBYSHEV, self.value_range)
        if context.privacy.unit == "client":
            return chebyshev.flatten()
        return release.moments_from(chebyshev, self.value_range).stacked().flatten()

    def statistics_bound(self, channels: int) -> float:
        """Bounds the Chebyshev means that a client sends at client level.

        Args:
            channels: The number of channels of the inputs.

        Returns:
            The largest norm that they can have, 2√channels.
        """
        return release.CHEBYSHEV.bound(channels)

    def aggregate_statistics(self, mean: Tensor | None, privacy: Protection | None) -> Tensor:
        """Chooses the target.

        Args:
            mean: The average of `client_statistics`, or None if the target is public.
            privacy: The run's setting.

        Returns:
            The target's moments, as `Moments.stacked` gives them.
        """
        if (target := self._public_target(privacy)) is not None:
            return target.stacked()
        assert mean is not None
        if privacy is not None and privacy.unit == "client":
            return release.moments_from(mean.view(-1, 4), self.value_range).stacked()
        return mean.view(4, -1)

    def fit(self, context: StatsContext, statistics: Tensor) -> Alignment:
        """Fits the client's map. At record level it is fitted to a noised histogram.

        Args:
            context: Gives the client's images, or bounded means of them.
            statistics: The target's moments.

        Returns:
            The map.
        """
        target = Moments(*statistics)
        if context.privacy is None or context.privacy.unit == "client":
            return Alignment.fit(context.images, target, self.order)
        # A map fitted on exact data would let one record move every other's gradient.
        histogram = context.bounded_mean(release.HISTOGRAM, self.value_range)
        points, masses = release.distribution_from(histogram, self.value_range)
        return Alignment.fit_distribution(points, masses, target, self.order)

    def releases(self, privacy: Protection) -> list[str]:
        """Declares the upload and the statistics.

        Args:
            privacy: Any setting.

        Returns:
            "upload", then "chebyshev" unless the target is public, then "histogram" at record
                level.
        """
        names = ["upload"]
        if self._public_target(privacy) is None:
            names.append(release.CHEBYSHEV.name)
        if privacy.unit == "record":
            names.append(release.HISTOGRAM.name)
        return names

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
