"""Whether a site's reply has the form that the server can compute with."""

import math
from typing import Any, get_args

import torch
from torch import Tensor

from fastkl import checks
from fastkl.federated.alignment.kinds import InputKind
from fastkl.federated.modes import PrivacyMode
from fastkl.federated.screening import FAULTS
from fastkl.federated.state import RunState
from fastkl.privacy.ledger_file import as_counts
from fastkl.privacy.secure import check_key


class Check:
    """For the replies to one request. A method `_<request>` raises if a reply is malformed."""

    def __init__(
        self, request: str, arguments: dict[int, dict[str, Any]], state: RunState, mode: PrivacyMode
    ) -> None:
        self._request, self._arguments, self._state, self._mode = request, arguments, state, mode
        self._shapes: list[torch.Size | None] = []
        """What an upload must be like, once that is known."""

    def passes(self, site: int, reply: Any) -> bool:
        self._site = site
        try:
            getattr(self, f"_{self._request}", lambda reply: None)(reply)
        except (TypeError, ValueError, KeyError):
            return False
        return True

    def forgets_spending(self, site: int, reply: Any) -> bool:
        """Of a reply that passes. A site is told what it had reported, and must take that up."""
        known = self._state.spent.get(str(site))
        if self._request != "start" or known is None:
            return False
        return not as_counts(known) <= as_counts(reply or [])

    def _hello(self, reply: Any) -> None:
        _require(isinstance(reply, dict) and isinstance(reply["run_config"], dict))
        checks.integer("size", reply["size"], 0)
        checks.choice("kind", reply["kind"], (*get_args(InputKind), None))
        _require(isinstance(reply["classifies"], bool))
        if reply["channels"] is not None:
            checks.integer("channels", reply["channels"])
        _require(all(len(pair) == 2 for pair in reply["lr_schedule"]))

    def _start(self, spent: Any) -> None:
        if spent is not None:
            as_counts(spent)

    _fit = _start

    def _join(self, reply: Any) -> None:
        _require(isinstance(reply, dict) and isinstance(reply["joins"], bool))
        key = reply["key"]
        if reply["joins"] and self._state.needs_keys(self._arguments[self._site]["training"]):
            # Passed on, a bad key would make every other site refuse the sum.
            check_key(self._state.masking_keys.key_of(self._site, key, self._state.occasion))

    def _statistics(self, reply: Any) -> None:
        _require(isinstance(reply, dict))
        self._start(reply["spent"])
        upload = reply["upload"]
        if upload is not None:
            _require(isinstance(upload, Tensor))
            if self._state.settings.secure or self._arguments[self._site].get("keys"):
                _require(upload.dtype == torch.int64)
            else:
                _require(upload.is_floating_point() and math.isfinite(upload.sum()))
        shape = None if upload is None else upload.shape
        self._shapes = self._shapes or [shape]
        _require(shape == self._shapes[0])

    def _train(self, reply: Any) -> None:
        if not self._shapes:
            trainer = self._state.trainer
            length = self._state.settings.method.upload_length(trainer.length)
            if self._mode.sends_loss_and_buffers:
                length += trainer.shared_buffers().length() + 2
            self._shapes = [torch.Size([length + len(self._state.tally or ())])]
        self._statistics(reply)
        _require(reply.get("fault") in (None, *FAULTS))

    def _evaluate(self, reply: Any) -> None:
        _require(isinstance(reply, list) and len(reply) <= 1)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the reply is malformed")
