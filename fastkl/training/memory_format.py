"""Decides whether a user's model can run channels-last, in which convolutions are faster."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastkl.nn.copying import copy_model

logger = logging.getLogger(__name__)

_TOLERANCE = 0.01
"""Of the outputs' norm. A GPU's float32 convolutions round to about three digits."""


def channels_last(shape: Sequence[int]) -> torch.memory_format:
    """For an image or a volume of that shape."""
    return torch.channels_last if len(shape) == 3 else torch.channels_last_3d


def runs_channels_last(model: nn.Module, shape: tuple[int, ...], device: torch.device) -> bool:
    """Tries a copy, since code such as `.view()` on a convolution's output needs torch's order."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        try:
            _try_channels_last(copy_model(model), torch.randn(2, *shape).to(device))
        except Exception as error:  # A user's code may raise anything.
            logger.info("the model is not made channels-last: %s", error)
            return False
    return True


def _try_channels_last(model: nn.Module, inputs: Tensor) -> None:
    def evaluated() -> Tensor:
        with torch.no_grad():
            return model.eval()(inputs)

    expected, memory_format = evaluated(), channels_last(inputs.shape[1:])
    model.to(memory_format=memory_format)
    inputs = inputs.to(memory_format=memory_format)
    if not (evaluated() - expected).norm() <= _TOLERANCE * expected.norm():
        raise ValueError("its outputs depend on the memory format")
    outputs = model.train()(inputs)
    if _normalises_a_constant(outputs):
        raise ValueError("it has a GroupNorm whose input needs no gradient")
    outputs.sum().backward()


def _normalises_a_constant(outputs: Tensor) -> bool:
    """Channels-last on a CPU, that backward pass crashes the process in torch 2.11."""
    todo, seen = [outputs.grad_fn], set()
    while todo:
        if (node := todo.pop()) is None or node in seen:
            continue
        seen.add(node)
        inputs = [function for function, _ in node.next_functions]
        if "GroupNorm" in node.name() and inputs[0] is None:
            return True
        todo += inputs
    return False
