"""The papers' networks, with GroupNorm and random weights."""

from typing import Literal, get_args

from torch import nn

from fastkl import checks, extras

ResNetDepth = Literal[18, 34, 50, 101, 152]
RESNET_DEPTHS = get_args(ResNetDepth)
_SMALL_SIDE = 64


def resnet(shape: tuple[int, ...], classes: int, depth: ResNetDepth = 50) -> nn.Module:
    """Builds torchvision's ResNet with random weights, and GroupNorm in place of BatchNorm.

    For images of up to 64 pixels a side, the first convolution is 3×3 with a stride of 1 and no
    pooling follows it, as is usual on CIFAR. It needs the `recipes` extra.

    Args:
        shape: One image's `(channels, height, width)`.
        classes: The number of classes.
        depth: The number of layers.

    Returns:
        A model that maps `[N, C, H, W]` to logits as `[N, classes]`.

    Raises:
        ValueError: If there is no ResNet of that depth.

    Examples:
        >>> model = fastkl.models.resnet((3, 32, 32), classes=100, depth=18)
        >>> model(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 100])
    """
    with extras.needing("recipes"):
        import torchvision

    name = f"resnet{checks.choice('depth', depth, RESNET_DEPTHS)}"
    model = torchvision.models.get_model(name, num_classes=classes, norm_layer=_group_norm)
    if max(shape[1:]) <= _SMALL_SIDE:
        model.conv1, model.maxpool = nn.Conv2d(shape[0], 64, 3, 1, 1, bias=False), nn.Identity()
    else:
        model.conv1 = nn.Conv2d(shape[0], 64, 7, 2, 3, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model


def unet(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Builds a U-Net on ResNet-34 with random weights, and GroupNorm in place of BatchNorm.

    The network is segmentation-models-pytorch's, which comes with the `recipes` extra.

    Args:
        shape: One image's `(channels, height, width)`.
        classes: The number of logits for each pixel. Use 1 for a binary mask.

    Returns:
        A model that maps `[N, C, H, W]` to logits as `[N, classes, H, W]`.
    """
    with extras.needing("recipes"):
        import segmentation_models_pytorch as smp

    model = smp.Unet("resnet34", encoder_weights=None, in_channels=shape[0], classes=classes)
    return use_group_norm(model)


def use_group_norm(model: nn.Module) -> nn.Module:
    """Replaces every BatchNorm2d, in place."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, _group_norm(module.num_features))
    return model


def _group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(min(32, channels // 2), channels)
