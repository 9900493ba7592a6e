"""A site's part in a study, from its own images to its own run folder."""

import functools
from pathlib import Path
from typing import Any

from fastkl.deployment import own_images, site_gossip
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.site_rounds import SiteRounds
from fastkl.training import sites, train
from fastkl.training.config import Config
from fastkl.training.folder import RunFolder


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
    job = enrolment.job(config, lambda: _own_images(enrolment, config, folder))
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


def _own_images(enrolment: Enrolment, config: Config, folder: RunFolder) -> sites.Sites:
    study = enrolment.study
    own = own_images.read(study, config, enrolment.member.name, folder.earlier)
    return own_images.unseen_by(study.source, own) if study.source else own
