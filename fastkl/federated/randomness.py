"""A run's random streams: public ones that its seed fixes, and secret ones for privacy."""

import enum
import random

import numpy as np
import torch

from fastkl.federated.protection import Protection


class Draw(enum.IntEnum):
    """What a public stream is for. Each purpose has streams of its own."""

    COHORT = 0
    DELAY = 1
    SPLIT = 2
    TRAINING = 3
    CLIENT_HOOKS = 4
    SERVER_UPDATE = 5


def public_rng(seed: int, draw: Draw, *context: int) -> np.random.Generator:
    """A stream that is the same in every process, and after a resume."""
    return np.random.default_rng([seed, draw, *context])


class Secrets:
    """Randomness that nobody else may know: the operating system's, unless the run is seeded."""

    def __init__(self, privacy: Protection, *context: object) -> None:
        self._seeded = privacy.seed is not None
        self.random: random.Random = random.SystemRandom()
        if self._seeded:
            self.random = random.Random(repr((privacy.seed, *context)))

    def noise_seed(self) -> int | None:
        """None, which asks for a key from the operating system, unless the run is seeded."""
        return self.random.getrandbits(256) if self._seeded else None


class TorchStream:
    """Inside `with`, torch's default generators draw from this stream. It can be entered again."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._states = [
            torch.Generator(generator.device).manual_seed(seed).get_state()
            for generator in self._generators
        ]

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        current = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        self._states = current


def torch_stream(rng: np.random.Generator, device: torch.device) -> TorchStream:
    """A stream for torch that is seeded from a public one."""
    return TorchStream(int(rng.integers(2**63)), device)
