"""Looks the parameters over before each step, since torch lets anyone replace their memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkl.flat import Layout
from fastkl.ops import DTYPES, Tensors


class Scanner:
    """Checks the parameters in full, and describes them anew, only when a form has changed."""

    def __init__(self) -> None:
        self.param_forms: list[object] = []
        self._forms: object = None
        self._tensors: Tensors | None = None

    def scan(self, groups: Sequence[Mapping[str, Any]]) -> Tensors:
        # A tied parameter that a group lists twice is stepped once.
        by_id = {id(p): (p, index) for index, group in enumerate(groups) for p in group["params"]}
        params = [param for param, _ in by_id.values()]
        grads = [param.grad for param in params]
        frozen = [g is None and not p.requires_grad for p, g in zip(params, grads, strict=True)]
        indices = [index for _, index in by_id.values()]
        try:
            forms = list(by_id), indices, frozen, forms_of(params), forms_of(grads)
        except RuntimeError:  # Compressed sparse and nested tensors have no strides.
            _check(params, grads)
            raise
        if self._tensors is None or forms != self._forms:
            _check(params, grads)
            layout = Layout(param.shape for param in params)
            if self._tensors is not None and layout.shapes == self._tensors.layout.shapes:
                layout = self._tensors.layout
            self._tensors = Tensors(layout, params, indices, frozen)
            self._forms, self.param_forms = forms, forms[3]
        return self._tensors


def forms_of(tensors: Sequence[Tensor | None]) -> list[object]:
    return [None if t is None else (t.dtype, t.shape, t.stride(), t.device) for t in tensors]


def check_parameter(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise RuntimeError(f"fastkl does not support sparse tensors, but {name} is {kind}")
    if tensor.is_complex():
        raise TypeError(f"fastkl does not support complex tensors, but {name} is {tensor.dtype}")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} is {tensor.dtype}; use float32, float64, bfloat16 or float16")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is lazy: run a forward pass before building the optimizer")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, which kernels can't address")


def _check(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    owners: dict[int, int] = {}
    for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
        name = f"parameter {index}"
        check_parameter(name, param)
        if param.device != params[0].device:
            raise ValueError(
                f"one optimizer serves one device, but parameter 0 is on {params[0].device} "
                f"and {name} on {param.device}"
            )
        if _overlaps_itself(param):
            raise ValueError(f"elements of {name} share memory, as after expand(): clone it")
        start = param.data_ptr() if param.numel() else 0
        if start and owners.setdefault(start, index) != index:
            raise ValueError(
                f"parameters {owners[start]} and {index} share memory: "
                "tie weights by using one Parameter twice"
            )
        if grad is not None:
            check_parameter(f"the gradient of {name}", grad)
            if (grad.shape, grad.device) != (param.shape, param.device):
                raise ValueError(
                    f"{name} is {tuple(param.shape)} on {param.device}, "
                    f"but its gradient is {tuple(grad.shape)} on {grad.device}"
                )


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
