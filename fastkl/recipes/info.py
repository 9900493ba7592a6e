"""What is installed, and which back ends can run."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastkl import ops
from fastkl.recipes.folder import versions


def lines() -> Iterator[tuple[str, str]]:
    for package, version in versions().items():
        yield package, version or "not installed"
    yield "CPU threads", str(torch.get_num_threads())
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    no_gpu = "torch finds no GPU" if torch.version.cuda else "this torch was built without CUDA"
    yield "GPUs", ", ".join(gpus) or f"none: {no_gpu}"
    kernels: list[tuple[str, Callable[[str, torch.device], Any], str, str]] = [
        ("optimizers", ops.select_backend, "cpu", "cpu"),
        ("optimizers", ops.select_backend, "triton", "cuda"),
        ("noisy sums", ops.select_aggregator, "cpu", "cpu"),
        ("noisy sums", ops.select_aggregator, "cuda", "cuda"),
    ]
    for use, select, name, device in kernels:
        state = "available"
        try:
            if device == "cuda" and not gpus:
                raise RuntimeError(no_gpu)
            select(name, torch.device(device))
        except RuntimeError as error:
            state = f"not available: {error}"
        yield f"{name} back end for {use}", state
    yield "reference back end", "available"
