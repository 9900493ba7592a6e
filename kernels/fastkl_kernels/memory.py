"""Loads, stores and rounding. A mask of None marks a whole, aligned block."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """Without the promise of alignment, Triton moves one element at a time."""
    base = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        base = tl.multiple_of(base, 16)
    return base


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is None:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=mask, other=0)
    return values


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even. To bfloat16 the interpreter would truncate, where a GPU rounds."""
    if DTYPE.primitive_bitwidth == 16:
        value = value.to(tl.float32)
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(DTYPE)
    return result


@triton.jit
def widen(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if value.dtype.primitive_bitwidth == 16:
        value = value.to(tl.float32)
    return value.to(DTYPE)


@triton.jit
def rounded(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return widen(narrow(value, DTYPE), value.dtype)


@triton.jit
def positions(strides: tl.tensor, first: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Where a flat buffer's elements lie in a tensor. Entry 0 has no dimensions: the same place."""
    rank = tl.load(strides + first)
    position = tl.where(rank == 0, index, 0)
    dimension = 0
    while dimension < rank:
        size = tl.load(strides + first + 1 + 2 * dimension)
        position += (index % size) * tl.load(strides + first + 2 + 2 * dimension)
        index = index // size
        dimension += 1
    return position
