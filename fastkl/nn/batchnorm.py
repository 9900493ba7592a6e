"""BatchNorm, whose batch statistics describe one site and not the network."""

from collections.abc import Iterator
from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastkl.nn.consensus import Model


def freeze_batchnorm(model: Model) -> Model:
    """Makes every BatchNorm layer use its running statistics, and never update them.

    A live BatchNorm subtracts its batch's mean. Where a site sees few classes, that removes what
    tells its classes from the other sites'. So freeze a pretrained model before you fine-tune it.

    The layers stay in evaluation mode after `model.train()`, and so do those of a copy. Their
    scale and shift still train. A `state_dict` does not record that they are frozen.

    Args:
        model: Any module. It is changed in place.

    Returns:
        The same model.

    Raises:
        TypeError: `model` is not an `nn.Module`.
        ValueError: A layer has no running statistics. No layer is frozen then.

    Examples:
        >>> model = fastkl.freeze_batchnorm(torch.nn.Sequential(torch.nn.BatchNorm1d(2))).train()
        >>> _ = model(torch.randn(8, 2) + 5)
        >>> model[0].running_mean
        tensor([0., 0.])
    """
    layers = dict(batchnorm_layers(model))
    for name, layer in layers.items():
        if layer.running_mean is None:
            raise ValueError(
                f"{name or 'the BatchNorm'} was built with track_running_stats=False, "
                "so it has no statistics to freeze"
            )
    for layer in layers.values():
        # A partial, unlike a closure, follows the layer through deepcopy and pickle.
        layer.train = partial(_stay_frozen, layer)  # type: ignore[method-assign]
        layer.train()
    return model


def _stay_frozen(layer: _BatchNorm, mode: bool = True) -> _BatchNorm:
    # A layer may have children of its own, such as timm's dropout and activation.
    type(layer).train(layer, mode)
    layer.training = False
    return layer


def batchnorm_layers(model: nn.Module) -> Iterator[tuple[str, _BatchNorm]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, not an nn.Module")
    return ((name, m) for name, m in model.named_modules() if isinstance(m, _BatchNorm))


def live_batchnorm(model: nn.Module) -> list[str]:
    """The layers that, in their present mode, normalise by the batch's own statistics."""
    return [name for name, m in batchnorm_layers(model) if m.training or m.running_mean is None]


def require_no_live_batchnorm(model: nn.Module, name: str) -> None:
    """For a study, in which nobody can see whether the sites are skewed."""
    if live := live_batchnorm(model):
        raise ValueError(
            f"{name} has a live BatchNorm, its layer {live[0]!r}. That normalises by one site's "
            "batch, and so trains badly where the sites differ: use GroupNorm or LayerNorm, or "
            "if the model is pretrained, return fastkl.freeze_batchnorm(model)"
        )
