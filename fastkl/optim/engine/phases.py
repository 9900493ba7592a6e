"""Checks that a rule's phases make a round, since users can write their own."""

from collections.abc import Sequence
from itertools import pairwise

from fastkl.ops import Phase
from fastkl.optim.engine.flat_state import SENT

_RESERVED = {"step", "residual", *SENT}


def check(rule: str, phases: object) -> None:
    if not (isinstance(phases, Sequence) and phases and all(isinstance(p, Phase) for p in phases)):
        raise TypeError(f"{rule}.phases must be a tuple of one or more fastkl.optim.Phase")
    first, *later = phases
    if not first.gradient or any(phase.gradient for phase in later):
        raise ValueError(f"the first of {rule}'s phases, and no other, must have gradient=True")
    if first.mixes and later:
        raise ValueError(f"{rule}'s first phase mixes, so it must be the only one")
    for phase, following in pairwise([*phases, first]):
        if phase.publishes != (following.mixes is not None):
            raise ValueError(
                f"in {rule}, each phase that publishes must be followed by one that mixes, and no "
                "other phase may be. After the last phase comes the first, in the next step"
            )
        if isinstance(phase.state, str) or _RESERVED & set(phase.state):
            raise ValueError(
                f"the state of {rule}'s phases must be a tuple of names other than "
                f"{', '.join(sorted(_RESERVED))}, not {phase.state!r}"
            )


def state_names(phases: Sequence[Phase]) -> list[str]:
    return list(dict.fromkeys(name for phase in phases for name in phase.state))
