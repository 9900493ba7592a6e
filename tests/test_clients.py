import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastkl
from fastkl.models import SmallCNN


class Awkward(nn.Module):
    """Tied, frozen and unused parameters, and running statistics."""

    def __init__(self):
        super().__init__()
        self.convolve, self.norm = nn.Conv2d(3, 4, 8), nn.BatchNorm1d(4)
        self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, images):
        return self.second(self.first(self.norm(self.convolve(images).flatten(1))).tanh())


class Branching(nn.Sequential):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


NETWORKS = {
    "cnn": lambda: SmallCNN((3, 8, 8), 4),
    "awkward": Awkward,
    "branching": lambda: Branching(nn.Flatten(), nn.Linear(192, 4)),
    "dropout": lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(192, 4)),
}


def results(network, batched, sizes=(5, 5, 5), steps=2):
    torch.manual_seed(0)
    models = [NETWORKS[network]().double() for _ in sizes]
    clients, losses = fastkl.Clients(models, F.cross_entropy, batched=batched), []
    for _ in range(steps):
        batches = [(torch.randn(n, 3, 8, 8).double(), torch.randint(4, (n,))) for n in sizes]
        losses.append(clients.backward(batches))
    grads = [[param.grad for param in model.parameters()] for model in models]
    return clients.batched, (losses, grads, [model.state_dict() for model in models])


@pytest.mark.parametrize("network", ["cnn", "awkward"])
@pytest.mark.parametrize("sizes", [(5, 5, 5), (5, 2, 5)])
def test_batched_equals_the_loop(network, sizes):
    batched, loop = (results(network, choice, sizes)[1] for choice in (True, False))
    torch.testing.assert_close(batched, loop, rtol=0, atol=1e-12)


@pytest.mark.parametrize("network", NETWORKS)
def test_auto_decides_and_equals_the_loop(network):
    choice, found = results(network, "auto", steps=10)
    assert choice in ((False,) if network in ("branching", "dropout") else (True, False))
    torch.testing.assert_close(found, results(network, False, steps=10)[1], rtol=0, atol=1e-12)


def test_a_model_that_cannot_be_batched_is_named():
    with pytest.raises(RuntimeError, match="use batched=False"):
        results("branching", True)


def test_clients_that_differ_take_the_loop():
    models = [nn.Sequential(nn.Linear(2, 2), last) for last in (nn.ReLU(), nn.Tanh())]
    clients = fastkl.Clients(models, F.mse_loss)
    batch = torch.ones(1, 2), torch.ones(1, 2)
    assert clients.backward([batch] * 2)[1] == F.mse_loss(models[1](batch[0]), batch[1])
    with pytest.raises(ValueError, match="2 clients but 1 batches"):
        clients.backward([batch])


def test_the_small_cnn_is_convolutions_with_group_norm():
    model = SmallCNN((3, 16, 16), 5).double()
    features = images = torch.randn(2, 3, 16, 16).double()
    for stage in model.stages:
        k = stage.kernel
        weight = stage.weight.T.unflatten(1, (k, k, -1)).permute(0, 3, 1, 2)
        features = F.conv2d(features, weight, stride=2, padding=k // 2 - 1)
        features = F.group_norm(features, 1, stage.gain, stage.bias).relu()
    expected = model.classifier(features.permute(0, 2, 3, 1).flatten(1))
    torch.testing.assert_close(model(images), expected)
