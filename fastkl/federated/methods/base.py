"""The base class of every server method, and what its hooks are given."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor

from fastkl.federated.protection import Protection

Memory = dict[str, Any]
"""What a method keeps between rounds, at a client or at the server."""
Correction = Callable[[list[Tensor], list[Tensor]], object]
"""Takes a step's gradients and the parameters, and changes the gradients in place."""


class RoundContext(NamedTuple):
    """What a method's hooks know at one client, in one round.

    Attributes:
        client: The client's index.
        round: The round, counted from 0.
        start: The global model's trainable parameters, as one vector.
        split: Cuts a vector like `start` into tensors of the parameters' shapes and dtypes.
        lr: This round's local learning rate.
        effective_steps: The number of local steps, scaled up for momentum: a constant gradient
            g would move the client by `lr * effective_steps * g`.
        mean_effective_steps: Its mean over this round's clients, weighted by their sizes.
        roster: A number that grows whenever a client leaves the run or comes back.
        memory: The client's own state, empty at first. Changes are kept, and checkpointed, only
            if the round is completed and the upload is finite.
        shared: A copy of what the server put in `ServerContext.shared`.
    """

    client: int
    round: int
    start: Tensor
    split: Callable[[Tensor], list[Tensor]]
    lr: float
    effective_steps: float
    mean_effective_steps: float
    roster: int
    memory: Memory
    shared: Memory


class ServerContext(NamedTuple):
    """What a method knows at the server, at the end of one round.

    Attributes:
        round: The round, counted from 0.
        start: The global model's trainable parameters before this update, as one vector.
        split: Cuts a vector like `start` into tensors of the parameters' shapes and dtypes.
        lr: This round's local learning rate.
        cohort_share: The share of all samples that this round's clients hold, not counting
            clients that have left. Where the round's clients are secret, it is the expected share.
        roster: A number that grows whenever a client leaves the run or comes back.
        memory: State that stays at the server, empty at first. It is checkpointed.
        shared: State that is checkpointed and also sent to every client, after every round. The
            keys "roster" and "conclusion" are reserved.
        momentum: The run's `momentum`.
        weight_decay: The run's `weight_decay`.
    """

    round: int
    start: Tensor
    split: Callable[[Tensor], list[Tensor]]
    lr: float
    cohort_share: float
    roster: int
    memory: Memory
    shared: Memory
    momentum: float = 0.0
    weight_decay: float = 0.0


class Method:
    """The base class of server methods. It is FedAvg until a hook is overridden.

    In each round a client trains with `correction` and sends the vector that `upload` returns.
    The server averages those vectors, weighted by the clients' sizes, and `update_server_state`
    turns the average into the global model's change. Hooks run without autograd, and torch's
    random numbers in them are fixed by the run's seed.

    A subclass keeps its hyperparameters as attributes, best as the fields of a frozen dataclass.
    They must be equal in every process and after a resume, and must not change during a run. State
    belongs in the contexts' `memory` and `shared`, which may hold tensors, numbers, strings and
    None, in lists and in dicts with string keys.

    Examples:
        A method that moves each weight by a fixed amount, in the direction of the mean change:

        >>> from dataclasses import dataclass
        >>> from fastkl.federated import Federation, Method
        >>> @dataclass(frozen=True)
        ... class SignStep(Method):
        ...     size: float = 0.25
        ...
        ...     def update_server_state(self, context, mean):
        ...         return self.size * mean.sign()
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> data = torch.utils.data.TensorDataset(torch.ones(4, 1), torch.ones(4, 1))
        >>> run = Federation(model, torch.nn.functional.mse_loss, [data], SignStep(), rounds=2)
        >>> [model.weight.item() for _ in run.run()]
        [0.25, 0.5]
    """

    def correction(self, context: RoundContext) -> Correction | None:
        """Says how a client changes its gradients. It is called once, before the local steps.

        Args:
            context: The client's view of the round.

        Returns:
            None, or a function `correct(gradients, params)` that is called before each step and
                changes the list of gradients in place.
        """
        return None

    def upload(self, context: RoundContext, change: Tensor) -> Tensor:
        """Says what a client sends to the server, after its local steps.

        Args:
            context: The client's view of the round.
            change: The client's trainable parameters minus `context.start`.

        Returns:
            A vector of `upload_length` elements. By default it is `change`.
        """
        return change

    def upload_length(self, parameters: int) -> int:
        """Says how long an upload is. Override it only if `upload` sends more than the change.

        Args:
            parameters: The number of elements in the model's trainable parameters.

        Returns:
            The number of elements in every client's upload.
        """
        return parameters

    def update_server_state(self, context: ServerContext, mean: Tensor) -> Tensor:
        """Updates the method's state at the server, and says how the global model changes.

        Args:
            context: The server's view of the round.
            mean: The mean of the uploads, weighted by the clients' sizes. Under privacy it
                already holds the noise.

        Returns:
            A vector like `context.start`, by default `mean`. It is added to the parameters. With
                a `server_optimizer`, its negative is given to that optimizer as the gradient.
        """
        return mean

    def releases(self, privacy: Protection) -> Collection[str]:
        """Declares what leaves a client under privacy. A method that does not is refused.

        Return `["upload"]` to state that the hooks learn of a client's data only through their
        arguments, and pass it on only through `upload`. The library then adds the noise and
        charges for it. A declaration that lists anything that would not be charged is refused.

        A subclass inherits a declaration only if it overrides no method except
        `update_server_state`, which sees nothing but noised values.

        Args:
            privacy: The run's setting. Raise ValueError for one that does not suit the method.

        Returns:
            The names of the releases.

        Raises:
            ValueError: Always, unless it is overridden.
        """
        raise ValueError(
            f"{type(self).__name__} does not declare its releases, so it can't run with privacy: "
            "see fastkl.federated.Method.releases"
        )
