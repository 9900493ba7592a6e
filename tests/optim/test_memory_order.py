"""Dense tensors step in their own order, and nothing that a user sees depends on it."""

import copy

import pytest
import torch
from torch import nn

import fastkl
from fastkl.ops.step.table import GRAD_STRIDES, PARAM_STRIDES
from tests.helpers import OPTIMIZERS, assert_identical, saved, shorten_warm_up

every_rule = pytest.mark.parametrize("name", OPTIMIZERS)
LAST, FIRST = torch.channels_last, torch.contiguous_format


class Convolutions:
    """Clients that are handed the same gradients, whatever their memory format."""

    def __init__(self, name, formats, backend="auto", device="cpu"):
        torch.manual_seed(0)
        start = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 1)).to(device, torch.float64)
        peers = fastkl.simulate(fastkl.topology.ring(len(formats)), [10] * len(formats))
        self.models = [copy.deepcopy(start).to(memory_format=each) for each in formats]
        self.optimizers = [
            OPTIMIZERS[name](model.parameters(), lr=0.02, peer=peer, backend=backend)
            for model, peer in zip(self.models, peers, strict=True)
        ]

    def run(self, steps):
        for _ in range(steps):
            for model, optimizer in zip(self.models, self.optimizers, strict=True):
                torch.manual_seed(100 * optimizer.steps + optimizer.peer.rank)
                for param in model.parameters():
                    param.grad = torch.empty_like(param).copy_(torch.randn(param.shape))
                optimizer.step()
        return self

    def weights(self):
        return [list(model.parameters()) for model in self.models]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


def test_channels_last_takes_the_dense_path(target):
    network = Convolutions("expectation", [LAST] * 2, *target).run(2)
    optimizer, weight = network.optimizers[0], network.models[0][0].weight
    assert not optimizer._prepared.table.rows[:, [PARAM_STRIDES, GRAD_STRIDES]].any()
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()
    assert_same(
        network.weights(), Convolutions("expectation", [FIRST] * 2, *target).run(2).weights()
    )


@every_rule
@pytest.mark.parametrize("formats", [[LAST] * 3, [FIRST, LAST, FIRST]])
def test_formats_change_no_result(name, formats):
    expected = Convolutions(name, [FIRST] * 3).run(5).weights()
    assert_same(Convolutions(name, formats).run(5).weights(), expected)


@every_rule
@pytest.mark.parametrize("clients", [[1], [0, 1, 2]])
def test_a_format_can_change_between_rounds(name, clients, monkeypatch):
    shorten_warm_up(monkeypatch, 1)
    network = Convolutions(name, [FIRST] * 3).run(3)
    for client in clients:
        network.models[client].to(memory_format=LAST)
    assert_same(network.run(7).weights(), Convolutions(name, [FIRST] * 3).run(10).weights())
    # A relayed sum keeps the order that the clients agreed on.
    assert network.optimizers[1]._prepared.table.rows[:, PARAM_STRIDES].any() == (name == "relay")


@every_rule
@pytest.mark.parametrize(("source", "destination"), [(FIRST, LAST), (LAST, FIRST)])
def test_a_checkpoint_loads_into_another_format(name, source, destination):
    first, second = Convolutions(name, [source] * 3).run(3), Convolutions(name, [destination] * 3)
    for client, optimizer in enumerate(second.optimizers):
        state = saved(first.optimizers[client].state_dict())
        assert all(t.is_contiguous() for entry in state["state"].values() for t in entry.values())
        second.models[client].load_state_dict(first.models[client].state_dict())
        optimizer.load_state_dict(state)
        assert_identical(optimizer.state_dict(), state)
    assert_same(second.run(3).weights(), first.run(3).weights())
