"""The triton back end. A launch is one small upload and one call of a kernel that is bound once."""

import functools
import os
import shutil
import struct
from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from fastkl_kernels import memory, rules, scalars
from fastkl_kernels.driver import step_kernel
from fastkl_kernels.relay import add_up_kernel
from fastkl_kernels.summable import check_kernel
from torch import Tensor

from fastkl.ops.graphs import COLLECTING, Launch
from fastkl.ops.messages import MessageFormat
from fastkl.ops.step import host, tuning
from fastkl.ops.step.args import KernelArgs, ParamSet, StateVectors, SumArgs
from fastkl.ops.step.guarded import GuardedStep
from fastkl.ops.step.table import COUNT, DTYPES, GRAD_DTYPE, MESSAGE_OFFSET, PARAM_DTYPE, address
from fastkl.ops.summable import RANGES, SummableFormat
from fastkl.ops.sums import Sum, SumFormat
from fastkl.ops.uploads import Uploader, upload

_MOST_REGISTERS = 255
"""Left to choose its own limit, ptxas spills a few."""
_CAPTURED: set[object] = set()
"""What users' own CUDA graphs read. Nothing says when one is gone, so it is never freed."""
_TRITON_DTYPES = tl.float32, tl.float64, tl.bfloat16, tl.float16


def unavailable_reason(device: torch.device) -> str | None:
    # The interpreter follows addresses on the host, and a compiled kernel on the device.
    if memory.INTERPRETED.value:
        return None if device.type == "cpu" else "steps only CPU tensors under TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"can't step {device.type} tensors; it needs CUDA, or TRITON_INTERPRET=1"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "needs gcc or clang, with which Triton builds its launcher"
    return None


