"""Augmentation by torchvision's v2 transforms, which move a mask with its image."""

import ast
from typing import Any

import torch
from torch import Tensor

# Normalize and the like are left out, since test images would not pass through them.
_NOT_NAMED_RANDOM = (
    *("AugMix", "AutoAugment", "ColorJitter", "ElasticTransform", "GaussianBlur"),
    *("GaussianNoise", "JPEG", "RandAugment", "TrivialAugmentWide"),
)
EXAMPLE = "RandomRotation(15), ColorJitter(brightness=0.2)"


class Transforms:
    """Transforms as a user lists them. The text is parsed, and never run."""

    def __init__(self, text: str) -> None:
        from torchvision.transforms import v2

        try:
            calls: Any = ast.parse(f"[{text}]", mode="eval").body
            self._compose = v2.Compose([_built(call) for call in calls.elts])
        except (SyntaxError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"transforms must be torchvision's random v2 transforms with plain values, as in "
                f"{EXAMPLE!r}: {error}"
            ) from error

    def __call__(self, pixels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a batch on the CPU. Each image gets its own draws from torch's random stream."""
        if pixels.is_floating_point():
            pixels = pixels.float()
        try:
            images, moved = zip(*map(self._apply, pixels, targets), strict=True)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"the transforms do not suit these images: {error}") from error
        return torch.stack(images), torch.stack(moved)

    def seeded(self, pixels: Tensor, targets: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """The same in any process, and it leaves torch's random stream where it was."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self(pixels, targets)

    def _apply(self, image: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        from torchvision import tv_tensors

        if target.dim() > 1:
            found, mask = self._compose(tv_tensors.Image(image), tv_tensors.Mask(target.byte()))
            target = mask.as_subclass(Tensor).to(target.dtype)
        else:
            found = self._compose(tv_tensors.Image(image))
        if found.shape != image.shape:
            raise ValueError(f"they must keep the shape {list(image.shape)}: {list(found.shape)}")
        return found.as_subclass(Tensor), target


def _built(node: Any) -> Any:
    from torchvision.transforms import v2

    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    name = ast.unparse(call.func).removeprefix("v2.")
    if not (name.startswith("Random") or name in _NOT_NAMED_RANDOM):
        raise ValueError(f"{name} is not one")
    keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return getattr(v2, name)(*map(ast.literal_eval, call.args), **keywords)
