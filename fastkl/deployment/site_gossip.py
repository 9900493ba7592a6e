"""A site's training in a study without a server."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fastkl import network
from fastkl.deployment import scores
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.study import Study
from fastkl.network.gossip.meetings import Participation
from fastkl.network.gossip.tally import presumably_counted
from fastkl.training import methods, scoring, train
from fastkl.training.folder import RunFolder, read_tensors
from fastkl.training.gossip_training import GossipTraining
from fastkl.training.job import Job, TrainingResult
from fastkl.training.task import Outcomes

_HANDED_OVER = "checkpoints/final.safetensors"


class _LeftOut(Exception):
    """The others made the final model without this site, which has to fetch it."""


def complete(
    job: Job, folder: RunFolder, enrolment: Enrolment, watch: train.ProgressCallback
) -> None:
    """The site counts as finished only once its folder is."""
    graph, (own,) = methods.GRAPHS[job.config.graph], job.parts
    handed_over = folder.path / _HANDED_OVER
    while not handed_over.exists():
        try:
            with network.join(enrolment.member, samples=len(own), graph=graph) as peer:
                training = _SiteGossip(job, folder.checkpoints, enrolment.study, peer)
                return train.complete(job, training, folder, watch)
        except _LeftOut:
            continue
        except network.RunFinished as finished:
            if finished.model is None:
                raise
            # At once, since the coordinator takes this site for served and may be gone.
            record = json.dumps([finished.participation, finished.all_counts])
            notes = {"steps": str(finished.steps), "record": record}
            folder.write_tensors(_HANDED_OVER, finished.model, **notes)
    weights, notes = read_tensors(handed_over)
    job.model.load_state_dict(weights)
    train.complete(job, _Finished(job, enrolment.member.name, notes), folder, watch)


class _SiteGossip(GossipTraining):
    """It scores the sites' average at home, and passes on only what the study states."""

    def __init__(self, job: Job, folder: Path, study: Study, peer: network.JoinedPeer) -> None:
        self._job, self._study, self._peers, self._distributed = job, study, [peer], True
        opening, released = peer.opening_counts, study.reader_version == 1
        self._draws_alone = self._may_grow = not released
        self._parts, self._own = job.parts * (peer.site + 1), [peer.site]
        if released:
            # Such a study has one stream of draws, on which the others' sizes bear.
            parts = {name: np.arange(size) for name, size in opening.items()}
            parts[peer.name] = job.parts[0]
            self._parts, self._own = list(parts.values()), [list(parts).index(peer.name)]
        self._prepare(list(opening.values()), self._parts, self._own)
        self._resume(folder, peer.site)
        self._start_loop(job.lr)
        self._plan()

    def _step(self) -> None:
        super()._step()
        self._plan()

    def _plan(self) -> None:
        """A site that comes late may lengthen the study, at the same step everywhere."""
        peer, epochs = self._peers[0], self._job.config.epochs
        sizes = list(peer.all_counts.values())
        for count in range(len(peer.opening_counts) + 1, len(sizes) + 1) if self._may_grow else ():
            if (steps := math.ceil(epochs * self._epoch_of(sizes[:count]))) > self.steps:
                self.steps = steps
                self.loop.batches = self._batches(self._parts, self._own)

    def evaluate(self) -> tuple[dict[str, Any], list[Outcomes]]:
        peer, last, own = self._peers[0], self.done >= self.steps, self._job.sites
        model = self._latest = self._averaged()
        figures = {"loss": self._recent_loss(), "consensus_error": self._distance_from(model)}
        outcomes = scoring.outcomes(model, own.test[0])
        epoch = _epochs(self._job, peer.participation, peer.all_counts)
        message = scores.told(self._study, outcomes, own.test_patients, last, figures)
        report = {"epoch": epoch, "planned": self.steps, "lost": self._all_lost, "scores": message}
        peer.report(report, model=model if last else None)
        if last and not peer.present:
            raise _LeftOut
        return {"epoch": epoch, **figures}, [outcomes]

    def finish(self) -> TrainingResult:
        peer = self._peers[0]
        return _result(self._latest, self.steps, peer.name, peer.participation)


class _Finished:
    """A training that ended while this site was away. The job's model is the final one."""

    def __init__(self, job: Job, name: str, notes: Mapping[str, str]) -> None:
        self._job, self._name = job, name
        self.steps = self.done = int(notes["steps"])
        self._participation, self._counts = json.loads(notes.get("record", "[{}, {}]"))

    def run(self) -> Iterator[None]:
        return iter(())

    def evaluate(self) -> tuple[dict[str, Any], list[Outcomes]]:
        outcomes = scoring.outcomes(self._job.model, self._job.sites.test[0])
        figures: dict[str, Any] = {"loss": None}
        if self._counts:
            figures["epoch"] = _epochs(self._job, self._participation, self._counts)
        return figures, [outcomes]

    def save(self) -> None:
        """There is no step to save."""

    def finish(self) -> TrainingResult:
        return _result(self._job.model, self.steps, self._name, self._participation)


def _epochs(job: Job, participation: Participation, counts: Mapping[str, Any]) -> float:
    """The samples whose gradients have counted, over those of the sites that have taken part."""
    batches = sum(presumably_counted(participation[name]) for name in counts)
    return batches * job.config.batch / sum(counts.values())


def _result(model: nn.Module, steps: int, name: str, everyone: Participation) -> TrainingResult:
    diverged = not all(param.isfinite().all() for param in model.parameters())
    summary: dict[str, Any] = {"diverged": diverged, "planned": steps}
    if name in everyone:
        summary["participation"] = {name: everyone[name]}
    return TrainingResult(model, summary, {})
