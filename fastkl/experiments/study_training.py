"""A study's run: the training of `fastkl train`, with the few settings that the command lacks."""

import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import torch
from torch import Tensor, nn

import fastkl
from fastkl.comm import DivergenceError, launched_with_peers
from fastkl.experiments import calibration, study_data
from fastkl.experiments.all_reduce import ALL_REDUCED, AllReduce
from fastkl.experiments.averaging import ADAM, LOCAL, Averaging
from fastkl.experiments.runner import STUDY_FORMAT
from fastkl.experiments.study_data import StudyData
from fastkl.training import methods, schedule, scoring
from fastkl.training.batches import Batch, Batches, BatchSource
from fastkl.training.config import Config, Count, known
from fastkl.training.folder import RunFolder
from fastkl.training.gossip_training import GossipTraining
from fastkl.training.job import Job, TrainingResult
from fastkl.training.sites import ClientDataset, Sites
from fastkl.training.task import Outcomes
from fastkl.training.train import ProgressCallback, complete, discard_checkpoints

STEPS_TO_A_CHECKPOINT = 2000
"""A shorter run is scored only at its end, and saves no checkpoint."""
Passes = Callable[[Sequence[nn.Module]], Any]
"""Makes something with the `backward` of `fastkl.Clients`, from the clients' models."""


class StudyConfig(Config):
    """`data` is one of the studies' own, and `batch_size` counts a step over all the clients."""

    steps: Count
    constant_lr: bool = False
    proportional_batches: bool = False
    """Each client's part of a step follows its size. Otherwise the parts are equal."""
    batchnorm: Literal["live", "frozen", "frozen halfway"] = "live"
    local_method: str | None = None
    """One of `LOCAL` or `ALL_REDUCED`, which takes the place of `method`."""
    measure: Literal["worst", "before", "calibration"] | None = None
    """Is added to the result: the worst client's score, the first model's, or calibration's."""

    @pydantic.field_validator("data", mode="wrap")
    @classmethod
    def _is_a_studys(cls, value: str, _: Any) -> str:
        return known(value, study_data.LOADERS)

    @property
    def batch(self) -> int:
        return super().batch // self.client_count

    @property
    def client_count(self) -> int:
        return 1 if self.method in methods.CENTRALIZED else super().client_count

    @property
    def folder_name(self) -> str:
        return super().folder_name.replace(self.method, self.local_method or self.method)


def train(
    config: StudyConfig, folder: RunFolder, watch: ProgressCallback, passes: Passes | None = None
) -> None:
    """Starts the run, or resumes it. Of a finished run the folder keeps only the figures."""
    if launched_with_peers():
        raise ValueError("a study simulates its clients: run it without torchrun")
    data = study_data.load(config.data, config.root)
    job = Job.on(config, lambda: _sites(config, data))
    kind = _TRAININGS.get(str(config.local_method), _StudyTraining)
    saves = config.steps > STEPS_TO_A_CHECKPOINT
    training = kind(job, folder.checkpoints if saves else None, data, passes)

    def record(done: int, steps: int, line: dict[str, Any] | None) -> None:
        if line is not None:
            folder.record(line)
        watch(done, steps, line)

    with warnings.catch_warnings():
        # What live BatchNorm costs under skew is one of the things measured.
        warnings.filterwarnings("ignore", ".*BatchNorm")
        complete(job, training, folder, record, writes=False)
    settings = config.changed() | config.model_dump(include={"method", "seed"})
    figures = folder.metrics()[-1] | training.summary
    folder.write("result.json", {"format": STUDY_FORMAT, **figures, "settings": settings})
    discard_checkpoints(config, folder)


def _sites(config: StudyConfig, data: StudyData) -> Sites:
    images, clients = data.train, config.client_count
    groups = images.targets.numpy() if data.owners is None else data.owners
    if clients == 1:
        parts = [np.arange(len(images))]
    elif data.owners is not None:
        parts = [np.flatnonzero(groups == site) for site in range(clients)]
    else:
        parts = fastkl.data.dirichlet_partition(
            groups, clients, config.alpha, imbalance=config.imbalance, seed=config.seed
        )
    assert images.reader is not None
    own = [ClientDataset(images, part, data.task) for part in parts]
    return Sites(data.task, list(map(str, range(clients))), own, [], groups, images.reader, "")


