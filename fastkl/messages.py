"""What gossip sends."""

from typing import NamedTuple

import torch
from torch import Tensor

HEADER = 32
"""Elements before a message's main vector. The first is 1 if the message is not finite."""


class Message(NamedTuple):
    main: Tensor
    """The header, then a flat vector: weights, or a gradient tracker."""
    moment: Tensor | None = None
    """A flat vector that stands for the second moment: a variance, precision or scale."""

    @property
    def vector(self) -> Tensor:
        return self.main[HEADER:]

    @property
    def not_finite(self) -> Tensor:
        return self.main[0]

    def to(self, device: torch.device) -> "Message":
        if self.main.device == device:
            return self
        moment = None if self.moment is None else self.moment.to(device)
        return Message(self.main.to(device), moment)
