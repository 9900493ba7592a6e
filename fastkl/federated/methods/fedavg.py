"""FedAvg."""

from dataclasses import dataclass

from fastkl.federated.methods.base import Method
from fastkl.federated.protection import Protection


@dataclass(frozen=True)
class FedAvg(Method):
    """The server adds the mean of the clients' changes, weighted by their sizes.

    From McMahan et al. (2017). With `Federation`'s `server_optimizer` it becomes FedAdam or
    FedAvgM.
    """

    def releases(self, privacy: Protection) -> list[str]:
        """Declares that only the change leaves a client.

        Args:
            privacy: Any setting.

        Returns:
            `["upload"]`.
        """
        return ["upload"]
