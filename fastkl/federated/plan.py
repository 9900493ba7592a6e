"""What every party knows before any data is read: settings, sizes, and the schedule they fix."""

import enum
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch

from fastkl import checks
from fastkl.federated.methods import Method
from fastkl.federated.protection import STATISTICS_SHARE, PaperPrivacy, Privacy, Protection
from fastkl.privacy import accountant
from fastkl.privacy.accountant import Release


class NoiseAt(enum.Enum):
    """Where the noise is added. The value says who must then be trusted."""

    STEP = "nobody outside the site"
    UPLOAD = "nobody outside the client"
    SHARES = "the server to follow the protocol, and all but {} of the other clients"
    SERVER = "the server, and the network that leads to it"


class Draw(enum.IntEnum):
    """Keeps the public random streams apart."""

    COHORT = 0
    DELAY = 1
    SPLIT = 2
    TRAINING = 3


@dataclass(frozen=True)
class Settings:
    method: Method
    rounds: int
    local_epochs: int
    batch_size: int
    lr: float | Callable[[int], float]
    momentum: float
    weight_decay: float
    participation: float
    delay: float
    privacy: Protection | None
    secure: bool
    autocast: torch.dtype | None
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            raise TypeError(f"method must be such as FedAlign() or FedAvg(), not {self.method!r}")
        if not isinstance(self.privacy, Privacy | PaperPrivacy | None):
            raise TypeError(f"privacy must be a Privacy or a PaperPrivacy, not {self.privacy!r}")
        for name in ("rounds", "local_epochs", "batch_size"):
            checks.integer(name, getattr(self, name))
        checks.integer("seed", self.seed, 0)
        checks.non_negative("weight_decay", self.weight_decay)
        checks.fraction("momentum", self.momentum, zero=True)
        checks.fraction("participation", self.participation, one=True)
        checks.fraction("delay", self.delay, zero=True, one=True)
        checks.choice("secure", self.secure, (True, False))
        checks.choice("autocast", self.autocast, (None, torch.bfloat16))
        self.lr_in(0)
        if self.privacy is not None:
            self.method.check(self.privacy)

    def lr_in(self, round: int) -> float:
        return checks.non_negative("lr", self.lr(round) if callable(self.lr) else self.lr)

    def terms(self) -> dict[str, Any]:
        """What all parties, and a resumed run, must agree on."""
        return {field.name: _described(getattr(self, field.name)) for field in fields(self)}

    @property
    def noise_at(self) -> NoiseAt | None:
        if self.privacy is None:
            return None
        if isinstance(self.privacy, PaperPrivacy):
            return NoiseAt.UPLOAD
        if self.privacy.unit == "record":
            return NoiseAt.STEP
        return NoiseAt.SHARES if self.secure else NoiseAt.SERVER

    @property
    def clips_uploads(self) -> bool:
        return self.privacy is not None and self.privacy.unit == "client"

    @property
    def secret_cohort(self) -> bool:
        """Sampling amplifies privacy only if whoever sees the sum can't know who is in it."""
        return self.noise_at is NoiseAt.SERVER and self.participation < 1

    @property
    def fewest_clients(self) -> int:
        """In one sum."""
        if isinstance(self.privacy, Privacy) and self.noise_at is NoiseAt.SHARES:
            return max(2, self.privacy.colluding + 1)
        return 2 if self.secure else 1


class Plan:
    def __init__(self, settings: Settings, sizes: Collection[int]) -> None:
        self.settings = settings
        self.sizes = checks.sample_counts(sizes, len(sizes))
        self.members = [client for client, size in enumerate(self.sizes) if size]
        self.cohort_size = max(1, round(settings.participation * len(self.members)))
        if self.cohort_size < settings.fewest_clients:
            raise ValueError(
                f"secure aggregation needs {settings.fewest_clients} clients with data in a round, "
                f"but there would be {self.cohort_size}"
            )

    def rng(self, draw: Draw, *context: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, draw, *context])

    def cohort(self, round: int, absent: Collection[int] = ()) -> list[int]:
        order = self.rng(Draw.COHORT, round).permutation(self.members).tolist()
        return sorted([client for client in order if client not in absent][: self.cohort_size])

    def part_sizes(self, client: int) -> tuple[int, int]:
        """The samples for statistics and for training. Without ρ, all serve for both."""
        size, rho = self.sizes[client], self.settings.method.rho
        if rho is None or size < 2:
            return size, size
        held = min(size - 1, max(1, round(rho * size)))
        return held, size - held

    def sampling_rate(self, client: int) -> float:
        return min(1.0, self.settings.batch_size / self.part_sizes(client)[1])

    def steps(self, round: int, client: int) -> int:
        settings = self.settings
        steps = settings.local_epochs * math.ceil(self.part_sizes(client)[1] / settings.batch_size)
        if settings.delay:
            steps = math.ceil(steps * (1 - settings.delay * self._lags(round)[client]))
        return max(1, steps)

    def effective_steps(self, round: int, client: int) -> float:
        """How many gradients' worth the client moves by, with momentum (FedNova's aₖ)."""
        steps, momentum = self.steps(round, client), self.settings.momentum
        return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)

    def _lags(self, round: int) -> Any:
        return _uniform(self.settings.seed, round, len(self.sizes))

    def statistics_release(self) -> Release:
        privacy = self.settings.privacy
        if isinstance(privacy, PaperPrivacy):
            return Release(_paper_noise(privacy))
        assert privacy is not None
        budget, count = STATISTICS_SHARE * privacy.epsilon, self.settings.method.releases(privacy)
        return Release(accountant.calibrate(budget, count, privacy.delta))

    def training_release(self, client: int) -> tuple[Release, int]:
        """A client's step at record level, or else a round; and how many the run will make."""
        settings, privacy = self.settings, self.settings.privacy
        if isinstance(privacy, PaperPrivacy):
            return Release(_paper_noise(privacy)), settings.rounds
        assert privacy is not None
        rate, count = settings.participation if settings.secret_cohort else 1.0, settings.rounds
        if privacy.unit == "record":
            rounds = self._rounds_of[client] or [0]
            rate, count = self.sampling_rate(client), sum(self.steps(r, client) for r in rounds)
        releases = settings.method.releases(privacy)
        others = [(self.statistics_release(), releases)] if releases else []
        noise = _calibrated(privacy.epsilon, count, privacy.delta, rate, tuple(others))
        return Release(noise, rate), count

    @functools.cached_property
    def _rounds_of(self) -> list[list[int]]:
        rounds: list[list[int]] = [[] for _ in self.sizes]
        for round in range(self.settings.rounds):
            for client in self.cohort(round):
                rounds[client].append(round)
        return rounds


def _described(value: Any) -> Any:
    """As JSON values, which compare alike in every process and version."""
    if is_dataclass(value):
        named = {field.name: _described(getattr(value, field.name)) for field in fields(value)}
        return {type(value).__name__: named}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [_described(item) for item in value]
    if isinstance(value, torch.dtype):
        return str(value)
    return "a function" if callable(value) else value


_calibrated = functools.lru_cache(maxsize=4096)(accountant.calibrate_rest)


@functools.lru_cache(maxsize=8)
def _uniform(seed: int, round: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, Draw.DELAY, round]).random(count)


def _paper_noise(privacy: PaperPrivacy) -> float:
    return accountant.paper_noise_multiplier(privacy.epsilon_per_release, privacy.delta)
