"""One run, from its settings to its finished folder."""

import contextlib
import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fastkl.data.imageset import as_floats
from fastkl.data.volumes.reader import VolumeReader
from fastkl.training import metrics, scoring, sites, slices
from fastkl.training.card import NO_SITE, ModelCard
from fastkl.training.clipping import HOPELESS_LOSS
from fastkl.training.config import Config
from fastkl.training.federated_training import FederatedTraining
from fastkl.training.folder import ALIGNMENTS, MODEL, RunFolder
from fastkl.training.gossip_training import GossipTraining
from fastkl.training.job import Job, Training, TrainingResult, rank
from fastkl.training.selection import Selection
from fastkl.training.task import Outcomes

logger = logging.getLogger(__name__)

ProgressCallback = Callable[[int, int, dict[str, Any] | None], None]
"""Is given the steps done, the steps in all, and the metrics if they were just evaluated."""
_SAMPLES = 6
_TRAINED_PER_SCORED = 2
"""Scoring an image takes about a third as long as training on one."""
_WINDOWS_PER_VOLUME = 8
"""One that is a little larger than its patch already takes two along each axis."""
_UNCOVERED_WINDOW = (
    " The intensity range was found from the images, which this does not cover: set window."
)
_UNCOVERED_GEOMETRY = (
    " It does not cover what was found from the volumes: set spacing, patch, modalities, classes."
)
_UNCOVERED_START = " It does not cover the run or the data that the starting weights come from."


def train(config: Config, folder: RunFolder, watch: ProgressCallback = lambda *_: None) -> None:
    """Starts the run, or resumes it. Under torchrun, rank 0 keeps the folder."""
    if rank() == 0:
        folder.require_free_for(config)
    if folder.finished:
        require_same_data(config, folder)
        return
    job = Job.of(config, folder.earlier)
    if not folder.exists:
        job.sites.require_readable()
    claim: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if rank() == 0:
        claim = folder.claimed(config, job.sites.description(), job.sites.fingerprint)
    with claim:
        training = (
            FederatedTraining(job, folder.checkpoints)
            if config.federated
            else GossipTraining(job, folder.checkpoints, folder.earlier.split)
        )
        current = training.current if config.select else None
        complete(_with_affordable_evaluations(job), training, folder, watch, rank() == 0, current)
        if rank() == 0:
            discard_checkpoints(config, folder)


