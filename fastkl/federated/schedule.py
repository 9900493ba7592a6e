"""Who trains in each round, and for how many steps. Every party can work this out alone."""

import functools
import math
from collections.abc import Collection

import numpy as np

from fastkl import checks
from fastkl.federated.methods import FedSGD
from fastkl.federated.methods.statistics import StatisticsMethod
from fastkl.federated.randomness import Draw, public_rng
from fastkl.federated.settings import Settings


class Schedule:
    """What follows from the settings and the clients' sizes, before any data is read.

    A member is a client that has data, and a cohort is the members that train in one round.
    """

    def __init__(self, settings: Settings, sizes: Collection[int]) -> None:
        self._settings = settings
        self.sizes = checks.sample_counts(sizes, len(sizes))
        self.members = [client for client, size in enumerate(self.sizes) if size]
        self.mean_size = sum(self.sizes) / len(self.members)
        self.cohort_size = max(1, round(settings.participation * len(self.members)))

    def rng(self, draw: Draw, *context: int) -> np.random.Generator:
        return public_rng(self._settings.seed, draw, *context)

    def cohort(self, round: int, absent: Collection[int] = ()) -> list[int]:
        order = self.rng(Draw.COHORT, round).permutation(self.members).tolist()
        return sorted([client for client in order if client not in absent][: self.cohort_size])

    def part_sizes(self, client: int) -> tuple[int, int]:
        """How many samples serve for statistics, and for training. By default all do both."""
        size, method = self.sizes[client], self._settings.method
        return method.part_sizes(size) if isinstance(method, StatisticsMethod) else (size, size)

    def parts(self, client: int, round: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of those two sets of samples, which change only if the method resplits."""
        size, (held, trained) = self.sizes[client], self.part_sizes(client)
        method = self._settings.method
        resplits = isinstance(method, StatisticsMethod) and method.resplit
        order = self.rng(Draw.SPLIT, client, *[round] if resplits else []).permutation(size)
        return np.sort(order[:held]), np.sort(order[size - trained :])

    def steps(self, round: int, client: int) -> int:
        settings = self._settings
        if isinstance(settings.method, FedSGD):
            return 1
        steps = settings.local_epochs * math.ceil(self.part_sizes(client)[1] / settings.batch_size)
        if settings.delay:
            lag = _lags(settings.seed, round, len(self.sizes))[client]
            steps = math.ceil(steps * (1 - settings.delay * lag))
        return max(1, steps)

    def effective_steps(self, round: int, client: int) -> float:
        """How many gradients' worth the client moves by, with momentum (FedNova's aₖ)."""
        steps, momentum = self.steps(round, client), self._settings.momentum
        return float((steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum))

    def total_steps(self, client: int) -> int:
        """The client's steps over the whole run, or one round's if it is in no cohort."""
        return sum(self.steps(round, client) for round in self._rounds_of[client] or [0])

    @functools.cached_property
    def _rounds_of(self) -> list[list[int]]:
        rounds: list[list[int]] = [[] for _ in self.sizes]
        for round in range(self._settings.rounds):
            for client in self.cohort(round):
                rounds[client].append(round)
        return rounds


@functools.lru_cache(maxsize=8)
def _lags(seed: int, round: int, clients: int) -> np.ndarray:
    return public_rng(seed, Draw.DELAY, round).random(clients)
