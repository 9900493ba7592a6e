"""FedNova."""

from dataclasses import dataclass

from torch import Tensor

from fastkl.federated.methods.base import Method, RoundContext
from fastkl.federated.protection import Protection


@dataclass(frozen=True)
class FedNova(Method):
    """FedAvg in which a client gains no influence by taking more local steps.

    From Wang et al. (2020).
    """

    def upload(self, context: RoundContext, change: Tensor) -> Tensor:
        """Rescales the change, as if the client had taken the mean number of steps.

        Args:
            context: Gives the client's effective number of steps, and the mean.
            change: What local training did to the parameters.

        Returns:
            The rescaled change.
        """
        return change * (context.mean_effective_steps / context.effective_steps)

    def releases(self, privacy: Protection) -> list[str]:
        """Declares the upload alone, since the numbers of steps are public.

        Args:
            privacy: Any setting.

        Returns:
            `["upload"]`.
        """
        return ["upload"]