def _with_affordable_evaluations(job: Job) -> Job:
    """Unless their number was given, a short run has fewer, each on all the test images."""
    config = job.config
    if config.federated or "evaluations" in config.model_fields_set:
        return job
    trained, scored = config.epochs * sum(map(len, job.parts)), sum(map(len, job.sites.test))
    scored *= _WINDOWS_PER_VOLUME if job.sites.has_volumes else 1
    count = min(config.evaluations, max(1, trained // (_TRAINED_PER_SCORED * scored)))
    return replace(job, config=config.model_copy(update={"evaluations": count}))


def complete(
    job: Job,
    training: Training,
    folder: RunFolder,
    watch: ProgressCallback,
    writes: bool = True,
    current: Callable[[], TrainingResult] | None = None,
) -> None:
    """Takes the steps that are left, and if this process `writes`, leaves the folder finished.

    `current` gives the checkpoints to choose among. A study's sites have none: they all keep the
    last, since to agree on another they would have to send their validation scores.
    """
    logger.info("%s starts at step %d of %d", folder.path, training.done, training.steps)
    seconds = folder.clock(training.done)
    selection = Selection.of(job, folder) if writes else None

    def evaluate() -> tuple[dict[str, Any], list[Outcomes]]:
        figures, outcomes = training.evaluate()
        line = {"step": training.done, **figures, **scoring.summary(outcomes)}
        # Every process takes part in an average.
        if current and (candidate := current()) and selection:
            line |= selection.consider(training.done, candidate)
        line["seconds"] = seconds()
        if writes:
            folder.record(line)
        watch(training.done, training.steps, line)
        return line, outcomes

    watch(training.done, training.steps, None)
    for _ in training.run():
        if is_evaluated(job.config, training.done, training.steps):
            evaluate()
            training.save()
        else:
            watch(training.done, training.steps, None)
    (line, outcomes), result = evaluate(), training.finish()
    if selection and not _has_diverged(line, metrics.joined(outcomes), result):
        result, task, outcomes = selection.chosen(result)
        job, line = replace(job, task=task), line | scoring.summary(outcomes)
    if writes:
        labelled = scoring.labelled(outcomes, job.sites.test_patients)
        write_results(job, folder, line, labelled, result)


def _has_diverged(line: dict[str, Any], outcomes: Outcomes, result: TrainingResult) -> bool:
    finite = "finite" not in outcomes or bool(outcomes["finite"].all())
    return result.summary["diverged"] or not finite or (line.get("loss") or 0) > HOPELESS_LOSS


def is_evaluated(config: Config, done: int, steps: int) -> bool:
    """Whether the run is scored after that step, on its way to the last."""
    return done % math.ceil(steps / config.evaluations) == 0 and done < steps


def discard_checkpoints(config: Config, folder: RunFolder) -> None:
    # A private run's checkpoints hold its ledgers.
    if config.privacy == "none" and folder.checkpoints.exists():
        shutil.rmtree(folder.checkpoints)


def require_same_data(config: Config, folder: RunFolder) -> None:
    prepared = sites.prepare(config, folder.earlier)
    folder.require_data(config.root, prepared.description(), prepared.fingerprint)


def write_results(
    job: Job,
    folder: RunFolder,
    line: dict[str, Any],
    outcomes: Outcomes,
    result: TrainingResult,
) -> None:
    """A member of a study may have no outcomes, and a coordinator has no test images."""
    summary, scored = line | result.summary, bool(metrics.count(outcomes))
    summary["diverged"] = _has_diverged(line, outcomes, result)
    outcomes.pop("finite", None)
    if scored and not job.task.has_masks:
        summary["auc"] = metrics.mean_auc(outcomes)
    if "guarantee" in summary and job.sites.reader.window_inferred:
        summary["guarantee"] += _UNCOVERED_WINDOW
    if "guarantee" in summary and job.config.weights:
        summary["guarantee"] += _UNCOVERED_START
    stated = (
        job.config.spacing and job.config.patch and job.config.modalities and job.config.classes
    )
    if "guarantee" in summary and job.sites.has_volumes and not stated:
        summary["guarantee"] += _UNCOVERED_GEOMETRY
    aligned_sites = list(job.sites.names) if job.parts else [NO_SITE]
    card = ModelCard(
        job.model_name,
        job.task,
        job.sites.reader,
        aligned_sites if result.alignments else [],
        job.config.method,
        job.config.align if job.config.method == "FedAlign" else None,
        summary.get("guarantee"),
        summary["diverged"],
    )
    folder.write_tensors(MODEL, result.model.state_dict(), **card.notes())
    if result.alignments:
        maps = nn.ModuleDict({str(client): each for client, each in result.alignments.items()})
        folder.write_tensors(ALIGNMENTS, maps.state_dict())
    if scored:
        folder.write_outcomes(outcomes, job.task.classes, job.sites.names)
    if job.task.has_masks and any(map(len, job.sites.test)):
        _write_samples(job, folder, result)
    folder.write("result.json", summary)
    logger.info("%s is finished after %.0f s", folder.path, line["seconds"])


@torch.no_grad()
def _write_samples(job: Job, folder: RunFolder, result: TrainingResult) -> None:
    """The first test image of each of a few clients."""
    shown = []
    for client in [k for k, test in enumerate(job.sites.test) if len(test)][:_SAMPLES]:
        test = job.sites.test[client]
        pixels, masks = test.images.read(test.indices[:1])
        inputs = result.alignments.get(client, nn.Identity())(job.task.normalisation(pixels))
        predicted = job.task.predict(result.model.eval()(inputs.to(job.device)))
        sample = (as_floats(pixels).clamp(0, 1) * 255).round().byte(), masks, predicted.cpu()
        if isinstance(reader := job.sites.reader, VolumeReader):
            shown += slices.through_foreground(reader.spacing, *(each[0] for each in sample))
        else:
            shown.append(sample)
    columns = map(torch.cat, zip(*shown, strict=True))
    tensors = dict(zip(("images", "masks", "predicted"), columns, strict=True))
    folder.write_tensors("samples.safetensors", tensors)
