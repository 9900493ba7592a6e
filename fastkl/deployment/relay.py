"""The coordinator's part in a study without a server."""

import math
from collections.abc import Callable
from typing import Any

from fastkl import network
from fastkl.comm import DivergenceError
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.record import Record
from fastkl.federated.coordinator import LONGEST_FAREWELL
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
    record, timeout = Record(job, folder), enrolment.study.timeout

    def add(report: network.GossipReport) -> dict[str, Any]:
        values = {name: v if isinstance(v, dict) else {} for name, v in report.values.items()}
        epochs = [v["epoch"] for v in values.values() if isinstance(v.get("epoch"), float)]
        figures = {"epoch": epochs[0]} if epochs else {}
        return record.add(report.steps, figures, {k: v.get("scores") for k, v in values.items()})

    try:
        result = network.coordinate(
            enrolment.member,
            out=folder.checkpoints,
            timeout=timeout,
            linger=min(timeout or math.inf, LONGEST_FAREWELL),
            on_report=lambda report: watch(report.steps, 0, add(report)),
            on_status=lambda status: show(lambda: status.traffic),
        )
    except DivergenceError as error:
        raise DivergenceError(f"training diverged, so lower lr: {error}", error.rank) from error
    if result.model is None:
        raise ValueError("the sites have finished without sending their model")
    job.model.load_state_dict(result.model)
    diverged = not all(param.isfinite().all() for param in job.model.parameters())
    final = TrainingResult(job.model, {"diverged": diverged}, {})
    record.finish(add(result), final, list(result.unfinished))
