"""The ResNet-20's forward and backward pass in C++, which lets one core afford long studies."""

import ctypes
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from benchmarks.native import compiled_pass
from fastkl.training.batches import Batch

_SHAPE, _AT_A_TIME = (3, 16, 16), 16
_FLAGS = "-fno-math-errno", "-funroll-loops"


class ResNet20Clients:
    """Like `fastkl.Clients` with cross-entropy, for the ResNet-20 in float32 on a CPU."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._passes = list(map(_Pass, models))

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Sets each model's `.grad`, which is valid until the next call. Returns the losses."""
        return torch.tensor([run(*batch) for run, batch in zip(self._passes, batches, strict=True)])


class _Pass:
    def __init__(self, model: nn.Module) -> None:
        self._params = list(model.to(memory_format=torch.channels_last).parameters())
        self._flat = torch.empty(sum(param.numel() for param in self._params))
        parts = self._flat.split([param.numel() for param in self._params])
        pairs = zip(parts, self._params, strict=True)
        self._gradients = [part.as_strided(param.shape, param.stride()) for part, param in pairs]

    def __call__(self, inputs: Tensor, targets: Tensor) -> float:
        if inputs.shape[1:] != _SHAPE:
            raise ValueError(f"the C++ pass takes images of shape {_SHAPE}, not {inputs.shape[1:]}")
        count, labels = len(inputs), targets.long().contiguous()
        pixels = torch.zeros(count + -count % _AT_A_TIME, *_SHAPE[1:], _SHAPE[0])
        pixels[:count] = inputs.permute(0, 2, 3, 1)
        self._flat.zero_()
        for param, gradient in zip(self._params, self._gradients, strict=True):
            param.grad = gradient
        data = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (pixels, labels))
        addresses = map(_addresses, (self._params, self._gradients))
        run = compiled_pass("resnet20_pass", *_FLAGS)
        return run(count, len(self._params[-1]), *data, *addresses)


def _addresses(tensors: Iterable[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
    addresses = [tensor.data_ptr() for tensor in tensors]
    return (ctypes.c_void_p * len(addresses))(*addresses)
