"""One step of a run without a server."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from fastkl.optim import CapturedStep
from fastkl.training.batches import Batch, BatchSource

TIMED_STEPS = range(4, 304)
"""The first steps are slower than the rest, and a few hundred are enough."""


class StepTimes(NamedTuple):
    """The mean seconds in each part of a step, for all of this process's clients together."""

    batches: float
    model: float
    optimizers: float


class TrainingLoop:
    """Steps this process's clients. On a GPU, a step only queues work and never waits for it.

    Args:
        batches: the clients' samples, for every step of the run.
        backward: fills the clients' gradients from their batches, and returns their losses.
        optimizers: one for each client, with one parameter group.
        lr: gives the learning rate of a step.
        captured: replay the steps as CUDA graphs. Making the batches is then a part of the model's
            time, and the optimizers are in a graph if they are `capturable`.
    """

    def __init__(
        self,
        batches: BatchSource,
        backward: Callable[[Sequence[Batch]], Tensor],
        optimizers: Sequence[torch.optim.Optimizer],
        lr: Callable[[int], float],
        *,
        captured: bool = False,
    ) -> None:
        self.batches, self._backward, self._optimizers = batches, backward, optimizers
        self._lr = lr
        self._device = optimizers[0].param_groups[0]["params"][0].device
        self._timestamps: list[list[Any]] = []
        self._captured = None
        if captured:
            self._captured = CapturedStep(
                lambda *loaded: backward(batches.finish(*loaded)), optimizers
            )

    def step(self, number: int) -> Tensor:
        """Takes that step, counted from 0, and returns the losses. Raises DivergenceError."""
        now = self._timestamp if number in TIMED_STEPS else float
        timestamps, captured = [now()], self._captured
        with record_function("fastkl.batches"):
            batches: Any = self.batches.load(number) if captured else self.batches[number]
        timestamps.append(now())
        with record_function("fastkl.backward"):
            losses = captured.backward(*batches) if captured else self._backward(batches)
        timestamps.append(now())
        lr = self._lr(number)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = lr
        if captured:
            captured.step()
        for optimizer in () if captured else self._optimizers:
            optimizer.step()
            # zero_grad() costs a tenth of a small model's step.
            for param in optimizer.param_groups[0]["params"]:
                param.grad = None
        if number in TIMED_STEPS:
            self._timestamps.append([*timestamps, now()])
        return losses

    def times(self) -> StepTimes | None:
        """Over those of TIMED_STEPS that were taken here. This waits for a GPU."""
        if not self._timestamps:
            return None
        parts = [list(map(_seconds, step, step[1:])) for step in self._timestamps]
        return StepTimes(*(sum(part) / len(parts) for part in zip(*parts, strict=True)))

    def _timestamp(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        module = torch.get_device_module(self._device)
        event = module.Event(enable_timing=True)
        event.record(module.current_stream(self._device))
        return event


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000
