"""RelayAdam's first kernel: it decodes, adds, feeds the error back and encodes."""

from typing import TypeAlias

import triton
import triton.language as tl

from fastkl_kernels import codec
from fastkl_kernels.arithmetic import divide
from fastkl_kernels.memory import load, pointer, positions, widen
from fastkl_kernels.table import Row, load_row

Block: TypeAlias = tl.tensor


@triton.jit(do_not_specialize=["first_block", "children", "begin", "end", "mark"])
def add_up_kernel(
    blocks: Block,  # per program: its row, and its number within the row
    first_block: Block,
    rows: Block,
    addresses: Block,
    strides: Block,
    weights: Block,  # of each group's gradients, or None to leave them out
    loss_scale: Block,
    overflow: Block,
    unsent: Block,
    second_moment: Block,
    header: Block,
    mark: Block,
    received: Block,  # the address of each child's records
    children: Block,
    out: Block,
    squares: Block,
    begin: Block,  # the chunk, in the sum's elements
    end: Block,
    BITS: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = blocks + 2 * (first_block + tl.program_id(0))
    number, start = tl.load(entry), tl.load(entry + 1) * BLOCK
    row = load_row(rows, addresses, number)
    padded = tl.cdiv(row.length, codec.SIZE) * codec.SIZE
    stop = tl.minimum(tl.minimum(start + BLOCK, padded), end - row.message_offset)
    start = tl.multiple_of(tl.maximum(start, begin - row.message_offset), 64)

    weight, has_grad = tl.zeros((), header.dtype.element_ty), row.length < 0
    if weights is not None:
        weight, has_grad = tl.load(weights + row.group), row.grad != 0
        if loss_scale is not None:
            weight = divide(weight, tl.load(loss_scale).to(weight.dtype))
        if overflow is not None:
            has_grad &= tl.load(overflow) == 0
    if has_grad & (start < stop):
        tl.store(header + codec.PRESENT + number, 1)

    whole = (start + BLOCK == stop) & (stop <= row.length)
    if whole & (row.grad % 16 == 0) & (row.grad_strides == 0):
        index = start + tl.arange(0, BLOCK)
        _add(
            row, start, stop, index, index, None, has_grad, weight, unsent, second_moment,
            header, mark, received, children, out, squares, BITS, GRAD_DTYPE,
        )  # fmt: skip
    else:
        # In pieces, or an address for every element would take the whole kernel's registers.
        while start < stop:
            piece = start + tl.arange(0, BLOCK // 4)
            _add(
                row, start, stop, piece, positions(strides, row.grad_strides, piece), piece < stop,
                has_grad, weight, unsent, second_moment,
                header, mark, received, children, out, squares, BITS, GRAD_DTYPE,
            )  # fmt: skip
            start += BLOCK // 4


@triton.jit
def _add(
    row: Row,
    start: Block,
    stop: Block,
    index: Block,
    in_grad: Block,
    mask: Block,
    has_grad: Block,
    weight: Block,
    unsent: Block,
    second_moment: Block,
    header: Block,
    mark: Block,
    received: Block,
    children: Block,
    out: Block,
    squares: Block,
    BITS: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
) -> None:
    """The flat vectors are padded with zeros to whole blocks, and the gradient is not."""
    in_state, at = row.state_offset + index, row.message_offset + index
    total = tl.zeros(index.shape, weight.dtype)
    if unsent is not None:
        total = load(unsent + in_state, mask)
    if has_grad:
        grad = pointer(row.grad, GRAD_DTYPE, mask is None) + in_grad
        g = load(grad, None if mask is None else mask & (index < row.length))
        total += widen(g, weight.dtype) * weight
    if out is None:
        tl.store(unsent + in_state, total, mask=mask)
    else:
        scale = total
        if BITS:
            scale = codec.scale_of(load(second_moment + in_state, mask))
        j = 0
        while j < children:
            records = pointer(tl.load(received + j), out.dtype.element_ty, True)
            if BITS:
                total += codec.read_codes(records, at, mask, BITS) * scale
            else:
                total += load(records + at, mask)
            j += 1
        first, last = row.message_offset + start, row.message_offset + stop
        if BITS:
            sent = codec.encode(out, first, last, total, scale, BITS)
        else:
            sent = total
            tl.store(out + at, sent, mask=mask)
        left = total - sent
        if unsent is not None:
            tl.store(unsent + in_state, left, mask=mask)
        if tl.max((left * 0 != 0).to(tl.int32)) != 0:
            tl.store(header + codec.NOT_FINITE, mark)
        if squares is not None:
            block = first // codec.SIZE + tl.arange(0, index.shape[0] // codec.SIZE)
            sums = tl.sum(codec.by_block(sent * sent), 1)
            tl.store(squares + block, sums, mask=block * codec.SIZE < last)
