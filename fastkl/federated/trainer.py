"""Local SGD on a working copy of the model."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.optim.sgd import sgd
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, default_collate

from fastkl.flat import state_dtype

Loss = Callable[[Any, Any], Tensor]


class Trainer:
    """Holds the working copy, which all the clients of a process train in turn."""

    def __init__(self, model: nn.Module, loss: Loss, autocast: torch.dtype | None) -> None:
        self._source, self._model, self._loss = model, copy.deepcopy(model).train(), loss
        self._named = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        self.params: list[Tensor] = list(self._named.values())
        if not self.params:
            raise ValueError("the model has no parameters to train")
        self.device, self.dtype = self.params[0].device, state_dtype(self.params)
        self._autocast = torch.autocast(self.device.type, autocast, enabled=autocast is not None)
        self.length = sum(param.numel() for param in self.params)
        self._momenta: list[Tensor | None] = []

    def reset(self) -> None:
        """Starts a client's round from the global model, without momentum."""
        self._model.load_state_dict(self._source.state_dict())
        self._momenta = [None] * len(self.params)

    def weights(self) -> Tensor:
        return flattened(self.params, self.dtype)

    def buffer_change(self) -> Tensor:
        pairs = zip(averaged_buffers(self._model), averaged_buffers(self._source), strict=True)
        changes = [torch.where(new == old, 0, new - old) for new, old in pairs]
        return flattened([*changes, self.params[0].new_empty(0)], self.dtype)

    def split(self, vector: Tensor) -> list[Tensor]:
        return [
            part.to(p.dtype) for p, part in zip(self.params, like(vector, self.params), strict=True)
        ]

    def gradients(self, inputs: Any, targets: Any) -> tuple[list[Tensor], Tensor]:
        with torch.enable_grad(), self._autocast:
            loss = self._loss(self._model(inputs), targets)
        found = torch.autograd.grad(loss, self.params, materialize_grads=True)
        # These are written to, and autograd may hand out one tensor twice, or an expanded one.
        return [gradient.clone() for gradient in found], loss.detach()

    def per_sample(self, batch: tuple[Any, Any]) -> Tensor:
        """Each sample's gradient, as [samples, parameters].

        Each goes through the model and the loss alone, so none can move another's gradient,
        whatever those do across a batch.
        """

        def loss_of(params: dict[str, Tensor], sample: Any) -> Tensor:
            inputs, targets = tree_map_only(Tensor, lambda tensor: tensor[None], sample)
            with self._autocast:
                return self._loss(functional_call(self._model, params, (inputs,)), targets)

        params = {name: param.detach() for name, param in self._named.items()}
        found = vmap(grad(loss_of), (None, 0), randomness="different")(params, batch)
        return torch.cat([g.reshape(len(g), -1).to(self.dtype) for g in found.values()], 1)

    @torch.no_grad()
    def step(self, gradients: list[Tensor], lr: float, momentum: float, decay: float) -> None:
        sgd(
            self.params, gradients, self._momenta, foreach=True, weight_decay=decay,
            momentum=momentum, lr=lr, dampening=0, nesterov=False, maximize=False,
        )  # fmt: skip


def averaged_buffers(model: nn.Module) -> list[Tensor]:
    saved = model.state_dict().keys()
    return [b for name, b in model.named_buffers() if name in saved and b.is_floating_point()]


def flattened(tensors: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).to(dtype) for tensor in tensors])


def like(vector: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = vector.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def fetch(dataset: Dataset, indices: list[int], device: torch.device) -> tuple[Any, Any]:
    several = getattr(dataset, "__getitems__", None)
    samples = several(indices) if several else [dataset[index] for index in indices]
    if not isinstance(samples[0], tuple | list) or len(samples[0]) != 2:
        raise TypeError("each sample of a data set must be a pair: (input, target)")
    inputs, targets = default_collate(samples)
    if device.type == "cpu":
        return inputs, targets
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), (inputs, targets))
