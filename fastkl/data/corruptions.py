"""Ways in which one site's images differ from another's. Each takes [N, C, H, W] in [0, 1]."""

import io

import numpy as np
import torch
from torch import Tensor

from fastkl import checks, extras


def add_noise(images: Tensor, variance: float, *, seed: int = 0) -> Tensor:
    """Adds Gaussian noise to every pixel, as FedAlign's experiments do. It gives no privacy.

    Args:
        images: Floating-point images as `[N, C, H, W]`, with values in [0, 1].
        variance: The noise's variance, which the paper calls β.
        seed: Fixes the noise. torch's global random state is not used.

    Returns:
        New images of the same shape. They are not clamped, so they may leave [0, 1].

    Raises:
        ValueError: If the images have another form, or `variance` or `seed` is negative.
        TypeError: If `variance` is not a number, or `seed` not an integer.

    Examples:
        >>> noisy = fastkl.data.add_noise(torch.zeros(100, 3, 32, 32), 0.04)
        >>> round(noisy.std().item(), 2)
        0.2
    """
    generator = torch.Generator().manual_seed(checks.integer("seed", seed, 0))
    noise = torch.randn(_checked(images).shape, generator=generator).to(images)
    return images + checks.non_negative("variance", variance) ** 0.5 * noise


def gamma_contrast(images: Tensor, gamma: float, contrast: float) -> Tensor:
    """Changes gamma and contrast, as another scanner or camera might.

    A pixel x becomes `(x**gamma - 0.5) * contrast + 0.5`.

    Args:
        images: Floating-point images as `[N, C, H, W]`, with values in [0, 1].
        gamma: Above 1 darkens the images, and below 1 brightens them.
        contrast: Below 1 moves the pixels towards mid-grey, and above 1 away from it.

    Returns:
        New images of the same shape, clamped to [0, 1].

    Raises:
        ValueError: If the images have another form, or `gamma` or `contrast` is not positive.
        TypeError: If `gamma` or `contrast` is not a number.

    Examples:
        >>> fastkl.data.gamma_contrast(torch.full((1, 1, 1, 1), 0.5), gamma=2, contrast=0.5).item()
        0.375
    """
    curved = _checked(images).clamp(0, 1) ** checks.positive("gamma", gamma)
    return ((curved - 0.5) * checks.positive("contrast", contrast) + 0.5).clamp_(0, 1)


def jpeg(images: Tensor, quality: int) -> Tensor:
    """Degrades images as saving them in JPEG would. It needs Pillow.

    Args:
        images: Floating-point images as `[N, C, H, W]` with 1 or 3 channels, and values in [0, 1].
        quality: From 1, the worst, to 100.

    Returns:
        New images of the same shape, dtype and device.

    Raises:
        ValueError: If the images have another form, or `quality` is out of range.
        TypeError: If `quality` is not an integer.

    Examples:
        >>> fastkl.data.jpeg(torch.rand(2, 3, 16, 16), quality=10).shape
        torch.Size([2, 3, 16, 16])
    """
    with extras.needing("recipes"):
        from PIL import Image

    if checks.integer("quality", quality) > 100 or _checked(images).shape[1] not in (1, 3):
        raise ValueError("JPEG needs a quality of at most 100, and 1 or 3 channels")
    pixels = (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy().copy()
    for image in pixels:
        file = io.BytesIO()
        plane = image[..., 0] if image.shape[2] == 1 else image
        Image.fromarray(plane).save(file, "JPEG", quality=quality)
        plane[:] = np.asarray(Image.open(file))
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).to(images) / 255


def _checked(images: Tensor) -> Tensor:
    if images.dim() != 4 or not images.is_floating_point():
        raise ValueError(
            f"expected floats as [N, C, H, W], not {images.dtype} {list(images.shape)}"
        )
    return images
