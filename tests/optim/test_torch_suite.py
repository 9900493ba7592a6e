"""KLAdam on the inputs that torch keeps for AdamW."""

import copy
import warnings

import pytest
import torch

import fastkl
from tests.helpers import assert_identical, saved

pytest.importorskip("expecttest")
from torch.testing._internal.common_optimizers import (
    OptimizerErrorEnum,
    optim_error_inputs_func_adamw,
    optim_inputs_func_adamw,
)

# These choose among torch's own implementations, or are a variant that fastkl lacks.
FOREIGN = {"amsgrad", "capturable", "foreach", "fused", "differentiable"}


def applies(case):
    return not FOREIGN & set(case.kwargs)


# The one that torch lists for Apple's devices has a tensor lr.
INPUTS = list(filter(applies, optim_inputs_func_adamw("mps")))
ERRORS = [
    case
    for case in optim_error_inputs_func_adamw("cpu", torch.float32)
    if applies(case.optimizer_error_input)
]


@pytest.mark.parametrize("case", INPUTS, ids=lambda case: case.desc)
def test_inputs(case, target):
    ours = [torch.randn(2, 3, device=target.device, requires_grad=True) for _ in range(2)]
    theirs, kwargs = copy.deepcopy(ours), {"weight_decay": 0, **case.kwargs}
    optimizer = fastkl.KLAdam(ours, backend=target.backend, **kwargs)
    adamw = torch.optim.AdamW(theirs, foreach=False, **kwargs)
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        optimizer.step()
        adamw.step()
        optimizer.load_state_dict(state := saved(optimizer.state_dict()))
        assert_identical(optimizer.state_dict(), state)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(state["state"], adamw.state_dict()["state"], check_device=False)


@pytest.mark.parametrize("case", ERRORS, ids=lambda case: case.optimizer_error_input.desc)
def test_errors(case):
    given = case.optimizer_error_input
    params = [torch.zeros(1, requires_grad=True)] if given.params is None else given.params
    assert case.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(case.error_type, match=case.error_regex):
            fastkl.KLAdam(params, **given.kwargs)