class BoundKernel:
    """A compiled kernel with all its arguments but the first, which is the block of the rest.

    Calling it skips Triton's matching of arguments with compiled kernels, most of a launch's time.
    """

    def __init__(self, kernel: Any, device: torch.device, warps: int, **arguments: Any) -> None:
        self._values = [arguments[name] for name in kernel.arg_names[1:]]
        self._kernel = kernel
        if not memory.INTERPRETED.value:
            # A block's threads share 65,536 registers.
            options = {"num_warps": warps, "maxnreg": min(_MOST_REGISTERS, 2048 // warps)}
            with _on(device):
                self._kernel = kernel.warmup(torch.int64, *self._values, grid=(1,), **options)
                self._kernel[1, 1, 1]  # This loads it, which can't wait until a graph records.

    def __call__(self, programs: int, block: Tensor) -> None:
        self._kernel[programs, 1, 1](block, *self._values)


class _Programs(NamedTuple):
    """The programs for one pair of parameter and gradient dtypes."""

    starts: list[int]
    """Where each one's elements begin in a message."""
    arguments: dict[str, Any]


class TritonStep(GuardedStep):
    """Keeps the table on the device. fastkl_kernels/arguments.py describes what is uploaded."""

    def __init__(
        self, params: ParamSet, state: StateVectors, message_format: MessageFormat
    ) -> None:
        super().__init__(params, state, message_format)
        self._device, self._dtype = params.device, params.state_dtype
        self._real = "d" if self._dtype == torch.float64 else "f4x"
        if self.capturing():
            raise RuntimeError("a CUDA graph can't capture a first step, or one after a change")
        blocks = tuning.blocks_for(self._device)
        self._elements = blocks.elements
        self._bind = functools.partial(
            BoundKernel,
            device=self._device,
            warps=blocks.warps,
            row_count=len(self.table.rows),
            rows=self._constant(self.table.rows),
            strides=self._constant(self.table.strides),
            BLOCK=blocks.elements,
        )
        self._tickets = self._constant(np.zeros(len(self.table.rows), np.int32))
        self._by_dtypes = self._split_by_dtypes()
        self._kernels: dict[object, list[BoundKernel]] = {}
        self._uploader: Uploader | None = None
        self._addresses = self.table.addresses.reshape(-1).view(np.uint8).data

    def _constant(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)

    def _split_by_dtypes(self) -> list[_Programs]:
        dtypes, found = self.table.rows[:, [PARAM_DTYPE, GRAD_DTYPE]], []
        for param, grad in np.unique(dtypes, axis=0).tolist():
            members = np.flatnonzero((dtypes == (param, grad)).all(1))
            # An empty tensor gets a block too, to count its step.
            counts = np.maximum(1, -(-self.table.rows[members, COUNT] // self._elements))
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            rows = np.repeat(members, counts)
            starts = self.table.rows[rows, MESSAGE_OFFSET] + within * self._elements
            arguments = {
                "blocks": self._constant(np.stack([rows, within], 1)),
                "PARAM_DTYPE": _TRITON_DTYPES[param],
                "GRAD_DTYPE": _TRITON_DTYPES[grad],
            }
            found.append(_Programs(starts.tolist(), arguments))
        return found

    def _launch(self, args: KernelArgs) -> None:
        inbox, outbox, total = args.inbox, args.outbox, args.total
        scaler = self._on_device(args.loss_scale), self._on_device(args.overflow)
        vectors = (
            args.own_main,
            inbox and inbox.own.moment,
            *(outbox or (None, None)),
            *((total.header, total.records) if total else (None, None)),
            *scaler,
        )
        words: list[float] = [0 if vector is None else vector.data_ptr() for vector in vectors]
        given = tuple(map(bool, words[:5]))
        degree = len(inbox.neighbours) if inbox else 0
        words += args.alarm.address if args.alarm else 0, degree, args.max_norm or 0
        for each in args.scalars:
            lr = each.lr
            fixed = _fixed_scalars(each[1:])
            words += (lr, *fixed, 0) if isinstance(lr, float) else (0.0, *fixed, lr.data_ptr())
        if inbox:
            for (main, moment), weight in zip(inbox.neighbours, inbox.weights, strict=True):
                words += main.data_ptr(), address(moment), weight
        groups, bits = len(args.scalars), total and total.format.bits
        kind = args.phase, given, groups, bits, inbox and inbox.unmixed
        if (kernels := self._kernels.get(kind)) is None:
            kernels = self._kernels[kind] = self._bind_step(args, given)
        data = _step_words(self._real, groups, degree).pack(*words)
        for kernel, blocks in zip(kernels, self._by_dtypes, strict=True):
            self._submit(kernel, len(blocks.starts), data, (args, scaler))

    def _bind_step(self, args: KernelArgs, given: tuple[bool, ...]) -> list[BoundKernel]:
        phase, inbox = args.phase, args.inbox
        written = (k for k, name in enumerate(phase.state) if name not in phase.read_only)
        arguments = {
            "group_count": len(args.scalars),
            "steps": self.state.steps,
            "tickets": self._tickets,
            "state": tuple(self.state.vectors[name] for name in phase.state),
            "residual": self.state.residual,
            "RULE": getattr(rules, str(phase.kernel)),
            "TERMS": getattr(rules, f"{phase.kernel}_terms", None),
            "WRITTEN": sum(1 << k for k in written),
            "GIVEN": sum(bit << place for place, bit in enumerate(given)),
            "GRADIENT": phase.gradient,
            "MIXES": inbox is not None,
            "MIXES_STATE": phase.mixes not in (None, "weights"),
            "MESSAGE_DTYPE": _TRITON_DTYPES[DTYPES.index(self.message_format.dtype)],
            "SUM_BITS": (args.total and args.total.format.bits) or 0,
            "summable": self._summable(args.total.format if args.total else None, args.reach),
        }
        if inbox and inbox.unmixed:
            arguments["rows"] = self._constant(self.table.rows_for(inbox))
        return [self._bind(step_kernel, **arguments, **each.arguments) for each in self._by_dtypes]

    def _launch_sum(self, args: SumArgs) -> None:
        out, begin, end = args.out, args.elements.start, args.elements.stop
        last = args.last and args.reach is None
        kind = args.skips_unsent, out is None, args.squares is None, args.format.bits
        if (kernels := self._kernels.get(kind)) is None:
            kernels = self._kernels[kind] = self._bind_sum(args)
        scaler = self._on_device(args.loss_scale), self._on_device(args.overflow)
        vectors = args.header, out and out.header, out and out.records, args.squares, *scaler
        words = [0 if vector is None else vector.data_ptr() for vector in vectors]
        words += args.mark, len(args.received), len(args.weights)
        children = [v.data_ptr() for each in args.received for v in (each.header, each.records)]
        layout = _sum_words(self._real, len(args.weights), len(args.received))
        for kernel, (starts, _) in zip(kernels, self._by_dtypes, strict=True):
            first = bisect_left(starts, begin - self._elements + 1)
            # The header needs a program, also where no element does.
            if programs := max(bisect_left(starts, end) - first, last):
                data = layout.pack(*words, first, begin, end, last, *args.weights, *children)
                self._submit(kernel, programs, data, (args, scaler))
                last = False
        if args.reach is not None:
            host.complete_header(args)

    def _bind_sum(self, args: SumArgs) -> list[BoundKernel]:
        arguments: dict[str, Any] = {
            "unsent": None if args.skips_unsent else self.state.vectors["unsent"],
            "second_moment": self.state.vectors["exp_avg_sq"],
            "SENDS": args.out is not None,
            "CLIPS": args.squares is not None,
            "BITS": args.format.bits or 0,
            "summable": self._summable(args.format, args.reach),
        }
        return [self._bind(add_up_kernel, **arguments, **b.arguments) for b in self._by_dtypes]

    def _launch_check(self, total: Sum, reach: Tensor, squares: Tensor | None) -> None:
        kind = total.format.bits, squares is None
        if (kernels := self._kernels.get(kind)) is None:
            arguments: dict[str, Any] = {
                "second_moment": self.state.vectors["exp_avg_sq"],
                "summable": self._summable(total.format, reach),
                "CLIPS": squares is not None,
                "BITS": total.format.bits,
            }
            kernels = [
                self._bind(check_kernel, **arguments, **b.arguments) for b in self._by_dtypes
            ]
            self._kernels[kind] = kernels
        data = struct.pack("2q", total.records.data_ptr(), address(squares))
        for kernel, blocks in zip(kernels, self._by_dtypes, strict=True):
            self._submit(kernel, len(blocks.starts), data, (total, squares))

    def _summable(self, sums: SumFormat | None, reach: Tensor | None) -> tuple[Any, ...] | None:
        """`reach` is bound with the kernel, so it must be the same tensor in every round."""
        if reach is None or not isinstance(sums, SummableFormat):
            return None
        return *sums.scaling, self.state.vectors["unsent"], self.state.vectors[RANGES], reach

    def _submit(self, kernel: BoundKernel, programs: int, words: bytes, tensors: object) -> None:
        addresses = self._addresses
        if (queue := COLLECTING.get()) is not None:
            queue.launches.append(Launch(kernel, programs, bytes(addresses) + words, tensors))
            return
        with _on(self._device):
            size, uploader = len(addresses) + len(words), self._uploader
            if uploader is None or uploader.nbytes < size:
                uploader = self._uploader = Uploader(size, self._device)
            if self.capturing():
                _CAPTURED.update((self, uploader))
                uploader.upload_in_capture(addresses, words)
            else:
                uploader.upload(addresses, words)
            kernel(programs, uploader.block)

    def _on_device(self, value: Tensor | None) -> Tensor | None:
        return None if value is None else value.to(self._device, self._dtype, non_blocking=True)


def _on(device: torch.device) -> Any:
    if memory.INTERPRETED.value:
        # NumPy, which interprets the kernels, warns of arithmetic in lanes that are masked off.
        return np.errstate(all="ignore")
    return torch.cuda.device(-1 if device.index is None else device.index)


@functools.lru_cache(maxsize=256)
def _fixed_scalars(after_lr: tuple[float, ...]) -> list[float]:
    return scalars.extend([0.0, *after_lr])[1:]


@functools.cache
def _step_words(real: str, groups: int, degree: int) -> struct.Struct:
    group = real * (scalars.COLUMNS.value - 1) + "q"
    return _aligned("10q" + real + group * groups + f"qq{real}" * degree)


@functools.cache
def _sum_words(real: str, groups: int, children: int) -> struct.Struct:
    return _aligned("13q" + real * groups + "qq" * children)


def _aligned(words: str) -> struct.Struct:
    """A kernel is compiled for a block that starts at a multiple of 16 bytes."""
    return struct.Struct(words + "x" * (struct.calcsize(words) % 16))


prepare = TritonStep
