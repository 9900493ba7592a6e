"""A model's scores at each site, and beside its baselines."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fastkl.training import baselines, metrics
from fastkl.training.folder import RunFolder
from fastkl.training.metrics import Estimate, Scores
from fastkl.training.task import Outcomes

MOST_SITES = 32
"""Of those that a table lists, when nobody asked for all."""


class Evaluation:
    """One model on one set of images, whose outcomes say which site each is from."""

    def __init__(
        self,
        outcomes: Outcomes,
        classes: Sequence[str],
        sites: Sequence[str],
        split: str = "test",
        scored: str = "all sites' test images",
    ) -> None:
        self.outcomes, self.classes, self.sites = outcomes, classes, sites
        self.split, self.scored = split, scored
        self.headline = metrics.headline(outcomes)

    @classmethod
    def of_run(cls, folder: RunFolder) -> "Evaluation | None":
        """On the run's own test images. It is None for an unfinished run, or before format 3."""
        if not folder.finished or (saved := folder.outcomes()) is None:
            return None
        counts = saved[0]["sites"].bincount(minlength=len(saved[2])).tolist()
        return cls(*saved, folder.scored_split, folder.scored(counts))

    def at(self, site: int) -> Outcomes:
        return metrics.select(self.outcomes, self.outcomes["sites"] == site)

    @cached_property
    def overall(self) -> Scores:
        return metrics.scores(self.outcomes)

    @cached_property
    def by_site(self) -> dict[str, Scores]:
        """Those that have test images."""
        found = {name: self.at(site) for site, name in enumerate(self.sites)}
        return {name: metrics.scores(each) for name, each in found.items() if metrics.count(each)}

    def as_json(self) -> dict[str, Any]:
        sites = {name: scores.as_json(self.classes) for name, scores in self.by_site.items()}
        return {**self.overall.as_json(self.classes), "scored": self.scored, "sites": sites}


class SiteRow(NamedTuple):
    """The headline scores on one site's test images. What was not run or tested is None."""

    name: str
    images: int
    joint: Estimate | None
    alone: Estimate | None
    gain: Estimate | None
    pooled: Estimate | None


class ModelRow(NamedTuple):
    """A baseline's headline score on all the sites' test images, and the joint model's lead."""

    name: str
    score: Estimate
    gain: Estimate


class Comparison:
    """A joint run beside whichever of its baselines are finished."""

    def __init__(self, folder: RunFolder, joint: Evaluation) -> None:
        self.joint = joint
        self.pooled = Evaluation.of_run(RunFolder(baselines.pooled_path(folder.path)))
        self.alone = [
            Evaluation.of_run(RunFolder(baselines.alone_path(folder.path, site)))
            for site in range(len(joint.sites))
        ]

    @cached_property
    def by_site(self) -> list[SiteRow]:
        rows = []
        for site, (name, alone) in enumerate(zip(self.joint.sites, self.alone, strict=True)):
            own = self.joint.at(site)
            if not metrics.count(own):
                rows.append(SiteRow(name, 0, None, None, None, None))
                continue
            rows.append(
                SiteRow(
                    name,
                    metrics.count(own),
                    metrics.headline_score(own),
                    metrics.headline_score(alone.at(site)) if alone else None,
                    metrics.headline_score(own, minus=alone.at(site)) if alone else None,
                    metrics.headline_score(self.pooled.at(site)) if self.pooled else None,
                )
            )
        return rows

    @cached_property
    def by_model(self) -> list[ModelRow]:
        names = ["pooled", *(f"{name} alone" for name in self.joint.sites)]
        return [
            ModelRow(
                name,
                metrics.headline_score(each.outcomes),
                metrics.headline_score(self.joint.outcomes, minus=each.outcomes),
            )
            for name, each in zip(names, [self.pooled, *self.alone], strict=True)
            if each
        ]

    @property
    def best_alone(self) -> ModelRow | None:
        rows = self.by_model[self.pooled is not None :]
        return max(rows, key=lambda row: row.score.value, default=None)
