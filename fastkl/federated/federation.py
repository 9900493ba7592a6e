"""A federated run, in one process or under torchrun."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.utils.data import Dataset

from fastkl import checks
from fastkl.comm import ServerChannel, launched_with_peers
from fastkl.federated.client import QUESTIONS, Client
from fastkl.federated.input_methods import FedAlign
from fastkl.federated.methods import Method
from fastkl.federated.moments import Moments
from fastkl.federated.plan import Settings
from fastkl.federated.protection import Guarantee, Protection, refuse_batch_statistics
from fastkl.federated.server import Server
from fastkl.federated.site import Round, Site
from fastkl.federated.trainer import Loss
from fastkl.privacy.accountant import Release, total_epsilon


class Federation:
    """Trains `model` in place on the clients' data. Loop over `run()`.

    Under torchrun, start a process per client, or one more: rank 0 is the server.

    Args:
        loss: takes the model's outputs and the targets, and returns the batch's mean.
        datasets: for each client a Dataset of (input, target), or a function that returns one.
            Only the client's own process touches its entry.
        method: FedAlign() by default.
        lr: of local SGD, or a function that gives it for a round, counted from 0.
        participation: the share of the clients in each round.
        delay: a client takes a share of its steps that is drawn from [1 − delay, 1].
        secure: masks the uploads, so that the server learns only their sum.
        folder: for checkpoints. A run that is there is resumed.
        autocast: torch.bfloat16 for mixed precision.
        timeout: the seconds that a client has for a round before it is dropped.
        distributed: by default, whether this process was launched with others.
        seed: fixes cohorts, delays and batches, but nothing that privacy needs secret.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        datasets: Sequence[Dataset | Callable[[], Dataset]],
        method: Method | None = None,
        *,
        rounds: int,
        local_epochs: int = 1,
        batch_size: int = 10,
        lr: float | Callable[[int], float] = 0.01,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        participation: float = 1.0,
        delay: float = 0.0,
        privacy: Protection | None = None,
        secure: bool = False,
        folder: str | os.PathLike[str] | None = None,
        autocast: torch.dtype | None = None,
        timeout: float = 3600,
        distributed: bool | None = None,
        seed: int = 0,
    ) -> None:
        settings = Settings(
            FedAlign() if method is None else method, rounds, local_epochs, batch_size, lr,
            momentum, weight_decay, participation, delay, privacy, secure, autocast, seed,
        )  # fmt: skip
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
        if not isinstance(datasets, Sequence) or not datasets:
            raise TypeError("datasets must be a list with an entry for each client")
        if privacy is not None:
            refuse_batch_statistics(model)
        self.model = model
        """The global model."""
        self._site = Site(model, loss, settings, None if folder is None else Path(folder))
        distributed = launched_with_peers() if distributed is None else distributed
        self._channel = ServerChannel(
            len(datasets), distributed, checks.positive("timeout", timeout)
        )
        self._closed = self._finished = False
        self._measure: Callable[[int, nn.Module], Any] | None = None
        with self._closing_on_error():
            self._clients = {
                index: Client(index, datasets[index], self._site)
                for index in self._channel.local_clients
            }
            if self.is_server:
                self._server = Server(self._site, self._channel, len(datasets), self._answer)
                self._server.start()
            else:
                while self._channel.serve(self._answer)[0] != "start":
                    pass

    @property
    def is_server(self) -> bool:
        return self._channel.is_server

    @property
    def local_clients(self) -> list[int]:
        """Those whose data is in this process."""
        return list(self._clients)

    @property
    def rounds_done(self) -> int:
        return self._site.round

    @property
    def target(self) -> Moments | None:
        """FedAlign's common moments, to which a new site fits its own Alignment."""
        found = self._site.shared.get("conclusion")
        aligns = isinstance(self._site.settings.method, FedAlign)
        return Moments(*found) if aligns and found is not None else None

    @property
    def guarantee(self) -> Guarantee | None:
        """For all that the run has released, before a resume too. None without privacy."""
        settings = self._site.settings
        if settings.privacy is None or settings.noise_at is None:
            return None
        privacy, unit = settings.privacy, settings.privacy.unit
        epsilons = [
            total_epsilon([(Release(z, rate), count) for z, rate, count in charged], privacy.delta)
            for charged in self._site.spent.values()
        ]
        return Guarantee(
            max(epsilons, default=0.0),
            privacy.delta,
            unit,
            f"one {unit}'s data is added or removed, and the clients' sizes are public",
            settings.noise_at.value.format(getattr(privacy, "colluding", 0)),
            privacy.seed is None,
        )

    def model_for(self, client: int) -> nn.Module:
        """The global model, behind the client's Alignment if the method fits one."""
        if client not in self._clients:
            raise ValueError(f"client {client} is not in this process")
        return self._clients[client].model()

    def run(self) -> Iterator[Round]:
        """Yields after each round that is left, in every process."""
        rounds = self._server.rounds() if self.is_server else self._served_rounds()
        while not self._finished:
            with self._closing_on_error():
                round = next(rounds, None)
            self._finished = round is None
            if round is not None:
                yield round

    def evaluate(self, measure: Callable[[int, nn.Module], Any]) -> dict[int, Any]:
        """Calls `measure(client, model_for(client))` where each client is. All must call it.

        The server gets every answer, and a client its own. They are JSON values or tensors, and
        no ε covers them.
        """
        self._measure = measure
        try:
            with self._closing_on_error():
                if self.is_server:
                    return self._server.tell("evaluate")
                return dict.fromkeys(self._clients, self._channel.serve(self._answer)[1])
        finally:
            self._measure = None

    def close(self) -> None:
        """Disconnects. Leaving the process does the same."""
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _served_rounds(self) -> Iterator[Round]:
        while (question := self._channel.serve(self._answer)[0]) != "finish":
            if question == "commit":
                yield Round(self._site.round, *self._site.outcome)

    def _answer(self, client: int, question: str, arguments: dict[str, Any]) -> Any:
        if (question == "evaluate") != (self._measure is not None):
            raise RuntimeError("every process must call evaluate(), and after the same round")
        if self._measure is not None:
            return self._measure(client, self.model_for(client))
        checks.choice("the server's question", question, QUESTIONS)
        return getattr(self._clients[client], question)(**arguments)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        if self._closed:
            raise RuntimeError("this Federation is closed: build it again to resume")
        try:
            yield
        except BaseException as error:
            self._closed = True
            self._channel.close(error)
            raise
