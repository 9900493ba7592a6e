"""The triton back end: one launch per dtype, and nothing that waits for the device."""

import contextlib
from array import array
from typing import Any

import numpy as np
import torch
import triton.language as tl
from fastkl_kernels import memory, rules, scalars
from fastkl_kernels.driver import step_kernel
from fastkl_kernels.relay import add_up_kernel
from torch import Tensor

from fastkl.messages import MessageFormat
from fastkl.ops.step import tuning
from fastkl.ops.step.args import KernelArgs, ParamSet, StateVectors, SumArgs
from fastkl.ops.step.guarded import GuardedStep
from fastkl.ops.step.phase import Phase
from fastkl.ops.step.table import COUNT, DTYPES, GRAD_DTYPE, MESSAGE_OFFSET, PARAM_DTYPE, address
from fastkl.ops.uploads import CAPTURES, upload

_MOST_REGISTERS = 255
"""Left to choose its own limit, ptxas spills a few."""
_UPLOADS_KEPT = 16
"""Messages alternate between two buffers, so under a constant lr the same few uploads recur."""
_TRITON_DTYPES = tl.float32, tl.float64, tl.bfloat16, tl.float16


def unavailable_reason(device: torch.device) -> str | None:
    # The interpreter follows addresses on the host, and a compiled kernel on the device.
    if memory.INTERPRETED.value:
        return None if device.type == "cpu" else "steps only CPU tensors under TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"can't step {device.type} tensors; it needs CUDA, or TRITON_INTERPRET=1"
    return None


