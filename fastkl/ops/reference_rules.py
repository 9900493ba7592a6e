"""Every rule in plain torch, to be read beside docs/algorithms.md.

A rule takes a client and its state vectors. It sets `client.x` and returns the new state.
The client publishes `x`, unless the rule sets `message`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fastkl.ops.work import Settings

State = tuple[Tensor, ...]


class Neighbour(NamedTuple):
    weight: float
    main: Tensor
    moment: Tensor | None


@dataclass
class Client:
    x: Tensor
    settings: Settings
    lr: float
    t: int
    """Updates taken before this pass."""
    active: bool
    """Whether this step has a gradient for the parameter."""
    g: Tensor | None = None
    neighbours: list[Neighbour] = field(default_factory=list)
    wire: torch.dtype | None = None
    own_moment: Tensor | None = None
    message: Tensor | None = None
    moment: Tensor | None = None

    def sent(self, value: Tensor) -> Tensor:
        """q(value): what the neighbours received of it."""
        return value.to(self.wire or value.dtype).to(value.dtype)

    def pull(self, value: Tensor) -> Tensor:
        """Σ wᵢⱼ (q(xⱼ) − q(xᵢ)). It sums to zero over the clients, however q rounds."""
        terms = (n.weight * (n.main - self.sent(value)) for n in self.neighbours)
        return sum(terms, torch.zeros_like(value))

    def moments(self) -> list[tuple[float, Tensor, Tensor]]:
        return [(w, main, moment) for w, main, moment in self.neighbours if moment is not None]


def _mix_positive(exact: Tensor, sent: Tensor, others: list[tuple[float, Tensor]]) -> Tensor:
    """A weighted mean in difference form, which rounding must not carry below zero."""
    mixed = exact + sum(w * (other - sent) for w, other in others)
    return torch.maximum(mixed, sum((w * other / 2 for w, other in others), 0 * exact))


def _unbiased(moment: Tensor, beta: float, t: int) -> Tensor:
    return moment / (1 - beta**t) if t else torch.zeros_like(moment)


def _precision(c: Client, v: Tensor, t: int) -> Tensor:
    return c.settings.prior + c.settings.samples * _unbiased(v, c.settings.beta2, t)


def _adam(c: Client, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if c.g is None:
        return m, v
    s, t = c.settings, c.t + 1
    floor = s.prior / s.samples
    m = s.beta1 * m + (1 - s.beta1) * (c.g + floor * c.x)
    v = s.beta2 * v + (1 - s.beta2) * c.g**2
    direction = _unbiased(m, s.beta1, t) / ((_unbiased(v, s.beta2, t) + floor).sqrt() + s.eps)
    c.x = (1 - c.lr * s.weight_decay) * c.x - c.lr * direction
    return m, v


def euclidean(c: Client, m: Tensor, v: Tensor) -> State:
    c.x = c.x + c.pull(c.x)
    return _adam(c, m, v)


def expectation(c: Client, m: Tensor, v: Tensor) -> State:
    s, own = c.settings, c.sent(c.x)
    shift = c.pull(c.x)
    if c.own_moment is not None:
        variance = 1 / _precision(c, v, c.t)
        variance = _mix_positive(variance, c.sent(variance), [(w, o) for w, _, o in c.moments()])
        own_weight = 1 - sum(n.weight for n in c.neighbours)
        spread = sum(n.weight * (n.main - own - shift) ** 2 for n in c.neighbours)
        precision = 1 / (variance + spread + own_weight * shift**2)
        v = torch.maximum((precision - s.prior) / s.samples, _unbiased(m, s.beta1, c.t) ** 2)
        v = v * (1 - s.beta2**c.t)
    c.x = c.x + shift
    m, v = _adam(c, m, v)
    c.moment = 1 / _precision(c, v, c.t + c.active)
    return m, v


def natural(c: Client, m: Tensor, v: Tensor) -> State:
    s, own = c.settings, c.sent(c.x)
    if c.own_moment is None:
        c.x = c.x + c.pull(c.x)
    else:
        precision = _precision(c, v, c.t)
        precision = _mix_positive(precision, c.sent(precision), [(w, o) for w, _, o in c.moments()])
        c.x = c.x + sum(w * other * (x - own) for w, x, other in c.moments()) / precision
        v = ((precision - s.prior) / s.samples).clamp_min(0) * (1 - s.beta2**c.t)
    m, v = _adam(c, m, v)
    c.moment = _precision(c, v, c.t + c.active)
    return m, v


def mix(c: Client) -> State:
    c.x = c.x + c.pull(c.x)
    return ()


def sgd_step(c: Client, m: Tensor) -> State:
    if c.g is not None:
        m = c.settings.beta1 * m + c.g + c.settings.weight_decay * c.x
        c.x = c.x - c.lr * m
    return (m,)


def qgm_step(c: Client, m: Tensor) -> State:
    if c.g is not None:
        beta = c.settings.beta1
        direction = c.g + c.settings.weight_decay * c.x + beta * m
        c.x = c.x - c.lr * direction
        m = beta * m + (1 - beta) * direction
    return (m,)


def qgm_mix(c: Client, m: Tensor) -> State:
    pull = c.pull(c.x)
    c.x = c.x + pull
    return (m - (1 - c.settings.beta1) * pull / c.lr if c.lr > 0 else m,)


def track(c: Client, y: Tensor, previous: Tensor) -> State:
    if c.g is not None:
        g = c.g + c.settings.weight_decay * c.x
        y, previous = y + (g - previous), g
    c.message = y
    return y, previous


def track_step(c: Client, y: Tensor, m: Tensor) -> State:
    y = y + c.pull(y)
    if c.active:
        m = c.settings.beta1 * m + y
        c.x = c.x - c.lr * m
    return y, m


def _own_step(c: Client, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """CorrectedAdam's new second moment, its root, and the step that this gradient asks for."""
    s = c.settings
    if c.g is None:
        return v, _unbiased(v, s.beta2, c.t).sqrt(), torch.zeros_like(v)
    v = s.beta2 * v + (1 - s.beta2) * c.g**2
    root = _unbiased(v, s.beta2, c.t + 1).sqrt()
    return v, root, (1 - s.beta1) * c.lr * (c.g / (root + s.eps) + s.weight_decay * c.x)


