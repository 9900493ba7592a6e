"""FedRDN."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastkl.federated.alignment import Alignment, Moments, inputs
from fastkl.federated.methods.statistics import StatisticsMethod, StatsContext
from fastkl.federated.protection import Protection


@dataclass(frozen=True)
class FedRDN(StatisticsMethod):
    """Normalises each training image by a random client's mean and standard deviation.

    From Yan et al. (2025). A test image is normalised by its own client's. The clients share
    these statistics exactly, so the method can't run with privacy. Inputs that are not images are
    left as they are, with a warning.
    """

    _input_kinds = ("images",)

    def client_statistics(self, context: StatsContext) -> Tensor:
        """Measures the client's mean and standard deviation.

        Args:
            context: Holds the client's images.

        Returns:
            A table of shape [clients, 3, channels], in which only this client's row is filled.

        Raises:
            ValueError: If an image holds a value that is not finite.
        """
        pairs = [
            torch.stack([piece.mean(2), piece.std(2, correction=0)], 1)
            for piece in inputs.pieces(context.images)
        ]
        mean, deviation = torch.cat(pairs).mean(0)
        if not mean.isfinite().all():
            raise ValueError(f"client {context.client}'s images hold a value that is not finite")
        # The third entry lets the server undo the weight that the average gives the row.
        table = mean.new_zeros(len(context.sizes), 3, len(mean))
        table[context.client, 0] = mean
        table[context.client, 1] = torch.where(deviation > 0, deviation, 1)
        table[context.client, 2] = 1
        return table

    def aggregate_statistics(self, mean: Tensor | None, privacy: Protection | None) -> Tensor:
        """Recovers every client's pair from the average of the tables.

        Args:
            mean: That average.
            privacy: Always None.

        Returns:
            The means and deviations, of shape [clients with data, 2, channels].
        """
        assert mean is not None
        table = mean[mean[:, 2, 0] > 0]
        return table[:, :2] / table[:, 2:]

    def fit(self, context: StatsContext, statistics: Tensor) -> Alignment:
        """Makes the map for test images.

        Args:
            context: Holds the client's images.
            statistics: Every client's pair, which this map does not need.

        Returns:
            A map that normalises by the client's own pair.
        """
        mean, deviation, _ = self.client_statistics(context)[context.client]
        points = torch.stack([mean - deviation, mean + deviation], 1)
        standard = Moments(*torch.tensor([0.0, 1, 0, 3]))
        return Alignment.fit_distribution(points, torch.full_like(points, 0.5), standard, 2)

    def training_inputs(self, inputs: Any, alignment: Alignment, statistics: Tensor) -> Any:
        """Normalises each image by a pair that is drawn at random.

        Args:
            inputs: A batch of images.
            alignment: The client's own map, which training does not use.
            statistics: Every client's pair.

        Returns:
            The normalised batch.
        """
        chosen = statistics[torch.randint(len(statistics), (len(inputs),))]
        dtype = inputs.dtype if inputs.is_floating_point() else torch.float32
        shape = (*chosen.shape, *[1] * (inputs.dim() - 2))
        mean, deviation = chosen.to(inputs.device, dtype).view(shape).unbind(1)
        return (inputs - mean) / deviation

    def releases(self, privacy: Protection) -> list[str]:
        """Refuses privacy.

        Args:
            privacy: Any setting.

        Returns:
            Nothing, since it always raises.

        Raises:
            ValueError: Always.
        """
        raise ValueError("FedRDN shares exact statistics, which no ε covers: use FedAlign")
