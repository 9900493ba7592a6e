"""The experiments' networks. Each takes an image's shape, [C, H, W], and a number of outputs."""

from fastkl.models.deep import resnet20
from fastkl.models.large import resnet, unet
from fastkl.models.small import SmallCNN, SmallUNet, dropout_cnn, mlp
from fastkl.models.volumes import unet3d

__all__ = ["SmallCNN", "SmallUNet", "dropout_cnn", "mlp", "resnet", "resnet20", "unet", "unet3d"]