def corrected_bank(c: Client, v: Tensor, m: Tensor, bank: Tensor) -> State:
    v, _, step = _own_step(c, v)
    c.x = c.x - c.active * c.settings.spread * c.settings.beta1 * m
    return v, m, bank + step


def corrected_step(c: Client, v: Tensor, m: Tensor, y: Tensor, d: Tensor, *bank: Tensor) -> State:
    s = c.settings
    v, c.moment, step = _own_step(c, v)
    step = step + sum(bank) + y / (c.moment + s.eps) + d
    c.x = c.x - step - c.active * s.spread * s.beta1 * m
    m = m + c.active * s.rate * (step + s.beta1 * m - m)
    return v, m, y, d, *(torch.zeros_like(banked) for banked in bank)


def corrected_mix(c: Client, m: Tensor, y: Tensor, d: Tensor, *second: Tensor) -> State:
    s, own, pull = c.settings, c.sent(c.x), c.pull(c.x)
    root = torch.zeros_like(y) if c.own_moment is None else c.own_moment
    flow = sum(w * (torch.minimum(root, other) + s.eps) * (x - own) for w, x, other in c.moments())
    c.x = c.x + s.mixing * pull
    m = m - c.active * s.rate * s.mixing * pull
    y = s.retention * y - s.correction * flow
    d = s.persistence * d - s.acceleration * pull
    squares = [(w, other**2) for w, _, other in c.moments()]
    mixed = (_mix_positive(_unbiased(v, s.beta2, c.t), root**2, squares) for v in second)
    return m, y, d, *(v * (1 - s.beta2**c.t) for v in mixed)
