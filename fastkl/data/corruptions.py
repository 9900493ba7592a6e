"""Ways in which one site's images differ from another's. Each takes [N, C, H, W] in [0, 1]."""

import io

import numpy as np
import torch
from torch import Tensor

from fastkl import checks


def add_noise(images: Tensor, variance: float, *, seed: int = 0) -> Tensor:
    """FedAlign's feature noise, N(0, β). It is not clamped, and gives no privacy."""
    generator = torch.Generator().manual_seed(checks.integer("seed", seed, 0))
    noise = torch.randn(_checked(images).shape, generator=generator).to(images)
    return images + checks.non_negative("variance", variance) ** 0.5 * noise


def gamma_contrast(images: Tensor, gamma: float, contrast: float) -> Tensor:
    """Raises to the power `gamma`, scales about mid-grey, and clamps."""
    curved = _checked(images).clamp(0, 1) ** checks.positive("gamma", gamma)
    return ((curved - 0.5) * checks.positive("contrast", contrast) + 0.5).clamp_(0, 1)


def jpeg(images: Tensor, quality: int) -> Tensor:
    """As if each had been saved at a quality from 1 to 100."""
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
