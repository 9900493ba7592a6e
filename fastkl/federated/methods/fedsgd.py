"""FedSGD."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastkl import checks
from fastkl.federated.methods.base import Method, ServerContext
from fastkl.federated.protection import Protection


@dataclass(frozen=True)
class FedSGD(Method):
    """Makes each round one step of SGD on the pooled data, however skewed the clients are.

    Each client sends the gradient of a sample of its data, and takes no step of its own. The
    server's step uses `Federation`'s `lr`, `weight_decay` and `momentum`, which here is 0 by
    default. With a `server_optimizer`, `lr` is 1 by default, so the optimizer gets the gradient
    itself. `batch_size`, here 256 by default, is how many samples pass through the model at once.

    Under record-level or patient-level privacy a round is one step of DP-SGD. With `secure=True`
    the clients share the noise of that step, where otherwise each would add all of it.

    Args:
        sampling_rate: The share of each client's data in a round. Under record-level or
            patient-level privacy it is each unit's chance to be drawn.

    Raises:
        ValueError: If `sampling_rate` is not in (0, 1].
        TypeError: If a subclass overrides a hook of the clients, which is never called.

    Examples:
        >>> from fastkl.federated import Federation, FedSGD
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> datasets = [
        ...     torch.utils.data.TensorDataset(torch.ones(size, 1), torch.full((size, 1), target))
        ...     for size, target in ((3, 0.0), (1, 4.0))
        ... ]
        >>> loss = torch.nn.functional.mse_loss
        >>> run = Federation(model, loss, datasets, FedSGD(sampling_rate=1), rounds=2, lr=0.25)
        >>> [model.weight.item() for _ in run.run()]
        [0.5, 0.75]
    """

    sampling_rate: float = 0.1

    def __post_init__(self) -> None:
        checks.fraction("sampling_rate", self.sampling_rate, one=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Shares of the noise add up only if no hook comes between them and their sum.
        for hook in ("correction", "upload", "upload_length"):
            if getattr(cls, hook) is not getattr(Method, hook):
                raise TypeError(f"FedSGD sends plain gradients, and would never call {hook}")

    def update_server_state(self, context: ServerContext, mean: Tensor) -> Tensor:
        """Takes a step of SGD.

        Args:
            context: Gives the step's settings, and keeps the momentum.
            mean: The gradient of the mean loss on the pooled sample.

        Returns:
            The change of the parameters.
        """
        step = mean.add(context.start, alpha=context.weight_decay)
        if context.momentum:
            if "momentum" in context.memory:
                step.add_(context.memory["momentum"], alpha=context.momentum)
            context.memory["momentum"] = step
        return -context.lr * step

    def releases(self, privacy: Protection) -> list[str]:
        """Declares that only the gradient leaves a client.

        Args:
            privacy: Any setting.

        Returns:
            `["upload"]`.
        """
        return ["upload"]
