"""Networks small enough for hundreds of runs on a CPU."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def mlp(shape: tuple[int, ...], classes: int, width: int = 64) -> nn.Module:
    """Builds a perceptron with two hidden layers and ReLU, which flattens its input.

    Args:
        shape: One image's `(channels, height, width)`.
        classes: The number of classes.
        width: The size of each hidden layer.

    Returns:
        A model that maps `[N, C, H, W]` to logits as `[N, classes]`.

    Examples:
        >>> fastkl.models.mlp((1, 8, 8), classes=10)(torch.zeros(2, 1, 8, 8)).shape
        torch.Size([2, 10])
    """
    return nn.Sequential(
        nn.Flatten(),
        _linear(math.prod(shape), width),
        nn.ReLU(),
        _linear(width, width),
        nn.ReLU(),
        _linear(width, classes),
    )


def dropout_cnn(shape: tuple[int, ...], classes: int, dropout: float = 0.25) -> nn.Module:
    """Builds a network of `SmallCNN`'s layers, with dropout and without any normalisation.

    FedAlign's paper has a CNN with dropout. Unlike `SmallCNN`, it notices the scale of its inputs.

    Args:
        shape: One image's `(channels, height, width)`.
        classes: The number of classes.
        dropout: The share of the classifier's inputs that is dropped in training.

    Returns:
        A model that maps `[N, C, H, W]` to logits as `[N, classes]`.

    Raises:
        ValueError: If `dropout` is not between 0 and 1.

    Examples:
        >>> fastkl.models.dropout_cnn((3, 32, 32), classes=10)(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """
    channels, height, width = shape
    right, bottom = -width % 8, -height % 8
    layers: list[nn.Module] = [nn.ZeroPad2d((0, right, 0, bottom))] if right or bottom else []
    for inputs, outputs, kernel in (channels, 16, 4), (16, 32, 2), (32, 64, 2):
        convolution = nn.Conv2d(inputs, outputs, kernel, 2, kernel // 2 - 1)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers += [convolution, nn.ReLU()]
    classifier = _linear((height + bottom) * (width + right), classes)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), classifier)


class SmallCNN(nn.Module):
    """Three convolutions of stride 2, each with GroupNorm and ReLU, and a linear classifier.

    It is written so that `fastkl.Clients` can batch many copies of it quickly.

    Args:
        shape: One image's `(channels, height, width)`.
        classes: The number of classes.

    Examples:
        >>> fastkl.models.SmallCNN((3, 16, 16), classes=10)(torch.zeros(2, 3, 16, 16)).shape
        torch.Size([2, 10])
    """

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        self.padding = 0, -width % 8, 0, -height % 8
        """The zeros that make each side a multiple of 8, as `F.pad` takes them."""
        self.stages = nn.Sequential(_Stage(channels, 16, 4), _Stage(16, 32, 2), _Stage(32, 64, 2))
        """The three convolutions, which work on `[N, H, W, C]`."""
        self.classifier = _linear((height + self.padding[3]) * (width + self.padding[1]), classes)
        """The last layer."""

    def forward(self, images: Tensor) -> Tensor:
        """Classifies images.

        Args:
            images: A batch as `[N, C, H, W]`, of the shape that the model was built for.

        Returns:
            Logits as `[N, classes]`.
        """
        if any(self.padding):
            images = F.pad(images, self.padding)
        return self.classifier(self.stages(images.permute(0, 2, 3, 1)).flatten(1))


class _Stage(nn.Module):
    """Conv2d(stride=2), GroupNorm(1) and ReLU on channels-last images.

    Written as a matrix product, it batches across clients about twice as fast as Conv2d does.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        fan_in = kernel * kernel * inputs
        self.weight = nn.Parameter(torch.randn(fan_in, outputs) / fan_in**0.5)
        self.gain = nn.Parameter(torch.ones(outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, images: Tensor) -> Tensor:
        if self.kernel == 2:
            patches = images.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)
        else:
            padded = F.pad(images, (0, 0, *[self.kernel // 2 - 1] * 4))
            patches = padded.unfold(1, self.kernel, 2).unfold(2, self.kernel, 2).movedim(3, 5)
        features = patches.flatten(3) @ self.weight
        normalised = F.layer_norm(features, features.shape[1:])
        return torch.addcmul(self.bias, normalised, self.gain).relu_()


class SmallUNet(nn.Module):
    """A U-Net of three levels, with GroupNorm and one convolution a level.

    Args:
        shape: One image's `(channels, height, width)`. Only the channels are fixed by it.
        classes: The number of logits for each pixel. Use 1 for a binary mask.

    Examples:
        >>> fastkl.models.SmallUNet((3, 16, 16), classes=1)(torch.zeros(2, 3, 16, 16)).shape
        torch.Size([2, 1, 16, 16])
    """

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(shape[0], 16, 2), _block(16, 32, 2), _block(32, 32, 2)])
        """The encoder's blocks, each of which halves the resolution."""
        self.up = nn.ModuleList([_block(64, 16, 1), _block(32, 8, 1)])
        """The decoder's blocks."""
        self.head = nn.Conv2d(8, classes, 1)
        """The 1×1 convolution that gives the logits."""

    def forward(self, images: Tensor) -> Tensor:
        """Segments images.

        Args:
            images: A batch as `[N, C, H, W]`.

        Returns:
            Logits as `[N, classes, H, W]`.
        """
        features, skips = images, []
        for block in self.down:
            skips.append(features := block(features))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            features = block(torch.cat([F.interpolate(features, skip.shape[2:]), skip], 1))
        return F.interpolate(self.head(features), images.shape[2:], mode="bilinear")


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    nn.init.zeros_(layer.bias)
    return layer
