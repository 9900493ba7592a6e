"""The rules of docs/algorithms.md, as pure functions of one block.

A rule takes the weights, the gradient, its state vectors, the sums over the neighbours and the
scalars. MOMENTS says whether this exchange's messages hold a moment. If they can, the rule has a
function `<name>_terms` that says what to sum for each neighbour.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from fastkl_kernels.arithmetic import bias, divide, invert, maximum, sqrt, unbias
from fastkl_kernels.memory import rounded
from fastkl_kernels.neighbours import Sums, Terms
from fastkl_kernels.scalars import Scalars

Block: TypeAlias = tl.tensor
Many: TypeAlias = tl.tuple


class Update(NamedTuple):
    """What a rule returns. The driver stores `message` and `moment` only where they are sent."""

    x: Block
    state: Many
    message: Block
    moment: Block


@triton.jit
def _mix_positive(exact: Block, sent: Block, weight_sum: Block, received: Block) -> Block:
    """A weighted mean in difference form, which rounding must not carry below zero."""
    return maximum(exact + (received - weight_sum * sent), received * 0.5)


@triton.jit
def _precision(v: Block, s: Scalars, steps: Block) -> Block:
    return s.prior + s.samples * unbias(s.log_beta2, steps) * v


@triton.jit
def _second_moment(precision: Block, least: Block, s: Scalars) -> Block:
    unbiased = (precision - s.prior) * s.per_sample
    return maximum(unbiased, least) * bias(s.log_beta2, s.steps_before)


@triton.jit
def _adam(x: Block, g: Block, m: Block, v: Block, s: Scalars) -> Many:
    if s.has_grad:
        m += s.one_minus_beta1 * (g + s.floor * x - m)
        v = s.beta2 * v + s.one_minus_beta2 * g * g
        length = s.lr * unbias(s.log_beta1, s.steps_after)
        scale = sqrt(v * unbias(s.log_beta2, s.steps_after) + s.floor)
        x *= 1 - s.lr * s.weight_decay
        x -= divide(length * m, scale + s.eps)
    return x, m, v


@triton.jit
def euclidean(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    m, v = state
    x, m, v = _adam(x + sums.pull, g, m, v, s)
    return Update(x, (m, v), x, v)


@triton.jit
def expectation_terms(delta: Block, variance: Block, own_variance: Block, s: Scalars) -> Terms:
    return Terms(variance, delta * delta)


@triton.jit
def expectation(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    m, v = state
    if MOMENTS:  # noqa: SIM102 (one test is settled when compiling, the other when running)
        if sums.mixes:
            variances, squares = sums.terms
            spread = maximum(squares - sums.pull * sums.pull, 0)
            precision = _precision(v, s, s.steps_before)
            if precision.dtype == SENT_AS:
                # With no rounding to cancel, this client's variance need not be worked out.
                kept = tl.maximum(1 - sums.weight_sum, 0)
                precision = divide(precision, kept + precision * (variances + spread))
            else:
                variance = invert(precision)
                sent = rounded(variance, SENT_AS)
                mixed = _mix_positive(variance, sent, sums.weight_sum, variances)
                precision = invert(mixed + spread)
            mean = m * unbias(s.log_beta1, s.steps_before)
            v = _second_moment(precision, mean * mean, s)
    x, m, v = _adam(x + sums.pull, g, m, v, s)
    return Update(x, (m, v), x, invert(_precision(v, s, s.steps_after)))


@triton.jit
def natural_terms(delta: Block, precision: Block, own_precision: Block, s: Scalars) -> Terms:
    return Terms(precision, precision * delta)


@triton.jit
def natural(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    m, v = state
    if MOMENTS:
        if sums.mixes:
            precisions, weighted_pull = sums.terms
            precision = _precision(v, s, s.steps_before)
            sent = rounded(precision, SENT_AS)
            precision = _mix_positive(precision, sent, sums.weight_sum, precisions)
            v = _second_moment(precision, 0, s)
            x += divide(weighted_pull, precision)
    else:
        x += sums.pull
    x, m, v = _adam(x, g, m, v, s)
    return Update(x, (m, v), x, _precision(v, s, s.steps_after))


@triton.jit
def mix(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    return Update(x + sums.pull, state, x, x)


@triton.jit
def sgd_step(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    (m,) = state
    if s.has_grad:
        m = s.beta1 * m + g + s.weight_decay * x
        x -= s.lr * m
    return Update(x, (m,), x, x)


@triton.jit
def qgm_step(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    (m,) = state
    if s.has_grad:
        carried = s.beta1 * m
        direction = g + s.weight_decay * x + carried
        m = carried + s.one_minus_beta1 * direction
        x -= s.lr * direction
    return Update(x, (m,), x, x)


@triton.jit
def qgm_mix(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    (m,) = state
    if s.lr > 0:
        m -= divide(s.one_minus_beta1, s.lr) * sums.pull
    return Update(x + sums.pull, (m,), x, x)


@triton.jit
def track(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    y, previous = state
    if s.has_grad:
        decayed = g + s.weight_decay * x
        y += decayed - previous
        previous = decayed
    return Update(x, (y, previous), y, x)


@triton.jit
def track_step(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    y, m = state
    y += sums.pull
    if s.has_grad:
        m = s.beta1 * m + y
        x -= s.lr * m
    return Update(x, (y, m), x, x)


@triton.jit
def corrected_step_terms(delta: Block, root: Block, own_root: Block, s: Scalars) -> Terms:
    return Terms((tl.minimum(own_root, root) + s.eps) * delta, root * root)


corrected_bank_terms = corrected_step_terms


@triton.jit
def _own_share(s: Scalars) -> Block:
    built_up = bias(s.log_build_up, s.steps_before)
    share = divide(s.one_minus_beta1, s.one_minus_beta1 + s.beta1 * built_up)
    most = divide(s.longest_own_step, tl.maximum(s.lr, 1e-30))
    return tl.minimum(share, tl.maximum(s.one_minus_beta1, most))


@triton.jit
def _corrected_moment(v: Block, g: Block, s: Scalars) -> Block:
    return maximum(s.beta2 * v + s.one_minus_beta2 * g * g, s.retention * v - 1e4 * g * g)


@triton.jit
def _corrected_mix(
    x: Block, v: Block, m: Block, y: Block, d: Block, sums: Sums, s: Scalars
) -> Many:
    if sums.mixes:
        flow, squares = sums.terms
        x += s.mixing * sums.pull
        if s.has_grad:
            m -= s.rate * s.mixing * sums.pull
        if s.fresh_moments != 0:
            own, sent = v * unbias(s.log_beta2, s.steps_before), sums.own_moment * sums.own_moment
            v = _mix_positive(own, sent, sums.weight_sum, squares)
            v *= bias(s.log_beta2, s.steps_before)
        y = s.retention * y - s.correction * flow
        d = s.persistence * d - s.acceleration * sums.pull
    return x, v, m, y, d


@triton.jit
def corrected_bank(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    share = _own_share(s)
    if len(state) == 5:
        v, m, bank, y, d = state
        if MOMENTS:
            x, v, m, y, d = _corrected_mix(x, v, m, y, d, sums, s)
    else:
        v, m, bank = state
        y, d = x, x
    if s.has_grad:
        v = _corrected_moment(v, g, s)
        root = sqrt(v * unbias(s.log_beta2, s.steps_after))
        bank += (divide(g, root + s.eps) + s.weight_decay * x) * (share * s.lr)
        x -= s.spread * (1 - share) * m
    return Update(x, (v, m, bank, y, d), x, x)


@triton.jit
def corrected_step(
    x: Block,
    g: Block,
    state: Many,
    sums: Sums,
    s: Scalars,
    MOMENTS: tl.constexpr,
    SENT_AS: tl.constexpr,
) -> Update:
    share = _own_share(s)
    if len(state) == 5:
        v, m, y, d, bank = state
    else:
        v, m, y, d = state
        bank = tl.zeros_like(x)
    if MOMENTS:
        x, v, m, y, d = _corrected_mix(x, v, m, y, d, sums, s)
    scaled, step = y, d + bank
    if s.has_grad:
        v = _corrected_moment(v, g, s)
        scaled += share * s.lr * g
        step += share * s.lr * s.weight_decay * x
    root = sqrt(v * unbias(s.log_beta2, s.steps_after))
    step += divide(scaled, root + s.eps)
    if s.has_grad:
        x -= s.spread * (1 - share) * m
        m += s.rate * (step - share * m)
    return Update(x - step, (v, m, y, d, tl.zeros_like(x)), x - step, root)
