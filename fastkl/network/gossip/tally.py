"""In how many steps each site has counted, and why not in the others.

The sites keep this, and save and copy it with their weights. So it describes the steps that made
those weights, whoever has crashed, and however often the run has gone back to a checkpoint.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from fastkl.comm.errors import PeerError
from fastkl.network.gossip.meetings import Notice, Participation

COUNTED = "counted"
ABSENT = "absent"
LATE = "late"
"""It was connected, but too slow, not yet let in, or had a gradient for weights that were old."""
NOT_FINITE = "not_finite"
DISCARDED = "discarded"
"""Its round was given up at a change of members, or the run ended before that round did."""
UNRECORDED = "unrecorded"
_LISTED = COUNTED, LATE, NOT_FINITE, DISCARDED


@dataclasses.dataclass
class Tally(Notice):
    """The same at every member. It is replaced, and never changed."""

    samples: dict[str, int | None]
    """Of the sites that opened the run, and then of the others in the order that they came."""
    steps: int = 0
    sites: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    """A site was absent in the steps that are not listed."""
    unrecorded: int = 0
    """The steps before a state that was saved without its tally."""

    @classmethod
    def unpacked(cls, message: dict[str, Any]) -> Self:
        tally = super().unpacked(message)
        for counts in ({}, *tally.sites.values()):
            if not (
                isinstance(counts, dict)
                and all(key in _LISTED and type(n) is int and n > 0 for key, n in counts.items())
                and 0 <= tally.unrecorded <= tally.steps - sum(counts.values())
            ):
                raise ValueError("a Tally that does not add up")
        if not all(n is None or (type(n) is int and n >= 0) for n in tally.samples.values()):
            raise ValueError("a Tally whose samples are not counts")
        return tally

    def after(self, steps: int, outcomes: Mapping[str, Sequence[str]]) -> "Tally":
        """With so many more steps, and each site's outcome in each."""
        sites = dict(self.sites)
        for name, own in outcomes.items():
            listed = Counter(outcome for outcome in own[:steps] if outcome in _LISTED)
            sites[name] = dict(Counter(sites.get(name)) + listed)
        return dataclasses.replace(self, steps=self.steps + steps, sites=sites)

    def participation(self, names: Iterable[str]) -> Participation:
        found = {}
        for name in names:
            listed = {**self.sites.get(name, {}), UNRECORDED: self.unrecorded}
            counts = {ABSENT: self.steps - sum(listed.values()), **listed}
            found[name] = {COUNTED: 0} | {reason: n for reason, n in counts.items() if n}
        return found


class Scorekeeper:
    """One site's tally, and its own outcome in each step that the tally does not have yet."""

    def __init__(self, samples: Mapping[str, int | None]) -> None:
        self.tally = Tally(dict(samples))
        self.own: list[str] = []

    def fit(self, steps: int) -> None:
        """The script may have loaded the optimizer's state by itself."""
        if self.tally.steps + len(self.own) != steps:
            self.tally, self.own = Tally(self.tally.samples, steps, unrecorded=steps), []

    def follow(self, tally: Tally, steps: int) -> None:
        """Takes another site's tally, of a run that has taken so many steps."""
        padded = [ABSENT] * (steps - tally.steps) + self.own
        self.tally, self.own = tally, padded[len(self.own) :]

    def discard(self) -> None:
        self.own = [DISCARDED if outcome == COUNTED else outcome for outcome in self.own]

    def add_step(self, outcome: str, samples: Mapping[str, int | None]) -> None:
        self.own.append(outcome)
        self.tally = dataclasses.replace(self.tally, samples={**self.tally.samples, **samples})

    def end_round(self, members: Mapping[str, Sequence[str]], latecomers: Iterable[str]) -> None:
        steps, self.own = len(self.own), []
        self.tally = self.tally.after(
            steps, dict.fromkeys(latecomers, [LATE] * steps) | {**members}
        )

    def so_far(self, members: Iterable[str], outcome: str) -> Tally:
        """With that outcome for the steps of a round that has not ended."""
        steps = len(self.own)
        return self.tally.after(steps, dict.fromkeys(members, [outcome] * steps))

    def state_dict(self) -> dict[str, Any]:
        return {"tally": self.tally.packed(), "own": list(self.own)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tally, self.own = Tally.unpacked(state["tally"]), list(state["own"])


def presumably_counted(own: Mapping[str, int]) -> int:
    return own[COUNTED] + own.get(UNRECORDED, 0)


def require_training(participation: Participation) -> None:
    """Raises PeerError if there were steps, and no site counted in any."""
    clauses = missed(participation)
    if clauses and not any(map(presumably_counted, participation.values())):
        raise PeerError(f"the run has trained nothing: {'; '.join(clauses)}")


def missed(participation: Participation) -> list[str]:
    """A clause for each site that did not count in every step."""
    found = []
    for name, own in participation.items():
        if presumably_counted(own) < sum(own.values()):
            reasons = [f"{n} {why.replace('_', ' ')}" for why, n in own.items() if why != COUNTED]
            steps = f"{own[COUNTED]} of {sum(own.values())} steps"
            found.append(f"{name} counted in {steps} ({', '.join(reasons)})")
    return found
