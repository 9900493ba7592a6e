"""A relayed sum as a peer sees it."""

import math
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastkl.ops.sums import Chunk, Sum, SumFormat

_ROUNDING = 1e-4


class Digests(NamedTuple):
    """What must be equal at every client, or their weights would part in silence."""

    model: int
    settings: dict[str, list[Any]] | None = None
    """Each hyperparameter's value in each group, once the step is known."""
    touched: bool = False
    """Whether the script has written to the weights since the last round."""


class Reduction(Protocol):
    """One client's part in one round's sum."""

    format: SumFormat
    round: int
    digests: Digests
    secure: bool
    """Whether what leaves the process must be masked."""
    compares: bool
    """Whether to make `replicated` equal at all clients first."""

    def hold(self) -> None:
        """Takes a copy of the gradients, because the round goes on after the client's step."""

    def require_unchanged(self) -> None:
        """Raises if the parameters have changed their form since `hold`."""

    def add(self, chunk: Chunk, received: Sequence[Sum]) -> Sum:
        """Adds the client's gradients to its children's sums. Only that chunk is written."""

    def buffer_for(self, sender: int) -> Sum:
        """Memory on the client's device, which is the same in every round."""

    def settles(self, total: Sum) -> bool:
        """If not, every client must add and send again, in what is now `format`."""

    def apply(self, total: Sum) -> None:
        """Takes the step, unless the total is marked as not finite."""

    def mark_heard(self) -> int:
        """The mark that `apply` has met, as far as is known without waiting for the device."""

    def conclude(self, mark: int, late: bool = False) -> None:
        """Raises DivergenceError for a mark, which if `late` may be an earlier round's."""

    def abandon(self) -> None:
        """The round has failed."""

    def rewind(self) -> None:
        """Undoes every `add`, so that the round can be done again with other members."""

    def replicated(self) -> list[Tensor]:
        """The tensors that are equal at every client."""

    def adopt(self, tensors: Sequence[Tensor]) -> None:
        """Overwrites those with client 0's."""


def require_agreement(client: int | str, own: Digests, other: int | str, theirs: Digests) -> None:
    """A client is a rank or a name."""
    if own == theirs:
        return
    (first, one), (second, two) = sorted([(client, own), (other, theirs)], key=lambda pair: pair[0])
    pair = f"{'clients ' * isinstance(client, int)}{first} and {second}"
    if one.model != two.model:
        raise ValueError(
            f"{pair} train different parameters. A relayed sum needs the same ones frozen at every "
            "client, and the rest in the same groups and dtypes"
        )
    for name, values in sorted((one.settings or {}).items()):
        if not _close(values, others := (two.settings or {}).get(name, [])):
            shown = [each[0] if len(each) == 1 else each for each in (values, others)]
            raise ValueError(
                f"{pair} disagree on a hyperparameter: {name} is {shown[0]} against {shown[1]}. "
                "A relayed sum needs the same at every client, in every step"
            )
    if one.touched != two.touched:
        warnings.warn(
            f"of {pair}, only {first if one.touched else second} has had its weights written to "
            "since the last step. All need the same, so load or change them at every client",
            stacklevel=2,
        )


def _close(one: Any, other: Any) -> bool:
    """Two machines' cosines count as equal."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=2e-7, abs_tol=1e-16)
    return bool(one == other)


def within_rounding(own: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether no element differs by more than a tiny share of its own tensor's largest."""
    for mine, theirs in zip(own, others, strict=True):
        if mine.shape != theirs.shape:
            return False
        share = max(_ROUNDING, torch.finfo(mine.dtype).eps)
        mine, theirs = mine.cpu().double(), theirs.cpu().double()
        if mine.numel() and not (mine - theirs).abs().max() <= share * mine.abs().max():
            return False
    return True


def checksum(tensors: Sequence[Tensor]) -> int:
    """Of the bits, whatever the memory order. Only a number for each tensor leaves the device."""
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    sums = [tensor.view(integers[tensor.itemsize]).sum(dtype=torch.int64) for tensor in tensors]
    return zlib.crc32(repr(torch.stack(sums).tolist()).encode()) if sums else 0
