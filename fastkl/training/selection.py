"""Chooses a run's checkpoint and its thresholds, on validation images that it does not train on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from fastkl.training import metrics, scoring, thresholds
from fastkl.training.folder import RunFolder, read_tensors
from fastkl.training.job import Job, TrainingResult
from fastkl.training.sites import ClientDataset
from fastkl.training.task import Outcomes, Task

_BEST = "checkpoints/best.safetensors"


class Selection:
    """The best checkpoint so far is kept in the run's folder, so that a resume finds it."""

    def __init__(self, job: Job, folder: RunFolder, parts: Sequence[ClientDataset]) -> None:
        self._job, self._folder, self._parts = job, folder, parts
        # Thresholds come afterwards, so a classifier is judged by a score that needs none.
        self._metric = "dice" if job.task.has_masks else "auc"
        self._step, self._score = 0, -math.inf
        if (folder.path / _BEST).exists():
            notes = read_tensors(folder.path / _BEST)[1]
            self._step, self._score = int(notes["step"]), float(notes["score"])

    @classmethod
    def of(cls, job: Job, folder: RunFolder) -> "Selection | None":
        """None without validation images. A site that trains alone has only its own."""
        parts = list(job.sites.validation)
        if parts and job.config.only_site is not None:
            parts = [parts[job.sites.names.index(job.config.only_site)]]
        return cls(job, folder, parts) if any(map(len, parts)) else None

    def consider(self, step: int, current: TrainingResult) -> dict[str, float]:
        """Keeps it unless an earlier one was better, and gives its score."""
        found = self._validated(current)
        score = metrics.mean_auc(found) if self._metric == "auc" else metrics.summary(found)["dice"]
        if found["finite"].all() and not score < self._score:
            self._step, self._score = step, score
            state = _whole(current).state_dict()
            self._folder.write_tensors(_BEST, state, step=str(step), score=repr(score))
        return {f"validation_{self._metric}": score}

    def chosen(self, last: TrainingResult) -> tuple[TrainingResult, Task, list[Outcomes]]:
        """The best model, its task with thresholds, and its outcomes on the test images.

        If none was considered, the last stays.
        """
        task = self._job.task
        choice: dict[str, Any] = {"images": sum(map(len, self._parts))}
        if self._step:
            _whole(last).load_state_dict(read_tensors(self._folder.path / _BEST)[0])
            choice |= {"step": self._step, self._metric: self._score}
        if not task.has_masks:
            task = replace(task, thresholds=thresholds.chosen(self._validated(last)))
            choice["thresholds"] = dict(zip(task.classes, task.thresholds, strict=True))
        result = last._replace(summary=last.summary | {"selected": choice})
        return result, task, _outcomes(last, task, self._job.sites.test)

    def _validated(self, result: TrainingResult) -> Outcomes:
        return metrics.joined(_outcomes(result, self._job.task, self._parts))


def _outcomes(result: TrainingResult, task: Task, parts: Sequence[ClientDataset]) -> list[Outcomes]:
    """Each client's, after its own alignment."""
    device, found = next(result.model.parameters()).device, []
    for client, part in enumerate(parts):
        alignment = result.alignments.get(client, nn.Identity())
        model = nn.Sequential(alignment.to(device), result.model)
        found.append(
            scoring.outcomes(model, ClientDataset(part.images, part.indices.numpy(), task))
        )
        alignment.cpu()
    return found


def _whole(result: TrainingResult) -> nn.Module:
    alignments = {str(client): each for client, each in result.alignments.items()}
    return nn.ModuleDict({"model": result.model, **alignments})
