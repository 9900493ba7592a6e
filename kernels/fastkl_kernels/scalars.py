"""A parameter's scalars for one pass, as the rules read them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from fastkl_kernels.arithmetic import divide

COLUMNS = tl.constexpr(24)
"""Those of `fastkl.ops.GroupScalars`, then those that `extend` adds."""


class Scalars(NamedTuple):
    """The group's columns in their order, then what is known of this parameter's step."""

    lr: tl.tensor
    beta1: tl.tensor
    beta2: tl.tensor
    eps: tl.tensor
    weight_decay: tl.tensor
    grad_scale: tl.tensor
    prior: tl.tensor
    samples: tl.tensor
    mixing: tl.tensor
    correction: tl.tensor
    retention: tl.tensor
    acceleration: tl.tensor
    persistence: tl.tensor
    rate: tl.tensor
    spread: tl.tensor
    fresh_moments: tl.tensor
    longest_own_step: tl.tensor
    one_minus_beta1: tl.tensor
    one_minus_beta2: tl.tensor
    log_beta1: tl.tensor
    log_beta2: tl.tensor
    floor: tl.tensor
    per_sample: tl.tensor
    log_build_up: tl.tensor
    has_grad: tl.tensor
    steps_before: tl.tensor
    steps_after: tl.tensor


def extend(scalars: Sequence[float]) -> list[float]:
    """Adds what would lose precision in float32, or cost each thread a division."""
    _, beta1, beta2, _, _, _, prior, samples, *_, rate, spread, _, _ = scalars
    logs = [math.log(beta) if beta else -1e4 for beta in (beta1, beta2)]
    log_build_up = spread * math.log1p(-rate * (1 - beta1))
    return [*scalars, 1 - beta1, 1 - beta2, *logs, prior / samples, 1 / samples, log_build_up]


@triton.jit
def load_scalars(
    scalars: tl.tensor,
    lr_addresses: tl.tensor,
    loss_scale: tl.tensor,
    group: tl.tensor,
    has_grad: tl.tensor,
    steps_before: tl.tensor,
    steps_after: tl.tensor,
) -> Scalars:
    """The compiler drops the loads that a rule does not use."""
    at = scalars + group * COLUMNS
    lr, grad_scale = tl.load(at), tl.load(at + 5)
    if lr_addresses is not None:
        lr_address = tl.load(lr_addresses + group)
        if lr_address != 0:
            lr = tl.load(lr_address.to(tl.pointer_type(lr.dtype)))
    if loss_scale is not None:
        grad_scale = divide(grad_scale, tl.load(loss_scale).to(grad_scale.dtype))
    return Scalars(
        lr, tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), grad_scale,
        tl.load(at + 6), tl.load(at + 7), tl.load(at + 8), tl.load(at + 9), tl.load(at + 10),
        tl.load(at + 11), tl.load(at + 12), tl.load(at + 13), tl.load(at + 14), tl.load(at + 15),
        tl.load(at + 16), tl.load(at + 17), tl.load(at + 18), tl.load(at + 19), tl.load(at + 20),
        tl.load(at + 21), tl.load(at + 22), tl.load(at + 23), has_grad, steps_before, steps_after,
    )  # fmt: skip
