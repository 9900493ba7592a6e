"""FedProx."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastkl import checks
from fastkl.federated.methods.base import Correction, Method, RoundContext
from fastkl.federated.protection import Protection


@dataclass(frozen=True)
class FedProx(Method):
    """FedAvg in which each client is pulled back towards the global model.

    From Li et al. (2020). It adds μ·(x − x_global) to each local gradient.

    Args:
        mu: The strength μ of the pull. At 0 the method is FedAvg.

    Raises:
        ValueError: If `mu` is negative or not finite.
    """

    mu: float = 0.01

    def __post_init__(self) -> None:
        checks.non_negative("mu", self.mu)

    def correction(self, context: RoundContext) -> Correction:
        """Adds the pull to the gradients.

        Args:
            context: Gives the global model.

        Returns:
            The function that adds it.
        """
        anchors = context.split(context.start)

        def pull(gradients: list[Tensor], params: list[Tensor]) -> None:
            torch._foreach_add_(gradients, torch._foreach_sub(params, anchors), alpha=self.mu)

        return pull

    def releases(self, privacy: Protection) -> list[str]:
        """Declares the upload alone, since the pull reads no data.

        Args:
            privacy: Any setting.

        Returns:
            `["upload"]`.
        """
        return ["upload"]
