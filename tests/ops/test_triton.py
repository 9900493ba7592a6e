import json
import os
import subprocess
import sys

import pytest
import torch

import fastkl
from tests.helpers import Network, backward, small_model
from tests.ops.passes import PHASES, random_pass

pytest.importorskip("triton")


def vectors_read(phase):
    """The weights, gradient, state and one neighbour's message, which the loop reuses."""
    return 1 + phase.gradient + len(phase.state) + (phase.mixes is not None)


@pytest.mark.parametrize("capability", [86, 90])
def test_kernels_compile_to_128_bit_loads_without_spills(capability, request):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(capability)]
    done = subprocess.run(
        command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert set(report) == {*PHASES, "bfloat16", "float16", "float64"}
    for name, kernel in report.items():
        phase = PHASES.get(name, PHASES["expectation-2"])
        assert kernel["spilled"] == 0, name
        assert kernel["wide loads"] >= vectors_read(phase), name
        assert kernel["wide stores"] >= 1 + len(phase.state) - len(phase.read_only), name


def test_one_launch_per_dtype():
    from fastkl.ops import triton as backend

    dtypes = [torch.float32, torch.bfloat16]
    work = random_pass(PHASES["expectation-2"], 0, dtypes, 2, shapes=[(5,)] * 12)
    assert len(backend.launches(work)) == 2


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device():
    network = Network("expectation", fastkl.topology.ring(3), device="cuda").run(3)
    model = small_model().cuda()
    lone = fastkl.KLAdam(model.parameters(), lr=torch.tensor(0.01, device="cuda"))
    lone.grad_scale, lone.found_inf = torch.ones((), device="cuda"), torch.zeros((), device="cuda")
    backward(model, 0)
    lone.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for optimizer in (*network.optimizers, lone):
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert lone.state[model[0].weight]["step"] == 2
