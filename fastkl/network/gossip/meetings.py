"""What the sites and the coordinator say to each other.

All members attend the same meetings in the same order: one for each round, and a few for each
collective call. The coordinator closes each with a verdict, which names those who go on.
"""

import dataclasses
import enum
from typing import Any, Self

from torch import Tensor

from fastkl.comm.errors import PeerError

Participation = dict[str, dict[str, int]]
"""For each site, the steps in which it "counted", and the others by reason."""


class RunFinished(PeerError):
    """The other sites finished the run while this one was away.

    Args:
        steps: The number of steps that the run took.
        model: The `state_dict` that the sites reported after the last step, or None.
        participation: Who counted in those steps.
        all_counts: The samples of the sites that took part.

    Attributes:
        steps: The number of steps that the run took.
        model: The `state_dict` that the sites reported after the last step, or None.
        participation: As a [`GossipReport`][fastkl.network.GossipReport] has it.
        all_counts: The samples of each site that opened the run or trained in it, by name.
    """

    def __init__(
        self,
        steps: int,
        model: dict[str, Tensor] | None = None,
        participation: Participation | None = None,
        all_counts: dict[str, int | None] | None = None,
    ) -> None:
        kept = "They reported no model" if model is None else "Their model is this error's .model"
        super().__init__(f"the other sites have finished the run, after {steps} steps. {kept}")
        self.steps, self.model = steps, model
        self.participation, self.all_counts = participation or {}, all_counts or {}


class Occasion(enum.StrEnum):
    """Why a site comes to a meeting."""

    STEP = "step"  # inside optimizer.step()
    CALL = "call"  # inside a collective call
    REPORT = "report"
    REGROUP = "regroup"  # to form a new network. It is the only meeting that admits a site
    FINISH = "finish"


class Notice:
    """Travels as a dict."""

    def packed(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **vars(self)}

    @classmethod
    def unpacked(cls, message: dict[str, Any]) -> Self:
        """Raises ValueError if a field is missing or has another type."""
        values = {}
        for field in dataclasses.fields(cls):  # type: ignore[arg-type]
            value = values[field.name] = message.get(field.name)
            kind: Any = getattr(field.type, "__origin__", field.type)
            if kind is not Any and not isinstance(value, kind):
                raise ValueError(f"a {cls.__name__} whose {field.name} is missing or invalid")
        return cls(**values)


@dataclasses.dataclass
class Verdict(Notice):
    """How a meeting ended.

    Each site keeps the last one, which is all that a restarted coordinator needs to go on.
    """

    id: str
    parent: str
    """The id of the verdict before it."""
    number: int
    members: list[int]
    ok: bool = True
    """Whether all of `members` have their part of the work, and so may use it."""
    broken: bool = False
    """Whether a member or a message may have been lost since the network was formed."""
    change: bool = False
    """Whether the next step begins by forming a new network."""
    values: Any = None
    total: list | None = None
    """The chunks of the sum that it closes, under their mask. They have usually gone ahead."""
    latecomers: list[str] = dataclasses.field(default_factory=list)
    """The sites that are connected, and are not among the members."""


def within(largest: int, message: dict[str, Any]) -> dict[str, Any]:
    """A packed verdict does without a total that one message can't hold."""
    size = sum(chunk.nbytes for chunk in message.get("total") or ())
    return {**message, "total": None} if size > largest // 2 else message


@dataclasses.dataclass
class Hello(Notice):
    """The first message on each of a site's connections."""

    samples: int | None
    opening: list | None
    """Pairs of a site and its samples, for those that were present when the run opened."""
    last: dict | None
    """The site's last verdict."""


@dataclasses.dataclass
class Attendance(Notice):
    """A site has come to a meeting."""

    after: str | None
    """The id of its last verdict, or None if it knows that it is not a member."""
    occasion: str
    topic: str
    steps: int
    ok: bool = True
    late: bool = False
    """Whether it has already waited a whole timeout for another site."""
    value: Any = None
    chunks: int = 0
    """How many it has uploaded, if the meeting closes a sum."""
    tally: dict | None = None
    """Its `Tally`, if it reports, finishes or regroups."""


@dataclasses.dataclass
class Candidacy(Notice):
    """The value that a site brings to a meeting that forms a new network."""

    samples: int | None
    run_config: dict[str, Any]
    lineage: str | None
    """The id of the last network in which it held the run's state."""
    in_step: bool
    copies_first: bool
    """Whether all take the first site's initial weights."""
    key: dict[str, str]
    """A fresh public key, signed."""
    given_to: list | None
    """The sites for whose sum its present gradient has left it, if it has."""


@dataclasses.dataclass
class Formation(Notice):
    """The value of the verdict that forms a new network."""

    names: list[str]
    counts: list[int | None]
    steps: int
    donor: int
    copiers: list[int]
    """The sites that take the donor's state."""
    in_step: bool
    """Whether any member is already inside the next step."""
    keys: list[dict[str, str]]
    drops_gradients: bool
    """Whether some member's has been given to another set of members."""
    tally: dict[str, Any]
    """The donor's."""
    provisional: bool
    """Whether to form it again once all are inside their step. A site that copies inside its own
    needs that step's learning rate, which the donor's script may have yet to set."""
