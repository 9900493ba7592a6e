"""A run with a server."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from fastkl import federated
from fastkl.federated.methods import Method
from fastkl.federated.protection import Protection
from fastkl.recipes import methods, scoring
from fastkl.recipes.config import Config
from fastkl.recipes.job import Job, Outcome
from fastkl.recipes.sites import CENTRE, SPREAD, Share


class FederatedTraining:
    def __init__(self, job: Job, folder: Path) -> None:
        config, self._sites = job.config, job.sites
        self._federation = federated.Federation(
            job.model,
            scoring.loss_for(job.sites.classes),
            job.sites.train,
            _method(config),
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

    def measure(self) -> dict[str, Any]:
        tests = self._sites.test
        sums = self._federation.evaluate(lambda client, model: scoring.sums(model, tests[client]))
        line = {"loss": self._loss, **scoring.summary([sums.get(k, {}) for k in range(len(tests))])}
        guarantee = self._federation.guarantee if self._federation.is_server else None
        return line | ({"epsilon": guarantee.epsilon} if guarantee else {})

    def save(self) -> None:
        """The federation saves every round."""

    def finish(self) -> Outcome:
        federation, facts = self._federation, dict[str, Any]()
        if guarantee := federation.guarantee:
            facts["guarantee"] = str(guarantee)
        found = federation.evaluate(
            lambda client, model: _inputs_of(self._sites.test[client], model)
        )
        seen = {client: each for client, each in found.items() if "before" in each}
        if seen:
            sizes = [len(self._sites.train[client]) for client in seen]
            for when in ("before", "after"):
                moments = [federated.Moments(*each[when]) for each in seen.values()]
                facts[f"disparity_{when}"] = federated.disparity(moments, sizes).total
        alignments: dict[int, nn.Module] = {}
        for client, each in found.items():
            if each["alignment"]:
                alignments[client] = federated.Alignment(self._sites.shape[0])
                alignments[client].load_state_dict(each["alignment"])
        federation.close()
        return Outcome(federation.model, facts, alignments)


def _inputs_of(test: Share, model: nn.Module) -> dict[str, Any]:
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


def _method(config: Config) -> Method:
    if config.method == "FedAlign":
        margin = 3 * config.noise**0.5
        low, high = ((end - CENTRE) / SPREAD for end in (-margin, 1 + margin))
        return federated.FedAlign(
            methods.ORDERS[config.align], rho=config.rho, value_range=(low, high)
        )
    if config.method == "FedProx":
        return federated.FedProx(config.mu)
    return getattr(federated, config.method)()


def _privacy(config: Config) -> Protection | None:
    if config.epsilon is None:
        return None
    if config.privacy == "paper":
        return federated.PaperPrivacy(config.epsilon, config.delta, clip=config.clip)
    return federated.Privacy(config.privacy, config.epsilon, config.delta, clip=config.clip)
