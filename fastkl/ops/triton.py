"""The triton back end: one launch per dtype, and nothing that waits for the device."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from fastkl_kernels import memory, rules, scalars
from fastkl_kernels.driver import step_kernel
from torch import Tensor

from fastkl.ops import tuning
from fastkl.ops.table import COUNT, GRAD_DTYPE, PARAM_DTYPE, Table, address
from fastkl.ops.uploads import CAPTURES, Uploader, upload
from fastkl.ops.work import Pass

_MOST_REGISTERS = 255
"""Left to choose its own limit, ptxas spills a few."""
_CODES = tl.float32, tl.float64, tl.bfloat16, tl.float16
_WIRES = {torch.float32: tl.float32, torch.float64: tl.float64, torch.bfloat16: tl.bfloat16}


def obstacle(device: torch.device) -> str | None:
    # The interpreter follows addresses on the host, and a compiled kernel on the device.
    if memory.INTERPRETED.value:
        return None if device.type == "cpu" else "steps only CPU tensors under TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"can't step {device.type} tensors; it needs CUDA, or TRITON_INTERPRET=1"
    return None


class _Plan:
    """The pointer table on the device, and each launch's list of blocks."""

    def __init__(self, work: Pass, device: torch.device) -> None:
        self.table, self.blocks = Table(work), tuning.blocks_for(device)
        self.walks = upload(self.table.walks, device)
        self.tickets = torch.zeros(len(self.table.rows), dtype=torch.int32, device=device)
        self.launches: list[tuple[Tensor, int, int]] = []
        dtypes = self.table.rows[:, [PARAM_DTYPE, GRAD_DTYPE]]
        for param, grad in np.unique(dtypes, axis=0).tolist():
            members = np.flatnonzero((dtypes == (param, grad)).all(1))
            # An empty tensor gets a block too, to count its step.
            counts = np.maximum(1, -(-self.table.rows[members, COUNT] // self.blocks.elements))
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            blocks = np.stack([np.repeat(members, counts), within], 1)
            self.launches.append((upload(blocks, device), param, grad))


def run(work: Pass) -> None:
    device = work.steps.device
    # NumPy, which interprets the kernels, warns of arithmetic in lanes that are masked off.
    guard: Any = np.errstate(all="ignore") if device.type == "cpu" else torch.cuda.device(device)
    with guard:
        for arguments in launches(work):
            step_kernel[(len(arguments["blocks"]),)](**arguments)
    torch.autograd.graph.increment_version(work.tensors.params)


def launches(work: Pass) -> list[dict[str, Any]]:
    """The kernel's arguments and options, once for each pair of parameter and gradient dtypes."""
    work.check_messages()
    phase, tensors, inbox, outbox = work.phase, work.tensors, work.inbox, work.outbox
    device, dtype = work.steps.device, work.steps.dtype
    uploader = Uploader(device)
    if uploader.capturing and (tensors.plan is None or inbox or outbox):
        raise RuntimeError("a CUDA graph can capture only a step without a peer, and not the first")
    if tensors.plan is None:
        tensors.plan = _Plan(work, device)
    plan = tensors.plan
    plan.table.refresh(work)
    if uploader.capturing:
        CAPTURES.kept.append(plan)

    def small(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return uploader(np.asarray(values, dtype=str(dtype).removeprefix("torch.")))

    def scalar(value: Tensor | None) -> Tensor | None:
        return None if value is None else value.to(device, torch.float32, non_blocking=True)

    lr_addresses = [s.lr.data_ptr() if isinstance(s.lr, Tensor) else 0 for s in work.settings]
    settings = [
        scalars.extend([0.0 if isinstance(value, Tensor) else value for value in setting])
        for setting in work.settings
    ]
    heard = [[m.main.data_ptr(), address(m.moment)] for m in inbox.neighbours] if inbox else []
    messages = work.messages()
    shared = {
        "rows": small(plan.table.rows),
        "walks": plan.walks,
        "settings": small(settings, dtype),
        "lr_addresses": small(lr_addresses) if any(lr_addresses) else None,
        "steps": work.steps,
        "tickets": plan.tickets,
        "state": tuple(work.state),
        "residual": work.residual,
        "neighbours": small(heard or [[0, 0]]) if inbox else None,
        "weights": small(inbox.weights or [0], dtype) if inbox else None,
        "degree": len(heard),
        "own_moment": inbox.own.moment if inbox else None,
        "outbox": outbox.main if outbox else None,
        "outbox_moment": outbox.moment if outbox else None,
        "loss_scale": scalar(work.loss_scale),
        "overflow": scalar(work.overflow),
        "RULE": getattr(rules, phase.name),
        "TERMS": getattr(rules, f"{phase.name}_terms", None),
        "WRITTEN": sum(1 << k for k, name in enumerate(phase.state) if name not in phase.read_only),
        "GRADIENT": phase.gradient,
        "MIXES_STATE": phase.mixes not in (None, "weights"),
        "WIRE": _WIRES[messages[0].main.dtype if messages else dtype],
        "BLOCK": plan.blocks.elements,
        "num_warps": plan.blocks.warps,
        # A block's threads share 65,536 registers.
        "maxnreg": min(_MOST_REGISTERS, 2048 // plan.blocks.warps),
    }
    return [
        {**shared, "blocks": blocks, "PARAM_DTYPE": _CODES[param], "GRAD_DTYPE": _CODES[grad]}
        for blocks, param, grad in plan.launches
    ]
