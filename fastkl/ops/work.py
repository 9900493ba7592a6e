"""What an optimizer hands a back end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fastkl.flat import Layout
from fastkl.messages import HEADER, Message


@dataclass(frozen=True)
class Phase:
    """One pass of a rule over the parameters. Every back end implements `name`."""

    name: str
    state: tuple[str, ...] = ()
    """Its state vectors, in the order that the kernels expect."""
    read_only: tuple[str, ...] = ()
    """Those of them that it leaves as they are."""
    gradient: bool = False
    """Whether it reads the gradient, and so counts as an update."""
    mixes: str | None = None
    """What the neighbours' messages hold: "weights", or the name of a state vector."""
    publishes: bool = False

    @property
    def updates(self) -> bool:
        """Whether it has work to do in a step without messages."""
        return self.publishes or self.gradient


class Settings(NamedTuple):
    """One parameter group's scalars for one step. The kernels know them by position."""

    lr: float | Tensor
    """A tensor only where reading it would make the host wait for the device."""
    beta1: float
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    gain: float = 1.0
    """Multiplies the gradient: the client's share of the samples, negated to maximise."""
    prior: float = 0.0
    samples: float = 1.0
    # CorrectedAdam's constants.
    mixing: float = 0.0
    correction: float = 0.0
    retention: float = 0.0
    acceleration: float = 0.0
    persistence: float = 0.0
    rate: float = 0.0
    spread: float = 1.0


@dataclass
class Tensors:
    """The parameters, and facts about them that hold until one, or its gradient, changes form."""

    layout: Layout
    params: list[Tensor]
    groups: list[int]
    frozen: list[bool]
    plan: Any = field(default=None, repr=False)
    """A back end's own tables, derived from the rest."""


class Inbox(NamedTuple):
    """The messages of one exchange."""

    own: Message
    neighbours: Sequence[Message]
    weights: Sequence[float]


class Pass(NamedTuple):
    phase: Phase
    tensors: Tensors
    grads: Sequence[Tensor | None]
    settings: Sequence[Settings]
    state: Sequence[Tensor]
    steps: Tensor
    """Updates taken per parameter."""
    residual: Tensor | None = None
    """What rounding took from 16-bit parameters, to be added back (Kahan)."""
    inbox: Inbox | None = None
    outbox: Message | None = None
    loss_scale: Tensor | None = None
    overflow: Tensor | None = None
    """Non-zero when GradScaler found an infinite gradient."""

    def messages(self) -> list[Message]:
        inbox = [self.inbox.own, *self.inbox.neighbours] if self.inbox else []
        return [*inbox, self.outbox] if self.outbox else inbox

    def check_messages(self) -> None:
        """Kernels take raw addresses, so a message that doesn't fit must never reach one."""
        messages = self.messages()
        size = self.tensors.layout.size
        for main, moment in messages:
            if (
                main.dtype != messages[0].main.dtype
                or main.numel() != HEADER + size
                or (moment is not None and (moment.dtype, moment.numel()) != (main.dtype, size))
            ):
                raise ValueError("a message was made for other parameters than these")
        if self.inbox:
            expected = self.inbox.own.moment is None
            if any((message.moment is None) != expected for message in self.inbox.neighbours):
                raise ValueError("only some of a round's messages hold a second moment")
