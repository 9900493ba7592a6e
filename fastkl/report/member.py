"""What a member's run folder tells of its study, and what it does not."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

from fastkl.storage import files
from fastkl.training.config import EXECUTION_SETTINGS
from fastkl.training.evaluation import Evaluation
from fastkl.training.folder import RunFolder
from fastkl.training.metrics import Estimate
from fastkl.training.task import TASKS

_STUDY, _STUDY_FORMAT = "study.json", 1
_BY_MERIT = "balanced_accuracy", "dice", "accuracy", "auc", "iou"


class ScoreRow(NamedTuple):
    """The scores on some test images. Only those from each image's outcome have intervals."""

    images: int | None
    scores: Mapping[str, float]
    intervals: Mapping[str, Estimate]


class ClassRow(NamedTuple):
    """How many test images have a class, and the percentage of it that the model finds."""

    name: str
    images: int
    found: float | None


class MemberRun:
    """The finished run of a site or of the coordinator."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.config, self.site = folder, folder.config(), folder.site
        self.result, self.partition = folder.read("result.json"), folder.read("partition.json")
        self.study: dict[str, Any] = {}
        """Empty in a folder of release 0.2.0."""
        if (folder.path / _STUDY).exists():
            self.study = folder.read(_STUDY)
            files.require_format(folder.path / _STUDY, self.study, _STUDY_FORMAT)
        self.evaluates: bool = self.study.get("evaluation", False)
        self.unit = "round" if self.config.federated else "step"
        self.sample = "volume" if self.config.data == "volumes" else "image"
        self.participation: dict[str, dict[str, int]] = self.result.get("participation") or {}
        self.clients: list[str] = [client["name"] for client in self.partition["clients"]]
        """The sites whose scores it may hold, in the order of the metrics."""

    @property
    def name(self) -> str:
        return self.study.get("name") or "A study between sites"

    @property
    def sites(self) -> list[str]:
        """A site's folder of release 0.2.0 knows only its own."""
        return sorted({*self.study.get("sites", ()), *self.clients, *self.participation})

    @property
    def classes(self) -> list[str]:
        """What it trained the model to find, which leaves out a mask's background."""
        return self.config.labels or (self.config.classes or [])[self.has_masks :]

    @property
    def has_masks(self) -> bool:
        return TASKS[self.config.data].has_masks

    @property
    def model(self) -> str:
        return self.config.model or TASKS[self.config.data].default_model

    @property
    def start(self) -> str | None:
        """The name of the model that it began with, without the place where that was kept."""
        if not self.study.get("start"):
            return None
        path = PurePath(self.study["start"]["weights"])
        return (path.parent.name if path.stem == "model" else None) or path.name

    @property
    def settings(self) -> dict[str, Any]:
        """Those that are not at their defaults, and are neither a path nor shown elsewhere."""
        left_out = {*EXECUTION_SETTINGS, "weights", "model", "method", "classes", "labels", "data"}
        return {k: v for k, v in self.config.changed().items() if k not in left_out}

    @property
    def missed_steps(self) -> dict[str, int]:
        """The sites that missed any, with the number in which they did count."""
        counted = {name: own.get("counted", 0) for name, own in sorted(self.participation.items())}
        return {name: steps for name, steps in counted.items() if steps < self.result["step"]}

    @property
    def reasons(self) -> list[str]:
        """Why any site did not count in some step."""
        given = (why for own in self.participation.values() for why, steps in own.items() if steps)
        return [why for why in dict.fromkeys(given) if why != "counted"]

    @cached_property
    def evaluation(self) -> Evaluation | None:
        """A coordinator has one only if the sites shared each image's outcome."""
        return Evaluation.of_run(self.folder)

    @cached_property
    def by_site(self) -> dict[str, ScoreRow]:
        detailed = self.evaluation.by_site if self.evaluation else {}
        return {
            name: _row(detailed[name].images, {}, detailed[name].overall)
            if name in detailed
            else _row(0 if self.site else own.get("images"), own, {})
            for name, own in self._totals.items()
        }

    @cached_property
    def overall(self) -> ScoreRow:
        if self.evaluation:
            return _row(self.evaluation.overall.images, {}, self.evaluation.overall.overall)
        return _row(sum(row.images or 0 for row in self.by_site.values()), self.result, {})

    @property
    def tested(self) -> list[str]:
        """The sites whose images `overall` is of."""
        if self.evaluation:
            return list(self.evaluation.by_site)
        return [name for name, row in self.by_site.items() if row.images]

    @property
    def metrics(self) -> list[str]:
        """Those that some site has, the most telling first."""
        return [m for m in _BY_MERIT if any(m in row.scores for row in self.by_site.values())]

    @property
    def headline(self) -> str | None:
        return next((metric for metric in _BY_MERIT if metric in self.overall.scores), None)

    @property
    def by_class(self) -> list[ClassRow]:
        """Empty unless every tested site told of its classes."""
        if self.evaluation:
            scores, names = self.evaluation.overall, self.evaluation.classes
            found = (each.value for each in scores.by_class["sensitivity"])
            rows = zip(names, scores.class_images, found, strict=True)
            return [ClassRow(name, n, f if n else None) for name, n, f in rows][self.has_masks :]
        tested = [self._totals[name] for name in self.tested]
        if not tested or not all("class_hits" in own for own in tested):
            return []
        images, hits = (
            map(sum, zip(*(own[key] for own in tested), strict=True))
            for key in ("class_images", "class_hits")
        )
        counts = zip(self.partition["labels"], images, hits, strict=True)
        return [ClassRow(name, n, 100 * right / n if n else None) for name, n, right in counts]

    @property
    def gaps(self) -> dict[str, list[str]]:
        """The sites that lack a score, by the cause."""
        found: dict[str, list[str]] = {}
        for name in self.by_site:
            if cause := self._gap(name):
                found.setdefault(cause, []).append(name)
        return found

    def _gap(self, site: str) -> str | None:
        row, own = self.by_site[site], self._totals[site]
        if row.images == 0:
            return "untested"
        if row.images:
            whole = row.scores.keys() & {"balanced_accuracy", "dice", "auc"}
            return None if whole else "small_counts"
        if not self.study:
            return "unrecorded"
        withholds = self.study["share_scores"] == "totals" and self.study["smallest_count"] > 1
        if not own and (site in self.result.get("unconfirmed", ()) or not withholds):
            return "away"
        # An empty answer and none look alike, and a revoked site is never awaited.
        stayed = self.participation.get(site, {}).get("counted") == self.result["step"]
        answered = own or stayed or site in self.result.get("heard", ())
        return "small_site" if answered else "small_or_away"

    @cached_property
    def _totals(self) -> dict[str, dict[str, Any]]:
        told = dict(zip(self.clients, self.result.get("clients", ()), strict=False))
        return {name: told.get(name, {}) for name in ([self.site] if self.site else self.sites)}


def _row(
    images: int | None, totals: Mapping[str, Any], estimates: Mapping[str, Estimate]
) -> ScoreRow:
    """Leaves out what the images do not define, such as the AUC of one class."""
    defined = {metric: each for metric, each in estimates.items() if each.value == each.value}
    scores = {metric: totals[metric] for metric in _BY_MERIT if totals.get(metric) is not None}
    return ScoreRow(images, scores | {m: each.value for m, each in defined.items()}, defined)
