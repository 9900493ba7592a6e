"""Which model serves a study's site best: the joint one, its own, or the joint one fine-tuned."""

import shlex
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkl.checks import abridged
from fastkl.data.samples import UNKNOWN
from fastkl.training import baselines, metrics, networks
from fastkl.training.evaluation import Evaluation
from fastkl.training.folder import ALIGNMENTS, RunFolder
from fastkl.training.metrics import Estimate
from fastkl.training.task import Outcomes

JOINT = "joint"
NOT_PRIVATE = (
    "The site's own models were trained on its images without noise. The study's privacy "
    "guarantee does not cover them, so guard them as you guard the images."
)
_TITLES = {
    JOINT: "the joint model",
    baselines.ALONE: "the model trained alone",
    baselines.FINE_TUNED: "the fine-tuned model",
}
_FEWEST = 5
"""Test patients with a class. Resampling fewer shows too little of their variation, or none."""


class Row(NamedTuple):
    """A model's headline score, and its paired lead over the joint model."""

    name: str
    score: Estimate
    lead: Estimate | None


class SiteComparison:
    """A site's run, beside those of its own models that are finished."""

    def __init__(self, run: RunFolder, joint: Evaluation) -> None:
        self.run, self.joint = run, joint
        self.folders, self.outcomes = {JOINT: run}, {JOINT: joint.outcomes}
        self.diverged = []
        for name in (baselines.ALONE, baselines.FINE_TUNED):
            folder = RunFolder(run.path / baselines.FOLDER / name)
            if (own := Evaluation.of_run(folder)) and folder.read("result.json")["diverged"]:
                self.diverged.append(name)
            elif own:
                self.folders[name], self.outcomes[name] = folder, own.outcomes

    @classmethod
    def of(cls, run: RunFolder) -> "SiteComparison | None":
        """None unless it is a site's run, and `fastkl compare` has finished a model."""
        joint = Evaluation.of_run(run) if run.site else None
        found = joint and cls(run, joint)
        return found if found and (len(found.folders) > 1 or found.diverged) else None

    @cached_property
    def rows(self) -> list[Row]:
        score, joint = metrics.headline_score, self.joint.outcomes
        return [
            Row(name, score(own), None if name == JOINT else score(own, minus=joint))
            for name, own in self.outcomes.items()
        ]

    @cached_property
    def choice(self) -> str:
        """The joint model has seen the most, so it stays unless another is clearly ahead of it."""
        return next((name for name in self._ranked if self._beats(name, JOINT)), JOINT)

    @property
    def verdict(self) -> str:
        others = [name for name in self.outcomes if name != self.choice]
        if not others or not self._can_tell:
            few = f"These {self.joint.split} {self._unit} can't tell the models apart. "
            return few * bool(others) + "Keep the joint model."
        title, level = _TITLES[self.choice], [n for n in others if not self._beats(self.choice, n)]
        if not level:
            return f"{title.capitalize()} serves {self.run.site} best, by a clear margin."
        behind = [_TITLES[name] for name in others if name not in level]
        lead = f"{title.capitalize()} is clearly ahead of {behind[0]}. " if behind else ""
        rival = "either of the others" if level[1:] else _TITLES[level[0]]
        advice = "Keep" if self.choice == JOINT else "Use"
        return f"{lead}There is no clear difference between {title} and {rival}. {advice} {title}."

    @property
    def notes(self) -> Iterator[str]:
        split, unit = self.joint.split, self._unit
        yield (
            f"Brackets hold 95% intervals from resampling the {split} {unit}, the same ones for "
            "every model. They leave out the variation between seeds, and the best of several "
            "scores is a little too good."
        )
        classes = self.joint.classes[-len(self._common) :]
        lacking = " and without it" * metrics.has_findings(self.joint.outcomes)
        if rare := [name for name, has in zip(classes, self._common, strict=True) if not has]:
            yield (
                f"The {split} {unit} are too few to judge {abridged(rare)}: that takes {_FEWEST} "
                f"with each{lacking}. A lead counts only if it also holds without these. A model "
                "trained here may miss what is rare here, and still score well."
            )
        for name in self.diverged:
            yield f"The training of {_TITLES[name]} diverged, so it is left out."
        if self.run.config().privacy != "none":
            yield NOT_PRIVATE

    def command(self, within: Path | None = None) -> str:
        """Which predicts with the model of choice, if it is run `within` that folder."""
        folder = self.folders[self.choice]
        path = folder.path.relative_to(within) if within else folder.path
        words, model = ["fastkl", "predict", str(path), "IMAGES"], folder.config().model
        words += ["--site", self.run.site] if (folder.path / ALIGNMENTS).exists() else []
        words += ["--model", model] if model and networks.is_users(model) else []
        return shlex.join(words)

    def as_json(self) -> dict[str, Any]:
        return {
            row.name.replace("-", "_"): {
                self.joint.headline: row.score._asdict(),
                "lead": row.lead and row.lead._asdict(),
                "chosen": row.name == self.choice,
            }
            for row in self.rows
        }

    @property
    def _unit(self) -> str:
        return "patients" if "patients" in self.joint.outcomes else "images"

    @property
    def _ranked(self) -> list[str]:
        return [row.name for row in sorted(self.rows, key=lambda row: -row.score.value)]

    @cached_property
    def _common(self) -> Tensor:
        """For each class but a background, whether enough have it, and lack a finding."""
        found = self.joint.outcomes
        people = found.get("patients", torch.arange(metrics.count(found)))
        truth = metrics.truth(found) if "logits" in found else found["true"][:, 1:].sign()
        states = (0, 1) if metrics.has_findings(found) else (1,)
        counts = [[len(people[column == s].unique()) for s in states] for column in truth.T]
        return torch.tensor(counts).amin(1) >= _FEWEST

    @property
    def _can_tell(self) -> bool:
        """On one class, a model that always names it would win."""
        return int(self._common.sum()) > (self.joint.headline == "balanced_accuracy")

    def _beats(self, one: str, other: str) -> bool:
        if one == other or not self._can_tell:
            return False
        pair = [self.outcomes[one], self.outcomes[other]]
        views = pair, list(map(self._without_rare, pair))
        return all(metrics.headline_score(first, minus=second).low > 0 for first, second in views)

    def _without_rare(self, found: Outcomes) -> Outcomes:
        if metrics.has_findings(found):
            return found | {"targets": found["targets"].where(self._common, UNKNOWN)}
        if "logits" in found:
            return metrics.select(found, self._common[found["targets"]])
        kept = torch.cat([torch.tensor([True]), self._common])
        return found | {name: found[name][:, kept] for name in ("true", "predicted", "hits")}
