"""The rules of docs/algorithms.md, as pure functions of one block.

A rule takes the weights, the gradient, its state vectors, the neighbour sums and the step. It
returns the weights, the state, and the main vector and moment to publish.

The sums are Σw and Σwδ, with δ = q(xⱼ) − q(xᵢ). When messages hold a moment, Σw of the rule's two
terms and the client's own moment follow. The step is the group's settings, the learning rate, the
updates taken before and after this pass, and whether there is a gradient.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from fastkl_kernels import scalars as S
from fastkl_kernels.memory import rounded
from fastkl_kernels.scalars import bias, divide, invert, maximum, sqrt, unbias

Block: TypeAlias = tl.tensor
Many: TypeAlias = tl.tuple


@triton.jit
def _mix_positive(exact: Block, sent: Block, taken: Block, heard: Block) -> Block:
    """A weighted mean in difference form, which rounding must not carry below zero."""
    return maximum(exact + (heard - taken * sent), heard * 0.5)


@triton.jit
def _precision(v: Block, settings: Block, t: Block) -> Block:
    scale = tl.load(settings + S.SAMPLES) * unbias(tl.load(settings + S.LOG_BETA2), t)
    return tl.load(settings + S.PRIOR) + scale * v


@triton.jit
def _second_moment(precision: Block, least: Block, settings: Block, t: Block) -> Block:
    unbiased = (precision - tl.load(settings + S.PRIOR)) * tl.load(settings + S.PER_SAMPLE)
    return maximum(unbiased, least) * bias(tl.load(settings + S.LOG_BETA2), t)


@triton.jit
def _adam(x: Block, g: Block, m: Block, v: Block, step: Many) -> Many:
    settings, lr, _, t, active = step
    if active:
        floor = tl.load(settings + S.FLOOR)
        m += tl.load(settings + S.FRESH1) * (g + floor * x - m)
        v = tl.load(settings + S.BETA2) * v + tl.load(settings + S.FRESH2) * g * g
        length = lr * unbias(tl.load(settings + S.LOG_BETA1), t)
        scale = sqrt(v * unbias(tl.load(settings + S.LOG_BETA2), t) + floor)
        x *= 1 - lr * tl.load(settings + S.WEIGHT_DECAY)
        x -= divide(length * m, scale + tl.load(settings + S.EPS))
    return x, m, v


@triton.jit
def euclidean(x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr) -> Many:
    x, m, v = _adam(x + sums[1], g, state[0], state[1], step)
    return x, (m, v), x, v


@triton.jit
def expectation_terms(delta: Block, moment: Block, own_moment: Block, settings: Block) -> Many:
    return moment, delta * delta


@triton.jit
def expectation(
    x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr
) -> Many:
    m, v = state
    settings, _, before, after, _ = step
    if len(sums) > 2:
        taken, pull, variances, squares, _ = sums
        variance = invert(_precision(v, settings, before))
        variance = _mix_positive(variance, rounded(variance, WIRE), taken, variances)
        variance += maximum(squares - pull * pull, 0)
        mean = m * unbias(tl.load(settings + S.LOG_BETA1), before)
        v = _second_moment(invert(variance), mean * mean, settings, before)
    x, m, v = _adam(x + sums[1], g, m, v, step)
    return x, (m, v), x, invert(_precision(v, settings, after))


@triton.jit
def natural_terms(delta: Block, moment: Block, own_moment: Block, settings: Block) -> Many:
    return moment, moment * delta


@triton.jit
def natural(x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr) -> Many:
    m, v = state
    settings, _, before, after, _ = step
    if len(sums) > 2:
        precision = _precision(v, settings, before)
        precision = _mix_positive(precision, rounded(precision, WIRE), sums[0], sums[2])
        v = _second_moment(precision, 0, settings, before)
        x += divide(sums[3], precision)
    else:
        x += sums[1]
    x, m, v = _adam(x, g, m, v, step)
    return x, (m, v), x, _precision(v, settings, after)


@triton.jit
def mix(x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr) -> Many:
    return x + sums[1], state, x, x


@triton.jit
def sgd_step(x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr) -> Many:
    m = state[0]
    settings, lr, _, _, active = step
    if active:
        m = tl.load(settings + S.BETA1) * m + g + tl.load(settings + S.WEIGHT_DECAY) * x
        x -= lr * m
    return x, (m,), x, x


@triton.jit
def qgm_step(x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr) -> Many:
    m = state[0]
    settings, lr, _, _, active = step
    if active:
        carried = tl.load(settings + S.BETA1) * m
        direction = g + tl.load(settings + S.WEIGHT_DECAY) * x + carried
        m = carried + tl.load(settings + S.FRESH1) * direction
        x -= lr * direction
    return x, (m,), x, x


@triton.jit
def qgm_mix(x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr) -> Many:
    m = state[0]
    settings, lr, _, _, _ = step
    if lr > 0:
        m -= divide(tl.load(settings + S.FRESH1), lr) * sums[1]
    return x + sums[1], (m,), x, x


@triton.jit
def track(x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr) -> Many:
    y, previous = state
    settings, _, _, _, active = step
    if active:
        decayed = g + tl.load(settings + S.WEIGHT_DECAY) * x
        y += decayed - previous
        previous = decayed
    return x, (y, previous), y, x


@triton.jit
def track_step(x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr) -> Many:
    y, m = state[0] + sums[1], state[1]
    settings, lr, _, _, active = step
    if active:
        m = tl.load(settings + S.BETA1) * m + y
        x -= lr * m
    return x, (y, m), x, x


@triton.jit
def _own_step(x: Block, g: Block, v: Block, step: Many) -> Many:
    """CorrectedAdam's new second moment, its root, and the step that this gradient asks for."""
    settings, lr, _, t, active = step
    if active:
        v = tl.load(settings + S.BETA2) * v + tl.load(settings + S.FRESH2) * g * g
    root = sqrt(v * unbias(tl.load(settings + S.LOG_BETA2), t))
    asked = tl.zeros_like(x)
    if active:
        asked = divide(g, root + tl.load(settings + S.EPS)) + tl.load(settings + S.WEIGHT_DECAY) * x
        asked *= tl.load(settings + S.FRESH1) * lr
    return v, root, asked


