"""The clients' forward and backward passes under torch.compile, on a GPU as one CUDA graph."""

import gc
import logging
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException

from fastkl.recipes.batches import Batch

logger = logging.getLogger(__name__)

_WARM_UP_PASSES = 3


class CompiledClients:
    """Like `fastkl.Clients`, for batches of one shape and gradients that are None before a pass.

    The compiled function takes the model as an argument. So all clients share one compilation,
    and the models are not wrapped: their `state_dict` keys stay, and evaluation runs eagerly.

    Args:
        models: one for each client, all copies of one network.
        loss: takes a model's outputs and the targets.
        example: a batch for each client. Compiling on it leaves the models and torch's random
            state as they were.
        autocast: torch.bfloat16 for mixed precision.
        cuda_graph: record the passes once, and replay them. A replay runs no Python, so the
            models must do the same work in every pass, and their tensors must stay where they are.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        loss: Callable[[Tensor, Tensor], Tensor],
        example: Sequence[Batch],
        *,
        autocast: torch.dtype | None,
        cuda_graph: bool,
    ) -> None:
        self._models, self._device = models, example[0][0].device
        device_type = self._device.type

        def loss_of(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
            # In here, or else the backward pass would be compiled under autocast too.
            with torch.autocast(device_type, autocast, enabled=autocast is not None):
                return loss(model(inputs), targets)

        # Earlier runs in this process would count towards torch's limit on recompiling.
        torch.compiler.reset()
        self._loss_of = torch.compile(loss_of, dynamic=False)
        # torch.cpu has streams too, which do nothing.
        self._device_module = torch.get_device_module(self._device)
        options = {"device": self._device} if device_type == "cuda" else {}
        self._streams = [self._device_module.Stream(**options) for _ in models]
        self._batches = [(inputs.clone(), targets.clone()) for inputs, targets in example]
        self._warm_up()
        self._replay: Callable[[], None] | None = None
        if cuda_graph:
            # The passes allocate the losses and gradients, and every replay overwrites those.
            self._replay, self._losses = record_cuda_graph(self._passes, self._device)
            self._gradients = [(p, p.grad) for model in models for p in model.parameters()]
            self._clear_gradients()

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Sets each model's `.grad`, which is valid until the next call. Returns the losses."""
        for own, given in zip(self._batches, batches, strict=True):
            for buffer, tensor in zip(own, given, strict=True):
                buffer.copy_(tensor)
        if self._replay is None:
            return self._passes()
        self._replay()
        for param, gradient in self._gradients:
            param.grad = gradient
        return self._losses.clone()

    def _passes(self) -> Tensor:
        """Each client has a stream, since one small batch leaves most of a GPU idle."""
        main, losses = self._device_module.current_stream(self._device), []
        for model, stream, batch in zip(self._models, self._streams, self._batches, strict=True):
            stream.wait_stream(main)
            with self._device_module.stream(stream):
                loss = self._loss_of(model, *batch)
                loss.backward()
            losses.append(loss.detach())
        for stream in self._streams:
            main.wait_stream(stream)
        return torch.stack(losses)

    def _warm_up(self) -> None:
        """Compiles and tunes now, which can't be done while a graph is being recorded."""
        start = time.perf_counter()
        states = [{k: b.clone() for k, b in model.named_buffers()} for model in self._models]
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            try:
                for _ in range(_WARM_UP_PASSES):
                    self._passes()
                    self._clear_gradients()
            except TorchDynamoException as error:
                raise ValueError(f"torch.compile failed, so use --no-compile: {error}") from error
        with torch.no_grad():
            for model, state in zip(self._models, states, strict=True):
                for name, value in state.items():
                    model.get_buffer(name).copy_(value)
        logger.info("compiled the model in %.0f s", time.perf_counter() - start)

    def _clear_gradients(self) -> None:
        for model in self._models:
            model.zero_grad()


def record_cuda_graph(
    work: Callable[[], Tensor], device: torch.device
) -> tuple[Callable[[], None], Tensor]:
    """Returns a function that replays the work, and the tensor in which that leaves its result."""
    # An earlier run's graph must not be freed in the middle of the recording.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = work()
    logger.info("recorded the clients' passes as a CUDA graph")
    return graph.replay, result
