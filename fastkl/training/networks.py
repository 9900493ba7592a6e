"""Builds a run's model from its name or import path."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from fastkl import models
from fastkl.models import pretrained
from fastkl.models.large import RESNET_DEPTHS
from fastkl.models.volumes import SlidingWindow
from fastkl.training.normalisation import Normalisation
from fastkl.training.task import Task
from fastkl.training.warm_start import FinishedModel, load_whole, weights_file

Factory = Callable[[tuple[int, ...], int], nn.Module]
BUILT_IN: dict[str, Factory] = {
    "cnn": models.SmallCNN,
    "dropout-cnn": models.dropout_cnn,
    "mlp": models.mlp,
    **{f"resnet{depth}": partial(models.resnet, depth=depth) for depth in RESNET_DEPTHS},
    "unet": models.unet,
    "small-unet": models.SmallUNet,
    "unet3d": models.unet3d,
}
BATCHED = "cnn", "mlp"
"""Small enough that one pass over all clients beats a loop."""
_TIMM = "timm:"
_SMALLEST_PRETRAINED_SIDE = 64
"""These networks shrink an image 32 times."""


def is_pretrained(name: object) -> bool:
    return isinstance(name, str) and name.startswith(_TIMM)


def is_users(name: str) -> bool:
    """Whether building it imports a module that is not fastkl's choice."""
    return name not in BUILT_IN and not is_pretrained(name)


def is_volume(shape: Sequence[int]) -> bool:
    return len(shape) == 4


def normalisation(name: str | None) -> Normalisation:
    """What the network was trained with."""
    if name is None or not is_pretrained(name):
        return Normalisation()
    config = pretrained.published_config(name.removeprefix(_TIMM))
    return Normalisation(tuple(config.mean), tuple(config.std))


def fixed_side(name: str | None) -> int | None:
    """The side that a network such as a ViT was trained on, and is given by default."""
    if name is None or not is_pretrained(name):
        return None
    config = pretrained.published_config(name.removeprefix(_TIMM))
    return int(config.input_size[1]) if config.fixed_input_size else None


def smallest_side(name: str | None) -> int:
    """To which smaller images are enlarged by default."""
    return _SMALLEST_PRETRAINED_SIDE if is_pretrained(name) else 0


def factory(
    name: str | Factory, task: Task, *, weights: bool | str = False, head_only: bool = False
) -> Factory:
    """`weights` is for a timm model: a file, True for the published ones, or False for none."""
    if not isinstance(name, str):
        return name
    if not is_pretrained(name):
        return BUILT_IN.get(name) or _imported(name)
    return partial(
        pretrained.unet if task.has_masks else pretrained.classifier,
        name=name.removeprefix(_TIMM),
        weights=weights,
        head_only=head_only,
    )


def build(
    name: str | Factory,
    image_shape: tuple[int, ...],
    task: Task,
    seed: int,
    *,
    weights: bool | str = False,
    head_only: bool = False,
) -> nn.Module:
    """A trial pass checks that the model suits the data."""
    file = weights_file(Path(weights)) if isinstance(weights, str) else None
    earlier = FinishedModel.at(file, str(name), task) if file else None
    if not is_pretrained(name):
        weights = False
    elif file:
        # timm can't find its encoder among a U-Net's weights.
        weights = False if earlier and earlier.card.task.has_masks else str(file)
    make = factory(name, task, weights=weights, head_only=head_only)
    shape = task.normalisation.input_shape(image_shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            with _fetching(name, weights) if weights else contextlib.nullcontext():
                model = make(shape, task.outputs)
            if earlier and is_pretrained(name):
                earlier.load_into(model, task)
            with torch.no_grad():
                found = tuple(model.eval()(torch.zeros(2, *shape)).shape)
        except (TypeError, RuntimeError, AttributeError, AssertionError) as error:
            raise ValueError(
                f"{name}({shape}, {task.outputs}) must make a model for such images: {error}"
            ) from error
    if found != (expected := (2, *task.output_shape(shape))):
        raise ValueError(
            f"for two images {name} gives the shape {found}, but the data needs {expected}"
        )
    model = SlidingWindow(model, shape[1:]) if is_volume(shape) else model
    if file and not is_pretrained(name):
        load_whole(model, file, task, earlier)
    return model.train()


@contextlib.contextmanager
def _fetching(name: object, weights: bool | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client and the files' readers have many of their own.
        source = "the Hugging Face hub" if weights is True else weights
        advice = " Without the internet, give their file as --weights." if weights is True else ""
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"can't make {name} with weights from {source}: {cause}{advice}"
        ) from error


def _imported(path: str) -> Factory:
    module, _, function = path.partition(":")
    # As `python -m` would have it, for a module beside the user.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module.removesuffix(".py")), function)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"can't import the model {path} as module:function: {error}") from error
