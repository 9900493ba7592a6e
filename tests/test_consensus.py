import pytest
import torch
from torch import nn

import fastkl
from tests.helpers import flat, small_model


def test_the_average_is_a_new_model():
    models = [small_model(seed) for seed in range(3)]
    before = torch.stack([flat(model) for model in models])
    torch.testing.assert_close(flat(fastkl.average(models)), before.mean(0))
    torch.testing.assert_close(
        flat(fastkl.average(models, [0, 1, 3])), (before[1] + 3 * before[2]) / 4
    )
    assert torch.equal(torch.stack([flat(model) for model in models]), before)
    assert fastkl.consensus_error(models) == pytest.approx(
        before.var(0, correction=0).mean().item()
    )


def test_models_that_agree_average_to_themselves():
    models = [small_model().double() for _ in range(7)]
    for model in models:
        model.register_buffer("mask", torch.tensor([-torch.inf, 0.1]))
    averaged = fastkl.average(models)
    assert torch.equal(flat(averaged), flat(models[0]))
    assert torch.equal(averaged.mask, models[0].mask)
    assert fastkl.consensus_error(models) == 0


def test_batch_norm_statistics_stay_local_unless_asked():
    models = [nn.BatchNorm1d(2, momentum=1.0) for _ in range(2)]
    for scale, model in zip((1.0, 3.0), models, strict=True):
        model(scale * torch.tensor([[0.0, 0.0], [2.0, 2.0]]))
        model.bias.data.fill_(scale)
    averaged = fastkl.average(models)
    assert (averaged.running_mean.tolist(), averaged.running_var.tolist()) == ([2, 2], [10, 10])
    assert (averaged.num_batches_tracked, models[0].running_mean[0]) == (1, 1)
    fastkl.average_buffers(models)
    assert [(m.running_var[0], m.bias[0]) for m in models] == [(10, 1), (10, 3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "no models"),
        (([small_model(), "model"],), "model 1 is a str"),
        (([nn.Linear(2, 2), nn.Linear(2, 3)],), r"weight is \(2, 2\) against \(3, 2\)"),
        (([nn.Linear(2, 2)], [1, 2]), "2 weights for 1 clients"),
        (([nn.Linear(2, 2)], [0]), "not all zero"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastkl.average(*arguments)
