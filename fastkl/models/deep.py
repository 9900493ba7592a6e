"""A deep network that is narrow enough to train on one CPU core in minutes."""

from torch import Tensor, nn

_WIDTHS = 16, 32, 64
_BLOCKS_PER_STAGE = 3
_GROUPS = 4


def resnet20(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Builds the ResNet-20 of He et al. (2016), with GroupNorm of 4 groups in place of BatchNorm.

    Its three stages have 16, 32 and 64 channels. Where the width changes, the shortcut is a 1×1
    convolution.

    Args:
        shape: One image's `(channels, height, width)`. Only the channels are fixed by it.
        classes: The number of classes.

    Returns:
        A model that maps `[N, C, H, W]` to logits as `[N, classes]`.

    Examples:
        >>> fastkl.models.resnet20((3, 16, 16), classes=100)(torch.zeros(2, 3, 16, 16)).shape
        torch.Size([2, 100])
    """
    widths = [width for width in _WIDTHS for _ in range(_BLOCKS_PER_STAGE)]
    return nn.Sequential(
        _normalised_convolution(shape[0], widths[0], 3),
        nn.ReLU(),
        *map(_ResidualBlock, [widths[0], *widths], widths),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )


class _ResidualBlock(nn.Module):
    """It halves the resolution if it changes the width."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.residual = nn.Sequential(
            _normalised_convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _normalised_convolution(outputs, outputs, 3),
        )
        self.shortcut = (
            nn.Identity() if stride == 1 else _normalised_convolution(inputs, outputs, 1, stride)
        )

    def forward(self, features: Tensor) -> Tensor:
        return (self.residual(features) + self.shortcut(features)).relu()


def _normalised_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(_GROUPS, outputs))
