"""The paper's claims, and the rules' invariants."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

import fastkl
from fastkl import topology
from fastkl.optim import stability
from tests.helpers import Quadratics, Vectors
from tests.optim import matrix_form


@pytest.mark.parametrize("geometry", ["expectation", "natural"])
def test_the_barycenter_minimises_the_weighted_kl(geometry):
    graph = topology.star(4)
    clients = Vectors(geometry, graph, 5, [3] * 4, lr=0.1, betas=(0.9, 0.9), prior_precision=1.0)
    # Gradients that turn about leave little momentum, so the floor of m̂² is not reached.
    gradients = torch.randn(4, 5).double()
    clients.step(gradients * 0.2)
    for sign in (1, -1, 1, -1):
        clients.step(sign * gradients * 0.5)

    def variances():
        pairs = zip(clients.optimizers, clients.params, strict=True)
        return torch.stack([optimizer.variance(param, batch_size=1) for optimizer, param in pairs])

    before = Normal(clients.x, variances().sqrt())
    clients.step()
    mean, log_deviation = (torch.zeros(4, 1, 5).double().requires_grad_() for _ in range(2))
    search = torch.optim.LBFGS(
        [mean, log_deviation], max_iter=500, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def divergence():
        search.zero_grad()
        pair = before, Normal(mean, log_deviation.exp())
        kl = kl_divergence(*(pair if geometry == "expectation" else reversed(pair)))
        total = (graph.matrix()[..., None] * kl).sum()
        total.backward()
        return total

    search.step(divergence)
    torch.testing.assert_close(clients.x, mean[:, 0], rtol=0, atol=1e-6)
    torch.testing.assert_close(variances(), (2 * log_deviation[:, 0]).exp(), rtol=0, atol=1e-6)


def test_the_priors_natural_gradient_is_the_difference_of_natural_parameters():
    x, precision, prior = torch.randn(6).double(), 1 + torch.rand(6).double(), 2.5
    expectations = torch.stack([x, x**2 + 1 / precision]).requires_grad_()
    posterior = Normal(expectations[0], (expectations[1] - expectations[0] ** 2).sqrt())
    kl = kl_divergence(posterior, Normal(0 * x, prior**-0.5)).sum()
    # A gradient in expectation parameters is the natural gradient in natural parameters.
    (natural_gradient,) = torch.autograd.grad(-kl, expectations)
    eta_0 = torch.stack([0 * x, 0 * x - prior / 2])
    torch.testing.assert_close(
        natural_gradient, eta_0 - torch.stack([precision * x, -precision / 2])
    )

    # The optimizer's pull toward the prior is that KL's gradient in the mean, per sample.
    clients = Vectors("expectation", topology.ring(1), 6, [50], prior_precision=prior, betas=(0, 0))
    clients.params[0].data.copy_(x)
    clients.step(torch.zeros(1, 6).double())
    in_the_mean = natural_gradient[0] + 2 * x * natural_gradient[1]
    torch.testing.assert_close(clients.state("exp_avg")[0], -in_the_mean / 50)


@pytest.mark.parametrize("name", ["expectation", "euclidean", "sgd"])
@pytest.mark.parametrize("graph", [topology.ring(8), topology.tree(7)], ids=str)
def test_without_gradients_disagreement_falls_by_delta_squared(name, graph):
    clients = Vectors(name, graph, 20, lr=0.1)
    clients.step(torch.randn(graph.size, 20).double())
    errors = []
    for _ in range(60):
        errors.append(clients.x.var(0).sum().item())
        clients.step()
    ratios, bound = np.divide(errors[1:], errors[:-1]), (1 - graph.spectral_gap) ** 2
    assert ratios.max() <= bound + 1e-9
    assert ratios[-1] == pytest.approx(bound, rel=1e-3)


@pytest.mark.parametrize("geometry", ["expectation", "natural"])
def test_convergence_is_linear_to_a_neighbourhood_that_shrinks_with_lr(geometry):
    problem, radii = Quadratics(4), []
    for lr in (0.08, 0.04, 0.02):
        clients = Vectors(geometry, topology.ring(4), 8, [1] * 4, lr=lr, prior_precision=40.0)
        # The objective includes the prior.
        pooled = (problem.curvature * problem.centre).mean(0) / (problem.curvature.mean(0) + 10)
        path = []
        for _ in range(400):
            clients.step(problem.gradients(clients.x))
            path.append(clients.x)
        remaining = [(path[t] - path[-1]).norm().item() for t in (0, 50, 100)]
        assert remaining[2] < remaining[1] / 3 < remaining[0] / 9
        radii.append((path[-1] - pooled).norm().item())
    assert radii[2] < 0.65 * radii[1] < 0.65**2 * radii[0]


@pytest.mark.parametrize("options", [{}, {"message_dtype": torch.bfloat16, "gossip_every": 2}])
def test_the_corrections_sum_to_zero(options):
    clients = Vectors("corrected", topology.tree(6), 30, dtype=torch.float32, **options)
    skew = torch.randn(6, 30) * torch.logspace(-2, 1, 6)[:, None]
    for step in range(250):
        gradients = list(skew + torch.randn(6, 30) * skew)
        for client, optimizer in enumerate(clients.optimizers):
            # A client that overflows, as here now and then, must not disturb the sum.
            clients.params[client].grad = None if step % 7 == client else gradients[client]
            optimizer.step()
    for name in ("correction", "carry"):
        state = clients.state(name)
        assert state.sum(0).abs().max() < 1e-5 * state.abs().max()


@pytest.mark.parametrize("options", [{}, {"message_dtype": torch.bfloat16, "gossip_every": 2}])
def test_the_trackers_mean_is_the_gradients_mean(options):
    clients = Vectors("tracking", topology.two_rings(7), 9, dtype=torch.float32, **options)
    for _ in range(30):
        clients.step(gradients := torch.randn(7, 9))
        torch.testing.assert_close(clients.state("tracker").mean(0), gradients.mean(0))


def test_push_sum_keeps_its_mass_and_finds_the_plain_mean():
    graph = topology.from_edges(4, [(0, 1), (0, 2), (0, 3), (1, 2), (2, 3), (3, 0)], directed=True)
    clients = Vectors("sgp", graph, 5, lr=1.0)
    clients.step(gradients := torch.randn(4, 5).double())
    for _ in range(100):
        clients.step()
        masses = [optimizer.mass for optimizer in clients.optimizers]
        assert sum(masses) == pytest.approx(4, abs=1e-12)
    assert max(masses) > 2 * min(masses)
    torch.testing.assert_close(clients.x, -gradients.mean(0).expand(4, 5))


def test_bfloat16_messages_conserve_the_mean():
    options = {"dtype": torch.float32, "message_dtype": torch.bfloat16}
    clients = Vectors("sgd", topology.tree(5), 50, lr=1.0, **options)
    clients.step(gradients := torch.randn(5, 50))
    for _ in range(50):
        clients.step()
    torch.testing.assert_close(clients.x.mean(0), -gradients.mean(0))


def fixed_graphs(n):
    rows = max(r for r in range(1, math.isqrt(n) + 1) if n % r == 0)
    builders = topology.ring, topology.two_rings, topology.tree, topology.star, topology.complete
    return [*(build(n) for build in builders), topology.torus(rows, n // rows)]


@pytest.mark.parametrize("n", range(2, 65))
def test_corrected_adams_constants_are_stable_at_every_eigenvalue(n):
    for graph in fixed_graphs(n):
        constants = stability.derive(*graph.laplacian_range)
        modes = 1 - np.linalg.eigvalsh(graph.matrix().numpy())[:-1]
        assert constants.rate > 0
        for beta1 in (0, 0.9, 0.99):
            assert stability.growth(constants, modes, beta1) < 1, graph


def cosine(steps):
    return 0.01 * (1 + np.cos(np.pi * np.arange(steps) / steps))


def distances(graph, steps):
    """From the pooled optimum, after CorrectedAdam and after EuclideanAdam."""
    problem = Quadratics(graph.size)
    rules = matrix_form.corrected_adam, matrix_form.euclidean_adam
    curvature, centre = problem.curvature.numpy(), problem.centre.numpy()
    ends = (rule(graph, lambda _, x: curvature * (x - centre), cosine(steps), 8) for rule in rules)
    return [problem.distance(torch.from_numpy(x)) for x in ends]


def test_the_optimizers_end_where_their_matrix_forms_do():
    graph, problem, found = topology.tree(6), Quadratics(6), []
    for name in ("corrected", "euclidean"):
        clients = Vectors(name, graph, 8)
        for lr in cosine(600):
            clients.step(problem.gradients(clients.x), lr)
        found.append(problem.distance(clients.x))
    assert found == pytest.approx(distances(graph, 600), rel=1e-6)


@pytest.mark.parametrize(
    "n",
    [
        n if n in (2, 3, 8, 17, 64) else pytest.param(n, marks=pytest.mark.slow)
        for n in range(2, 65)
    ],
)
def test_corrected_adam_ends_five_times_nearer_the_pooled_optimum(n):
    for graph in fixed_graphs(n):
        # Momentum builds up more slowly on a larger graph.
        corrected, euclidean = distances(graph, max(1000, 64 * n))
        assert 5 * corrected < euclidean, graph


def test_the_posterior_variance_and_samples():
    clients = Vectors("natural", topology.ring(1), 20_000, [40], prior_precision=2.0)
    param, optimizer = clients.params[0], clients.optimizers[0]
    assert (optimizer.variance(param, batch_size=4) == 0.5).all()
    clients.step(torch.full((1, 20_000), 0.5).double())
    variance = optimizer.variance(param, batch_size=4)
    torch.testing.assert_close(variance, torch.full_like(param, 1 / 42))
    mean = param.detach().clone()
    with optimizer.sample(temperature=10.5, batch_size=4):
        assert (param - mean).var().item() == pytest.approx(0.25, rel=0.05)
        with pytest.raises(RuntimeError, match="inside sample"):
            optimizer.step()
    assert torch.equal(param, mean)
    with pytest.raises(KeyError), optimizer.sample(batch_size=4):
        raise KeyError
    assert torch.equal(param, mean)


def test_a_posterior_guesses_neither_the_samples_nor_the_batch():
    param = torch.ones(3, requires_grad=True)
    optimizer = fastkl.KLAdam([param], lr=0)
    param.grad = torch.ones(3)
    optimizer.step()
    with pytest.raises(ValueError, match="samples="):
        optimizer.variance(param, batch_size=1)
    with pytest.raises(TypeError, match="batch_size"):
        optimizer.variance(param, samples=9)
    with pytest.raises(TypeError, match="batch_size"):
        optimizer.sample(samples=9)
    variance = optimizer.variance(param, batch_size=1, samples=9)
    torch.testing.assert_close(variance, torch.full((3,), 0.1))


@pytest.mark.parametrize("batch", [1, 16, 128])
@pytest.mark.parametrize("sizes", [[4096], [3072, 512, 256, 256]], ids=["alone", "unequal"])
def test_the_variance_is_that_of_a_bayesian_regression(sizes, batch):
    inputs, true = torch.randn(sum(sizes), 10).double(), torch.randn(10).double()
    targets = inputs @ true + torch.randn(len(inputs))
    exact = torch.linalg.inv(inputs.T @ inputs + torch.eye(10)).diag()
    clients = Vectors("expectation", topology.ring(len(sizes)), 10, sizes)
    for param in clients.params:
        param.data.copy_(true)
    own = torch.arange(len(inputs)).split(sizes)
    for _ in range(500):
        rows = torch.stack([part[torch.randint(len(part), (batch,))] for part in own])
        errors = inputs[rows] @ clients.x[..., None] - targets[rows, None]
        clients.step((errors * inputs[rows]).mean(1))
    ratios = clients.optimizers[0].variance(clients.params[0], batch_size=batch) / exact
    # Between clients, the floor of m̂² lifts some weights' v, so only their mean is so close.
    errors = (ratios if len(sizes) == 1 else ratios.mean()).log().abs()
    assert errors.max() < math.log(1.5)
