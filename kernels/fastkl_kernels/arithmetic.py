"""Exactly rounded arithmetic, and Adam's bias correction."""

import triton
import triton.language as tl


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """In float32, Triton's own division and square root are approximate."""
    if b.dtype == tl.float32:
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def invert(value: tl.tensor) -> tl.tensor:
    return divide(tl.full(value.shape, 1, value.dtype), value)


@triton.jit
def sqrt(value: tl.tensor) -> tl.tensor:
    if value.dtype == tl.float32:
        root = tl.sqrt_rn(value)
    else:
        root = tl.sqrt(value)
    return root


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Keeps a NaN in `a`, so that it reaches the check of the message."""
    return tl.where(a < b, b, a)


@triton.jit
def bias(log_beta: tl.tensor, t: tl.tensor) -> tl.tensor:
    """1 − βᵗ. Near 0 the subtraction would cancel in float32, so a series stands in."""
    u = t * log_beta
    result = 1 - tl.exp(u)
    if u.dtype == tl.float32:
        tail = 1 / 24 + u * (1 / 120 + u * (1 / 720))
        result = tl.where(u > -0.2, -u * (1 + u * (1 / 2 + u * (1 / 6 + u * tail))), result)
    return result


@triton.jit
def unbias(log_beta: tl.tensor, t: tl.tensor) -> tl.tensor:
    """1 / (1 − βᵗ), or 0 before the first update."""
    return tl.where(t > 0, invert(bias(log_beta, tl.maximum(t, 1))), 0)
