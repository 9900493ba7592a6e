"""The papers' networks, with GroupNorm and random weights."""

from torch import nn

from fastkl import checks

RESNET_DEPTHS = 18, 34, 50, 101, 152
_SMALL_SIDE = 64


def resnet(shape: tuple[int, ...], classes: int, depth: int = 50) -> nn.Module:
    """torchvision's. For images of up to 64 pixels, the stem is 3×3 and keeps their resolution."""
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
    """segmentation-models-pytorch's U-Net on ResNet-34."""
    import segmentation_models_pytorch as smp

    model = smp.Unet("resnet34", encoder_weights=None, in_channels=shape[0], classes=classes)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, _group_norm(module.num_features))
    return model


def _group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(min(32, channels // 2), channels)
