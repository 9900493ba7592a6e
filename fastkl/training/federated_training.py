"""A run with a server."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn

from fastkl import federated
from fastkl.comm import DivergenceError
from fastkl.data.volumes.stream import VolumeStream
from fastkl.federated import message_sizes
from fastkl.federated.methods import Method
from fastkl.training import methods, networks, schedule, scoring, server_optimizers
from fastkl.training.batches import DeviceDataset, DeviceImages
from fastkl.training.config import Config
from fastkl.training.job import Job, TrainingResult, weighs_after_clipping
from fastkl.training.normalisation import Normalisation
from fastkl.training.sites import ClientDataset
from fastkl.training.streaming import HostImages
from fastkl.training.task import Outcomes

_VALUES_AT_ONCE = 1 << 25


class FederatedTraining:
    """A Federation, driven as `train` drives any run. It resumes from `folder`.

    `options` are further arguments of the Federation.
    """

    def __init__(self, job: Job, folder: Path | None, **options: Any) -> None:
        config, self._sites = job.config, job.sites
        self._baseline = config.is_baseline
        real_sites = config.data == "sites" or "network" in options
        self._screens = real_sites and config.privacy == "none"
        self._federation = federated.Federation(
            job.model,
            job.task.loss,
            _datasets(job),
            _method(config, job.task.normalisation),
            rounds=config.rounds,
            local_epochs=config.local_epochs,
            batch_size=config.batch,
            weight_decay=config.weight_decay,
            participation=config.participation,
            delay=config.delay,
            privacy=_privacy(config),
            secure=config.secure,
            folder=folder,
            autocast=job.autocast,
            seed=config.seed,
            class_weights=_class_weights(job),
            max_grad_ratio=_max_grad_ratio(job) if self._screens else None,
            **_step_sizes(job),
            **options,
        )
        self.steps, self.done = config.rounds, self._federation.rounds_done
        self._loss: float | None = None
        self._diverged = self._lost_an_update = False

    def run(self) -> Iterator[None]:
        rounds = self._federation.run()
        while not self._diverged and (round := self._next(rounds)):
            self.done, self._loss = round.number, round.loss
            none_counted = round.loss is not None and not math.isfinite(round.loss)
            one_site = self._federation.network is not None and len(round.clients or ()) == 1
            self._diverged = none_counted and not one_site
            yield
        if (done := self._federation.rounds_done) == 0:
            raise ValueError(
                "attempts that failed have spent the privacy budget before any round was complete, "
                "so there is no model. A new run has its own budget, which adds to this one's ε"
            )
        if done < self.steps and not self._diverged and not self._federation.is_server:
            warnings.warn(f"the privacy budget lasted for only {done} rounds", stacklevel=1)

    def _next(self, rounds: Iterator[federated.Round]) -> federated.Round | None:
        """A round goes on without an update that is not finite, and only a warning tells of it."""
        try:
            with warnings.catch_warnings(record=True) as told:
                warnings.simplefilter("always", RuntimeWarning)
                round = next(rounds, None)
        except FloatingPointError as error:
            raise DivergenceError(f"training diverged, so lower lr: {error}") from error
        finally:
            for warning in told:
                warnings.warn(warning.message, stacklevel=1)
        # One real site's accident is in the record, and leaves the others' model sound.
        if round is not None and not self._screens:
            self._lost_an_update = any("as zero" in str(each.message) for each in told)
        return round

    def evaluate(self) -> tuple[dict[str, Any], list[Outcomes]]:
        federation, tests = self._federation, self._sites.test
        if self._baseline:
            found = {k: scoring.outcomes(federation.model, test) for k, test in enumerate(tests)}
        else:
            found = federation.evaluate(lambda k, model: scoring.outcomes(model, tests[k]))
        line = self._figures() if federation.is_server else {"loss": self._loss}
        return line, [found.get(client, {}) for client in range(len(tests))]

    def save(self) -> None:
        """The federation saves every round."""

    def current(self) -> TrainingResult:
        """The model as it stands, with its alignments."""
        found = self._federation.evaluate(lambda _, model: _alignment_of(model))
        return TrainingResult(self._federation.model, {}, _alignments(found))

    def finish(self) -> TrainingResult:
        federation, summary = self._federation, self._summary()
        found = federation.evaluate(
            lambda client, model: _alignment_of(model, self._sites.test[client])
        )
        seen = {client: each for client, each in found.items() if "before" in each}
        if seen:
            sizes = [len(self._sites.train[client]) for client in seen]
            for when in ("before", "after"):
                moments = [federated.Moments(*each[when]) for each in seen.values()]
                summary[f"disparity_{when}"] = federated.disparity(moments, sizes).total
        federation.close()
        return TrainingResult(federation.model, summary, _alignments(found))

    def _figures(self) -> dict[str, Any]:
        guarantee = self._federation.guarantee
        return {"loss": self._loss} | ({"epsilon": guarantee.epsilon} if guarantee else {})

    def _summary(self) -> dict[str, Any]:
        guarantee, shares = self._federation.guarantee, self._federation.class_shares
        diverged = {"diverged": self._diverged or self._lost_an_update}
        private = {"guarantee": guarantee and str(guarantee), "class_shares": shares}
        return diverged | {name: value for name, value in private.items() if value}


def require_sendable(job: Job, largest_message: int) -> None:
    method = _method(job.config, job.task.normalisation)
    message_sizes.require_sendable(job.model, method, job.config.secure, largest_message)


def _max_grad_ratio(job: Job) -> float:
    """That of a gradient which alone would move the weights by their own size."""
    return 1 / (job.lr * (1 if job.config.method == "FedSGD" else methods.NO_MOMENTUM_FACTOR))


def _datasets(job: Job) -> list[DeviceDataset]:
    if not job.parts:  # A coordinator has no data.
        return []
    if job.reads_on_host:
        take = HostImages(job.sites.read, job.transforms, job.device).take
    else:
        take = DeviceImages(*job.sites.in_memory, job.device).take
    images = job.sites.train[0].images
    patients = images.patients if job.config.clips_samples else None
    parts = list(map(torch.from_numpy, job.parts))
    found = [DeviceDataset(take, part, job.preprocess, patients) for part in parts]
    if isinstance(images, VolumeStream):
        for dataset, part in zip(found, parts, strict=True):
            dataset.for_statistics = DeviceDataset(
                images.patches.overviews, part, job.task.preprocess
            )
    return found


def _class_weights(job: Job) -> list[float] | federated.Balanced | None:
    """Those that follow clipping."""
    config = job.config
    if not weighs_after_clipping(config, job.task):
        return None
    if config.balances:
        return federated.Balanced(job.task.outputs)
    return config.class_weights if isinstance(config.class_weights, list) else None


def _step_sizes(job: Job) -> dict[str, Any]:
    """The Federation's `lr` and `server_optimizer`."""
    config = job.config
    if config.server_optimizer is None:
        return {"lr": _lr(job)}
    factory = server_optimizers.parse(config.server_optimizer)
    if config.method != "FedSGD":
        return {"lr": _lr(job), "server_optimizer": factory}
    # The clients take no steps, so the only rate is the optimizer's.
    return {"server_optimizer": factory if config.lr is None else partial(factory, lr=config.lr)}