class TritonStep(GuardedStep):
    """Keeps the table on the device. What changes between steps goes there in one small copy."""

    def __init__(
        self, params: ParamSet, state: StateVectors, message_format: MessageFormat
    ) -> None:
        super().__init__(params, state, message_format)
        self._device, self._dtype = params.device, params.state_dtype
        self._real = "d" if self._dtype == torch.float64 else "f"
        if self._capturing():
            raise RuntimeError("a CUDA graph can't capture a first step, or one after a change")
        blocks = tuning.blocks_for(self._device)
        self._fixed = {
            "rows": upload(self.table.rows, self._device),
            "strides": upload(self.table.strides, self._device),
            "steps": state.steps,
            "tickets": torch.zeros(len(self.table.rows), dtype=torch.int32, device=self._device),
            "residual": state.residual,
            "MESSAGE_DTYPE": _TRITON_DTYPES[DTYPES.index(message_format.dtype)],
            "BLOCK": blocks.elements,
            "num_warps": blocks.warps,
            # A block's threads share 65,536 registers.
            "maxnreg": min(_MOST_REGISTERS, 2048 // blocks.warps),
        }
        self._block_starts: list[np.ndarray] = []
        self._by_dtypes = self._split_by_dtypes(blocks.elements)
        self._by_phase: dict[Phase, list[dict[str, Any]]] = {}
        self._uploads: dict[object, dict[str, Tensor | None]] = {}

    def _split_by_dtypes(self, elements: int) -> list[dict[str, Any]]:
        """A list of blocks for each pair of parameter and gradient dtypes."""
        dtypes, launches = self.table.rows[:, [PARAM_DTYPE, GRAD_DTYPE]], []
        for param, grad in np.unique(dtypes, axis=0).tolist():
            members = np.flatnonzero((dtypes == (param, grad)).all(1))
            # An empty tensor gets a block too, to count its step.
            counts = np.maximum(1, -(-self.table.rows[members, COUNT] // elements))
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            rows = np.repeat(members, counts)
            self._block_starts.append(self.table.rows[rows, MESSAGE_OFFSET] + within * elements)
            blocks = upload(np.stack([rows, within], 1), self._device)
            codes = {"PARAM_DTYPE": _TRITON_DTYPES[param], "GRAD_DTYPE": _TRITON_DTYPES[grad]}
            launches.append({"blocks": blocks, **codes})
        return launches

    def _launch(self, args: KernelArgs) -> None:
        with self._launching():
            for arguments in self.launches(args):
                step_kernel[(arguments["blocks"].shape[0],)](**arguments)

    def _launch_sum(self, args: SumArgs) -> None:
        with self._launching():
            for programs, arguments in self.sum_launches(args):
                add_up_kernel[(programs,)](**arguments)

    def _launching(self) -> contextlib.AbstractContextManager[Any]:
        if self._device.type == "cuda":
            return torch.cuda.device(self._device)
        # NumPy, which interprets the kernels, warns of arithmetic in lanes that are masked off.
        return np.errstate(all="ignore")

    def sum_launches(self, args: SumArgs) -> list[tuple[int, dict[str, Any]]]:
        """The number of programs and the kernel's arguments, for each pair of dtypes."""
        received = [message.records.data_ptr() for message in args.received]
        parts = {
            "addresses": self.table.addresses.tobytes(),
            "weights": array(self._real, args.weights).tobytes(),
            "received": array("q", received or [0]).tobytes(),
        }
        fixed = "rows", "strides", "BLOCK", "num_warps", "maxnreg"
        shared = {
            **{name: self._fixed[name] for name in fixed},
            **self._uploaded(parts, with_peer=True),
            "loss_scale": self._on_device(args.loss_scale),
            "overflow": self._on_device(args.overflow),
            "unsent": None if args.skips_unsent else self.state.vectors["unsent"],
            "second_moment": self.state.vectors["exp_avg_sq"],
            "header": args.header,
            "mark": args.mark,
            "children": len(received),
            "out": args.out.records if args.out else None,
            "squares": args.squares,
            "begin": args.elements.start,
            "end": args.elements.stop,
            "BITS": args.format.bits or 0,
        }
        launches = []
        for each, starts in zip(self._by_dtypes, self._block_starts, strict=True):
            reach = args.elements.start - shared["BLOCK"] + 1, args.elements.stop
            first, last = starts.searchsorted(reach).tolist()
            own = {"blocks": each["blocks"], "GRAD_DTYPE": each["GRAD_DTYPE"], "first_block": first}
            if first < last:
                launches.append((last - first, shared | own))
        return launches

    def launches(self, args: KernelArgs) -> list[dict[str, Any]]:
        """The kernel's arguments and options, once for each pair of dtypes."""
        inbox, outbox, total = args.inbox, args.outbox, args.total
        changing = {
            **self._uploaded(self._small_arrays(args), bool(inbox or outbox or total)),
            "degree": len(inbox.neighbours) if inbox else 0,
            "own_main": args.own_main,
            "own_moment": inbox.own.moment if inbox else None,
            "outbox": outbox.main if outbox else None,
            "outbox_moment": outbox.moment if outbox else None,
            "sum_header": total.header if total else None,
            "sum_records": total.records if total else None,
            "SUM_BITS": (total and total.format.bits) or 0,
            "loss_scale": self._on_device(args.loss_scale),
            "overflow": self._on_device(args.overflow),
        }
        if inbox and inbox.unmixed:
            changing["rows"] = upload(self.table.rows_for(inbox), self._device)
        if (launches := self._by_phase.get(args.phase)) is None:
            shared = self._fixed | self._arguments_of(args.phase)
            launches = self._by_phase[args.phase] = [shared | each for each in self._by_dtypes]
        return [launch | changing for launch in launches]

    def _arguments_of(self, phase: Phase) -> dict[str, Any]:
        written = (k for k, name in enumerate(phase.state) if name not in phase.read_only)
        return {
            "state": tuple(self.state.vectors[name] for name in phase.state),
            "RULE": getattr(rules, str(phase.kernel)),
            "TERMS": getattr(rules, f"{phase.kernel}_terms", None),
            "WRITTEN": sum(1 << k for k in written),
            "GRADIENT": phase.gradient,
            "MIXES_STATE": phase.mixes not in (None, "weights"),
        }

    def _on_device(self, value: Tensor | None) -> Tensor | None:
        return None if value is None else value.to(self._device, torch.float32, non_blocking=True)

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _uploaded(self, parts: dict[str, bytes], with_peer: bool) -> dict[str, Tensor | None]:
        """The small arrays on the device. One that has gone there is never written again."""
        if self._capturing():
            if with_peer:
                raise RuntimeError("a CUDA graph can capture only a step without a peer")
            CAPTURES.kept.append(self)
            host = CAPTURES.pinned(_joined(parts))
            return self._split(host.to(self._device, non_blocking=True), parts)
        stream = None
        if self._device.type == "cuda":
            CAPTURES.replenish()
            stream = torch.cuda.current_stream(self._device)
        if (found := self._uploads.get(key := (stream, *parts.values()))) is None:
            if len(self._uploads) == _UPLOADS_KEPT:
                self._uploads.clear()
            found = self._uploads[key] = self._split(upload(_joined(parts), self._device), parts)
        return found

    def _small_arrays(self, args: KernelArgs) -> dict[str, bytes]:
        """By the name of the kernel's argument. One that it does not need is empty."""
        values: list[float] = []
        lr_addresses, neighbours = array("q"), array("q")
        for lr, *rest in args.scalars:
            values += scalars.extend([0.0 if isinstance(lr, Tensor) else lr, *rest])
            lr_addresses.append(lr.data_ptr() if isinstance(lr, Tensor) else 0)
        weights = (args.inbox.weights or [0.0]) if args.inbox else []
        if args.inbox:
            # With no neighbour left, the rule still mixes, so the kernel still needs the arrays.
            for message in args.inbox.neighbours or [args.inbox.own]:
                neighbours.extend(map(address, message))
        return {
            "addresses": self.table.addresses.tobytes(),
            "scalars": array(self._real, values).tobytes(),
            "lr_addresses": lr_addresses.tobytes() if any(lr_addresses) else b"",
            "neighbours": neighbours.tobytes(),
            "weights": array(self._real, weights).tobytes(),
        }

    def _split(self, buffer: Tensor, parts: dict[str, bytes]) -> dict[str, Tensor | None]:
        views: dict[str, Tensor | None] = dict.fromkeys(parts)
        used = [name for name, part in parts.items() if part]
        pieces = buffer.split_with_sizes([_padded(parts[name]) // 8 for name in used])
        for name, piece in zip(used, pieces, strict=True):
            views[name] = piece.view(self._dtype) if name in ("scalars", "weights") else piece
        return views


def _padded(part: bytes) -> int:
    """Triton compiles another kernel for a pointer that is not a multiple of 16."""
    return -(-len(part) // 16) * 16


def _joined(parts: dict[str, bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(p.ljust(_padded(p), b"\0") for p in parts.values()), np.int64)


prepare = TritonStep
