"""A site's part in a study, from its own images to its own run folder."""

from pathlib import Path
from typing import Any

from fastkl.deployment import own_images, site_gossip
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.site_rounds import SiteRounds
from fastkl.training import sites, train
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
        return
    enrolment.require_own_ledger(folder)
    study, name = enrolment.study, enrolment.member.name
    job = enrolment.job(config, lambda: own_images.read(study, config, name, folder.earlier))
    if not folder.exists:
        job.sites.require_readable()
    with folder.claimed(config, job.sites.description(), job.sites.fingerprint, enrolment.identity):
        if config.federated:
            with SiteRounds(job, folder.checkpoints, enrolment) as rounds:
                enrolment.keep_ledger_in(folder)
                train.complete(job, rounds, folder, watch)
                rounds.confirm()
        else:
            site_gossip.complete(job, folder, enrolment, watch)
        train.discard_checkpoints(config, folder)
