import copy
import pickle

import pytest
import torch
from torch import nn

import fastkl
from tests.helpers import assert_identical


def network():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.0))
    model[1].running_mean += 2
    return model


@pytest.mark.parametrize(
    "derive",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: fastkl.average([model, model]),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_statistics_stay_fixed_and_everything_else_trains(derive):
    plain, inputs = network().eval(), torch.randn(1, 3)
    model = derive(fastkl.freeze_batchnorm(copy.deepcopy(plain))).eval().train()
    output = model(inputs)
    output.sum().backward()
    assert_identical(output, plain(inputs))
    assert_identical(list(model.buffers()), list(plain.buffers()))
    assert all(param.grad.any() for param in model.parameters())
    assert [type(m) for m in model.modules() if not m.training] == [nn.BatchNorm1d]


def test_a_layer_without_statistics_is_named_and_none_is_frozen():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(ValueError, match="1 was built with track_running_stats=False"):
        fastkl.freeze_batchnorm(model)
    assert model.train()[0].training
