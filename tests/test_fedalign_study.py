import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from benchmarks import fedalign_study
from fastkl import federated, models


@pytest.mark.parametrize("clip", [math.inf, 0.5])
def test_the_cpp_pass_gives_torchs_clipped_gradients(clip):
    torch.manual_seed(0)
    model = models.dropout_cnn((3, 32, 32), 10)
    inputs, targets = torch.randn(3, 3, 32, 32), torch.tensor([0, 9, 4])
    dropout, params = fedalign_study._dropout(3).view(3, -1), list(model.parameters())
    assert float(dropout.mean()) == pytest.approx(1, abs=0.03)
    found, loss = fedalign_study.gradient_sum(params, inputs, targets, dropout, clip)
    losses = F.cross_entropy(model[-1](model[:-2](inputs) * dropout), targets, reduction="none")
    assert loss == pytest.approx(losses.sum().item())
    for each in losses:
        gradient = torch.autograd.grad(each, params, retain_graph=True)
        scale = min(1, clip / torch.nn.utils.get_total_norm(gradient).item())
        found = [left - scale * own for left, own in zip(found, gradient, strict=True)]
    assert max(left.abs().max() for left in found) < 1e-4


@pytest.mark.parametrize("privacy", [None, federated.Privacy("record", 3, 1e-5, seed=0)])
def test_without_dropout_it_trains_as_the_library_does(privacy, monkeypatch):
    def trained():
        torch.manual_seed(0)
        model = models.dropout_cnn((3, 32, 32), 10, dropout=0)
        data = [TensorDataset(torch.rand(6, 3, 32, 32) ** k, torch.arange(6)) for k in (1, 2)]
        method = federated.FedAlign(2)
        run = federated.Federation(model, F.cross_entropy, data, method, rounds=2, privacy=privacy)
        list(run.run())
        return model.state_dict()

    monkeypatch.setattr(fedalign_study, "_dropout", lambda count: torch.ones(count, 1024))
    expected = trained()
    with fedalign_study.fast_passes():
        torch.testing.assert_close(trained(), expected)
