"""Builds a run's model from its name or import path."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from fastkl import models
from fastkl.models.large import RESNET_DEPTHS
from fastkl.recipes.task import Task

Factory = Callable[[tuple[int, ...], int], nn.Module]
BUILT_IN: dict[str, Factory] = {
    "cnn": models.SmallCNN,
    "mlp": models.mlp,
    **{f"resnet{depth}": partial(models.resnet, depth=depth) for depth in RESNET_DEPTHS},
    "unet": models.unet,
    "small-unet": models.SmallUNet,
}
BATCHED = "cnn", "mlp"
"""Small enough that one pass over all clients beats a loop."""


def build(name: str, shape: tuple[int, ...], task: Task, seed: int) -> nn.Module:
    """A trial pass checks that the model suits the data."""
    factory = BUILT_IN.get(name) or _imported(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = factory(shape, task.outputs)
            with torch.no_grad():
                found = tuple(model.eval()(torch.zeros(2, *shape)).shape)
        except (TypeError, RuntimeError, AttributeError) as error:
            raise ValueError(
                f"{name}({shape}, {task.outputs}) must make a model for such images: {error}"
            ) from error
    if found != (expected := (2, *task.output_shape(shape))):
        raise ValueError(
            f"for two images {name} gives the shape {found}, but the data needs {expected}"
        )
    return model.train()


def _imported(path: str) -> Factory:
    module, _, function = path.partition(":")
    # As `python -m` would have it, for a module beside the user.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module.removesuffix(".py")), function)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"can't import the model {path} as module:function: {error}") from error
