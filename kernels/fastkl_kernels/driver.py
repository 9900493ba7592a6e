"""The step kernel. It finds a block's tensors, sums over the neighbours, and applies a rule."""

from typing import TypeAlias

import triton
import triton.language as tl

from fastkl_kernels import codec
from fastkl_kernels.memory import load, narrow, pointer, positions, rounded, widen
from fastkl_kernels.neighbours import HEADER, sum_neighbours
from fastkl_kernels.scalars import Scalars, load_scalars
from fastkl_kernels.table import Row, load_row

Block: TypeAlias = tl.tensor
Many: TypeAlias = tl.tuple


@triton.jit(do_not_specialize=["degree"])
def step_kernel(
    blocks: Block,  # per program: its row, and its number within the row
    rows: Block,
    addresses: Block,  # per row: of the parameter and its gradient
    strides: Block,
    scalars: Block,
    lr_addresses: Block,  # per group: where a learning rate on the device is, or 0
    steps: Block,
    tickets: Block,
    state: Many,
    residual: Block,
    neighbours: Block,  # per neighbour: the addresses of its main vector and moment
    weights: Block,
    degree: Block,
    own_main: Block,
    own_moment: Block,
    outbox: Block,
    outbox_moment: Block,
    sum_header: Block,  # of RelayAdam's sum, which stands in for the gradients
    sum_records: Block,
    loss_scale: Block,
    overflow: Block,
    RULE: tl.constexpr,
    TERMS: tl.constexpr,
    WRITTEN: tl.constexpr,  # a bit per state vector
    GRADIENT: tl.constexpr,
    MIXES_STATE: tl.constexpr,  # whether messages hold the first state vector, not the weights
    PARAM_DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    MESSAGE_DTYPE: tl.constexpr,
    SUM_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number = tl.load(blocks + 2 * tl.program_id(0))
    start = tl.load(blocks + 2 * tl.program_id(0) + 1) * BLOCK
    row = load_row(rows, addresses, number)

    has_grad = row.grad != 0
    if sum_header is not None:
        has_grad = tl.load(sum_header + codec.PRESENT + number) != 0
    if overflow is not None:
        has_grad &= tl.load(overflow) == 0
    before = tl.load(steps + row.step)
    after = before
    if GRADIENT:
        after += has_grad.to(before.dtype)
    s = load_scalars(scalars, lr_addresses, loss_scale, row.group, has_grad, before, after)

    aligned = (row.param | row.grad) % 16 == 0
    dense = (row.param_strides | row.grad_strides) == 0
    if (start + BLOCK <= row.length) & aligned & dense:
        whole = start + tl.arange(0, BLOCK)
        _block(
            row, whole, whole, whole, None, s, state, residual,
            neighbours, weights, degree, own_main, own_moment, outbox, outbox_moment,
            sum_records, RULE, TERMS, WRITTEN, GRADIENT, MIXES_STATE, PARAM_DTYPE, GRAD_DTYPE,
            MESSAGE_DTYPE, SUM_BITS,
        )  # fmt: skip
    else:
        # In pieces, or an address for every element would take the whole kernel's registers.
        end = tl.minimum(start + BLOCK, row.length)
        while start < end:
            index = start + tl.arange(0, BLOCK // 4)
            in_param = positions(strides, row.param_strides, index)
            in_grad = positions(strides, row.grad_strides, index)
            _block(
                row, index, in_param, in_grad, index < row.length, s, state, residual,
                neighbours, weights, degree, own_main, own_moment, outbox, outbox_moment,
                sum_records, RULE, TERMS, WRITTEN, GRADIENT, MIXES_STATE, PARAM_DTYPE, GRAD_DTYPE,
                MESSAGE_DTYPE, SUM_BITS,
            )  # fmt: skip
            start += BLOCK // 4

    if GRADIENT:
        # The row's last program to get here advances the count, which by then all have read.
        tl.debug_barrier()
        if (tl.atomic_add(tickets + number, 1) + 1).to(tl.int64) * BLOCK >= row.length:
            tl.store(steps + row.step, after)
            tl.store(tickets + number, 0)


@triton.jit
def _block(
    row: Row,
    index: Block,
    in_param: Block,
    in_grad: Block,
    mask: Block,
    s: Scalars,
    state: Many,
    residual: Block,
    neighbours: Block,
    weights: Block,
    degree: Block,
    own_main: Block,
    own_moment: Block,
    outbox: Block,
    outbox_moment: Block,
    sum_records: Block,
    RULE: tl.constexpr,
    TERMS: tl.constexpr,
    WRITTEN: tl.constexpr,
    GRADIENT: tl.constexpr,
    MIXES_STATE: tl.constexpr,
    PARAM_DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    MESSAGE_DTYPE: tl.constexpr,
    SUM_BITS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = s.lr.dtype
    KAHAN: tl.constexpr = PARAM_DTYPE.primitive_bitwidth == 16
    in_state, in_message = row.state_offset + index, row.message_offset + index

    param = pointer(row.param, PARAM_DTYPE, mask is None) + in_param
    x = widen(load(param, mask), DTYPE)
    if KAHAN:
        exact = x + load(residual + in_state, mask)
        # A residual that would round to another weight belongs to one since overwritten.
        x = tl.where(rounded(exact, PARAM_DTYPE) == x, exact, x)
    values: Many = ()
    for k in tl.static_range(len(state)):
        values = values + (load(state[k] + in_state, mask),)  # noqa: RUF005 (Triton can't unpack)
    g = tl.zeros_like(x)
    if sum_records is not None:
        g = codec.decode(sum_records, in_message, mask, values[1], SUM_BITS) * s.grad_scale
    elif GRADIENT:  # noqa: SIM102 (one test is settled when compiling, the other when running)
        if s.has_grad:
            grad = pointer(row.grad, GRAD_DTYPE, mask is None) + in_grad
            g = widen(load(grad, mask), DTYPE) * s.grad_scale

    if own_main is not None:
        own = widen(load(own_main + HEADER + in_message, mask), DTYPE)
    else:
        own = rounded(values[0] if MIXES_STATE else x, MESSAGE_DTYPE)
    sums = sum_neighbours(
        own, own_moment, in_message, mask, neighbours, weights, degree, row.mixes, s,
        TERMS, MESSAGE_DTYPE,
    )  # fmt: skip
    update = RULE(x, g, values, sums, s, own_moment is not None, MESSAGE_DTYPE)

    if not row.frozen:
        tl.store(param, narrow(update.x, PARAM_DTYPE), mask=mask)
        if KAHAN:
            lost = rounded(update.x, tl.float32) - rounded(update.x, PARAM_DTYPE)
            tl.store(residual + in_state, lost, mask=mask)
        for k in tl.static_range(len(state)):
            if (WRITTEN >> k) & 1:
                tl.store(state[k] + in_state, update.state[k], mask=mask)
    if outbox is not None:
        poison = _publish(outbox + HEADER + in_message, update.message, mask)
        if outbox_moment is not None:
            poison += _publish(outbox_moment + in_message, update.moment, mask)
        bad = poison != 0
        if mask is not None:
            bad &= mask
        if tl.max(bad.to(tl.int32)) != 0:
            tl.store(outbox, narrow(tl.full((), 1, DTYPE), MESSAGE_DTYPE))


@triton.jit
def _publish(pointers: Block, value: Block, mask: Block) -> Block:
    """Returns 0 where what it stored is finite, and NaN elsewhere."""
    stored = narrow(value, pointers.dtype.element_ty)
    tl.store(pointers, stored, mask=mask)
    return widen(stored, value.dtype) * 0
