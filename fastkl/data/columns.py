"""Which of a table's columns holds what."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fastkl import checks
from fastkl.data import cells
from fastkl.data.walking import folded

_NEWER = "patid", "mrn", "medicalrecordnumber", "nhsnumber", "participant", "participantid"
_HEADERS = {
    "file": ("file", "filename", "filepath", "path", "image", "imagename", "imageid", "imageindex"),
    "series": ("series", "seriesid", "seriesuid", "seriesinstanceuid"),
    "study": ("study", "studyid", "studyuid", "studyinstanceuid"),
    "label": ("label", "labels", "class", "findinglabels"),
    "patient": (
        *("patient", "patientid", "patientno", "patientnumber", "subject", "subjectid"),
        *_NEWER,
    ),
    "split": ("split",),
}
"""Without case, spaces and punctuation, and in order of preference."""
_OWNERS = "file", "series", "study"
"""What a row may be about. The first that a table has counts."""
_LIKE_A_PATIENT = re.compile(
    r"p?id|case|person|accession|study|exam|.*(mrn|pseudonym|patient|hospital(no|number))"
    r"|.*(pat|pt|pa[tcz]ient.*|subj|subject|participant|person|case|fall|study|series|exam"
    r"|accession|lesion|record|nhs)(instance)?(u?id|identifier|no|nr|num|number|nummer|code|name"
    r"|key|ref|hash|index)"
)
_ROWS_ABOVE = 100
"""The most that are skipped in search of the header."""


class Header(NamedTuple):
    """A table's header row, and the positions of the columns that are read."""

    line: int
    delimiter: str
    names: list[str]
    roles: dict[str, int]
    findings: dict[str, int]

    @property
    def owner(self) -> str | None:
        return next((role for role in _OWNERS if role in self.roles), None)

    @property
    def like_patients(self) -> list[int]:
        """Of the columns that are not read, those whose names suggest a person or a visit."""
        read = {*self.roles.values(), *self.findings.values()}
        keys = enumerate(map(key, self.names))
        return [place for place, k in keys if place not in read and _LIKE_A_PATIENT.fullmatch(k)]


@dataclass(frozen=True)
class Columns:
    """`labels` and `columns` of `load`."""

    labels: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()
    """Roles, each with its header. An empty one says that no column has that role."""
    released: bool = False
    """For a run that release 0.2.0 began, which keeps the patients and the classes that it had."""

    @classmethod
    def of(cls, labels: Sequence[str] | None, columns: Mapping[str, str] | None) -> "Columns":
        if isinstance(labels, str | set | frozenset):
            raise TypeError(f"labels must be a list of names in order, not {labels!r}")
        if not isinstance(columns or {}, Mapping):
            raise TypeError(f"columns must be a dict such as {{'file': 'Path'}}, not {columns!r}")
        names = tuple(map(str, labels or ()))
        if len({*map(folded, names)} - {""}) < len(names):
            raise ValueError(f"labels must be different names, not {checks.abridged(names)}")
        if odd := [name for name in names if "|" in name or name.startswith("?")]:
            raise ValueError(f"a finding's name can't hold | or begin with ?, as {odd[0]!r} does")
        for role in columns or ():
            checks.choice("a role in columns", role, tuple(_HEADERS))
        return cls(names, tuple((columns or {}).items()))

    def __bool__(self) -> bool:
        return bool(self.labels or self.headers)

    @property
    def guesses_patients(self) -> bool:
        return not self.released and "patient" not in dict(self.headers)

    def header(self, table: Path, labelled: bool = True) -> tuple[Header, str]:
        """The first row that suits. Failing that the likeliest one, with what it lacks."""
        likeliest = Header(0, ",", [], {}, {})
        for delimiter in ",;\t":
            try:
                for line, names in islice(cells.rows(table, delimiter), _ROWS_ABOVE + 1):
                    found = Header(line, delimiter, names, *self._positions(names, labelled))
                    if not self._lacking(found, labelled):
                        return found, ""
                    likeliest = max(likeliest, found, key=_likelihood)
            except ValueError as error:  # It may be any CSV file that lies about.
                return likeliest, str(error)
        shown = checks.abridged([repr(name[:40]) for name in likeliest.names if name], 50)
        return likeliest, (
            f"{table} has no column {self._lacking(likeliest, labelled)}. Its columns are {shown}. "
            'Name them as in --columns "file=Path,label=Diagnosis", or the columns of several '
            'findings as in --labels "Edema,Effusion"'
        )

    def _positions(self, names: list[str], labelled: bool) -> tuple[dict[str, int], dict[str, int]]:
        given, keys, roles = dict(self.headers), list(map(key, names)), {}
        for role, usual in _HEADERS.items():
            known = [name for name in usual if not (self.released and name in _NEWER)]
            spellings = [given[role]] if role in given else known
            places = (_position(name, keys) for name in spellings if name)
            if (place := next((each for each in places if each is not None), None)) is not None:
                roles[role] = place
        findings = {
            name: place for name in self.labels if (place := _position(name, keys)) is not None
        }
        owners = sorted((role for role in _OWNERS if role in roles), key=lambda r: r not in given)
        unread = {*owners[1:], *(["label"] if findings or not labelled else [])}
        return {role: place for role, place in roles.items() if role not in unread}, findings

    def _lacking(self, found: Header, labelled: bool) -> str:
        keys = list(map(key, found.names))
        wanted = [name for _, name in self.headers if name]
        if found.findings or "label" not in found.roles:
            wanted += self.labels
        if absent := [repr(n) for n in wanted if _position(n, keys) is None]:
            return " or ".join(absent)
        if not found.owner:
            return "for the file, the series or the study"
        has_labels = found.findings or "label" in found.roles
        return "for the label" if labelled and not has_labels else ""


USUAL = Columns()


def key(name: str) -> str:
    """Signs count, since HER2+ is not HER2-."""
    return re.sub(r"[^\w+-]|_|-(?=\w)", "", folded(name))


def _position(name: str, keys: list[str]) -> int | None:
    wanted = key(name)
    return keys.index(wanted) if wanted and wanted in keys else None


def _likelihood(header: Header) -> tuple[int, int]:
    words = sum(name[:1].isalpha() for name in header.names)
    return len(header.roles) + len(header.findings), words
