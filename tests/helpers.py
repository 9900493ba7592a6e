import io
from functools import partial

import torch
from torch import nn

import fastkl
from fastkl.optim import corrected_adam, kl_adam

OPTIMIZERS = {
    "expectation": fastkl.KLAdam,
    "natural": partial(fastkl.KLAdam, geometry="natural"),
    "euclidean": fastkl.EuclideanAdam,
    "corrected": fastkl.CorrectedAdam,
    "sgd": fastkl.GossipSGD,
    "sgp": fastkl.SGP,
    "tracking": fastkl.GradientTracking,
    "qgm": fastkl.QGM,
    "relay": fastkl.RelayAdam,
}
GOSSIP = [name for name in OPTIMIZERS if name != "relay"]


def shorten_warm_up(monkeypatch, rounds):
    """Only so many rounds all carry the second moment."""
    for rule in (corrected_adam, kl_adam):
        monkeypatch.setattr(rule, "WARM_UP_ROUNDS", rounds)


def small_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def backward(model, seed):
    """The gradient of a loss on a batch that the seed fixes."""
    first = next(model.parameters())
    inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(seed)).to(first)
    loss = (model(inputs) - 1).square().mean()
    loss.backward()
    return loss


def train(model, optimizer, steps, start=0):
    for step in range(start, start + steps):
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()


def flat(model):
    return torch.cat([param.detach().reshape(-1) for param in model.parameters()])


def saved(value):
    """A round trip through a file, read as an untrusted one."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(model, optimizer):
    return {"weights": flat(model), **optimizer.state_dict()}


def assert_identical(actual, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert actual == expected


class Network:
    """Simulated clients that train `small_model` on batches of their own."""

    def __init__(self, name, graph, on_failure="raise", device="cpu", **options):
        samples = [10 * (client + 1) for client in range(graph.size)]
        self.peers = fastkl.simulate(graph, samples, on_failure=on_failure)
        self.models = [small_model().to(device) for _ in self.peers]
        self.optimizers = [
            OPTIMIZERS[name](model.parameters(), lr=0.02, peer=peer, **options)
            for model, peer in zip(self.models, self.peers, strict=True)
        ]

    def step(self, client):
        optimizer = self.optimizers[client]
        train(self.models[client], optimizer, 1, 1000 * client + optimizer.steps)

    def run(self, steps, clients=None):
        for _ in range(steps):
            for client in range(len(self.peers)) if clients is None else clients:
                self.step(client)
        return self

    def weights(self):
        return torch.stack([flat(model) for model in self.models])


def restore(network, source):
    for client, model in enumerate(network.models):
        model.load_state_dict(saved(source.models[client].state_dict()))
        network.optimizers[client].load_state_dict(saved(source.optimizers[client].state_dict()))
    return network


class Vectors:
    """Simulated clients that each hold one vector, and are handed their gradients."""

    def __init__(self, name, graph, size, samples=None, dtype=torch.float64, **options):
        self.peers = fastkl.simulate(graph, samples or [100] * graph.size)
        self.params = [nn.Parameter(torch.zeros(size, dtype=dtype)) for _ in self.peers]
        self.optimizers = [
            OPTIMIZERS[name]([param], peer=peer, **options)
            for param, peer in zip(self.params, self.peers, strict=True)
        ]

    @property
    def x(self):
        return torch.stack([param.detach() for param in self.params])

    def state(self, name):
        pairs = zip(self.optimizers, self.params, strict=True)
        return torch.stack([optimizer.state[param][name] for optimizer, param in pairs])

    def step(self, gradients=None, lr=None):
        for client, optimizer in enumerate(self.optimizers):
            self.params[client].grad = None if gradients is None else gradients[client].clone()
            if lr is not None:
                optimizer.param_groups[0]["lr"] = lr
            optimizer.step()


class Quadratics:
    """Client i's loss is Σ curvatureᵢ·(x − centreᵢ)²/2. Curvatures differ up to tenfold."""

    def __init__(self, clients, size=8):
        generator = torch.Generator().manual_seed(clients)
        self.curvature = 10 ** torch.rand(clients, size, generator=generator).double() / 3
        self.centre = torch.randn(clients, size, generator=generator).double()
        self.optimum = (self.curvature * self.centre).sum(0) / self.curvature.sum(0)

    def gradients(self, x):
        return self.curvature * (x - self.centre)

    def distance(self, x):
        """The worst client's root-mean-square distance from the pooled optimum."""
        return (x - self.optimum).square().mean(1).sqrt().max().item()
