"""All simulated clients' forward and backward passes, as one batched pass where that is faster."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fastkl import checks

logger = logging.getLogger(__name__)

_TRIAL_STEPS = 8


class Clients:
    """Runs the forward and backward passes of all the clients in a simulation.

    For each client it computes the gradient of `loss(model(inputs), targets)`. With small models,
    one batched pass over all clients is often faster than a loop. Using this class is optional:
    any code that fills each model's `.grad` will do.

    Args:
        models: One model for each client. All are copies of one network.
        loss: Takes a model's outputs and the targets, and returns a scalar.
        batched: `True` runs the models as one, with `torch.func.vmap`, which uses the first
            model's code and hooks for all. `False` runs them one by one. `"auto"` times both in
            the first eight steps and keeps the faster, and uses the loop for a model that can't
            be batched or that draws random numbers. The two agree up to rounding, so choose one
            to repeat a run bit for bit.
        autocast: `torch.bfloat16` for mixed precision, or `None`.

    Raises:
        ValueError: If there are no models, or `batched` or `autocast` has another value.

    Examples:
        >>> models = [torch.nn.Linear(4, 3) for _ in range(2)]
        >>> clients = fastkl.Clients(models, torch.nn.functional.cross_entropy)
        >>> batches = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in models]
        >>> clients.backward(batches).shape
        torch.Size([2])
        >>> models[1].weight.grad.shape
        torch.Size([3, 4])
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
        loss: Callable[[Any, Any], Tensor],
        *,
        batched: bool | Literal["auto"] = "auto",
        autocast: torch.dtype | None = None,
    ) -> None:
        self.models = list(models)
        """The clients' models, in order."""
        if not self.models:
            raise ValueError("there are no models")
        self.loss = loss
        """The loss function."""
        self.batched = checks.choice("batched", batched, (True, False, "auto"))
        """Whether the passes are batched. `"auto"` becomes `True` or `False` once decided."""
        self._autocast = checks.choice("autocast", autocast, (None, torch.bfloat16))
        self._may_fall_back = batched == "auto"
        self._seconds: dict[bool, list[float]] = {True: [], False: []}

    def backward(self, batches: Sequence[tuple[Any, Any]]) -> Tensor:
        """Adds each client's gradient to its model's `.grad`, as `loss.backward()` does.

        Args:
            batches: One `(inputs, targets)` for each client. If they differ in shape, this step
                runs the models one by one.

        Returns:
            Each client's loss, in one tensor that is detached from the graph.

        Raises:
            ValueError: If there is not one batch for each client.
            RuntimeError: If `batched=True` and the models can't be batched.
        """
        if len(batches) != len(self.models):
            raise ValueError(f"there are {len(self.models)} clients but {len(batches)} batches")
        if self.batched is False or not _stackable(batches):
            return self._loop(batches)
        if self.batched is True:
            return self._batched(batches)
        batched = len(self._seconds[True]) <= len(self._seconds[False])
        start = time.perf_counter()
        losses = self._batched(batches) if batched else self._loop(batches)
        losses.tolist()  # Waits for the device.
        self._seconds[batched].append(time.perf_counter() - start)
        if self.batched == "auto" and 2 * len(self._seconds[False]) == _TRIAL_STEPS:
            self.batched = min(self._seconds[True]) < min(self._seconds[False])
            logger.info("after timing both ways, batched=%s", self.batched)
        return losses

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(next(self.models[0].parameters()).device.type, self._autocast)

    def _loop(self, batches: Sequence[tuple[Any, Any]]) -> Tensor:
        losses = []
        for model, (inputs, targets) in zip(self.models, batches, strict=True):
            with self._precision():
                loss = self.loss(model(inputs), targets)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses)

    def _batched(self, batches: Sequence[tuple[Any, Any]]) -> Tensor:
        def loss_of(tensors: dict[str, Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
            return self.loss(functional_call(self.models[0], tensors, (inputs,)), targets)

        try:
            params, buffers = _columns(self.models)
            # Stacking is differentiable, so gradients reach the models as they do in the loop.
            stacked = {name: torch.stack(column) for name, column in (params | buffers).items()}
            inputs, targets = (torch.stack(column) for column in zip(*batches, strict=True))
            with self._precision():
                losses = vmap(loss_of)(stacked, inputs, targets)
        except (RuntimeError, ValueError) as error:
            if not self._may_fall_back:
                raise RuntimeError(
                    f"can't batch these clients; use batched=False: {error}"
                ) from error
            logger.info("these clients can't be batched: %s", type(error).__name__)
            self.batched = False
            return self._loop(batches)
        losses.sum().backward()
        with torch.no_grad():
            for name, column in buffers.items():
                for buffer, value in zip(column, stacked[name], strict=True):
                    buffer.copy_(value)
        return losses.detach()


Columns = dict[str, list[Tensor]]


def _columns(models: Sequence[nn.Module]) -> tuple[Columns, Columns]:
    """Each parameter and each buffer, as every client has it."""
    params: Columns = {}
    buffers: Columns = {}
    signatures = []
    for model in models:
        signature: list[object] = []
        for prefix, module in model.named_modules():
            signature += [type(module), module.training]
            for columns, tensors in ((params, module._parameters), (buffers, module._buffers)):
                for name, tensor in tensors.items():
                    if tensor is not None:
                        columns.setdefault(f"{prefix}.{name}".lstrip("."), []).append(tensor)
                        signature += [name, tensor.dtype]
        signatures.append(signature)
    if signatures.count(signatures[0]) != len(signatures):
        raise ValueError("their layers, dtypes or training modes differ")
    # functional_call wants a tied tensor under one name only.
    first_names = {id(column[0]): name for name, column in reversed((params | buffers).items())}
    unique = set(first_names.values())
    return (
        {name: column for name, column in params.items() if name in unique},
        {name: column for name, column in buffers.items() if name in unique},
    )


def _stackable(batches: Sequence[tuple[Any, Any]]) -> bool:
    return all(
        isinstance(tensor, Tensor) and (tensor.shape, tensor.dtype) == (first.shape, first.dtype)
        for batch in batches
        for tensor, first in zip(batch, batches[0], strict=True)
    )
