"""Norms and noisy sums in plain torch. It shares no arithmetic with the kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastkl.ops.aggregate.noise import Noise

_WORD = 2**32
_GROUP = 16
_PIECE = 160 * 4096
"""Elements whose noise is drawn at a time: whole groups of either kind."""


def unavailable_reason(device: torch.device) -> str | None:
    return None


def norms(vectors: Sequence[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(v, dtype=torch.float64) for v in vectors])


def weighted_sum(
    total: Tensor, accumulate: bool, vectors: Sequence[Tensor], scales: Tensor, noise: Noise
) -> None:
    if not accumulate:
        total.zero_()
    for vector, scale in zip(vectors, scales.tolist(), strict=True):
        if scale:
            total.add_(vector, alpha=scale)
    for stream, deviation in enumerate(noise.deviations, noise.first_stream):
        for first in range(0, len(total), _PIECE):
            piece = total[first : first + _PIECE]
            piece += deviation * _normals(noise, stream, first, len(piece), total.device)


def chacha20(key: Sequence[int], stream: int, counters: Tensor) -> Tensor:
    """RFC 8439's blocks, as 16 rows of words. The counter and the stream have 64 bits each."""
    constants = torch.frombuffer(bytearray(b"expand 32-byte k"), dtype=torch.int32).tolist()
    words = [*constants, *key, 0, 0, stream % _WORD, stream // _WORD]
    start = torch.tensor(words, device=counters.device)[:, None].repeat(1, len(counters))
    start[12], start[13] = counters % _WORD, counters // _WORD
    a, b, c, d = start.split(4)
    for turn in (1, -1) * 10:
        for first, second in ((16, 12), (8, 7)):
            a = (a + b) % _WORD
            d = _rotated(d ^ a, first)
            c = (c + d) % _WORD
            b = _rotated(b ^ c, second)
        # Turns the diagonals into columns, and back.
        b, c, d = b.roll(-turn, 0), c.roll(-2 * turn, 0), d.roll(-3 * turn, 0)
    return (torch.cat([a, b, c, d]) + start) % _WORD


def _rotated(words: Tensor, by: int) -> Tensor:
    return (words << by) % _WORD | words >> (32 - by)


def _normals(noise: Noise, stream: int, first: int, count: int, device: torch.device) -> Tensor:
    per_block = 2 if noise.hardened else 10
    groups = math.ceil(count / (_GROUP * per_block))
    counters = first // per_block + torch.arange(groups * _GROUP, device=device)
    blocks = chacha20(noise.key, stream, counters)
    if noise.hardened:
        high, low, turn_high, turn_low = blocks.double().unflatten(0, (4, 4)).unbind(1)
        draws = _box_muller(_fraction(high, low), _fraction(turn_high, turn_low)).sum(0) / 2
    else:
        high, low, turn = blocks[:15].unflatten(0, (5, 3)).unbind(1)
        uniform = _fraction(high.float(), low.float()).double()
        draws = _box_muller(uniform, (turn.double() + 0.5) / _WORD).flatten(0, 1)
    return draws.unflatten(1, (groups, _GROUP)).transpose(0, 1).flatten()[:count]


def _fraction(high: Tensor, low: Tensor) -> Tensor:
    return high / _WORD + (low + 0.5) / float(_WORD) ** 2


def _box_muller(uniform: Tensor, turn: Tensor) -> Tensor:
    radius, angle = (-2 * uniform.log()).sqrt(), 2 * math.pi * turn
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1)
