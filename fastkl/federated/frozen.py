"""Keeps what training does not change, such as a frozen backbone, out of a network's commits.

Such a tensor is sent as None if every site that is present already holds its value.
"""

from typing import Any

import torch
from torch import Tensor


class SentTensors:
    """At the coordinator: copies of the untrained tensors, as the sites have them."""

    def __init__(self) -> None:
        self._sent: dict[str, Tensor] | None = None

    def note_start(self, model: dict[str, Any], trained: list[Tensor]) -> None:
        """Some sites get the whole of `model`, and the others keep what they have."""
        if self._sent is None:
            self._sent = {}
            self.abridged(model, trained)
        self._sent = {name: old for name, old in self._sent.items() if _same(old, model.get(name))}

    def abridged(self, model: dict[str, Any], trained: list[Tensor]) -> dict[str, Any]:
        """What to send to all the sites, for them to have `model`."""
        changing, before = {param.data_ptr() for param in trained}, self._sent or {}
        self._sent, abridged = {}, dict(model)
        for name, value in model.items():
            if _is_plain(value) and value.data_ptr() not in changing:
                if _same(before.get(name), value):
                    self._sent[name], abridged[name] = before[name], None
                else:
                    self._sent[name] = value.clone()
        return abridged


class HeldTensors:
    """At a site: the last global model as it arrived, whatever the script did to its own since."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def complete(self, request: str, arguments: dict[str, Any]) -> None:
        """Fills the gaps in a request's model. What is malformed is left for the protocol."""
        match arguments:
            case {"global_state": {"model": dict(model)}}:
                if request == "commit":
                    model.update({n: self._held.get(n) for n, v in model.items() if v is None})
                self._held = model


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _same(old: Tensor | None, new: Any) -> bool:
    if old is None or not _is_plain(new) or (old.dtype, old.device) != (new.dtype, new.device):
        return False
    return torch.equal(old, new)
