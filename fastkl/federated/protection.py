"""What privacy is asked for, and what has been given."""

import random
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastkl import checks
from fastkl.privacy import Ledger
from fastkl.privacy.accountant import Release

STATISTICS_SHARE = 0.1
"""Statistics get the noise with which they alone would spend this share of ε."""


@dataclass(frozen=True)
class Privacy:
    """(ε, δ)-differential privacy for the whole run. The noise is calibrated to it.

    Args:
        unit: "record" protects each sample, and "client" all of a site's data.
        clip: bounds the norm of a sample's gradient, or of a client's update.
        colluding: under secure aggregation at client level, how many clients may pool what they
            know with the server. The others' noise suffices by itself.
        hardened: see `fastkl.privacy.noisy_aggregate`.
        seed: makes the noise repeatable. The run is then not private, and says so.
    """

    unit: str
    epsilon: float
    delta: float
    _: KW_ONLY
    clip: float = 1.0
    colluding: int = 1
    hardened: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        checks.choice("unit", self.unit, ("record", "client"))
        checks.positive("epsilon", self.epsilon)
        checks.integer("colluding", self.colluding, 0)
        _check_shared(self)


@dataclass(frozen=True)
class PaperPrivacy:
    """FedAlign as published: each client noises its update and its statistics by eq. 44, every
    round. Nothing limits the total; `Federation.guarantee` gives it."""

    unit: ClassVar[str] = "client"
    epsilon_per_release: float
    delta: float
    _: KW_ONLY
    clip: float = 1.0
    hardened: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        checks.positive("epsilon_per_release", self.epsilon_per_release)
        _check_shared(self)


Protection = Privacy | PaperPrivacy


def _check_shared(privacy: Protection) -> None:
    checks.fraction("delta", privacy.delta)
    checks.positive("clip", privacy.clip)
    if privacy.seed is not None:
        checks.integer("seed", privacy.seed, 0)


class Guarantee(NamedTuple):
    """What the accountant gives for all that has been released so far."""

    epsilon: float
    delta: float
    unit: str
    adjacency: str
    trusted: str
    private: bool
    """False if the noise was seeded, when ε is only what secret noise would have given."""

    def __str__(self) -> str:
        claim = (
            f"ε = {self.epsilon:.4g} at δ = {self.delta:g} for each {self.unit} "
            f"({self.adjacency}). Trusted: {self.trusted}."
        )
        return claim if self.private else f"NOT PRIVATE: the noise is seeded. Unseeded, {claim}"


class Secrets:
    """Randomness that nobody else may know: the operating system's, unless the run is seeded."""

    def __init__(self, privacy: Protection, *context: object) -> None:
        self._seeded = privacy.seed is not None
        self.random: random.Random = random.SystemRandom()
        if self._seeded:
            self.random = random.Random(repr((privacy.seed, *context)))

    def noise_seed(self) -> int | None:
        return self.random.getrandbits(256) if self._seeded else None


def charge(ledger: Ledger, release: Release, count: int, planned: int) -> None:
    """Asking first about all that is planned spares the accountant a run for each charge."""
    noise, rate = release
    left = max(0, planned - ledger.charged(noise, sampling_rate=rate))
    ledger.can_afford(noise, left, sampling_rate=rate)
    ledger.charge(noise, count, sampling_rate=rate)


def refuse_batch_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) or getattr(module, "track_running_stats", False):
            raise ValueError(
                f"{name or 'the model'} is a {type(module).__name__}, whose statistics no noise "
                "covers: use GroupNorm or LayerNorm with privacy"
            )
