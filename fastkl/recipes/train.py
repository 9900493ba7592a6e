"""One run, from its settings to its finished folder."""

import contextlib
import logging
import math
import shutil
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fastkl.recipes.config import Config
from fastkl.recipes.federated_training import FederatedTraining
from fastkl.recipes.folder import RunFolder
from fastkl.recipes.gossip_training import GossipTraining
from fastkl.recipes.job import Job, Training, TrainingResult, rank

logger = logging.getLogger(__name__)

ProgressCallback = Callable[[int, int, dict[str, Any] | None], None]
"""Is given the steps done, the steps in all, and the metrics if they were just evaluated."""
_SAMPLES = 6


def train(config: Config, folder: RunFolder, watch: ProgressCallback = lambda *_: None) -> None:
    """Starts the run, or resumes it. Under torchrun, rank 0 keeps the folder."""
    if rank() == 0:
        folder.require_free_for(config)
    if folder.finished:
        return
    job = Job.of(config)
    claim = contextlib.nullcontext() if rank() else folder.claimed(config, job.sites.description())
    with claim:
        training: Training = (FederatedTraining if config.federated else GossipTraining)(
            job, folder.checkpoints
        )
        logger.info("%s starts at step %d of %d", folder.path, training.done, training.steps)
        earlier = [line for line in folder.metrics() if line["step"] <= training.done]
        start = time.monotonic() - (earlier[-1]["seconds"] if earlier else 0)

        def evaluate() -> dict[str, Any]:
            line = {
                "step": training.done,
                **training.evaluate(),
                "seconds": time.monotonic() - start,
            }
            if rank() == 0:
                folder.record(line)
            watch(training.done, training.steps, line)
            return line

        period = math.ceil(training.steps / config.evaluations)
        watch(training.done, training.steps, None)
        for _ in training.run():
            if training.done % period == 0 and training.done < training.steps:
                evaluate()
                training.save()
            else:
                watch(training.done, training.steps, None)
        line, result = evaluate(), training.finish()
        if rank() == 0:
            _finish(job, folder, line, result)


def _finish(job: Job, folder: RunFolder, line: dict[str, Any], result: TrainingResult) -> None:
    inputs = f"{job.task.preprocessing}, as {list(job.sites.shape)}"
    folder.write_tensors(
        "model.safetensors", result.model.state_dict(), model=job.model_name, inputs=inputs
    )
    if result.alignments:
        maps = nn.ModuleDict({str(client): each for client, each in result.alignments.items()})
        folder.write_tensors("alignments.safetensors", maps.state_dict())
    if job.task.has_masks:
        _write_samples(job, folder, result)
    folder.write("result.json", line | result.summary)
    # A private run's checkpoints hold its ledgers.
    if job.config.privacy == "none":
        shutil.rmtree(folder.checkpoints)
    logger.info("%s is finished after %.0f s", folder.path, line["seconds"])


@torch.no_grad()
def _write_samples(job: Job, folder: RunFolder, result: TrainingResult) -> None:
    """The first test image of each of a few clients."""
    shown = []
    for client in [k for k, test in enumerate(job.sites.test) if len(test)][:_SAMPLES]:
        image, mask = job.sites.test[client][0]
        inputs = result.alignments.get(client, nn.Identity())(image[None])
        predicted = job.task.predict(result.model.eval()(inputs.to(job.device)))[0]
        shown.append((job.task.preprocessing.to_pixels(image), mask.bool(), predicted))
    columns = map(torch.stack, zip(*shown, strict=True))
    tensors = dict(zip(("images", "masks", "predicted"), columns, strict=True))
    folder.write_tensors("samples.safetensors", tensors)
