"""One run, from its settings to its finished folder."""

import contextlib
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
from fastkl.recipes.job import Job, Outcome, Training, rank
from fastkl.recipes.sites import CENTRE, SPREAD

Watcher = Callable[[int, int, dict[str, Any] | None], None]
"""Is told of the steps done, the steps in all, and the metrics if they were just taken."""
_SAMPLES = 6


def train(config: Config, folder: RunFolder, watch: Watcher = lambda *_: None) -> None:
    """Starts the run, or resumes it. Under torchrun, rank 0 keeps the folder."""
    if rank() == 0:
        folder.require_free_for(config)
    if folder.finished:
        return
    job = Job.of(config)
    keeping = (
        contextlib.nullcontext() if rank() else folder.claimed(config, job.sites.description())
    )
    with keeping:
        training: Training = (FederatedTraining if config.federated else GossipTraining)(
            job, folder.checkpoints
        )
        earlier = [line for line in folder.metrics() if line["step"] <= training.done]
        start = time.monotonic() - (earlier[-1]["seconds"] if earlier else 0)

        def measure() -> dict[str, Any]:
            line = {
                "step": training.done,
                **training.measure(),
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
                measure()
                training.save()
            else:
                watch(training.done, training.steps, None)
        line, outcome = measure(), training.finish()
        if rank() == 0:
            _finish(job, folder, line, outcome)


def _finish(job: Job, folder: RunFolder, line: dict[str, Any], outcome: Outcome) -> None:
    inputs = f"(pixel - {CENTRE}) / {SPREAD}, with pixels in [0, 1], as {list(job.sites.shape)}"
    folder.write_tensors(
        "model.safetensors", outcome.model.state_dict(), model=job.model_name, inputs=inputs
    )
    if outcome.alignments:
        maps = nn.ModuleDict({str(client): each for client, each in outcome.alignments.items()})
        folder.write_tensors("alignments.safetensors", maps.state_dict())
    if not job.sites.classes:
        _write_samples(job, folder, outcome)
    folder.write("result.json", line | outcome.facts)
    # A private run's hold its ledgers.
    if job.config.privacy == "none":
        shutil.rmtree(folder.checkpoints)


@torch.no_grad()
def _write_samples(job: Job, folder: RunFolder, outcome: Outcome) -> None:
    """The first test image of each of a few clients."""
    shown = []
    for client in [k for k, share in enumerate(job.sites.test) if len(share)][:_SAMPLES]:
        image, mask = job.sites.test[client][0]
        inputs = outcome.alignments.get(client, nn.Identity())(image[None])
        predicted = outcome.model.eval()(inputs.to(job.device))[0] > 0
        pixels = ((image * SPREAD + CENTRE).clamp(0, 1) * 255).round().byte()
        shown.append((pixels, mask.bool(), predicted))
    columns = map(torch.stack, zip(*shown, strict=True))
    tensors = dict(zip(("images", "masks", "predicted"), columns, strict=True))
    folder.write_tensors("samples.safetensors", tensors)
