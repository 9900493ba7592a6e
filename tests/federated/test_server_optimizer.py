import copy
import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam, AdamW

import fastkl
from fastkl.federated import FedAvg, Privacy
from tests.comm.ranks import results, run_ranks
from tests.federated.federations import (
    METHODS,
    WHOLE,
    ZEROS,
    federation,
    linear_run,
    network,
    scalar_run,
    trained,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:with .* clients")
FEDADAM, FEDAVGM = partial(Adam, lr=1e-2), partial(SGD, lr=1, momentum=0.9)
SITES = [(1, 1, 1), (3, 1, 5)]
"""From w, one whole-batch step at each site gives a mean change of 0.1·(4 − w)."""


def test_fedavgm_by_hand():
    # The changes are 0.4, 0.36 and 0.288, and the velocities 0.4, 0.72 and 0.936.
    found = scalar_run(FedAvg(), SITES, rounds=3, server_optimizer=FEDAVGM, **WHOLE)
    assert found == pytest.approx(0.4 + 0.72 + 0.936, rel=1e-12)


def test_fedadam_by_hand():
    adam = partial(Adam, lr=0.5, betas=(0.5, 0.75), eps=0.1)
    first = 0.5 * 0.4 / (0.4 + 0.1)
    # From 0.4 the change is 0.36.
    mean = (0.25 * 0.4 + 0.5 * 0.36) / (1 - 0.5**2)
    square = (0.1875 * 0.4**2 + 0.25 * 0.36**2) / (1 - 0.75**2)
    found = scalar_run(FedAvg(), SITES, rounds=2, server_optimizer=adam, **WHOLE)
    assert found == pytest.approx(first + 0.5 * mean / (math.sqrt(square) + 0.1), rel=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_plain_sgd_at_rate_one_changes_nothing(method):
    found = trained(method, server_optimizer=partial(SGD, lr=1))
    assert torch.equal(weights(found), weights(trained(method)))


def test_buffers_are_averaged_and_frozen_parameters_stay():
    model = network(nn.BatchNorm1d(8))
    model[1].requires_grad_(False)
    model[4].bias.grad = torch.ones(3)
    before, plain = copy.deepcopy(model), trained(model=copy.deepcopy(model), rounds=1).model
    trained(model=model, rounds=1, server_optimizer=partial(AdamW, lr=0.5, weight_decay=0.5))
    assert torch.equal(model[1].weight, before[1].weight)
    assert torch.equal(model[2].running_var, plain[2].running_var)
    assert not torch.equal(model[2].running_var, before[2].running_var)
    # Adam's first step has the size lr, and the decay takes a quarter.
    step = 0.5 * (plain[4].bias - before[4].bias).sign()
    torch.testing.assert_close(model[4].bias, 0.75 * before[4].bias + step)
    assert (model[4].bias.grad.tolist(), model[4].weight.grad) == ([1, 1, 1], None)


def test_a_float16_model_gets_float32_state():
    """In float16, Adam's eps is zero, and an unused weight would become 0/0."""
    model = network()
    model.unused = nn.Parameter(torch.ones(2))
    model.half().register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    run = trained("FedAvg", model=model, server_optimizer=FEDADAM)
    assert weights(run).isfinite().all()
    assert model.unused.tolist() == [1, 1]
    assert (model[1].weight - network()[1].weight).abs().max() > 0.02


def test_a_fused_optimizer_steps_channels_last_weights_rightly():
    def run(layout, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten()).to(memory_format=layout)
        return weights(trained(model=model, server_optimizer=partial(FEDADAM, **options)))

    expected = run(torch.contiguous_format)
    torch.testing.assert_close(run(torch.channels_last, fused=True), expected, atol=1e-5, rtol=0)


def test_weights_that_are_loaded_between_rounds_are_the_ones_stepped():
    run = federation("FedAvg", server_optimizer=FEDADAM)
    rounds = run.run()
    next(rounds)
    nn.init.constant_(run.model[1].bias, 3)
    next(rounds)
    assert (run.model[1].bias - 3).abs().max() < 0.02


@pytest.mark.parametrize(
    ("unit", "secure"), [("record", False), ("client", False), ("client", True)]
)
def test_under_privacy_it_only_processes_the_noised_mean(unit, secure):
    protection = Privacy(unit, 1, 1e-5, seed=0)
    plain, guarantee = linear_run(ZEROS, protection, secure=secure)
    stepped, same = linear_run(ZEROS, protection, secure=secure, server_optimizer=FEDADAM)
    torch.testing.assert_close(stepped, 1e-2 * plain / (plain.abs() + 1e-8))
    assert same == guarantee


@pytest.mark.parametrize(
    "options",
    [
        {"server_optimizer": FEDADAM},
        {"server_optimizer": FEDAVGM, "secure": True, "participation": 0.7},
        {"server_optimizer": FEDADAM, "privacy": Privacy("record", 9, 1e-5, seed=0), **WHOLE},
        {"server_optimizer": fastkl.KLAdam},
    ],
)
@pytest.mark.parametrize("method", ["FedAlign", "SCAFFOLD"])
def test_it_resumes_exactly_after_every_round(method, options, tmp_path):
    for _ in range(4):
        run = federation(method, folder=tmp_path, **options)
        next(run.run())
    assert run.rounds_done == 4
    assert torch.equal(weights(run), weights(trained(method, **options)))


def party(rank, _, folder):
    with federation("FedAvg", folder=folder, server_optimizer=FEDADAM, timeout=60) as run:
        list(run.run())
        return weights(run)


def test_processes_resume_a_simulation_exactly(tmp_path):
    trained("FedAvg", folder=tmp_path, server_optimizer=FEDADAM, rounds=2)
    for found in results(run_ranks(party, 4, tmp_path, tmp_path)):
        assert torch.equal(found, party(0, None, None))


def grouped(first):
    return lambda params: Adam([{"params": params[:first], "lr": 0.1}, {"params": params[first:]}])


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (FEDADAM, FEDAVGM, "server_optimizer: SGD against Adam"),
        (FEDADAM, None, "server_optimizer: None against Adam"),
        (None, FEDADAM, "server_optimizer: Adam against None"),
        (FEDADAM, partial(Adam, lr=0.1), r"server_optimizer's lr: \[0.1\] against \[0.01\]"),
        (FEDADAM, partial(FEDADAM, betas=(0.9, 0.99)), "server_optimizer's betas"),
        (grouped(1), grouped(2), "server_optimizer's params"),
    ],
)
def test_a_resume_with_another_is_refused_and_loses_nothing(saved, other, message, tmp_path):
    trained("FedAvg", folder=tmp_path, server_optimizer=saved, rounds=1)
    with pytest.raises(ValueError, match=message):
        federation("FedAvg", folder=tmp_path, server_optimizer=other)
    assert federation("FedAvg", folder=tmp_path, server_optimizer=saved).rounds_done == 1


