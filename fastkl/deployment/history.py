"""A member's record of its studies, which outlasts their run folders, and its cap on their ε."""

import math
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastkl import checks
from fastkl.deployment import study as studies
from fastkl.deployment.study import Study
from fastkl.network import Member, settings
from fastkl.network.study import fingerprint
from fastkl.storage import files, locks
from fastkl.storage.settings import read_json
from fastkl.training.folder import RunFolder

FORMAT = 1
UNITS = "patient", "record", "client"
_STUDIES, _CAP = "studies.json", "cap.json"
_TOKEN = "budget.json"
"""Marks the run that holds a study's ledger. Release 0.2.0 kept a copy beside the keys."""


class Entry(NamedTuple):
    """One study that a member has been admitted to."""

    name: str
    run: str
    token: str
    images: str | None
    """The fingerprint of a site's data."""
    privacy: str
    epsilon: float | None
    """Its whole budget until it is finished, and then what it has spent."""
    delta: float
    finished: bool = False

    @classmethod
    def of(cls, study: Study, run: str, images: str | None) -> "Entry":
        config = study.config
        epsilon = config.epsilon if config.privacy in UNITS else None
        token = secrets.token_hex(16)
        return cls(study.name, run, token, images, config.privacy, epsilon, config.delta)

    def __str__(self) -> str:
        cost = "has no limit on its ε"
        if self.epsilon is not None:
            verb = "spent" if self.finished else "may spend"
            cost = f"{verb} {Budget(self.privacy, self.epsilon, self.delta)}"
        return f'"{self.name}", in {self.run}, {cost}.'


class Budget(NamedTuple):
    """Studies that protect one unit add up, however each was chosen from the others' results."""

    unit: str
    epsilon: float
    delta: float

    @classmethod
    def total(cls, unit: str, entries: Iterable[Entry]) -> "Budget":
        own = [(each.epsilon or 0, each.delta) for each in entries if each.privacy == unit]
        # Rounded, so that three times 0.1 is within 0.3.
        epsilon, delta = (float(f"{math.fsum(p[k] for p in own):.12g}") for k in (0, 1))
        return cls(unit, epsilon, delta)

    def __str__(self) -> str:
        return f"ε = {self.epsilon:.4g} at δ = {self.delta:.3g} for each {self.unit}"


class History:
    """The record is in `state`. The cap is beside the keys, so that no option can miss it."""

    def __init__(self, member: Member, state: Path | None = None) -> None:
        self._member, self._folder = member, member.folder
        self.file = (state or member.folder) / _STUDIES

    def entries(self) -> dict[str, Entry]:
        """By each study's fingerprint."""
        member, found = self._member, {}
        if member.study and (note := _read(self._folder / _TOKEN)):
            entry = Entry.of(studies.read(member.study, member.format), note["run"], None)
            found[fingerprint(member.study_digests)] = entry._replace(token=note["id"])
        try:
            saved = _read(self.file).get("studies", {})
            return found | {key: Entry(**each) for key, each in saved.items()}
        except (TypeError, AttributeError):
            raise ValueError(f"can't read {self.file}: it is damaged") from None

    def summary(self) -> Iterator[str]:
        entries = self.entries().values()
        if not entries:
            yield f"{self.file} records no study."
        for unit in sorted({each.privacy for each in entries} & set(UNITS)):
            yield f"In all, this site's private studies take {Budget.total(unit, entries)}."
        if unbounded := [each.name for each in entries if each.epsilon is None]:
            yield f"No ε covers what these studies have released: {checks.abridged(unbounded)}."
        yield f"The cap is {self.cap}." if self.cap else "There is no cap."

    @property
    def cap(self) -> Budget | None:
        if not (found := _read(self._folder / _CAP)):
            return None
        try:
            return _checked(Budget(*(found[name] for name in Budget._fields)))
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"can't read {self._folder / _CAP}: set the cap again") from None

    def set_cap(self, cap: Budget | None) -> None:
        if cap is None:
            (self._folder / _CAP).unlink(missing_ok=True)
        else:
            settings.write(self._folder / _CAP, {"format": FORMAT, **_checked(cap)._asdict()})

    def require_room(self, key: str, study: Study, run: RunFolder, images: str | None) -> None:
        """Refuses a second budget for one study, other images within it, and passing the cap."""
        entries = self.entries()
        if (earlier := entries.get(key)) is None:
            return self._require_within_cap(Entry.of(study, "", images), entries.values())
        again = "To run it anew, give the study another name at every member"
        if earlier.privacy != "none" and _read(run.path / _TOKEN).get("id") != earlier.token:
            raise ValueError(
                f"the privacy ledger of this study is in {earlier.run}, and another folder would "
                f"spend the budget again: give that folder as --out, wherever it is now. {again}"
            )
        if images and earlier.images not in (None, images) and not earlier.finished:
            raise ValueError(
                f"the images have changed since this study began in {earlier.run}: put them back. "
                f"{again}"
            )

    def begin(self, key: str, study: Study, run: RunFolder, images: str | None) -> None:
        """Once the member is admitted, and before it releases anything."""
        with locks.locked(self.file.with_suffix(".lock")):
            self.require_room(key, study, run, images)
            entries, entry = self.entries(), Entry.of(study, str(run.path.resolve()), images)
            if key in entries:
                entry = entries[key]._replace(run=entry.run, images=images, finished=False)
            elif entry.privacy != "none":
                run.write(_TOKEN, {"format": FORMAT, "run": entry.run, "id": entry.token})
            self._write(entries | {key: entry})

    def finish(self, key: str, result: Mapping[str, Any]) -> None:
        """What the study did not spend is free again."""
        if (entry := self.entries().get(key)) is None or entry.finished:
            return
        spent = entry.epsilon and result.get("epsilon", entry.epsilon)
        with locks.locked(self.file.with_suffix(".lock")):
            self._write(self.entries() | {key: entry._replace(epsilon=spent, finished=True)})

    def _require_within_cap(self, new: Entry, earlier: Iterable[Entry]) -> None:
        if (cap := self.cap) is None:
            return
        total, refusal = Budget.total(cap.unit, [*earlier, new]), None
        if new.privacy != cap.unit:
            refusal = f'this study has privacy = "{new.privacy}"'
        elif total.epsilon > cap.epsilon or total.delta > cap.delta:
            refusal = f"this study would bring its total to {total}"
        if refusal:
            raise ValueError(f"this site's cap is {cap}, and {refusal}: see fastkl network budget")

    def _write(self, entries: Mapping[str, Entry]) -> None:
        rows = {key: entry._asdict() for key, entry in entries.items()}
        settings.write(self.file, {"format": FORMAT, "studies": rows})


def _checked(cap: Budget) -> Budget:
    checks.choice("unit", cap.unit, UNITS)
    checks.positive("the cap", cap.epsilon)
    checks.fraction("delta", cap.delta)
    return cap


def _read(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    content = read_json(file)
    files.require_format(file, content, FORMAT)
    return dict(content)
