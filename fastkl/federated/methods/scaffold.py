"""SCAFFOLD."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastkl.federated.methods.base import Correction, Method, RoundContext, ServerContext
from fastkl.federated.protection import Protection


@dataclass(frozen=True)
class SCAFFOLD(Method):
    """Corrects each client's gradients by an estimate of how they differ from the global one.

    From Karimireddy et al. (2020), option II. The estimates are called control variates: each
    client keeps its own, and the server keeps their mean. It sends twice the bytes of FedAvg. All
    control variates restart from zero when a client leaves or comes back.
    """

    def correction(self, context: RoundContext) -> Correction:
        """Adds the server's control variate to each gradient, and subtracts the client's.

        Args:
            context: Holds both control variates.

        Returns:
            The function that does so.
        """
        own, common = self._controls(context)
        offsets = context.split(common - own)

        def shift(gradients: list[Tensor], params: list[Tensor]) -> None:
            torch._foreach_add_(gradients, offsets)

        return shift

    def upload(self, context: RoundContext, change: Tensor) -> Tensor:
        """Updates the client's control variate.

        Args:
            context: Holds both control variates.
            change: What local training did to the parameters.

        Returns:
            That change, followed by the change in the client's control variate.
        """
        own, common = self._controls(context)
        shift = torch.zeros_like(own)
        if context.lr and change.isfinite().all():
            shift = -common - change / (context.lr * context.effective_steps)
        context.memory.update(control=own + shift, roster=context.roster)
        return torch.cat([change, shift])

    def upload_length(self, parameters: int) -> int:
        """Makes room for the control variate.

        Args:
            parameters: The number of trainable elements.

        Returns:
            Twice that number.
        """
        return 2 * parameters

    def update_server_state(self, context: ServerContext, mean: Tensor) -> Tensor:
        """Updates the server's control variate.

        Args:
            context: Holds it, in `shared`.
            mean: The mean upload.

        Returns:
            The mean change of the parameters.
        """
        shared, (change, shift) = context.shared, mean.chunk(2)
        current = shared.get("control roster") == context.roster
        shared["control"] = context.cohort_share * shift + (shared["control"] if current else 0)
        shared["control roster"] = context.roster
        return change

    def releases(self, privacy: Protection) -> list[str]:
        """Declares the upload alone, since control variates are made from noised gradients.

        Args:
            privacy: A record-level setting.

        Returns:
            `["upload"]`.

        Raises:
            ValueError: At client level.
        """
        if privacy.unit == "client":
            raise ValueError(
                "SCAFFOLD's control variates don't survive the clipping of uploads: "
                'use unit="record", or another method'
            )
        return ["upload"]

    def _controls(self, context: RoundContext) -> tuple[Tensor, Tensor]:
        """An absent client's variate would stay in the mean, and push the model for ever."""
        zero, memory, shared = torch.zeros_like(context.start), context.memory, context.shared
        own = memory["control"] if memory.get("roster") == context.roster else zero
        common = shared["control"] if shared.get("control roster") == context.roster else zero
        return own.to(zero), common.to(zero)
