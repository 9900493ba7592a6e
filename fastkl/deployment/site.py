"""A site's part in a study, from its own images to its own run folder."""

import functools
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastkl.deployment import site_gossip
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.site_rounds import SiteRounds
from fastkl.training import sites, train
from fastkl.training.config import Config
from fastkl.training.folder import RunFolder
from fastkl.training.sites import Sites


def join(
    enrolment: Enrolment,
    root: Path,
    folder: RunFolder,
    watch: train.ProgressCallback,
    **local: Any,
) -> None:
    """Starts the site's part, or returns to it. It connects only once its images are read."""
    config = enrolment.study.config_with(root=str(root), **local)
    folder.require_free_for(config, enrolment.identity)
    if folder.finished:
        folder.require_data(config.root, None, sites.fingerprint_of(config, folder.earlier))
        return enrolment.history.finish(enrolment.fingerprint, folder.read("result.json"))
    enrolment.require_room(folder)
    job = enrolment.job(config, lambda: _unseen(enrolment, _own_images(enrolment, config, folder)))
    if not folder.exists:
        job.sites.require_readable()
    enrolment.require_room(folder, images := job.sites.fingerprint)
    begin = functools.cache(lambda: enrolment.begin(folder, images))

    def admitted(*progress: Any) -> None:
        """A training's first report comes before its first step."""
        begin()
        watch(*progress)

    with enrolment.claimed(folder, config, job.sites.description(), images):
        if config.federated:
            with SiteRounds(job, folder.checkpoints, enrolment) as rounds:
                train.complete(job, rounds, folder, admitted)
                rounds.confirm()
        else:
            site_gossip.complete(job, folder, enrolment, admitted)
        enrolment.history.finish(enrolment.fingerprint, folder.read("result.json"))
        train.discard_checkpoints(config, folder)


def _unseen(enrolment: Enrolment, own: Sites) -> Sites:
    """New images move the split, so a test image may have trained the model that starts a study."""
    source = None if enrolment.handed_out else enrolment.study.source
    if source is None or not (run := RunFolder(enrolment.study.model_file.parent)).exists:
        return own
    trained = {name for each in run.read("partition.json")["clients"] for name in each["train"]}
    (test,), images = own.test, own.test[0].images
    patients = images.patients or images.names
    seen = {patients[k] or name for k, name in enumerate(images.names) if name in trained}
    kept = [k for k in test.indices.tolist() if (patients[k] or images.names[k]) not in seen]
    if left_out := len(test) - len(kept):
        warnings.warn(
            f"{left_out} test images are left out: {run.path} trained on them", stacklevel=2
        )
    return replace(own, test=[sites.ClientDataset(images, np.array(kept, np.int64), own.task)])


def _own_images(enrolment: Enrolment, config: Config, folder: RunFolder) -> Sites:
    """Read as in any run. Whatever had to be inferred from them must be what the study states."""
    study, name = enrolment.study, enrolment.member.name
    try:
        own = sites.prepare(config, folder.earlier._replace(pixels=study.reader_version == 1), name)
        if own.task.has_findings != study.task.has_findings:
            raise ValueError("their labels are lists of findings, and the study has no labels")
        if own.reader.window_inferred:
            raise ValueError(
                "some are CT or have over 8 bits, and the study has no window to scale them by"
            )
        if replace(own.reader, deep=False) != study.reader:
            raise ValueError(
                f"the masks hold the values {list(own.reader.mask_values)}"
                + ("" if own.reader.ignore is None else f" and {own.reader.ignore}")
                + ", but without mask_values in the study they must show one class on black"
            )
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(f"the images in {config.root} do not fit the study: {error}") from error
    if not len(own.test[0]):
        warnings.warn(f"{config.root} has too few images to hold any out for testing", stacklevel=2)
    return own
