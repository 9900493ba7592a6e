"""Keeps one client's wild gradient from spoiling a run without a server."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkl.ops.step.host import clipping_divisor
from fastkl.training.batches import Batch

HOPELESS_LOSS = 1e4
"""Guessing has a loss under 10. A run may blow up far past that, and stay finite."""
_LARGEST_NORM = 2.0**60
"""From here on, a sum of integers takes a gradient for not finite."""


class GradientGuard:
    """A backward pass after which each optimizer leaves out a gradient that is not finite.

    It tells them as a GradScaler would, so it writes to no gradient and never waits for a GPU.

    Args:
        backward: fills the clients' gradients from their batches, and returns their losses.
        optimizers: one for each client, with one parameter group.
        bound: if given, each client's own gradient is scaled down to at most this norm.

    Attributes:
        left_out: how many of each client's gradients have been.
    """

    def __init__(
        self,
        backward: Callable[[Sequence[Batch]], Tensor],
        optimizers: Sequence[Any],
        bound: float | None,
    ) -> None:
        self._backward, self._bound = backward, bound
        self._params = [optimizer.param_groups[0]["params"] for optimizer in optimizers]
        state = torch.zeros(4, len(optimizers), device=self._params[0][0].device)
        self.left_out, self._not_finite, self._divisors, self._losses = state
        for client, optimizer in enumerate(optimizers):
            optimizer.found_inf = self._not_finite[client]
            if bound is not None:
                optimizer.grad_scale = self._divisors[client]

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        losses = self._backward(batches)
        gradients = ([p.grad for p in own if p.grad is not None] for own in self._params)
        norms = torch.stack([torch.nn.utils.get_total_norm(own) for own in gradients])
        self.left_out += self._not_finite.copy_(~(norms < _LARGEST_NORM))
        self._losses.copy_(losses)
        if self._bound is not None:
            self._divisors.copy_(clipping_divisor(norms.nan_to_num(0, 0), self._bound))
        return losses

    @property
    def all_lost(self) -> bool:
        """Whether the last pass went wrong at every client, so that the model is to blame."""
        return not ((self._not_finite == 0) & (self._losses < HOPELESS_LOSS)).any()
