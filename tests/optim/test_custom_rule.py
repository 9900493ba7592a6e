"""A rule that a user writes in plain torch."""

import warnings
from dataclasses import replace

import pytest
import torch

import fastkl
from fastkl.optim import MomentumOptimizer, Phase
from fastkl.topology import ring
from tests import helpers
from tests.helpers import Network, restore


def descend(c, m):
    """GossipSGD's first phase, carelessly in place."""
    if c.grad is not None:
        c.x.sub_(m.mul_(c.group["momentum"]).add_(c.grad), alpha=c.lr)
        c.grad.zero_()
    return (m,)


def average(c):
    c.x += c.pull(c.x)
    for neighbour in c.neighbours:
        neighbour.main.zero_()
    return ()


DESCEND = Phase(descend, ("m",), gradient=True, publishes=True)
AVERAGE = Phase(average, mixes="weights")


@pytest.fixture
def rule(monkeypatch):
    def register(*phases):
        mine = type("Mine", (MomentumOptimizer,), {"phases": phases})
        monkeypatch.setitem(helpers.OPTIMIZERS, "mine", mine)
        return "mine"

    return register


@pytest.mark.parametrize("options", [{}, {"gossip_every": 2, "maximize": True}])
def test_it_equals_the_built_in_rule_and_resumes(options, rule):
    name = rule(DESCEND, AVERAGE)
    with warnings.catch_warnings(action="error"):
        first = Network(name, ring(3), **options).run(3)
    resumed = restore(Network(name, ring(3), **options), first).run(3)
    torch.testing.assert_close(
        resumed.weights(), Network("sgd", ring(3), **options).run(6).weights()
    )
    assert resumed.optimizers[0].backend == "reference"


def test_a_second_vector_reaches_the_neighbours(rule):
    def publish(c):
        c.moment = torch.full_like(c.x, c.group["weight_decay"])
        return ()

    def add_up(c):
        c.x = c.own_moment + sum(neighbour.moment for neighbour in c.neighbours)
        return ()

    name = rule(
        Phase(publish, gradient=True, publishes=True, moment=True),
        Phase(add_up, mixes="weights", moment=True),
    )
    network = Network(name, ring(4))
    for client, optimizer in enumerate(network.optimizers):
        optimizer.param_groups[0]["weight_decay"] = 10.0**client
    assert network.run(2).weights()[:, 0].tolist() == [1011, 111, 1110, 1101]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ((), "one or more"),
        ((descend,), "one or more"),
        ((AVERAGE, DESCEND), "gradient=True"),
        ((DESCEND,), "followed by one that mixes"),
        ((replace(DESCEND, mixes="weights"), AVERAGE), "the only one"),
        ((replace(DESCEND, state=("step",)), AVERAGE), "other than"),
        ((replace(DESCEND, state="momentum"), AVERAGE), "tuple of names"),
        ((replace(DESCEND, function=lambda c, m: m), AVERAGE), "must return a tuple of its 1"),
        ((replace(DESCEND, function=lambda c, m: (m.sum(),)), AVERAGE), "m as a tensor of shape"),
        ((replace(DESCEND, moment=True), AVERAGE), "must leave moment"),
    ],
)
def test_a_mistake_is_named(phases, message, rule):
    with pytest.raises((TypeError, ValueError), match=message):
        Network(rule(*phases), ring(2)).run(1)


def test_a_back_end_with_no_kernel_for_it_is_refused(rule):
    with pytest.raises(RuntimeError, match="Mine has no kernels"):
        Network(rule(DESCEND, AVERAGE), ring(2), backend="cpu")


def test_it_needs_no_hyperparameter_but_lr():
    def sign(c):
        c.x -= c.lr * c.group["length"] * c.grad.sign()
        return ()

    class Sign(fastkl.optim.GossipOptimizer):
        phases = (Phase(sign, gradient=True),)

    param = torch.zeros(2, requires_grad=True)
    param.grad = torch.tensor([3.0, -1.0])
    Sign([param], {"lr": 0.5, "length": 4}, None, "auto").step()
    assert param.tolist() == [-2, 2]
