"""The benchmarks' parameter shapes, written out so that they need no vision package."""


def _convolution(inputs, outputs, side):
    """With its norm's weight and bias."""
    return [(outputs, inputs, side, side), (outputs,), (outputs,)]


def resnet50():
    shapes, inputs = _convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += _convolution(inputs, width, 1) + _convolution(width, width, 3)
            shapes += _convolution(width, 4 * width, 1)
            shapes += [] if block else _convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (100, 2048), (100,)]


def _resnet34_body():
    shapes, inputs = _convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for _ in range(blocks):
            shapes += _convolution(inputs, width, 3) + _convolution(width, width, 3)
            shapes += [] if inputs == width else _convolution(inputs, width, 1)
            inputs = width
    return shapes


def resnet34():
    return [*_resnet34_body(), (100, 512), (100,)]


def unet():
    shapes, inputs = _resnet34_body(), 512
    for skip, width in ((256, 256), (128, 128), (64, 64), (64, 32), (0, 16)):
        shapes += _convolution(inputs + skip, width, 3) + _convolution(width, width, 3)
        inputs = width
    return [*shapes, (1, 16, 3, 3), (1,)]


MODELS = {
    "100k": [(112, 784), (112,), (100, 112), (100,), (10, 100), (10,)],
    "2,000 tiny": [(8, 8), (8,)] * 1000,
    "ResNet-34": resnet34(),
    "ResNet-50": resnet50(),
    "shrunk ResNet-50": [tuple(min(size, 2) for size in shape) for shape in resnet50()],
    "U-Net": unet(),
    "240M": [(4096, 1024), (4096,), (1024, 4096), (1024,)] * 28 + [(5000, 1024)],
}
