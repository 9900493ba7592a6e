"""A `state_dict` as JSON and a list of tensors, so that nothing has to be unpickled."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": lambda pairs: Counter(dict(pairs))}


def pack(state: Any) -> tuple[Any, list[Tensor]]:
    """Views of the same elements are listed once. Raises TypeError on anything but plain values."""
    tensors: list[Tensor] = []
    places: dict[object, int] = {}

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            key = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
            if key not in places:
                places[key] = len(tensors)
                tensors.append(value)
            return {"tensor": places[key]}
        if isinstance(value, Mapping):
            name = "Counter" if isinstance(value, Counter) else "dict"
            return {name: [[outline(k), outline(v)] for k, v in value.items()]}
        for name, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return {name: [outline(each) for each in value]}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(f"only dense tensors and plain values travel, not a {type(value).__name__}")

    return outline(state), tensors


def unpack(outline: Any, tensors: Sequence[Tensor]) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((name, content),) = outline.items()
    if name == "tensor":
        return tensors[content]
    if name in _MAPPINGS:
        return _MAPPINGS[name]([(unpack(k, tensors), unpack(v, tensors)) for k, v in content])
    return _CONTAINERS[name](unpack(each, tensors) for each in content)
