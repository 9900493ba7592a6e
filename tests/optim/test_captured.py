"""CapturedStep against the same steps taken one launch at a time."""

import pytest
import torch

import fastkl
from fastkl import topology
from tests.helpers import OPTIMIZERS, assert_identical, shorten_warm_up

RING = topology.ring(2)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    shorten_warm_up(monkeypatch, 2)


class Training:
    """Each client pulls one vector toward its own random targets."""

    def __init__(self, device, name, graph=RING, captures=True, **options):
        peers = fastkl.simulate(graph, range(10, 10 + graph.size))
        self.weights = [torch.zeros(70, device=device, requires_grad=True) for _ in peers]
        self.optimizers = [
            OPTIMIZERS[name]([weights], lr=0.02, peer=peer, **{"capturable": True, **options})
            for weights, peer in zip(self.weights, peers, strict=True)
        ]
        self.captured = fastkl.CapturedStep(self.backward, self.optimizers) if captures else None
        self.passes, self._generator = 0, torch.Generator().manual_seed(0)

    def backward(self, targets):
        self.passes += 1
        losses = (torch.stack(self.weights) - targets).square().mean(1)
        losses.sum().backward()
        return losses

    def step(self, factor=1.0):
        targets = factor * torch.randn(len(self.weights), 70, generator=self._generator)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] *= 0.9
        if self.captured is None:
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            losses = self.backward(targets.to(self.weights[0].device)).detach()
            for optimizer in self.optimizers:
                optimizer.step()
            return losses
        losses = self.captured.backward(targets.to(self.weights[0].device))
        self.captured.step()
        return losses

    def run(self, steps):
        losses = [self.step() for _ in range(steps)]
        return [losses, self.weights, [optimizer.state_dict() for optimizer in self.optimizers]]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_rule_replays_exactly(name, device):
    captured = Training(device, name)
    assert_identical(captured.run(6), Training(device, name, captures=False).run(6))
    assert captured.passes == (6 if device == "cpu" else 3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("corrected", {"precision_every": 2, "gossip_every": 2}),
        ("natural", {"precision_every": 2, "message_dtype": torch.bfloat16}),
        ("sgp", {"graph": topology.star(3)}),
        ("euclidean", {"graph": topology.exponential(4)}),
        ("relay", {"message_bits": 8, "secure": True, "max_grad_norm": 0.1}),
        ("relay", {"message_bits": 4, "max_grad_norm": 0.1, "gossip_every": 2}),
        ("qgm", {"capturable": False}),
    ],
    ids=str,
)
def test_steps_that_differ_from_one_to_the_next_replay_exactly(name, options, device):
    assert_identical(*(Training(device, name, captures=c, **options).run(9) for c in (True, False)))


def test_a_round_that_other_clients_finish_later_keeps_its_gradients(device):
    training, expected = Training(device, "relay"), Training(device, "relay", captures=False)
    first, second = training.optimizers
    training.captured = fastkl.CapturedStep(training.backward, [first])
    training.captured.backward = lambda targets: training.backward(targets).detach()
    for _ in range(4):
        training.step()
        first.zero_grad()
        second.step()
        second.zero_grad()
    assert_identical(training.weights, expected.run(4)[1])


def test_a_hook_sees_the_step_that_was_just_taken(device):
    seen = {True: [], False: []}
    for captures, found in seen.items():
        training = Training(device, "expectation", captures=captures)
        training.optimizers[0].register_step_post_hook(
            lambda *_, found=found, own=training.weights[0]: found.append(own.detach().clone())
        )
        training.run(4)
    assert_identical(seen[True], seen[False])


def test_loading_a_checkpoint_and_moving_weights_are_followed(device):
    found = []
    for captures in (True, False):
        training = Training(device, "expectation", captures=captures)
        training.run(4)
        for weights, optimizer in zip(training.weights, training.optimizers, strict=True):
            optimizer.load_state_dict(optimizer.state_dict())
            old, weights.data = weights.data, weights.data / 2
            old.fill_(torch.nan)
        found.append(training.run(4))
    assert_identical(*found)


@pytest.mark.parametrize("name", ["relay", "expectation", "qgm"])
def test_a_replayed_run_that_diverges_stops(name, device):
    training = Training(device, name)
    before = [weights.detach().clone() for weights in training.run(4)[1]]

    def diverge():
        training.step(torch.tensor([[1], [torch.nan]]))
        for _ in range(2):
            training.weights[0].cpu()  # A GPU's alarm is heard once it has got so far.
            training.step()

    with pytest.raises(fastkl.DivergenceError, match="client 1"):
        diverge()
    if name == "relay":
        assert_identical([weights.detach() for weights in training.weights], before)
        assert all(weights.isfinite().all() for weights in training.run(2)[1])
        assert not torch.equal(training.weights[0], before[0])


def test_what_it_cannot_replay_is_refused(device):
    training = Training(device, "sgd")
    with pytest.raises(ValueError, match="inputs must be tensors on"):
        training.captured.backward(torch.zeros(2, 70, device="meta"))
    elsewhere = torch.optim.SGD([torch.zeros(1, device="meta")])
    with pytest.raises(ValueError, match="on one device"):
        fastkl.CapturedStep(training.backward, [*training.optimizers, elsewhere])
