"""The coordinator's part in a study without a server."""

import math
from collections.abc import Callable
from typing import Any

from fastkl import network
from fastkl.comm import DivergenceError
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.record import Record
from fastkl.federated.coordinator import LONGEST_FAREWELL
from fastkl.network.gossip.tally import require_training
from fastkl.training import train
from fastkl.training.folder import RunFolder
from fastkl.training.job import Job, TrainingResult


def serve(
    job: Job,
    folder: RunFolder,
    enrolment: Enrolment,
    watch: train.ProgressCallback,
    show: Callable[[Callable[[], network.Status]], None],
) -> None:
    """Coordinates the sites until they have finished, and then finishes the folder."""
    record, timeout = Record(job, folder), enrolment.study.timeout

    def add(report: network.GossipReport) -> dict[str, Any]:
        figures = {"epoch": _stated(report, "epoch", float)}
        return record.add(report.steps, figures, _each(report, "scores"))

    def hear(report: network.GossipReport) -> None:
        """An error here reaches the sites before any of them has saved the model."""
        if all(lost is True for lost in _each(report, "lost").values()):
            raise DivergenceError(f"by step {report.steps} the loss has diverged at every site")
        if report.model is not None:
            require_training(report.participation)
        watch(report.steps, _stated(report, "planned", int) or 0, add(report))

    try:
        result = network.coordinate(
            enrolment.member,
            out=folder.checkpoints,
            timeout=timeout,
            linger=min(timeout or math.inf, LONGEST_FAREWELL),
            on_report=hear,
            on_status=lambda status: show(lambda: status.traffic),
        )
    except DivergenceError as error:
        raise DivergenceError(f"training diverged, so lower lr: {error}", error.rank) from error
    if result.model is None:
        raise ValueError("the sites have finished without sending their model")
    job.model.load_state_dict(result.model)
    diverged = not all(param.isfinite().all() for param in job.model.parameters())
    # The sites hand over their model only after the last step that they have planned.
    summary = {"diverged": diverged, "planned": result.steps, "participation": result.participation}
    record.finish(add(result), TrainingResult(job.model, summary, {}), list(result.unfinished))


def _each(report: network.GossipReport, key: str) -> dict[str, Any]:
    return {name: v.get(key) if isinstance(v, dict) else None for name, v in report.values.items()}


def _stated(report: network.GossipReport, key: str, kind: type) -> Any:
    """What all the sites work out alike."""
    return next((value for value in _each(report, key).values() if type(value) is kind), None)
