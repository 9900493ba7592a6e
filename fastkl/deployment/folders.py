"""Makes the members' folders."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from fastkl import network
from fastkl.data import ImageSet
from fastkl.deployment import study as studies
from fastkl.deployment.enrolment import WEIGHTS
from fastkl.deployment.study import Study
from fastkl.network.settings import COORDINATOR, LARGEST_MESSAGE, STUDY
from fastkl.nn.batchnorm import require_no_live_batchnorm
from fastkl.storage import files
from fastkl.storage.settings import read_toml
from fastkl.training import methods
from fastkl.training.federated_training import FederatedTraining, require_sendable
from fastkl.training.job import Job
from fastkl.training.sites import ClientDataset, Sites

_BLANK_IMAGES = 100


def create(
    file: Path, sites: Sequence[str], address: str, out: Path, requests: Path | None
) -> Study:
    """Builds the study's model first, so that what can't work is refused before any key exists."""
    study = studies.read(file)
    if study.card is not None:
        raise ValueError(f"{file} only evaluates a model: give it to serve and join as --study")
    # Sorted, as a simulation numbers the folders of these sites.
    names = sorted(sites)
    if len(names) < 2:
        raise ValueError(f"a study needs two sites or more, and has only {names}")
    config = study.config_with(device="cpu")
    job = Job.on(config, lambda: _with_blank_images(study, names), study.source or True)
    require_no_live_batchnorm(job.model, job.model_name)
    _rehearse(job)
    network.create_network(
        out,
        names,
        address,
        study=file,
        quorum=study.quorum,
        timeout=study.silence,
        requests=requests,
    )
    if config.starts_trained:
        state = {name: value.contiguous() for name, value in job.model.state_dict().items()}
        files.write(out / COORDINATOR / WEIGHTS, safetensors.torch.save(state))
        for name in names:
            _hand_out_weights(out, name)
    return study


def _with_blank_images(study: Study, names: Sequence[str]) -> Sites:
    task, reader, own = study.task, study.reader, np.arange(_BLANK_IMAGES)
    pixels = torch.zeros(1, *reader.shape, dtype=reader.dtype)
    targets = pixels[:, :1].byte() if task.has_masks else torch.zeros(1, dtype=torch.int64)
    if task.has_findings:
        targets = torch.zeros(1, task.outputs, dtype=torch.int8)
    pixels, targets = (each.expand(len(own), *each.shape[1:]) for each in (pixels, targets))
    labels = list(map(str, own))
    images = ImageSet(pixels, targets, labels, task.classes, patients=labels, reader=reader)
    datasets = [ClientDataset(images, own, task)] * len(names)
    return Sites(task, names, datasets, datasets, 0 * own, reader, "")


def _rehearse(job: Job) -> None:
    """Meets the refusals of the graph, or of the method and the privacy. It trains nothing."""
    if not job.config.federated:
        methods.GRAPHS[job.config.graph](len(job.parts))
        return
    require_sendable(job, LARGEST_MESSAGE)
    with warnings.catch_warnings(action="ignore"):
        FederatedTraining(job, None, distributed=False)


def add(out: Path, site: str, requests: Path | None) -> Path:
    folder = network.add_site(out, site, requests=requests)
    _hand_out_weights(out, site)
    return folder


def renew(out: Path, name: str, requests: Path | None) -> Path:
    """The folder is made whole, since the old one was probably handed over and deleted."""
    folder = network.renew_certificate(out, name, requests=requests)
    if name != COORDINATOR:
        _hand_out_weights(out, name)
    return folder


def require_same_study(file: Path, out: Path) -> None:
    if read_toml(file) != read_toml(out / COORDINATOR / STUDY):
        raise ValueError(
            f"{file} is not the study in {out}: give another to serve and join as --study"
        )


def _hand_out_weights(out: Path, site: str) -> None:
    if (weights := out / COORDINATOR / WEIGHTS).exists():
        files.write(out / site / WEIGHTS, weights.read_bytes())
