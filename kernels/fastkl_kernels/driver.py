"""The one kernel. It finds a block's tensors, sums over the neighbours, and applies a rule."""

from typing import TypeAlias

import triton
import triton.language as tl

from fastkl_kernels import scalars as S
from fastkl_kernels.memory import load, narrow, pointer, positions, rounded, widen

# The columns of fastkl.ops.table.Table, and fastkl.flat's constant.
PARAM, GRAD, OFFSET, COUNT, GROUP, FROZEN, PARAM_WALK, GRAD_WALK = map(tl.constexpr, range(8))
ROW_COLUMNS = tl.constexpr(10)
HEADER = tl.constexpr(32)

Block: TypeAlias = tl.tensor
Many: TypeAlias = tl.tuple


@triton.jit(do_not_specialize=["degree"])
def step_kernel(
    blocks: Block,  # per program: its row, and its number within the row
    rows: Block,
    walks: Block,
    settings: Block,
    lr_addresses: Block,  # per group: where a learning rate on the device is, or 0
    steps: Block,
    tickets: Block,
    state: Many,
    residual: Block,
    neighbours: Block,  # per neighbour: the addresses of its main vector and moment
    weights: Block,
    degree: Block,
    own_moment: Block,
    outbox: Block,
    outbox_moment: Block,
    loss_scale: Block,
    overflow: Block,
    RULE: tl.constexpr,
    TERMS: tl.constexpr,
    WRITTEN: tl.constexpr,  # a bit per state vector
    GRADIENT: tl.constexpr,
    MIXES_STATE: tl.constexpr,  # whether messages hold the first state vector, not the weights
    PARAM_DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    WIRE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number = tl.load(blocks + 2 * tl.program_id(0))
    start = tl.load(blocks + 2 * tl.program_id(0) + 1) * BLOCK
    row = rows + number * ROW_COLUMNS
    count, group = tl.load(row + COUNT), tl.load(row + GROUP)
    settings += group * S.COLUMNS

    lr = tl.load(settings + S.LR)
    if lr_addresses is not None:
        lr_address = tl.load(lr_addresses + group)
        if lr_address != 0:
            lr = tl.load(pointer(lr_address, lr.dtype, False))
    gain = tl.load(settings + S.GAIN)
    if loss_scale is not None:
        gain = S.divide(gain, tl.load(loss_scale).to(gain.dtype))
    active = tl.load(row + GRAD) != 0
    if overflow is not None:
        active &= tl.load(overflow) == 0
    before = tl.load(steps + number)
    after = before
    if GRADIENT:
        after += active.to(before.dtype)
    step = settings, lr, before, after, active

    addresses = tl.load(row + PARAM) | tl.load(row + GRAD)
    walked = tl.load(row + PARAM_WALK) | tl.load(row + GRAD_WALK)
    if (start + BLOCK <= count) & (addresses % 16 == 0) & (walked == 0):
        whole = start + tl.arange(0, BLOCK)
        _block(
            row, whole, whole, whole, None, step, gain, state, residual,
            neighbours, weights, degree, own_moment, outbox, outbox_moment,
            RULE, TERMS, WRITTEN, GRADIENT, MIXES_STATE, PARAM_DTYPE, GRAD_DTYPE, WIRE,
        )  # fmt: skip
    else:
        # In pieces, or an address for every element would take the whole kernel's registers.
        end = tl.minimum(start + BLOCK, count)
        while start < end:
            index = start + tl.arange(0, BLOCK // 4)
            in_param = positions(walks, tl.load(row + PARAM_WALK), index)
            in_grad = positions(walks, tl.load(row + GRAD_WALK), index)
            _block(
                row, index, in_param, in_grad, index < count, step, gain, state, residual,
                neighbours, weights, degree, own_moment, outbox, outbox_moment,
                RULE, TERMS, WRITTEN, GRADIENT, MIXES_STATE, PARAM_DTYPE, GRAD_DTYPE, WIRE,
            )  # fmt: skip
            start += BLOCK // 4

    if GRADIENT:
        # The row's last program to get here advances the count, which by then all have read.
        tl.debug_barrier()
        if (tl.atomic_add(tickets + number, 1) + 1).to(tl.int64) * BLOCK >= count:
            tl.store(steps + number, after)
            tl.store(tickets + number, 0)


@triton.jit
def _block(
    row: Block,
    index: Block,
    in_param: Block,
    in_grad: Block,
    mask: Block,
    step: Many,
    gain: Block,
    state: Many,
    residual: Block,
    neighbours: Block,
    weights: Block,
    degree: Block,
    own_moment: Block,
    outbox: Block,
    outbox_moment: Block,
    RULE: tl.constexpr,
    TERMS: tl.constexpr,
    WRITTEN: tl.constexpr,
    GRADIENT: tl.constexpr,
    MIXES_STATE: tl.constexpr,
    PARAM_DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    WIRE: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = gain.dtype
    KAHAN: tl.constexpr = PARAM_DTYPE.primitive_bitwidth == 16
    flat = tl.multiple_of(tl.load(row + OFFSET), 16) + index
    frozen = tl.load(row + FROZEN) != 0

    param = pointer(tl.load(row + PARAM), PARAM_DTYPE, mask is None) + in_param
    x = widen(load(param, mask), DTYPE)
    if KAHAN:
        exact = x + load(residual + flat, mask)
        # A residual that would round to another weight belongs to one since overwritten.
        x = tl.where(rounded(exact, PARAM_DTYPE) == x, exact, x)
    g = tl.zeros_like(x)
    if GRADIENT:  # noqa: SIM102 (one test is settled when compiling, the other when running)
        if step[4]:
            grad = pointer(tl.load(row + GRAD), GRAD_DTYPE, mask is None) + in_grad
            g = widen(load(grad, mask), DTYPE) * gain
    values: Many = ()
    for k in tl.static_range(len(state)):
        values = values + (load(state[k] + flat, mask),)  # noqa: RUF005 (Triton has no unpacking)

    if neighbours is None:
        sums: Many = tl.zeros_like(gain), tl.zeros_like(x)
    else:
        own = rounded(values[0] if MIXES_STATE else x, WIRE)
        heard = tl.where(frozen, 0, degree)
        sums = _sums(own, own_moment, flat, mask, neighbours, weights, heard, step[0], TERMS, WIRE)
    x, values, main, moment = RULE(x, g, values, sums, step, WIRE)

    if not frozen:
        tl.store(param, narrow(x, PARAM_DTYPE), mask=mask)
        if KAHAN:
            tl.store(residual + flat, rounded(x, tl.float32) - rounded(x, PARAM_DTYPE), mask=mask)
        for k in tl.static_range(len(state)):
            if (WRITTEN >> k) & 1:
                tl.store(state[k] + flat, values[k], mask=mask)
    if outbox is not None:
        poison = _publish(outbox + HEADER + flat, main, mask)
        if outbox_moment is not None:
            poison += _publish(outbox_moment + flat, moment, mask)
        bad = poison != 0
        if mask is not None:
            bad &= mask
        if tl.max(bad.to(tl.int32)) != 0:
            tl.store(outbox, narrow(tl.full((), 1, DTYPE), WIRE))


@triton.jit
def _sums(
    own: Block,
    own_moment: Block,
    flat: Block,
    mask: Block,
    neighbours: Block,
    weights: Block,
    degree: Block,
    settings: Block,
    TERMS: tl.constexpr,
    WIRE: tl.constexpr,
) -> Many:
    taken = tl.zeros((), own.dtype)
    pull, first, second = tl.zeros_like(own), tl.zeros_like(own), tl.zeros_like(own)
    if own_moment is not None:
        own_published = widen(load(own_moment + flat, mask), own.dtype)
    j = 0
    while j < degree:
        main = pointer(tl.load(neighbours + 2 * j), WIRE, True)
        if widen(tl.load(main), own.dtype) == 0:
            weight = tl.load(weights + j)
            delta = widen(load(main + HEADER + flat, mask), own.dtype) - own
            taken += weight
            pull += weight * delta
            if own_moment is not None:
                moments = pointer(tl.load(neighbours + 2 * j + 1), WIRE, True)
                moment = widen(load(moments + flat, mask), own.dtype)
                terms = TERMS(delta, moment, own_published, settings)
                first += weight * terms[0]
                second += weight * terms[1]
        j += 1
    if own_moment is None:
        sums: Many = taken, pull
    else:
        sums = taken, pull, first, second, own_published
    return sums


@triton.jit
def _publish(pointers: Block, value: Block, mask: Block) -> Block:
    """Returns 0 where what it stored is finite, and NaN elsewhere."""
    stored = narrow(value, pointers.dtype.element_ty)
    tl.store(pointers, stored, mask=mask)
    return widen(stored, value.dtype) * 0
