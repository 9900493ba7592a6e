"""Tells images from other inputs, which a map of pixel values could ruin."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

InputKind = Literal["images", "features", "token ids", "other"]


def kind_of(inputs: Any, model: nn.Module) -> InputKind:
    """Goes by a batch's shape and dtype alone, which are public."""
    if not isinstance(inputs, Tensor) or inputs.dim() < 2:
        return "other"
    if inputs.is_complex() or inputs.layout != torch.strided:
        return "other"
    if inputs.dtype in (torch.int32, torch.int64):
        embeds = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())
        return "token ids" if embeds or inputs.dim() < 4 else "images"
    if inputs.dim() >= 4 or (inputs.dim() == 3 and inputs.dtype == torch.uint8):
        return "images"
    if inputs.is_floating_point():
        return "features"
    return "other" if inputs.dtype == torch.bool else "token ids"
