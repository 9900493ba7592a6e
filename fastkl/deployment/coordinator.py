"""The coordinator's part in a study. It has no images."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from fastkl import federated, network
from fastkl.deployment import record, relay
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.record import Record
from fastkl.deployment.rounds import NetworkRounds
from fastkl.training import methods, train
from fastkl.training.folder import RunFolder
from fastkl.training.job import Job, TrainingResult

StatusCallback = Callable[[Callable[[], network.Status]], None]
"""Is given a function that tells, from any thread, who is connected."""


def serve(
    enrolment: Enrolment, folder: RunFolder, watch: train.ProgressCallback, show: StatusCallback
) -> None:
    """Starts the study, resumes it, or hands its final model to the sites that lack it."""
    config = enrolment.study.config_with(root=str(enrolment.member.folder), device="cpu")
    folder.require_free_for(config, enrolment.identity)
    if folder.finished and not awaited(enrolment, folder):
        return
    enrolment.require_room(folder)
    with record.claimed(enrolment, config, folder) as job:
        if config.federated:
            with (
                _ServedStudy(job, folder.checkpoints, enrolment) as server,
                warnings.catch_warnings(),
            ):
                # It names the sites that finished before a restart too. The receipts know better.
                warnings.filterwarnings("ignore", "the run is over, but")
                enrolment.begin(folder)
                show(server.status)
                server.complete(Record(job, folder), awaited(enrolment, folder), watch)
        else:
            relay.serve(job, folder, enrolment, watch, show)


def awaited(enrolment: Enrolment, folder: RunFolder) -> list[str]:
    """The sites that may still need the coordinator."""
    member = enrolment.member
    names = [name for index, name in enumerate(member.sites) if index not in member.revoked]
    if not folder.finished:
        return names
    result = folder.read("result.json")
    return [name for name in names if name in result["unconfirmed"] and not result["diverged"]]


class _ServedStudy(NetworkRounds):
    """It calls `evaluate` after the same rounds as `SiteRounds` does."""

    def __init__(self, job: Job, folder: Path, enrolment: Enrolment) -> None:
        super().__init__(job, folder, enrolment)
        channel = self._federation.network
        assert channel is not None
        self._job, self._channel, self.status = job, channel, channel.status

    def complete(self, record: Record, awaited: list[str], watch: train.ProgressCallback) -> None:
        shared = self._study.share_scores != "none"
        for _ in self.run():
            line, last = None, self.done == self.steps
            if last or train.is_evaluated(self._job.config, self.done, self.steps):
                line = record.add(self.done, self._figures(), self._ask() if shared else {})
            watch(self.done, self.steps, None if last else line)
        receipts = self._ask()
        line = record.add(self.done, self._figures(), receipts)
        watch(self.done, self.steps, line)
        result = TrainingResult(self._federation.model, self._summary(), self._common_target())
        settled = {*receipts, *(self._channel.names[index] for index in self._channel.revoked)}
        record.finish(line, result, [name for name in awaited if name not in settled])

    def _ask(self) -> dict[str, Any]:
        replies = self._federation.evaluate(lambda *_: None)
        return {self._channel.names[index]: reply for index, reply in replies.items()}

    def _common_target(self) -> dict[int, nn.Module]:
        """Each site's map stays there. A user of this model fits one to the same target."""
        config, target = self._job.config, self._federation.target
        if config.method not in methods.ALIGNING:
            return {}
        channels = self._job.task.normalisation.input_shape(self._job.sites.shape)[0]
        holder = federated.Alignment(channels)  # FedRDN's target is this one's own.
        if target is not None:
            holder.target_moments.copy_(target.stacked())
        return {0: holder}
