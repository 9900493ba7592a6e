"""Trains a site's own two models after its study: one alone, and the joint one fine-tuned."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from fastkl.storage import files
from fastkl.training import baselines, networks, sites, train
from fastkl.training.config import Config, parse
from fastkl.training.federated_training import FederatedTraining
from fastkl.training.folder import RunFolder, read_tensors
from fastkl.training.gossip_training import GossipTraining
from fastkl.training.job import Job, TrainingResult
from fastkl.training.predictor import Predictor, load_model
from fastkl.training.site_comparison import NOT_PRIVATE


def unfinished(
    run: RunFolder, root: Path | None, weights: Path | None, model: str | None, device: str
) -> Iterator[tuple[str, Config, Callable[[train.ProgressCallback], None]]]:
    """Each one's name, its settings, and what starts or resumes it. Nothing is downloaded."""
    if not run.site:
        raise ValueError(
            f"{run.path} is not a site's run from fastkl join. A run of fastkl train is compared "
            "by repeating its command with --baselines"
        )
    joint = load_model(run.path, model=model)
    if run.outcomes() is None:
        raise ValueError(f"{run.site} has no test images, on which to compare any models")
    # As in `load_model`, a run's files never decide what is imported.
    local = {"model": model or joint.card.model, "device": device}
    local["root"] = str(root or run.read("run.json")["root"])
    config = parse(run.config().model_dump() | local, "these options")
    prepared = _images_of(run, config, joint.reader.version)
    place = run.path / baselines.FOLDER
    if config.privacy != "none":
        files.write(place / "NOT-PRIVATE.txt", f"{NOT_PRIVATE}\n".encode())
    start = weights or (run.start if run.start and run.start.exists() else None)
    for name, own in baselines.at_site(run, config, prepared).items():
        folder, is_tuned = RunFolder(place / name, run.earlier), name == baselines.FINE_TUNED
        if folder.finished:
            continue
        if not is_tuned and not start and (config.weights or networks.is_pretrained(config.model)):
            warnings.warn(
                f"{run.site} does not train alone, since the weights that the study started from "
                "are not here. Give them as --weights: the study's lead has their file",
                stacklevel=2,
            )
            continue
        job = Job.on(own, lambda: prepared, False)
        if is_tuned:
            job.model.load_state_dict(joint.network.state_dict())
        elif start:
            job.model.load_state_dict(_weights_in(start, job))
        yield name, own, partial(_train, job, folder, run, joint if is_tuned else None)


def _images_of(run: RunFolder, config: Config, reader_version: int) -> sites.Sites:
    """Split as in the study, which may have left some test images out."""
    found = sites.prepare(config, run.earlier._replace(pixels=reader_version == 1), run.site)
    (client,), (test,) = run.read("partition.json")["clients"], found.test
    scored = np.flatnonzero(np.isin(test.images.names, client["test"]))
    found = replace(found, test=[sites.ClientDataset(test.images, scored, found.task)])
    try:
        run.require_data(config.root, found.description(), found.fingerprint)
    except ValueError:
        raise ValueError(
            f"the images in {config.root} are not those of {run.path}: give those as --root"
        ) from None
    return found


def _weights_in(path: Path, job: Job) -> dict[str, Tensor]:
    """A member's folder has the whole network's. Any others are read as `weights` is."""
    if path.suffix == ".safetensors" and path.is_file():
        saved, notes = read_tensors(path)
        shapes = ({k: v.shape for k, v in each.items()} for each in (saved, job.model.state_dict()))
        if not notes and next(shapes) == next(shapes):
            return saved
    shape, seed = job.sites.shape, job.config.seed
    return networks.build(job.model_name, shape, job.task, seed, weights=str(path)).state_dict()


def _train(
    job: Job,
    folder: RunFolder,
    run: RunFolder,
    joint: Predictor | None,
    watch: train.ProgressCallback,
) -> None:
    config, prepared = job.config, job.sites
    with folder.claimed(config, prepared.description(), prepared.fingerprint, run.member):
        training: FederatedTraining | GossipTraining
        if joint and (alignment := joint.sites and joint.at_site(run.site).alignment):
            aligned = nn.Sequential(alignment.to(job.device), job.model)
            training = _BehindAlignment(replace(job, model=aligned), folder.checkpoints)
            # For the model's card, which says how another site's map would be fitted.
            fitted = {"method": joint.card.method, "align": joint.card.align}
            job = replace(job, config=config.model_copy(update=fitted))
        else:
            kind = FederatedTraining if config.federated else GossipTraining
            training = kind(job, folder.checkpoints)
        current = training.current if config.select else None
        train.complete(job, training, folder, watch, current=current)
        train.discard_checkpoints(config, folder)


class _BehindAlignment(FederatedTraining):
    """Trains the site's fixed map and the network as one model, and gives them back apart."""

    def current(self) -> TrainingResult:
        return _apart(super().current())

    def finish(self) -> TrainingResult:
        return _apart(super().finish())


def _apart(result: TrainingResult) -> TrainingResult:
    _, network = result.model.children()
    summary = {k: v for k, v in result.summary.items() if not k.startswith("disparity")}
    return TrainingResult(network, summary, result.alignments)
