"""A parameter that is frozen everywhere costs nothing, and freezing changes no other result."""

import pytest
import torch

import fastkl
from fastkl.optim.engine import manifest
from fastkl.topology import exponential, ring
from tests.helpers import (
    GOSSIP,
    OPTIMIZERS,
    Network,
    assert_identical,
    restore,
    shorten_warm_up,
    small_model,
    train,
)

every_rule = pytest.mark.parametrize("name", OPTIMIZERS)


@pytest.fixture(autouse=True)
def _short_warm_up(monkeypatch):
    shorten_warm_up(monkeypatch, 1)


def set_trainable(network, trainable, clients=None):
    for client in range(len(network.models)) if clients is None else clients:
        network.models[client][0].requires_grad_(trainable).zero_grad()
    return network


def traffic(network, steps):
    before = network.optimizers[0].bytes_sent
    return network.run(steps).optimizers[0].bytes_sent - before


def head_only(name, graph):
    network = Network(name, graph)
    network.optimizers = [
        OPTIMIZERS[name](model[2].parameters(), lr=0.02, peer=peer)
        for model, peer in zip(network.models, network.peers, strict=True)
    ]
    return network


@pytest.fixture
def sending_everything(monkeypatch):
    """Calling it makes later steps send frozen parameters too."""
    everything = frozenset(range(4))
    return lambda: monkeypatch.setattr(manifest.Requests, "union", lambda _: everything)


@every_rule
def test_frozen_everywhere_is_as_if_left_out(name):
    frozen, head = set_trainable(Network(name, ring(3)), False), head_only(name, ring(3))
    assert traffic(frozen, 5) == traffic(head, 5)
    assert torch.equal(frozen.weights(), head.weights())
    optimizer = frozen.optimizers[0]
    assert optimizer.state_bytes == head.optimizers[0].state_bytes
    assert set(optimizer.state_dict()["state"]) == {2, 3}
    assert optimizer._prepared.table.indices == [2, 3]


def test_alone_a_frozen_parameter_has_no_state_and_no_new_version(target):
    model = small_model().to(target.device)
    model[0].bfloat16().requires_grad_(False)
    optimizer = fastkl.KLAdam(model.parameters(), backend=target.backend)
    version, model[2].bias.grad = model[0].weight._version, torch.ones_like(model[2].bias)
    optimizer.step()
    assert optimizer.state_bytes == fastkl.KLAdam(model[2].parameters()).state_bytes
    assert model[0].weight._version == version
    variance = optimizer.variance(model[0].weight, batch_size=1, samples=9)
    assert (variance == model[0].weight.float().square().mean()).all()


@every_rule
def test_everything_may_be_frozen(name, target):
    network = Network(name, ring(2), device=target.device, backend=target.backend)
    before = network.weights()
    for model in network.models:
        model.requires_grad_(False)
    for optimizer in network.optimizers * 3:
        optimizer.step()
    assert torch.equal(network.weights(), before)
    assert network.optimizers[0].state_bytes == 0


@every_rule
def test_freezing_later_stops_the_traffic_and_keeps_the_state(name):
    network = set_trainable(Network(name, ring(3)).run(6), False)
    weight, optimizer = network.models[0][0].weight, network.optimizers[0]
    state = {key: value.clone() for key, value in optimizer.state[weight].items()}
    assert traffic(network.run(3), 8) == traffic(head_only(name, ring(3)).run(9), 8)
    assert_identical(dict(optimizer.state[weight]), state)


@every_rule
def test_unfreezing_everywhere_is_as_if_it_had_been_sent(name, sending_everything):
    def run():
        network = set_trainable(Network(name, ring(3)), False).run(7)
        return set_trainable(network, True).run(6).weights()

    lean = run()
    sending_everything()
    torch.testing.assert_close(lean, run(), rtol=0, atol=1e-6)
    assert (lean[:, :35] != Network(name, ring(3)).weights()[:, :35]).all()


@pytest.mark.parametrize("name", GOSSIP)
@pytest.mark.parametrize("clients", [[0], [0, 1, 2], [1, 2, 3, 4]])
def test_frozen_at_some_clients_it_still_mixes(name, clients, sending_everything):
    def run():
        return set_trainable(Network(name, ring(5)), False, clients).run(6).weights()

    lean = run()
    sending_everything()
    assert torch.equal(lean, run())


@pytest.mark.parametrize("name", ["expectation", "euclidean", "sgd"])
@pytest.mark.parametrize("graph", [ring(4), exponential(4)], ids=str)
def test_one_client_can_unfreeze_by_itself(name, graph):
    """With no gradient, it is pulled back to the others' frozen values."""
    network = set_trainable(Network(name, graph), False).run(3)
    weight, other = (network.models[client][0].weight for client in (1, 2))
    weight.requires_grad_().data += 1
    network.optimizers[1].register_step_pre_hook(lambda *_: setattr(weight, "grad", None))
    network.run(30)
    torch.testing.assert_close(weight, other, rtol=0, atol=1e-4)
    assert torch.equal(other, small_model()[0].weight)


@every_rule
@pytest.mark.parametrize("stop", range(1, 9))
def test_a_run_that_freezes_and_unfreezes_resumes_bit_for_bit(name, stop):
    frozen_at = {0: [0, 1, 2], 2: [1, 2] if name in GOSSIP else [], 4: [], 6: [0, 1, 2]}

    def run(network, start, end):
        for step in range(start, end):
            frozen = frozen_at[max(since for since in frozen_at if since <= step)]
            set_trainable(set_trainable(network, True), False, frozen).run(1)
        return network

    whole = run(Network(name, ring(3)), 0, stop)
    resumed = run(restore(Network(name, ring(3)), whole), stop, 10)
    assert torch.equal(resumed.weights(), run(whole, stop, 10).weights())
    assert_identical(resumed.optimizers[1].state_dict(), whole.optimizers[1].state_dict())


def test_alone_a_checkpoint_loads_after_unfreezing():
    models = [small_model() for _ in range(2)]
    models[0][0].requires_grad_(False)
    first, second = (fastkl.KLAdam(model.parameters()) for model in models)
    train(models[0], first, 2)
    second.load_state_dict(first.state_dict())
    assert [int(second.state[param]["step"]) for param in models[1].parameters()] == [0, 0, 2, 2]
