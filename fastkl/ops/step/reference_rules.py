"""Every built-in rule in plain torch, to be read beside docs/algorithms.md.

A rule takes a RuleContext and its state tensors. It sets `c.x` and returns the new state.
The client publishes `x`, unless the rule sets `message`.
"""

import torch
from torch import Tensor

from fastkl.ops.step.phase import RuleContext

State = tuple[Tensor, ...]


def _moments(c: RuleContext) -> list[tuple[float, Tensor, Tensor]]:
    return [(w, main, moment) for w, main, moment in c.neighbours if moment is not None]


def _mix_positive(exact: Tensor, sent: Tensor, others: list[tuple[float, Tensor]]) -> Tensor:
    """A weighted mean in difference form, which rounding must not carry below zero."""
    mixed = exact + sum(w * (other - sent) for w, other in others)
    return torch.maximum(mixed, sum((w * other / 2 for w, other in others), 0 * exact))


def _unbiased(moment: Tensor, beta: float, t: int) -> Tensor:
    return moment / (1 - beta**t) if t else torch.zeros_like(moment)


def _precision(c: RuleContext, v: Tensor, t: int) -> Tensor:
    return c.scalars.prior + c.scalars.samples * _unbiased(v, c.scalars.beta2, t)


def _adam(c: RuleContext, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if c.grad is None:
        return m, v
    s, t = c.scalars, c.steps + 1
    floor = s.prior / s.samples
    m = s.beta1 * m + (1 - s.beta1) * (c.grad + floor * c.x)
    v = s.beta2 * v + (1 - s.beta2) * c.grad**2
    direction = _unbiased(m, s.beta1, t) / ((_unbiased(v, s.beta2, t) + floor).sqrt() + s.eps)
    c.x = (1 - c.lr * s.weight_decay) * c.x - c.lr * direction
    return m, v


def euclidean(c: RuleContext, m: Tensor, v: Tensor) -> State:
    c.x = c.x + c.pull(c.published)
    return _adam(c, m, v)


def expectation(c: RuleContext, m: Tensor, v: Tensor) -> State:
    s, own = c.scalars, c.published
    shift = c.pull(own)
    if c.own_moment is not None:
        variance = 1 / _precision(c, v, c.steps)
        others = [(w, other) for w, _, other in _moments(c)]
        variance = _mix_positive(variance, c.as_sent(variance), others)
        own_weight = 1 - sum(n.weight for n in c.neighbours)
        spread = sum(n.weight * (n.main - own - shift) ** 2 for n in c.neighbours)
        precision = 1 / (variance + spread + own_weight * shift**2)
        v = torch.maximum((precision - s.prior) / s.samples, _unbiased(m, s.beta1, c.steps) ** 2)
        v = v * (1 - s.beta2**c.steps)
    c.x = c.x + shift
    m, v = _adam(c, m, v)
    c.moment = 1 / _precision(c, v, c.steps + c.has_grad)
    return m, v


def natural(c: RuleContext, m: Tensor, v: Tensor) -> State:
    s, own = c.scalars, c.published
    if c.own_moment is None:
        c.x = c.x + c.pull(own)
    else:
        precision = _precision(c, v, c.steps)
        others = [(w, other) for w, _, other in _moments(c)]
        precision = _mix_positive(precision, c.as_sent(precision), others)
        c.x = c.x + sum(w * other * (x - own) for w, x, other in _moments(c)) / precision
        v = ((precision - s.prior) / s.samples).clamp_min(0) * (1 - s.beta2**c.steps)
    m, v = _adam(c, m, v)
    c.moment = _precision(c, v, c.steps + c.has_grad)
    return m, v


def mix(c: RuleContext) -> State:
    c.x = c.x + c.pull(c.x)
    return ()


def sgd_step(c: RuleContext, m: Tensor) -> State:
    if c.grad is not None:
        m = c.scalars.beta1 * m + c.grad + c.scalars.weight_decay * c.x
        c.x = c.x - c.lr * m
    return (m,)


def qgm_step(c: RuleContext, m: Tensor) -> State:
    if c.grad is not None:
        beta = c.scalars.beta1
        direction = c.grad + c.scalars.weight_decay * c.x + beta * m
        c.x = c.x - c.lr * direction
        m = beta * m + (1 - beta) * direction
    return (m,)


def qgm_mix(c: RuleContext, m: Tensor) -> State:
    pull = c.pull(c.x)
    c.x = c.x + pull
    return (m - (1 - c.scalars.beta1) * pull / c.lr if c.lr > 0 else m,)


def track(c: RuleContext, y: Tensor, previous: Tensor) -> State:
    if c.grad is not None:
        g = c.grad + c.scalars.weight_decay * c.x
        y, previous = y + (g - previous), g
    c.message = y
    return y, previous


def track_step(c: RuleContext, y: Tensor, m: Tensor) -> State:
    y = y + c.pull(y)
    if c.has_grad:
        m = c.scalars.beta1 * m + y
        c.x = c.x - c.lr * m
    return y, m


def _momentum(c: RuleContext) -> float:
    """CorrectedAdam's β₁. It starts at 0, so that a step has its full length while m builds up."""
    s = c.scalars
    missing = s.beta1 * (1 - s.rate * (1 - s.beta1)) ** (s.spread * c.steps)
    most = max(1 - s.beta1, s.longest_own_step / max(c.lr, 1e-30))
    return 1 - min((1 - s.beta1) / (1 - missing), most)


def _own_step(c: RuleContext, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """CorrectedAdam's new second moment, its root, and the step that this gradient asks for."""
    s = c.scalars
    if c.grad is None:
        return v, _unbiased(v, s.beta2, c.steps).sqrt(), torch.zeros_like(v)
    # Without a gradient v falls no faster than y, or the rounding left in y would grow in y/√v.
    v = torch.maximum(s.beta2 * v + (1 - s.beta2) * c.grad**2, s.retention * v - 1e4 * c.grad**2)
    root = _unbiased(v, s.beta2, c.steps + 1).sqrt()
    return v, root, (1 - _momentum(c)) * c.lr * (c.grad / (root + s.eps) + s.weight_decay * c.x)


def _corrected_mix(c: RuleContext, v: Tensor, m: Tensor, y: Tensor, d: Tensor) -> State:
    """Mixes the last round's messages, if this step has any."""
    if (root := c.own_moment) is None:
        return v, m, y, d
    s, own, pull = c.scalars, c.published, c.pull(c.published)
    flow = sum(w * (torch.minimum(root, other) + s.eps) * (x - own) for w, x, other in _moments(c))
    c.x = c.x + s.mixing * pull
    if s.fresh_moments:
        squares = [(w, other**2) for w, _, other in _moments(c)]
        v = _mix_positive(_unbiased(v, s.beta2, c.steps), root**2, squares) * (1 - s.beta2**c.steps)
    m = m - c.has_grad * s.rate * s.mixing * pull
    return v, m, s.retention * y - s.correction * flow, s.persistence * d - s.acceleration * pull


def corrected_bank(c: RuleContext, v: Tensor, m: Tensor, bank: Tensor, *y_and_d: Tensor) -> State:
    if y_and_d:
        v, m, y, d = _corrected_mix(c, v, m, *y_and_d)
        y_and_d = y, d
    v, _, step = _own_step(c, v)
    c.x = c.x - c.has_grad * c.scalars.spread * _momentum(c) * m
    return v, m, bank + step, *y_and_d


def corrected_step(
    c: RuleContext, v: Tensor, m: Tensor, y: Tensor, d: Tensor, *bank: Tensor
) -> State:
    s = c.scalars
    v, m, y, d = _corrected_mix(c, v, m, y, d)
    v, c.moment, step = _own_step(c, v)
    step = step + sum(bank) + y / (c.moment + s.eps) + d
    c.x = c.x - step - c.has_grad * s.spread * _momentum(c) * m
    m = m + c.has_grad * s.rate * (step + _momentum(c) * m - m)
    return v, m, y, d, *(torch.zeros_like(banked) for banked in bank)
