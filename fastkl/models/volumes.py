"""A 3-D U-Net, and the sliding window that takes a network over a whole volume."""

from collections.abc import Sequence

from torch import Tensor, nn

from fastkl import extras

_WIDTHS = 16, 32, 64, 128, 256
_LEAST_SIDE = 4
_WINDOWS_AT_ONCE = 4


def unet3d(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Builds MONAI's residual U-Net, with instance normalisation in place of BatchNorm.

    It has up to five levels. Each halves the sides that are even and at least 8, so a thin patch
    is halved less often across its slices. It needs the `volumes` extra.

    Args:
        shape: One patch's `(channels, x, y, z)`.
        classes: The number of logits for each voxel.

    Returns:
        A network from `[N, channels, x, y, z]` to `[N, classes, x, y, z]`.

    Raises:
        ValueError: If the shape is not a volume's, or no side can be halved.

    Examples:
        >>> fastkl.models.unet3d((1, 16, 16, 8), classes=3)(torch.zeros(2, 1, 16, 16, 8)).shape
        torch.Size([2, 3, 16, 16, 8])
    """
    channels, *sides = shape
    strides = []
    for _ in _WIDTHS[1:]:
        stride = tuple(2 if side % 2 == 0 and side >= 2 * _LEAST_SIDE else 1 for side in sides)
        if 2 in stride:
            strides.append(stride)
            sides = [side // step for side, step in zip(sides, stride, strict=True)]
    if len(sides) != 3 or not strides:
        raise ValueError(f"unet3d is for volumes, in patches with even sides of 8 or more: {shape}")
    nets = extras.monai().networks.nets
    return nets.UNet(3, channels, classes, _WIDTHS[: len(strides) + 1], strides, num_res_units=2)


class SlidingWindow(nn.Module):
    """Gives a network patches of the size that it trains on, whatever the size of the volume."""

    def __init__(self, network: nn.Module, patch: Sequence[int]) -> None:
        super().__init__()
        self.network, self._patch = network, tuple(patch)

    def forward(self, volumes: Tensor) -> Tensor:
        if tuple(volumes.shape[2:]) == self._patch:
            return self.network(volumes)
        return extras.monai().inferers.sliding_window_inference(
            volumes,
            self._patch,
            _WINDOWS_AT_ONCE,
            self.network,
            mode="gaussian",
            padding_mode="replicate",
        )
