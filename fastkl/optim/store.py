"""An optimizer's state: flat vectors, which `optimizer.state` shows one parameter at a time."""

import operator
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkl.flat import state_dtype, zeros
from fastkl.ops import Tensors

State = MutableMapping[Tensor, Any]


class Store:
    def __init__(self, names: Sequence[str], tensors: Tensors, state: Mapping[Tensor, Any]) -> None:
        """Copies what `state` holds into new vectors, and starts the rest from zero."""
        params, layout = tensors.params, tensors.layout
        self.layout = layout
        self.dtype = state_dtype(params)
        self.device = params[0].device if params else torch.device("cpu")
        self._tensors = tensors
        self._form = _form_of(tensors)
        self.steps = self._zeros(len(params))
        self.vectors = {name: self._zeros(layout.size) for name in names}
        rounded = any(param.itemsize == 2 for param in params)
        self.residual = self._zeros(layout.size) if rounded else None
        self._views: list[dict[str, Tensor]] = []
        for index, param in enumerate(params):
            views = {"step": self.steps[index]}
            views |= {name: layout.view(vector, index) for name, vector in self.vectors.items()}
            if self.residual is not None and param.itemsize == 2:
                views["residual"] = layout.view(self.residual, index)
            for name, value in state.get(param, {}).items():
                if name in views:
                    _fill(views[name], torch.as_tensor(value), f"{name} of parameter {index}")
            self._views.append(views)

    def _zeros(self, length: int) -> Tensor:
        return zeros(length, self.dtype, self.device)

    @property
    def nbytes(self) -> int:
        buffers = [self.steps, *self.vectors.values(), self.residual]
        return sum(buffer.nbytes for buffer in buffers if buffer is not None)

    def show_in(self, state: State) -> None:
        for param, views in zip(self._tensors.params, self._views, strict=True):
            state[param].pop("residual", None)
            state[param].update(views)

    def serves(self, tensors: Tensors, state: State) -> bool:
        """False once the parameters have changed, or someone has replaced an entry of `state`."""
        if tensors is not self._tensors:
            if tensors.layout is not self.layout or _form_of(tensors) != self._form:
                return False
            self._tensors = tensors
        for param, views in zip(tensors.params, self._views, strict=True):
            if not all(map(operator.is_, map(state[param].get, views), views.values())):
                return False
        return True


def _form_of(tensors: Tensors) -> list[object]:
    return [(id(param), param.dtype, param.device) for param in tensors.params]


def _fill(view: Tensor, value: Tensor, name: str) -> None:
    if value.shape != view.shape and not (view.ndim == 0 and value.numel() == 1):
        raise ValueError(
            f"the {name} has shape {tuple(value.shape)}, not {tuple(view.shape)}: "
            "this state belongs to another model"
        )
    if not value.is_meta:
        view.copy_(value.detach().reshape(view.shape))
