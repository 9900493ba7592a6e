"""The cpu back end: one threaded SIMD pass in C++."""

import numpy as np
import torch
from torch import Tensor

from fastkl._C import step
from fastkl.ops.table import DTYPES, Table, address
from fastkl.ops.work import Pass


def obstacle(device: torch.device) -> str | None:
    return None


def run(work: Pass) -> None:
    work.check_messages()
    tensors, inbox, outbox = work.tensors, work.inbox, work.outbox
    if tensors.plan is None:
        tensors.plan = Table(work)
    table = tensors.plan
    table.refresh(work)
    heard = zip(inbox.neighbours, inbox.weights, strict=True) if inbox else ()
    step(
        work.phase.name,
        table.rows,
        table.walks,
        np.array(work.settings, dtype=np.float64),
        DTYPES.index(work.steps.dtype),
        any(message.main.dtype == torch.bfloat16 for message in work.messages()),
        [vector.data_ptr() for vector in work.state],
        work.steps.data_ptr(),
        address(work.residual),
        [(main.data_ptr(), address(moment), weight) for (main, moment), weight in heard],
        address(inbox.own.moment) if inbox else 0,
        outbox.main.data_ptr() if outbox else 0,
        address(outbox.moment) if outbox else 0,
        _number(work.loss_scale, 1.0),
        _number(work.overflow, 0.0) != 0,
        torch.get_num_threads(),
    )
    torch.autograd.graph.increment_version(tensors.params)


def _number(scalar: Tensor | None, default: float) -> float:
    return default if scalar is None else float(scalar)
