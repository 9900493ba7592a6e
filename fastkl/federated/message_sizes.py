"""Whether a run's messages will fit its network, worked out before it trains."""

from torch import Tensor, nn

from fastkl.comm import codec
from fastkl.federated.buffers import SharedBuffers
from fastkl.federated.methods import Method
from fastkl.nn.tensors import real
from fastkl.ops.flat import state_dtype

_MASKED_BYTES = 8
_SPARE = 1 << 16
"""For what travels beside the vectors: the sites' sizes, a ledger, and the statistics."""


def require_sendable(model: nn.Module, method: Method, secure: bool, largest: int) -> None:
    """Raises ValueError if an upload, or the model on its way back, would be over the limit."""
    trained: list[Tensor] = [real(param) for param in model.parameters() if param.requires_grad]
    length, width = sum(param.numel() for param in trained), state_dtype(trained).itemsize
    uploaded = method.upload_length(length)
    upload = (uploaded + SharedBuffers(model).length()) * (_MASKED_BYTES if secure else width)
    text, tensors = codec.encode(dict(model.state_dict()))
    # What a method adds to its uploads comes back as shared state, as SCAFFOLD's variates do.
    download = len(text) + sum(each.nbytes for each in tensors) + max(uploaded - length, 0) * width
    if (size := max(upload, download) + _SPARE) > largest:
        what, advice = "the model", "use a smaller one"
        if upload > download:
            what = f"a site's {'masked ' * secure}update under {type(method).__name__}"
            advice = "use a smaller model, or freeze some of its layers"
        raise ValueError(
            f"{what} needs a message of {size:,} bytes, and the network's largest_message is "
            f"{largest:,}: {advice}"
        )
