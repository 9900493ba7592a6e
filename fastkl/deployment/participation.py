"""A study's record of who took part, in words for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

_BY_DESIGN = {"counted", "not_called", "unrecorded"}
"""No site has missed these."""
_WITHHELD = {
    "not_finite": "Whether each update was finite is withheld, since no ε would cover that.",
    "all": "Who counted in which round is withheld, since the privacy rests on its being secret.",
}


def lines(result: Mapping[str, Any], unit: str) -> Iterator[str]:
    """What result.json says was missed or withheld. `unit` is "round" or "step"."""
    done, planned = result.get("step", 0), result.get("planned", 0)
    if done < planned:
        cause = ", since the privacy budget was spent" if "guarantee" in result else ""
        yield f"Warning: the study ended after {done} of its {planned} {unit}s{cause}."
    for name, own in result.get("participation", {}).items():
        if any(count for reason, count in own.items() if reason not in _BY_DESIGN):
            reasons = ", ".join(
                f"{reason.replace('_', ' ')} in {count}"
                for reason, count in own.items()
                if count and reason != "counted"
            )
            counted = own.get("counted", 0)
            yield f"Warning: {name} counted in {counted} of {done} {unit}s: {reasons}."
    if withheld := result.get("participation_withheld"):
        yield _WITHHELD[withheld]
