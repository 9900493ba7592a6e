"""What a step costs the host: ResNet-50's 161 tensors, shrunk to at most 16 elements each."""

import itertools
from collections import defaultdict

import pytest
import torch

from benchmarks import one_client, timing
from benchmarks.one_client import Case

CASES = [
    Case(rule, "shrunk ResNet-50", degree)
    for rule, degree in (("KLAdam", 0), ("KLAdam", 2), ("CorrectedAdam", 2))
]


def nothing(*_, **__):
    pass


def as_in_training(optimizer, params):
    """Before each step, autograd makes new gradients at other addresses, and the lr changes."""
    values, counter, held = [param.grad.clone() for param in params], itertools.count(1), []

    def setup():
        held[:] = [param.grad for param in params]
        optimizer.zero_grad()
        torch.autograd.backward(params, values)
        optimizer.param_groups[0]["lr"] = 1e-6 / next(counter)

    return timing.AfterSetup(setup, optimizer.step)


def measure(case, backend, device, benchmark, fresh):
    params = one_client.parameters(case, device)
    optimizers = (
        one_client.optimizer(case, params, backend),
        torch.optim.AdamW(params, lr=1e-6, fused=True),
    )
    ours, theirs = (as_in_training(each, params) if fresh else each.step for each in optimizers)
    seconds, ratios = timing.interleaved(benchmark, ours, {"fused AdamW": theirs}, rounds=41)
    return {
        "Step": case.rule,
        "Degree": str(case.degree or "alone"),
        "Gradients": "fresh" if fresh else "kept",
        "ms": f"{1000 * seconds:.3f}",
        "fused AdamW": f"{ratios['fused AdamW']:.2f}",
    }


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("fresh", [False, True])
def test_whole_step(case, fresh, device, benchmark, report):
    report("A whole step on tiny tensors", measure(case, "auto", device, benchmark, fresh))


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("fresh", [False, True])
def test_triton_without_its_launch(case, fresh, device, benchmark, report, monkeypatch):
    pytest.importorskip("triton")
    from fastkl.ops.step import triton as backend

    monkeypatch.setattr(backend, "unavailable_reason", nothing)
    monkeypatch.setattr(backend, "step_kernel", defaultdict(lambda: nothing))
    for kernel in ("_fused_adamw_", "_foreach_add_"):
        monkeypatch.setattr(torch, kernel, nothing)
    row = measure(case, "triton", device, benchmark, fresh)
    report("The Triton path's host time, with both sides' kernels left out", row)
