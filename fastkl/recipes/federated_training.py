"""A run with a server."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, cast

from torch import nn

from fastkl import federated
from fastkl.federated.methods import Method
from fastkl.recipes import methods, scoring
from fastkl.recipes.batches import DeviceDataset, DeviceImages
from fastkl.recipes.config import Config
from fastkl.recipes.job import Job, TrainingResult
from fastkl.recipes.sites import ClientDataset
from fastkl.recipes.task import Preprocessing


class FederatedTraining:
    """A Federation, driven as `train` drives any run. It resumes from `folder`."""

    def __init__(self, job: Job, folder: Path) -> None:
        config, self._sites = job.config, job.sites
        images = job.sites.train[0].images
        held = DeviceImages(images.pixels, images.targets, job.device)
        self._federation = federated.Federation(
            job.model,
            job.task.loss,
            [DeviceDataset(held, each.indices, job.preprocess) for each in job.sites.train],
            _method(config, job.task.preprocessing),
            rounds=config.rounds,
            local_epochs=config.local_epochs,
            batch_size=config.batch,
            lr=config.lr or 0.01,
            weight_decay=config.weight_decay,
            participation=config.participation,
            delay=config.delay,
            privacy=_privacy(config),
            secure=config.secure,
            folder=folder,
            autocast=job.autocast,
            seed=config.seed,
        )
        self.steps, self.done = config.rounds, self._federation.rounds_done
        self._loss: float | None = None

    def run(self) -> Iterator[None]:
        for round in self._federation.run():
            self.done, self._loss = round.number, round.loss
            yield

    def evaluate(self) -> dict[str, Any]:
        tests = self._sites.test
        sums = self._federation.evaluate(lambda client, model: scoring.sums(model, tests[client]))
        line = {"loss": self._loss, **scoring.summary([sums.get(k, {}) for k in range(len(tests))])}
        guarantee = self._federation.guarantee if self._federation.is_server else None
        return line | ({"epsilon": guarantee.epsilon} if guarantee else {})

    def save(self) -> None:
        """The federation saves every round."""

    def finish(self) -> TrainingResult:
        federation, summary = self._federation, dict[str, Any]()
        if guarantee := federation.guarantee:
            summary["guarantee"] = str(guarantee)
        found = federation.evaluate(
            lambda client, model: _alignment_of(self._sites.test[client], model)
        )
        seen = {client: each for client, each in found.items() if "before" in each}
        if seen:
            sizes = [len(self._sites.train[client]) for client in seen]
            for when in ("before", "after"):
                moments = [federated.Moments(*each[when]) for each in seen.values()]
                summary[f"disparity_{when}"] = federated.disparity(moments, sizes).total
        alignments: dict[int, nn.Module] = {}
        for client, each in found.items():
            if each["alignment"]:
                alignments[client] = federated.Alignment(self._sites.shape[0])
                alignments[client].load_state_dict(each["alignment"])
        federation.close()
        return TrainingResult(federation.model, summary, alignments)


def _alignment_of(test: ClientDataset, model: nn.Module) -> dict[str, Any]:
    """A client's alignment, and its test images' moments before and after it."""
    first = next(model.children(), None)
    if not isinstance(first, federated.Alignment):
        return {"alignment": {}}
    found: dict[str, Any] = {"alignment": dict(first.state_dict())}
    if len(test):
        images = test[:500][0].to(first.start.device)
        found["before"] = federated.Moments.of(images).stacked()
        found["after"] = federated.Moments.of(first(images)).stacked()
    return found


def _method(config: Config, preprocessing: Preprocessing) -> Method:
    if config.method == "FedAlign":
        margin = 3 * config.noise**0.5
        low, high = map(preprocessing.normalise, (-margin, 1 + margin))
        return federated.FedAlign(
            methods.ORDERS[config.align], rho=config.rho, value_range=(low, high)
        )
    if config.method == "FedProx":
        return federated.FedProx(config.mu)
    return getattr(federated, config.method)()


def _privacy(config: Config) -> federated.Privacy | federated.PaperPrivacy | None:
    if config.epsilon is None:
        return None
    if config.privacy == "paper":
        return federated.PaperPrivacy(config.epsilon, config.delta, clip=config.clip)
    unit = cast(Literal["record", "client"], config.privacy)
    return federated.Privacy(unit, config.epsilon, config.delta, clip=config.clip)
