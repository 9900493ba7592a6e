"""The optimizers against docs/algorithms.md in matrix form, with a row per client."""

import numpy as np
import pytest
import torch

from fastkl import topology
from fastkl.optim.kl_adam import size_weights
from tests.helpers import OPTIMIZERS, Network, Vectors, assert_identical, shorten_warm_up
from tests.optim import matrix_form

SAMPLES = [10, 40, 20, 5, 25]
SHARE = torch.tensor(SAMPLES).double()[:, None] / 20
TREE = topology.tree(5)
LOPSIDED = topology.from_rounds(
    5, [[(0, 1), (0, 2), (3, 4)], [(1, 3), (2, 3), (4, 0)]], directed=True
)
LR, STEPS, DECAY = 0.05, 12, 0.1
GRADIENTS = torch.randn(STEPS, 5, 6, generator=torch.Generator().manual_seed(0)).double()


def trained(name, graph, **options):
    clients = Vectors(name, graph, 6, SAMPLES, lr=LR, weight_decay=DECAY, **options)
    for gradients in GRADIENTS:
        clients.step(gradients)
    return clients


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


def zeros(count):
    return (torch.zeros(5, 6, dtype=torch.float64) for _ in range(count))


@pytest.mark.parametrize("name", ["expectation", "natural", "euclidean"])
@pytest.mark.parametrize(("local", "every"), [(1, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize("graph", [TREE, topology.exponential(5)], ids=str)
def test_the_adam_family(name, local, every, graph, monkeypatch):
    shorten_warm_up(monkeypatch, 2)
    x, m, v = zeros(3)
    prior, samples = (0 if name == "euclidean" else 1), 100
    for t, g in enumerate(GRADIENTS * SHARE):
        if t and t % local == 0:
            round = t // local - 1
            w, bias = graph.matrix(round), 1 - 0.999**t
            precision, mean = prior + samples * v / bias, w @ x
            if name == "expectation" and (round < 2 or (round + 1) % every == 0):
                precision = 1 / (w @ (1 / precision + x**2) - mean**2)
                v = torch.maximum((precision - prior) / samples, (m / (1 - 0.9**t)) ** 2) * bias
            elif name == "natural" and (round < 2 or (round + 1) % every == 0):
                mean = w @ (precision * x) / (w @ precision)
                v = (w @ precision - prior) / samples * bias
            x = mean
        m, v = 0.9 * m + 0.1 * (g + prior * x / samples), 0.999 * v + 0.001 * g**2
        root = (v / (1 - 0.999 ** (t + 1)) + prior / samples).sqrt()
        x = (1 - LR * DECAY) * x - LR * m / (1 - 0.9 ** (t + 1)) / (root + 1e-8)
    options = {} if name == "euclidean" else {"precision_every": every, "prior_precision": prior}
    assert_equal(trained(name, graph, gossip_every=local, **options).x, x)


@pytest.mark.parametrize("name", ["sgd", "qgm", "tracking"])
@pytest.mark.parametrize("local", [1, 3])
@pytest.mark.parametrize("graph", [TREE, topology.exponential(5)], ids=str)
def test_the_sgd_family(name, local, graph):
    x, m, y, previous = zeros(4)
    for t, g in enumerate(GRADIENTS * SHARE):
        w = graph.matrix(t // local) if (t + 1) % local == 0 else torch.eye(5).double()
        g = g + DECAY * x
        if name == "qgm":
            new = w @ (x - LR * (g + 0.9 * m))
            m, x = 0.9 * m + 0.1 * (x - new) / LR, new
            continue
        if name == "tracking":
            y, previous = w @ (y + g - previous), g
        m = 0.9 * m + (y if name == "tracking" else g)
        x = w @ (x - LR * m)
    assert_equal(trained(name, graph, gossip_every=local).x, x)


@pytest.mark.parametrize("graph", [TREE, LOPSIDED], ids=str)
def test_push_sum(graph):
    (x, m), mass = zeros(2), torch.ones(5, 1).double()
    for t, g in enumerate(GRADIENTS * SHARE):
        p = graph.for_push_sum.matrix(t)
        m = 0.9 * m + g + DECAY * x / mass
        x, mass = p @ (x - LR * m), p @ mass
    assert (mass - 1).abs().max() > 0.2
    assert_equal(trained("sgp", graph).x, x / mass)


@pytest.mark.parametrize("local", [1, 2])
def test_corrected_adam(local, monkeypatch):
    shorten_warm_up(monkeypatch, 2)
    clients = trained("corrected", TREE, gossip_every=local, precision_every=3)
    weighted = (GRADIENTS * SHARE).numpy()
    x = matrix_form.corrected_adam(TREE, lambda t, _: weighted[t], [LR] * STEPS, 6, DECAY, local, 3)
    assert_equal(clients.x, torch.from_numpy(x))


def test_weighting_by_clients_leaves_gradients_alone():
    x = trained("sgd", topology.complete(5), weighting="clients", momentum=0.0).x
    expected = torch.zeros(6).double()
    for g in GRADIENTS:
        expected = expected - LR * (g.mean(0) + DECAY * expected)
    assert_equal(x, expected.expand(5, 6))


@pytest.mark.parametrize("graph", [TREE, topology.star(5), topology.complete(5)], ids=str)
def test_size_mixing_is_stationary_at_the_sample_shares(graph):
    counts = np.array([1.0, 400, 20, 50, 250])
    w = np.zeros((5, 5))
    for client in range(5):
        for neighbour, weight in size_weights(graph, counts, client, 0).items():
            w[client, neighbour] = weight
    w += np.diag(1 - w.sum(1))
    assert w.min() > -1e-12
    np.testing.assert_allclose(counts @ w, counts)


def test_size_mixing_agrees_on_the_sample_weighted_mean():
    clients = Vectors("expectation", TREE, 6, SAMPLES, lr=LR, mixing="size")
    clients.step(GRADIENTS[0])
    expected = (clients.x * SHARE).mean(0)
    for _ in range(400):
        clients.step()
    assert_equal(clients.x, expected.expand(5, 6))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_whole_runs_agree_on_every_back_end(name, target):
    networks = [
        Network(name, topology.tree(3), device=device, backend=backend)
        for backend, device in (target, ("reference", "cpu"))
    ]
    for network in networks:
        for model in network.models:
            model.double()
    assert_equal(*(network.run(2).weights().cpu() for network in networks))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_order_in_which_clients_step_changes_no_bit(name):
    shuffled = Network(name, TREE)
    for _ in range(6):
        shuffled.run(1, torch.randperm(5).tolist())
    assert_identical(shuffled.weights(), Network(name, TREE).run(6).weights())


@pytest.mark.parametrize(
    ("name", "options", "vectors", "state"),
    [
        ("expectation", {}, 1 + 1 / 32, 2),
        ("expectation", {"precision_every": 1}, 2, 2),
        ("natural", {"precision_every": 8}, 1.125, 2),
        ("euclidean", {"message_dtype": torch.bfloat16}, 0.5, 2),
        ("corrected", {}, 1.125, 4),
        ("corrected", {"gossip_every": 2}, 1.125 / 2, 5),
        ("tracking", {}, 2, 3),
        ("qgm", {"gossip_every": 4}, 0.25, 1),
    ],
)
def test_counters(name, options, vectors, state, monkeypatch):
    shorten_warm_up(monkeypatch, 0)
    size = 2**16
    clients = Vectors(name, topology.ring(4), size, dtype=torch.float32, **options)
    sent = []
    for _ in range(2):
        for _ in range(32):
            clients.step()
        sent.append(clients.optimizers[0].bytes_sent)
    assert (sent[1] - sent[0]) / (32 * 2 * 4 * size) == pytest.approx(vectors, rel=1e-3)
    assert clients.optimizers[0].state_bytes == 4 * (state * size + 1)
