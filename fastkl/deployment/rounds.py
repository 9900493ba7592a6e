"""Training with a server across a network, as a site and the coordinator both take part in it."""

from pathlib import Path
from typing import Any, Self

from fastkl.deployment.enrolment import Enrolment
from fastkl.training.federated_training import FederatedTraining
from fastkl.training.job import Job


class NetworkRounds(FederatedTraining):
    """Leaving `with` disconnects."""

    def __init__(self, job: Job, folder: Path, enrolment: Enrolment) -> None:
        self._study = enrolment.study
        timeout = {} if self._study.timeout is None else {"timeout": self._study.timeout}
        super().__init__(job, folder, network=enrolment.member, **timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._federation.__exit__(*error)

    def _summary(self) -> dict[str, Any]:
        """With the record of who took part. A site has its own, unless the run diverged."""
        federation, record = self._federation, dict[str, Any](planned=self.steps)
        assert federation.network is not None
        if federation.epochs_done is not None:
            record["epoch"] = federation.epochs_done
        if (attendance := federation.attendance) is not None:
            names = federation.network.names
            record["participation"] = {names[site]: own for site, own in attendance.items()}
        if self._study.config.privacy != "none":
            record["participation_withheld"] = "all" if attendance is None else "not_finite"
        return super()._summary() | record
