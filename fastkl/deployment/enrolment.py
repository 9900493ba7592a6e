"""One member's part in one study: its keys, its own copy of the study, and where it starts."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch

from fastkl import network
from fastkl.deployment import disclosure
from fastkl.deployment import study as studies
from fastkl.deployment.history import History
from fastkl.deployment.study import Study
from fastkl.network import certificates
from fastkl.network.member import in_study
from fastkl.network.settings import SENT
from fastkl.network.study import digests, fingerprint
from fastkl.nn.batchnorm import require_no_live_batchnorm
from fastkl.training.config import Config
from fastkl.training.folder import RunFolder, read_tensors
from fastkl.training.job import Job
from fastkl.training.sites import Sites

WEIGHTS = "weights.safetensors"
"""The first study's starting point. It travels with the keys, so no member downloads it."""
_DESCRIPTION, _FORMAT = "study.json", 1
_DECIDE_THE_START = {"model", "weights", "data", "classes", "labels", "size", "channels", "seed"}


class Enrolment(NamedTuple):
    """A member runs only a study that it holds itself."""

    member: network.Member
    study: Study
    history: History
    first: bool = True
    """Whether it is the study in the member's folder."""
    handed_out: bool = True
    """Whether it starts as that one did, and so from the folder's weights."""

    @classmethod
    def of(
        cls,
        member: network.Member,
        file: Path | None = None,
        state: Path | None = None,
        out: Path | None = None,
    ) -> "Enrolment":
        """`state` is for what outlasts a run. If the member's folder is read-only, `out` serves."""
        own = None if member.study is None else studies.read(member.study, member.format)
        is_first = file is None or digests(file) == member.study_digests
        if (study := own if file is None or is_first else studies.read(file)) is None:
            raise FileNotFoundError(f"{member.folder} has no study.toml: give --study")
        if state is None and not os.access(member.folder, os.W_OK):
            if study.config.privacy != "none":
                raise PermissionError(
                    f"{member.folder} is read-only, and a private study needs a record of its "
                    "budget that outlasts --out: give --state, a folder that all studies share"
                )
            state = out
        state = state or member.folder
        history = History(member, state)
        handed_out = own is not None and _start_of(own) == _start_of(study)
        if file is not None and not is_first:
            member = in_study(member, file, study.quorum, study.silence)
            if study.source is not None and not handed_out:
                # Each member may keep the file where it likes, but it must hold the same weights.
                held = {"evaluate" if study.card else "weights": _digest(study.model_file)}
                member = replace(member, study_digests=member.study_digests | held)
        member = replace(member, log=state.absolute() / SENT)
        return cls(member, study, history, is_first, handed_out)

    @property
    def fingerprint(self) -> str:
        """Of the study's settings, and of the model that it names."""
        return fingerprint(self.member.study_digests)

    @property
    def identity(self) -> dict[str, str]:
        """Whose run a folder holds."""
        study = {} if self.first else {"study": self.fingerprint}
        return {"name": self.member.name, "network": self.member.network_id} | study

    def job(self, config: Config, load: Callable[[], Sites]) -> Job:
        job = self._at_the_start(config, load)
        # A study of release 0.2.0 goes on as it began, and an evaluation trains nothing.
        if self.study.reader_version > 1 and self.study.card is None:
            require_no_live_batchnorm(job.model, job.model_name)
        return job

    def _at_the_start(self, config: Config, load: Callable[[], Sites]) -> Job:
        """With a server, the sites are sent the model in every round."""
        starts_it = self.member.is_coordinator or not config.federated
        if not self.handed_out or not config.starts_trained:
            trains = starts_it and self.study.card is None
            return Job.on(config, load, trains and (self.study.source or True))
        job = Job.on(config, load, weights=False)
        if starts_it:
            file = self.member.folder / WEIGHTS
            if not file.is_file():
                raise FileNotFoundError(f"{file} is missing: copy the member's folder whole")
            try:
                job.model.load_state_dict(read_tensors(file)[0])
            except RuntimeError:
                raise ValueError(f"{file} does not hold the weights of {job.model_name}") from None
        return job

    @contextlib.contextmanager
    def claimed(
        self, run: RunFolder, config: Config, partition: dict[str, Any], data: str
    ) -> Iterator[None]:
        """Locks the run's folder, and says in it which study it is of."""
        with run.claimed(config, partition, data, self.identity):
            run.write(_DESCRIPTION, self._description())
            yield

    def require_room(self, run: RunFolder, images: str | None = None) -> None:
        """Before it connects. `images` is the fingerprint of a site's data."""
        self.history.require_room(self.fingerprint, self.study, run, images)

    def begin(self, run: RunFolder, images: str | None = None) -> None:
        """Once it is admitted, so that a study that is refused takes none of the budget."""
        self.history.begin(self.fingerprint, self.study, run, images)

    def _description(self) -> dict[str, Any]:
        study, start = self.study, None
        if study.source is not None:
            digest = self.member.study_digests["evaluate" if study.card else "weights"]
            start = {"weights": str(study.source), "fingerprint": certificates.spoken(digest)}
        return {
            "format": _FORMAT,
            "name": study.name,
            "fingerprint": self.fingerprint,
            "sites": self.member.sites,
            "share_scores": study.share_scores,
            "smallest_count": study.smallest_count,
            "quorum": study.quorum,
            "disclosure": list(disclosure.lines(study)),
            "start": start,
            "evaluation": study.card is not None,
        }


def _start_of(study: Study) -> dict[str, Any]:
    return study.config.model_dump(include=_DECIDE_THE_START) | {"evaluate": study.evaluate}


def _digest(file: Path) -> str:
    """A run's model has the same tensors at every member, and other notes."""
    if file.suffix != ".safetensors":
        return hashlib.sha256(file.read_bytes()).hexdigest()
    return hashlib.sha256(safetensors.torch.save(read_tensors(file)[0])).hexdigest()
