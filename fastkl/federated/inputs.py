"""The server's decision on whether the clients' inputs are of a kind that the method maps."""

import logging
import warnings
from typing import Any

from fastkl.federated.methods.statistics import StatisticsMethod
from fastkl.federated.state import RunState

logger = logging.getLogger(__name__)


def aligned_channels(state: RunState, hellos: dict[int, Any], default_method: bool) -> int | None:
    """How many channels the method maps, or None if it leaves the inputs as they are."""
    method = state.settings.method
    if not isinstance(method, StatisticsMethod):
        return None
    kinds = {client: hello["kind"] for client, hello in hellos.items() if hello["kind"]}
    mapped = ("images",) if default_method else method._input_kinds
    # A resumed run goes on as it began.
    aligns = (
        {state.statistics is not None} if state.round else {k in mapped for k in kinds.values()}
    )
    if len(aligns) > 1:
        raise ValueError(f"the clients' inputs differ in kind: {kinds}")
    if True in aligns:
        channels = {client: h["channels"] for client, h in hellos.items() if h["channels"]}
        if len(set(channels.values())) > 1:
            raise ValueError(f"the clients' inputs differ in their channels: {channels}")
        return max(channels.values(), default=0)
    message = f"the inputs are not images, so {type(method).__name__} leaves them as they are"
    if default_method:
        logger.info(message)
    else:
        warnings.warn(message, stacklevel=4)
    return None
