"""How a rule is described: its phases, and what a phase's function is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class GroupScalars(NamedTuple):
    """One parameter group's scalars for one step. The kernels know them by position."""

    lr: float | Tensor
    """A tensor only where reading it would make the host wait for the device."""
    beta1: float
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    grad_scale: float = 1.0
    """Multiplies the gradient: the client's share of the samples, negated to maximise."""
    prior: float = 0.0
    samples: float = 1.0
    # CorrectedAdam's constants.
    mixing: float = 0.0
    correction: float = 0.0
    retention: float = 0.0
    acceleration: float = 0.0
    persistence: float = 0.0
    rate: float = 0.0
    spread: float = 1.0
    fresh_moments: float = 0.0
    """1 if the messages to mix brought new second moments, and 0 if they hold older ones."""
    longest_own_step: float = 0.0
    """How far the bias correction may raise (1 − β₁)·lr. With 0 there is no correction."""


class NeighbourMessage(NamedTuple):
    """What one neighbour published for one parameter.

    Attributes:
        weight: The share that the graph gives this neighbour in the average.
        main: Its weights, or whatever its rule set as `message`.
        moment: Its second vector, if the phase has `moment=True`. Otherwise None.
    """

    weight: float
    main: Tensor
    moment: Tensor | None


@dataclass
class RuleContext:
    """One parameter at one client, as a rule's function sees it.

    Its tensors are copies, in float32 or float64, so the function may change them in place.

    Attributes:
        x: The weights. Set it to the new weights.
        grad: The gradient, weighted by the client's share of the samples, with GradScaler's scale
            removed and `maximize` applied. It is None if the parameter has no gradient, if the
            gradient overflowed, and in a phase without `gradient=True`.
        lr: The learning rate.
        group: The parameter group as it was when `step()` was called, for other hyperparameters.
        steps: The updates that this parameter had before this phase.
        has_grad: Whether this step had a gradient for the parameter, in any phase.
        neighbours: The messages to mix. It is empty in a step without any.
        message: Set it to publish something else than `x`.
        moment: Set it to publish a second vector, in a phase with `moment=True`.
        own_moment: The second vector that this client published for this exchange, if any.
        scalars: The hyperparameters as the built-in kernels take them.
        message_dtype: The dtype in which the messages came.
        own_main: The main vector that this client published for this exchange, if any.
    """

    x: Tensor
    grad: Tensor | None
    lr: float
    group: Mapping[str, Any]
    steps: int
    has_grad: bool
    scalars: GroupScalars
    neighbours: list[NeighbourMessage] = field(default_factory=list)
    message_dtype: torch.dtype | None = None
    own_moment: Tensor | None = None
    message: Tensor | None = None
    moment: Tensor | None = None
    own_main: Tensor | None = None

    @property
    def published(self) -> Tensor:
        """What the neighbours received from this client, or `x` in a step without messages.

        A rule of one phase mixes a step late, and a user may have loaded other weights into `x`
        by then. `c.x + c.pull(c.published)` keeps them.
        """
        return self.x if self.own_main is None else self.own_main

    def as_sent(self, value: Tensor) -> Tensor:
        """Rounds a value as a message would.

        Args:
            value: A tensor of the parameter's shape.

        Returns:
            What a neighbour would receive of it, in `value`'s dtype.
        """
        return value.to(self.message_dtype or value.dtype).to(value.dtype)

    def pull(self, value: Tensor) -> Tensor:
        """The move from this client's value to the weighted average with its neighbours'.

        Args:
            value: What this client published: `published`, or `x` if that has not changed since.

        Returns:
            Σ weight · (main − as_sent(value)) over the neighbours. These moves add up to zero over
                the clients, however messages are rounded.
        """
        terms = (n.weight * (n.main - self.as_sent(value)) for n in self.neighbours)
        return sum(terms, torch.zeros_like(value))


@dataclass(frozen=True)
class Phase:
    """One pass of a rule over the parameters. Messages travel between one phase and the next.

    Args:
        function: The rule in plain torch. It is called for each parameter with a
            [`RuleContext`][fastkl.optim.RuleContext] and then the state tensors, and returns the
            new state tensors as a tuple.
        state: The names of those tensors in `optimizer.state`. They start at zero.
        gradient: Whether it reads the gradient. Only a rule's first phase can.
        mixes: What the messages that it reads hold: "weights", or the name of its first state
            tensor. None if it reads none.
        publishes: Whether a message goes to the neighbours after it.
        moment: Whether its messages hold a second vector.
        read_only: The state tensors that it leaves as they are, which a kernel need not write.
        kernel: The name of its C++ and Triton kernels. Without one it runs as `function`, on the
            reference back end.

    Examples:
        >>> def average_then_descend(c):
        ...     c.x = c.x + c.pull(c.x)
        ...     if c.grad is not None:
        ...         c.x = c.x - c.lr * c.grad
        ...     return ()
        >>> phase = fastkl.optim.Phase(
        ...     average_then_descend, gradient=True, mixes="weights", publishes=True
        ... )
    """

    function: Callable[..., Sequence[Tensor]]
    state: tuple[str, ...] = ()
    _: KW_ONLY
    gradient: bool = False
    mixes: str | None = None
    publishes: bool = False
    moment: bool = False
    read_only: tuple[str, ...] = ()
    kernel: str | None = None
