"""Local SGD on a working copy of the model, with or without record-level noise."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.optim.sgd import sgd
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, default_collate

from fastkl import privacy
from fastkl.flat import state_dtype

Loss = Callable[[Any, Any], Tensor]
_GRADIENT_ELEMENTS = 1 << 26
"""Of per-sample gradients at a time."""


class Noise(NamedTuple):
    """DP-SGD's terms for one step."""

    clip: float
    multiplier: float
    expected_batch: float
    seed: int | None
    hardened: bool


class Trainer:
    """One serves all the clients of a process in turn."""

    def __init__(self, model: nn.Module, loss: Loss, autocast: torch.dtype | None) -> None:
        self._source, self._model, self._loss = model, copy.deepcopy(model).train(), loss
        self._named = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        self.params: list[Tensor] = list(self._named.values())
        if not self.params:
            raise ValueError("the model has no parameters to train")
        self.device, self.dtype = self.params[0].device, state_dtype(self.params)
        self._autocast = torch.autocast(self.device.type, autocast, enabled=autocast is not None)
        self._momenta: list[Tensor | None] = []

    def reset(self) -> None:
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

    def private_gradients(self, batch: tuple[Any, Any] | None, noise: Noise) -> list[Tensor]:
        """Each sample goes through the model and the loss alone, so none can move another's
        gradient, whatever those do across a batch. An empty batch gives pure noise."""
        length = sum(param.numel() for param in self.params)
        total = self.params[0].new_zeros(length, dtype=self.dtype)
        if batch is not None:
            count, size = _length(batch), max(1, _GRADIENT_ELEMENTS // length)
            for first in range(0, count, size):
                rows = self.per_sample(_sliced(batch, slice(first, first + size)))
                total += privacy.weighted_sum(rows, [1.0] * len(rows), clip=noise.clip)
        deviation = noise.multiplier * noise.clip
        total = privacy.add_noise(total, deviation, seed=noise.seed, hardened=noise.hardened)
        return self.split(total.div_(noise.expected_batch))

    def per_sample(self, batch: tuple[Any, Any]) -> Tensor:
        """[samples, parameters]."""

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


def _length(batch: Any) -> int:
    return len(torch.utils._pytree.tree_leaves(batch)[0])


def _sliced(batch: Any, part: slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[part], batch)
