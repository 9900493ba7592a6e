"""At their defaults, the Adam rules move weights as far as AdamW does, and no further."""

import pytest
import torch

import fastkl
from fastkl.topology import ring
from tests.helpers import Network, Vectors, assert_identical, restore, shorten_warm_up

ADAMS = "expectation", "natural", "corrected", "relay"


@pytest.mark.parametrize("name", ADAMS)
@pytest.mark.parametrize("size", [1e3, 1e-5])
@pytest.mark.parametrize("gossip_every", [1, 3])
def test_a_short_run_moves_at_the_learning_rate_whatever_the_gradients_size(
    name, size, gossip_every
):
    clients = Vectors(name, ring(4), 3, dtype=torch.float32, gossip_every=gossip_every)
    for _ in range(21):
        clients.step(torch.full((4, 3), size), lr=3e-4)
    updates = 21 // gossip_every if name == "relay" else 21
    assert (-clients.x / (3e-4 * updates)).min() > 0.75
    assert (-clients.x / (3e-4 * updates)).max() < 1.001


@pytest.mark.parametrize(("lr", "length"), [(5e-4, 5e-4), (2e-3, 1e-3), (0.1, 1e-2)])
def test_corrected_adams_first_step_is_bounded_at_a_high_rate(lr, length):
    clients = Vectors("corrected", ring(2), 1, lr=lr)
    clients.step(torch.ones(2, 1).double())
    assert clients.x.flatten().tolist() == pytest.approx([-length] * 2)


@pytest.mark.parametrize("name", ADAMS)
def test_pretrained_weights_are_not_pulled_toward_zero(name):
    clients = Vectors(name, ring(3), 3, dtype=torch.float32)
    for param in clients.params:
        param.detach().fill_(2)
    for _ in range(50):
        clients.step(torch.zeros(3, 3), lr=0.01)
    assert_identical(clients.x, torch.full((3, 3), 2.0))


@pytest.mark.parametrize("left", [0, 1e-12])
def test_weights_whose_gradient_has_vanished_stay_put(left):
    clients = Vectors("corrected", ring(3), 16, dtype=torch.float32, lr=0.01)
    targets = torch.randn(3, 16)
    for step in range(3000):
        clients.step((clients.x - targets) * (1 if step < 200 else left))
        if step == 600:
            settled = clients.x
    assert (clients.x - settled).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["expectation", "natural"])
def test_a_checkpoint_keeps_its_prior_unless_another_was_asked_for(name):
    first = Network(name, ring(2), prior_precision=3.0).run(2)
    second = restore(Network(name, ring(2)), first)
    assert_identical(second.run(2).weights(), first.run(2).weights())
    variances = [
        n.optimizers[0].variance(n.models[0][0].bias, batch_size=4) for n in (first, second)
    ]
    assert_identical(*variances)
    with pytest.raises(ValueError, match=r"prior_precision 3\.0, not 1\.0"):
        restore(Network(name, ring(2), prior_precision=1.0), second)


def test_a_checkpoint_keeps_its_period_unless_another_was_asked_for(monkeypatch):
    shorten_warm_up(monkeypatch, 0)
    first = Network("expectation", ring(2), precision_every=1).run(2)
    second = restore(Network("expectation", ring(2)), first)
    assert_identical(second.run(3).weights(), first.run(3).weights())
    with pytest.raises(ValueError, match="precision_every 1, not 32"):
        restore(Network("expectation", ring(2), precision_every=32), second)


def test_the_default_posterior_has_a_prior_of_the_weights_own_size():
    weight = torch.tensor([0.1, -0.7], requires_grad=True)
    optimizer = fastkl.KLAdam([weight], lr=0, peer=fastkl.simulate(ring(1), [100])[0])
    weight.grad = torch.tensor([0.0, 0.3])
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    variance = optimizer.variance(weight, batch_size=2)
    torch.testing.assert_close(variance, torch.tensor([1 / 4, 1 / (4 + 200 * 0.09)]))