class _StudyTraining(GossipTraining):
    """It scores the clients' average on the whole of the validation data and of the test data."""

    summary: dict[str, Any]

    def __init__(self, job: Job, folder: Path | None, data: StudyData, passes: Passes | None):
        assert isinstance(job.config, StudyConfig)
        self._config, self._data, self._own_passes = job.config, data, passes
        super().__init__(job, folder)
        self._frozen = False

    def _length(self) -> int:
        return self._config.steps

    def _lr_factor(self, step: int) -> float:
        return 1.0 if self._config.constant_lr else super()._lr_factor(step)

    def _batches(self, parts: list[np.ndarray], own: list[int]) -> BatchSource:
        if self._config.proportional_batches:
            return _ProportionalBatches(self._job, self.steps)
        return super()._batches(parts, own)

    def _backward(self, batches: BatchSource) -> Callable[[Sequence[Batch]], Tensor]:
        if self._own_passes is not None:
            return self._own_passes(self.models).backward
        return super()._backward(batches)

    def _step(self) -> None:
        first = {"frozen": 0, "frozen halfway": self.steps // 2}.get(self._config.batchnorm)
        # A checkpoint does not record that the layers are frozen.
        if first is not None and self.done >= first and not self._frozen:
            if self.done == first:
                fastkl.average_buffers(self.models)
            for model in self.models:
                fastkl.freeze_batchnorm(model)
            self._frozen = True
        self._advance()
        # One client exchanges no message, so its optimizer would never notice.
        if not self._losses[-1].isfinite().all():
            raise DivergenceError("the loss is not finite")

    def _advance(self) -> None:
        super()._step()

    def evaluate(self) -> tuple[dict[str, Any], list[Outcomes]]:
        figures, averaged = super().evaluate()[0], self._averaged()
        for split in ("validation", "test"):
            figures[split] = _score(self._outcomes(averaged, split))
        return figures, []

    def finish(self) -> TrainingResult:
        model, measure = self._averaged(), self._config.measure
        self.summary = {
            "diverged": self._diverged or not all(p.isfinite().all() for p in model.parameters()),
            "chance": 100 / self._data.task.outputs,
            "parameters": sum(param.numel() for param in model.parameters() if param.requires_grad),
            "bytes": self._bytes_sent(),
            "backend": getattr(self._optimizers[0], "backend", "torch.optim"),
        }
        if measure == "worst":
            self.summary[measure] = min(_score(self._outcomes(each)) for each in self.models)
        elif measure == "before":
            self.summary[measure] = _score(self._outcomes(self._job.model))
        elif measure == "calibration" and not self.summary["diverged"]:
            self.summary[measure] = calibration.measure(
                self._optimizers[0],
                lambda: self._outcomes(self.models[0])["logits"],
                self._data.test.targets,
                self._config.batch,
                self._config.seed,
            )
        return TrainingResult(model, self.summary, {})

    def _bytes_sent(self) -> float:
        """As the mean over the clients."""
        return sum(each.bytes_sent for each in self._optimizers) / len(self._optimizers)

    def _outcomes(self, model: nn.Module, split: str = "test") -> Outcomes:
        images = getattr(self._data, split)
        return scoring.outcomes(
            model, ClientDataset(images, np.arange(len(images)), self._job.task)
        )


class _LocalTraining(_StudyTraining):
    """Its optimizers are torch's, which have no checkpoints: a run that is stopped starts again."""

    def _optimizer(self, params: list[nn.Parameter], peer: Any, **options: Any) -> Any:
        return LOCAL[str(self._config.local_method)].optimizer(params, lr=self._job.lr)

    def _resume(self, folder: Path | None, client: int) -> None:
        super()._resume(None, client)
        local, sizes = LOCAL[str(self._config.local_method)], list(map(len, self._job.parts))
        self._averaging = Averaging(local, self._optimizers, sizes)

    def _advance(self) -> None:
        self._losses.append(self.loop.step(self.done))
        self.done += 1
        self._averaging.after_step(last=self.done == self.steps)

    def _bytes_sent(self) -> float:
        return self._averaging.bytes_sent


class _AllReducedTraining(_StudyTraining):
    """Each client has torch's Adam, as under DDP. A run that is stopped starts again."""

    def _optimizer(self, params: list[nn.Parameter], peer: Any, **options: Any) -> Any:
        return ADAM(params, lr=self._job.lr)

    def _resume(self, folder: Path | None, client: int) -> None:
        super()._resume(None, client)
        self._all_reduce = AllReduce(
            ALL_REDUCED[str(self._config.local_method)],
            [each.param_groups[0]["params"] for each in self._optimizers],
            list(map(len, self._job.parts)),
            self._config.seed,
        )

    def _backward(self, batches: BatchSource) -> Callable[[Sequence[Batch]], Tensor]:
        own = super()._backward(batches)

        def backward(step: Sequence[Batch]) -> Tensor:
            losses = own(step)
            self._all_reduce.after_backward(last=self.done + 1 == self.steps)
            return losses

        return backward

    def _advance(self) -> None:
        self._losses.append(self.loop.step(self.done))
        self.done += 1

    def _bytes_sent(self) -> float:
        return self._all_reduce.bytes_sent


_TRAININGS: dict[str, type[_StudyTraining]] = {
    **dict.fromkeys(LOCAL, _LocalTraining),
    **dict.fromkeys(ALL_REDUCED, _AllReducedTraining),
}


class _ProportionalBatches(Batches):
    """Each client's batch is its share of the pooled one."""

    def __init__(self, job: Job, steps: int) -> None:
        total, pooled = sum(map(len, job.parts)), job.config.batch * len(job.parts)
        self._shares = [max(2, round(pooled * len(part) / total)) for part in job.parts]
        indices = [
            schedule.batch_indices([part], steps, share, job.config.seed)
            for part, share in zip(job.parts, self._shares, strict=True)
        ]
        super().__init__(*job.sites.in_memory, torch.cat(indices, 2), job.device, job.preprocess)

    def finish(self, *loaded: Tensor) -> list[Batch]:
        (joined,) = super().finish(*loaded)
        return list(zip(*(each.split(self._shares) for each in joined), strict=True))


def _score(outcomes: Outcomes) -> float:
    """Accuracy in per cent, or a language model's loss."""
    if "losses" in outcomes:
        return outcomes["losses"].double().mean().item()
    if not outcomes:
        return math.nan
    return 100 * (outcomes["logits"].argmax(1) == outcomes["targets"]).double().mean().item()