@triton.jit
def corrected_bank(
    x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr
) -> Many:
    v, m, bank = state
    settings, _, _, _, active = step
    v, root, asked = _own_step(x, g, v, step)
    if active:
        x -= tl.load(settings + S.SPREAD) * tl.load(settings + S.BETA1) * m
    return x, (v, m, bank + asked), x, root


@triton.jit
def corrected_step(
    x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr
) -> Many:
    m, y, d = state[1], state[2], state[3]
    settings, _, _, _, active = step
    v, root, move = _own_step(x, g, state[0], step)
    move += divide(y, root + tl.load(settings + S.EPS)) + d
    if len(state) == 5:
        move += state[4]
    if active:
        carried = tl.load(settings + S.SPREAD) * tl.load(settings + S.BETA1) * m
        m += tl.load(settings + S.RATE) * (move - tl.load(settings + S.FRESH1) * m)
        move += carried
    return x - move, (v, m, y, d, tl.zeros_like(x)), x - move, root


@triton.jit
def corrected_mix_terms(delta: Block, root: Block, own_root: Block, settings: Block) -> Many:
    return (tl.minimum(own_root, root) + tl.load(settings + S.EPS)) * delta, root * root


@triton.jit
def corrected_mix(
    x: Block, g: Block, state: Many, sums: Many, step: Many, WIRE: tl.constexpr
) -> Many:
    m, y, d, v = state[0], state[1], state[2], state[len(state) - 1]
    settings, _, t, _, active = step
    taken, pull, flow, squares, root = sums
    shift = tl.load(settings + S.MIXING) * pull
    if active:
        m -= tl.load(settings + S.RATE) * shift
    y = tl.load(settings + S.RETENTION) * y - tl.load(settings + S.CORRECTION) * flow
    d = tl.load(settings + S.PERSISTENCE) * d - tl.load(settings + S.ACCELERATION) * pull
    if len(state) == 4:
        log_beta = tl.load(settings + S.LOG_BETA2)
        v = _mix_positive(v * unbias(log_beta, t), root * root, taken, squares) * bias(log_beta, t)
    return x + shift, (m, y, d, v), x, x
