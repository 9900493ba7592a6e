"""The coordinator's run folder, which is made of what the sites tell it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastkl.deployment import scores
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.study import Study
from fastkl.training import metrics, train
from fastkl.training.config import Config
from fastkl.training.folder import RunFolder
from fastkl.training.job import Job, TrainingResult
from fastkl.training.sites import Sites
from fastkl.training.task import Outcomes


class Record:
    """A step may be heard of again after a crash, and then keeps what each site said last."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self._job, self._folder, self._seconds = job, folder, folder.clock()
        self._names = list(job.sites.names)
        self._outcomes: dict[str, Outcomes] = {}
        if saved := folder.outcomes():
            rows, _, names = saved
            for site, name in enumerate(names):
                if metrics.count(own := metrics.select(rows, rows["sites"] == site)):
                    self._outcomes[name] = own

    def add(
        self, step: int, figures: Mapping[str, Any], messages: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Writes the step's line of metrics. `messages` are from `scores.told`, by site."""
        self._include(list(messages))
        earlier = next((line for line in self._folder.metrics() if line["step"] == step), {})
        totals, rows = dict(zip(self._names, earlier.get("clients", ()), strict=False)), {}
        for name, message in messages.items():
            own, rows[name] = scores.heard(self._job.task, name, message)
            totals[name] = own or totals.get(name, {})
        if any(rows.values()):
            self._outcomes |= {name: own for name, own in rows.items() if own}
            self._folder.write_outcomes(self._labelled(), self._job.task.classes, self._names)
        # An overall score of the sites heard earlier must not stand for one that now withholds.
        kept = {name: value for name, value in earlier.items() if name not in metrics.METRICS}
        line = {"step": step, "loss": None, **kept}
        line |= {name: value for name, value in figures.items() if value is not None}
        line |= scores.summary([totals.get(name, {}) for name in self._names])
        line["seconds"] = earlier.get("seconds", self._seconds())
        self._folder.record(line)
        return line

    def finish(self, line: dict[str, Any], result: TrainingResult, unconfirmed: list[str]) -> None:
        job = replace(self._job, sites=replace(self._job.sites, names=self._names))
        result = result._replace(summary=result.summary | {"unconfirmed": unconfirmed})
        train.write_results(job, self._folder, line, self._labelled(), result)
        # A site that lacks the final model is served from them.
        if not unconfirmed:
            train.discard_checkpoints(job.config, self._folder)

    def _labelled(self) -> Outcomes:
        return scores.labelled([self._outcomes.get(name, {}) for name in self._names])

    def _include(self, names: Sequence[str]) -> None:
        """A site may be added while the study runs."""
        if added := [name for name in names if name not in self._names]:
            self._names += added
            self._folder.write("partition.json", description(self._job.sites, self._names))


@contextlib.contextmanager
def claimed(enrolment: Enrolment, config: Config, folder: RunFolder) -> Iterator[Job]:
    """Locks the coordinator's run folder, and gives its job, which has no images."""
    member, study = enrolment.member, enrolment.study
    held = folder.read("partition.json") if (folder.path / "partition.json").exists() else None
    # The folder's order stands, since its lines of metrics follow it.
    names = [client["name"] for client in held["clients"]] if held else []
    names += [name for name in member.sites if name not in names]
    no_images = Sites(study.task, names, [], [], np.empty(0, np.int64), study.reader, "")
    job, partition = enrolment.job(config, lambda: no_images), description(study, names)
    with enrolment.claimed(folder, config, held or partition, member.network_id):
        folder.write("partition.json", partition)
        yield job


def description(of: Study | Sites, names: Sequence[str]) -> dict[str, Any]:
    """In the form of a run's partition, but with no site's files or counts."""
    clients = [{"name": name, "train": [], "test": []} for name in names]
    return {"shape": list(of.reader.shape), "labels": of.task.group_names, "clients": clients}
