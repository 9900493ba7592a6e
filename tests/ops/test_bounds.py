"""No public call may take a kernel outside a tensor's memory."""

import os
from pathlib import Path

import pytest
import torch

import fastkl
from fastkl import _C, privacy

LONG = 2**31 + 1000


def test_the_sanitized_build_is_the_one_under_the_sanitizers():
    preloaded = "libasan" in os.environ.get("LD_PRELOAD", "")
    assert (b"__asan_report" in Path(_C.__file__).read_bytes()) == preloaded


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("kept", [0, 64, 403])
@pytest.mark.parametrize("which", ["parameter", "gradient"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_storage_that_has_shrunk_is_refused(backend, kept, which, stride):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    param = torch.zeros(100 * stride + 1, device=device)[1::stride].requires_grad_()
    param.grad = torch.ones(100 * stride + 1, device=device)[1::stride]
    optimizer = fastkl.KLAdam([param], backend=backend)
    optimizer.step()
    (param if which == "parameter" else param.grad).untyped_storage().resize_(kept)
    for _ in range(2):
        with pytest.raises(ValueError, match="no storage, or too little"):
            optimizer.step()


def test_the_state_cannot_be_shrunk():
    param = torch.zeros(100, requires_grad=True)
    optimizer = fastkl.KLAdam([param])
    for tensor in optimizer.state[param].values():
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)


def test_a_gradient_that_is_swapped_in_the_middle_of_a_round_is_not_read():
    peers = fastkl.simulate(fastkl.topology.ring(2), [1, 1])
    params = [torch.zeros(1000, requires_grad=True) for _ in peers]
    optimizers = [fastkl.GradientTracking([w], peer=p) for w, p in zip(params, peers, strict=True)]
    for param in params:
        param.grad = torch.ones(1000)
    optimizers[0].step()
    params[0].grad.data = torch.ones(1)
    optimizers[1].step()
    assert torch.equal(*params)


def test_an_update_whose_storage_has_shrunk_is_refused():
    update = torch.ones(101)[1:]
    update.untyped_storage().resize_(400)
    with pytest.raises(ValueError, match="dense vectors"):
        privacy.clip(update, 1)


@pytest.mark.slow
def test_a_step_past_two_to_the_31_elements():
    """It needs 18 GB."""
    param = torch.zeros(LONG, requires_grad=True)
    param.grad = torch.ones(1).expand(LONG)
    fastkl.GossipSGD([param], lr=0.5, backend="cpu").step()
    assert [value.item() for value in param.detach().aminmax()] == [-0.5, -0.5]


@pytest.mark.slow
def test_a_noisy_sum_past_two_to_the_31_elements():
    """It needs 18 GB."""
    total = privacy.noisy_aggregate(
        [torch.ones(LONG)], [1], clip=LONG**0.5 / 2, noise_std=0.01, seed=0
    )
    for part in (total[:1000], total[-1000:]):
        assert part.mean() == pytest.approx(0.5, abs=0.002)
        assert part.std() == pytest.approx(0.01, rel=0.1)
    assert not torch.equal(total[:1000], total[-1000:])
