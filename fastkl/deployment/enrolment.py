"""What a member's folder says that its owner is to run."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastkl import network
from fastkl.deployment import study as studies
from fastkl.deployment.study import Study
from fastkl.storage import files
from fastkl.storage.settings import read_json
from fastkl.training import networks
from fastkl.training.config import Config
from fastkl.training.folder import RunFolder, read_tensors
from fastkl.training.job import Job
from fastkl.training.sites import Sites

WEIGHTS = "weights.safetensors"
"""A pretrained model's starting point. It travels with the keys, so no member downloads it."""
_BUDGET, _BUDGET_FORMAT = "budget.json", 1


class Enrolment(NamedTuple):
    """A member's keys, and the study in its own folder, which is the only one that it runs."""

    member: network.Member
    study: Study

    @classmethod
    def of(
        cls, folder: Path, coordinator: bool, address: str | None = None, proxy: str | None = None
    ) -> "Enrolment":
        member = network.load_member(folder, address, proxy=proxy)
        if member.is_coordinator != coordinator:
            owner, command = ("a site", "join") if coordinator else ("the coordinator", "serve")
            raise ValueError(f"{folder} belongs to {owner}, which runs fastkl {command}")
        if member.study is None:
            raise FileNotFoundError(f"{folder} has no study.toml: see fastkl network init")
        return cls(member, studies.read(member.study, member.format))

    @property
    def identity(self) -> dict[str, str]:
        return {"name": self.member.name, "network": self.member.network_id}

    def job(self, config: Config, load: Callable[[], Sites]) -> Job:
        job = Job.on(config, load, pretrained=False)
        starts_it = self.member.is_coordinator or not config.federated
        if networks.is_pretrained(job.model_name) and starts_it:
            file = self.member.folder / WEIGHTS
            if not file.is_file():
                raise FileNotFoundError(f"{file} is missing: copy the member's folder whole")
            try:
                job.model.load_state_dict(read_tensors(file)[0])
            except RuntimeError:
                raise ValueError(f"{file} does not hold the weights of {job.model_name}") from None
        return job

    def require_own_ledger(self, run: RunFolder) -> None:
        """A private study goes on only in the run that holds what it has spent."""
        mine, its = self.member.folder / _BUDGET, run.path / _BUDGET
        if mine.exists() and not (its.exists() and its.read_bytes() == mine.read_bytes()):
            note = read_json(mine)
            files.require_format(mine, note, _BUDGET_FORMAT)
            raise ValueError(
                f"the privacy ledger of {self.member.name} is in {note['run']}, and another folder "
                "would spend the budget again: give that folder as --out, wherever it is now"
            )

    def keep_ledger_in(self, run: RunFolder) -> None:
        """Before anything is released. The same note in both folders survives moving either."""
        self.require_own_ledger(run)
        mine = self.member.folder / _BUDGET
        if self.study.config.privacy != "none" and not mine.exists():
            note = {"format": _BUDGET_FORMAT, "run": str(run.path.resolve())}
            run.write(_BUDGET, note | {"id": secrets.token_hex(16)})
            files.write(mine, (run.path / _BUDGET).read_bytes())