def _lr(job: Job) -> float | Callable[[int], float]:
    if not networks.is_pretrained(job.model_name):
        return job.lr
    rounds = job.config.rounds
    return lambda round: job.lr * schedule.lr_factor(round, rounds, methods.FINE_TUNING_WARMUP)


def _alignments(found: dict[int, dict[str, Any]]) -> dict[int, nn.Module]:
    alignments: dict[int, nn.Module] = {}
    for client, each in found.items():
        if each["alignment"]:
            alignments[client] = federated.Alignment(len(each["alignment"]["start"]))
            alignments[client].load_state_dict(each["alignment"])
    return alignments


def _alignment_of(model: nn.Module, test: ClientDataset | None = None) -> dict[str, Any]:
    """A client's alignment, and its test images' moments before and after it."""
    first = next(model.children(), None)
    if not isinstance(first, federated.Alignment):
        return {"alignment": {}}
    found: dict[str, Any] = {"alignment": dict(first.state_dict())}
    if test is not None and len(test):
        count = min(500, _VALUES_AT_ONCE // math.prod(test.images.shape) + 1)
        images = test[:count][0].to(first.start.device)
        found["before"] = federated.Moments.of(images).stacked()
        found["after"] = federated.Moments.of(first(images)).stacked()
    return found


def _method(config: Config, normalisation: Normalisation) -> Method:
    if config.method == "FedAlign":
        margin = 3 * (config.noise + config.site_noise**2) ** 0.5
        low, high = normalisation.input_range(-margin, 1 + margin)
        return federated.FedAlign(
            methods.ORDERS[config.align],
            rho=config.rho,
            value_range=(low, high),
            label_aware=None if config.label_aware else False,
            paper_rho=config.paper_rho,
            resplit=config.resplit,
        )
    if config.method == "FedProx":
        return federated.FedProx(config.mu)
    if config.method == "FedSGD":
        return federated.FedSGD(config.sampling_rate)
    return getattr(federated, config.method)()


def _privacy(config: Config) -> federated.Privacy | federated.PaperPrivacy | None:
    if config.epsilon is None:
        return None
    if config.privacy == "paper":
        return federated.PaperPrivacy(config.epsilon, config.delta, clip=config.clip)
    unit = cast(Literal["record", "patient", "client"], config.privacy)
    return federated.Privacy(unit, config.epsilon, config.delta, clip=config.clip)