def test_an_option_that_a_later_torch_adds_does_not_stop_a_resume(tmp_path):
    trained("FedAvg", folder=tmp_path, server_optimizer=FEDADAM, rounds=1)

    def later(params):
        return FEDADAM([{"params": params, "new_option": False}])

    assert trained("FedAvg", folder=tmp_path, server_optimizer=later).rounds_done == 4


def test_a_released_folder_is_not_resumed_with_one(tmp_path):
    kept = Path(__file__).parents[1] / "release" / "format-1" / "SCAFFOLD"
    folder = shutil.copytree(kept, tmp_path / "kept")
    with pytest.raises(ValueError, match="server_optimizer: Adam against None"):
        federation("SCAFFOLD", folder=folder, server_optimizer=FEDADAM)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (Adam(network().parameters()), "must be a function from parameters"),
        ("Adam", "must be a function from parameters"),
        (lambda params: None, "must be a function from parameters"),
        (lambda params: Adam(network().parameters()), "exactly the parameters"),
        (lambda params: Adam(params[1:]), "exactly the parameters"),
        (LBFGS, "needs a closure"),
    ],
)
def test_an_unfit_one_is_refused_before_anything_is_saved(optimizer, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        federation(server_optimizer=optimizer, folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_step_that_is_not_finite_never_reaches_the_model():
    run = federation("FedAvg", server_optimizer=partial(Adam, eps=0), lr=0)
    with pytest.raises(FloatingPointError, match="server_optimizer's step is not finite"):
        list(run.run())
    assert torch.equal(weights(run), weights(federation()))
