"""Keeps a broken update at its client, since under masks the server could not tell whose it is."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from fastkl.privacy.secure import fits

FAULTS = {"not_finite": "not finite", "too_large": "too large"}
"""Why an update counts as zero, as it is sent and in words."""
_JUMP = 10
"""How many times a client's largest gradient so far the next may be."""
_FEWEST = 5
"""The gradients that show their usual size, in a process's first round."""
_MOST_WILD = 0.1
"""The share of a round's gradients. With more, the rest are not to be trusted either."""


class Screen:
    """One client's check on its own rounds. Without `max_grad_ratio`, no gradient is wild."""

    def __init__(self, max_grad_ratio: float | None) -> None:
        self._ratio, self._limit = max_grad_ratio, 0.0
        self._norms: list[Tensor] = []
        """Of this round's gradients. A wild one's is not finite."""
        self._so_far = torch.tensor(0.0)
        """The largest of the others, which stands in until there is `_largest`."""
        self._largest = 0.0
        """Of the gradients in this process's earlier rounds."""

    def begin_round(self, model: nn.Module) -> None:
        self._norms, self._so_far = [], torch.tensor(0.0)
        if self._ratio is not None:
            # With the frozen weights, since a new head alone is too small to measure by.
            weights = [p for p in model.parameters() if p.is_floating_point() or p.is_complex()]
            self._limit = self._ratio * float(get_total_norm(weights))
            if self._largest:
                # A pretrained model is spoilt by far less than its weights' size.
                self._limit = min(self._limit, max(_JUMP * self._largest, self._ratio))

    def zero_if_wild(self, gradients: list[Tensor]) -> Tensor | int:
        """Multiplies them by 0 or 1, and returns which. NaN stays NaN, and no GPU is waited for."""
        if self._ratio is None:
            return 1
        norm = get_total_norm(gradients)
        kept = norm <= self._limit
        if not self._largest:
            if len(self._norms) >= _FEWEST:
                kept &= norm <= (_JUMP * self._so_far).clamp(min=self._ratio)
            self._so_far = torch.maximum(norm.where(kept, 0), self._so_far)
        self._norms.append(norm.where(kept, math.inf))
        torch._foreach_mul_(gradients, factor := kept.float())
        return factor

    def end_round(self, upload: Tensor, masked_among: int | None) -> str | None:
        """One of `FAULTS`, or None if the upload may leave."""
        if not upload.isfinite().all():
            return "not_finite"
        norms = torch.stack(self._norms).tolist() if self._norms else []
        tame = list(filter(math.isfinite, norms))
        wild = len(norms) - len(tame)
        if wild > _MOST_WILD * len(norms) or (masked_among and not fits(upload, masked_among)):
            # So that gradients which have grown for good are let in again.
            self._largest = 2 * (self._largest or max(tame, default=0))
            return "too_large"
        self._largest = max([self._largest, *tame])
        return None
