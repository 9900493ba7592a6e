"""The full check of an optimizer's parameters. It runs only when the guard has seen a change."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastkl.ops import DTYPES, ParamSet
from fastkl.ops.memory import byte_extent, has_storage_for


def checked_params(groups: Iterable[Mapping[str, Any]]) -> ParamSet:
    """Describes the groups' parameters, or raises if one of them can't be stepped."""
    # A tied parameter that a group lists twice is stepped once.
    by_id = {id(p): (p, index) for index, group in enumerate(groups) for p in group["params"]}
    params = [param for param, _ in by_id.values()]
    for index, param in enumerate(params):
        name = f"parameter {index}"
        check_tensor(name, param)
        if param.device != params[0].device:
            raise ValueError(
                f"one optimizer serves one device, but parameter 0 is on {params[0].device} "
                f"and {name} on {param.device}"
            )
        if _overlaps_itself(param):
            raise ValueError(f"elements of {name} share memory, as after expand(): clone it")
        if (grad := param.grad) is not None:
            check_tensor(f"the gradient of {name}", grad)
            if (grad.shape, grad.device) != (param.shape, param.device):
                raise ValueError(
                    f"{name} is {tuple(param.shape)} on {param.device}, "
                    f"but its gradient is {tuple(grad.shape)} on {grad.device}"
                )
    _check_apart(params)
    return ParamSet(params, [index for _, index in by_id.values()])


def check_tensor(name: str, tensor: Tensor) -> None:
    """Raises unless the kernels can address it."""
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
    if tensor.is_neg():
        raise ValueError(f"{name} is a lazily negated view: call resolve_neg() on it")


def check_storage(params: ParamSet, members: Iterable[int]) -> None:
    """Only a step needs the memory: an offloaded model's state can still be saved."""
    for index in members:
        param = params.params[index]
        if not all(has_storage_for(each) for each in (param, param.grad) if each is not None):
            raise ValueError(f"parameter {index} or its gradient has no storage, or too little")


def _check_apart(params: Sequence[Tensor]) -> None:
    """Tensors with gaps may interleave, so only their first elements count."""
    spans = sorted(
        (p.data_ptr(), p.nbytes if byte_extent(p) == p.nbytes else p.itemsize, index)
        for index, p in enumerate(params)
        if p.numel() and has_storage_for(p) and not p.is_meta
    )
    for (start, size, index), (next_start, _, other) in pairwise(spans):
        if next_start < start + size:
            raise ValueError(
                f"parameters {min(index, other)} and {max(index, other)} share memory: "
                "tie weights by using one Parameter twice"
            )


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    extent = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= extent:
            return True
        extent += (size - 1) * stride
    return False
