import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import fastkl
from fastkl import topology
from fastkl.ops import backends
from tests.helpers import Network, assert_identical, backward, small_model, snapshot, train

LOPSIDED = topology.from_edges(3, [(0, 1), (1, 2), (2, 0), (0, 2)], directed=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "Invalid learning rate: -1"),
        ({"lr": float("nan")}, "Invalid learning rate: nan"),
        ({"lr": "1e-3"}, "lr must be a number, not '1e-3'"),
        ({"eps": -1}, "Invalid epsilon"),
        ({"betas": 0.9}, "betas must be a pair"),
        ({"betas": (0.9, 1)}, "index 1"),
        ({"geometry": "forward"}, "geometry must be one of 'expectation', 'natural'"),
        ({"prior_precision": 0}, "prior_precision must be positive"),
        ({"precision_every": 0}, "precision_every must be at least 1"),
        ({"gossip_every": 1.5}, "gossip_every must be an integer"),
        ({"weighting": "size"}, "weighting must be one of"),
        ({"mixing": "size", "weighting": "clients"}, "weights by samples"),
        ({"message_dtype": torch.float16}, "message_dtype must be one of"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"peer": 0}, "peer must be one of"),
        ({"amsgrad": True}, "amsgrad"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastkl.KLAdam(small_model().parameters(), **options)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lambda: [torch.zeros(2, dtype=torch.complex64)], "complex"),
        (lambda: [torch.eye(2).to_sparse()], "sparse"),
        (lambda: [torch.zeros(2, dtype=torch.int64)], "torch.int64"),
        (lambda: [torch.zeros(1).expand(3)], "share memory"),
        (lambda: [(shared := torch.zeros(3)), shared.detach()], "share memory"),
        (lambda: [torch.zeros(2), torch.zeros(2, device="meta")], "one device"),
        (lambda: list(nn.LazyLinear(2).parameters()), "lazy"),
    ],
)
def test_a_bad_parameter_is_named_and_adds_no_group(tensors, message):
    errors = ValueError, TypeError, RuntimeError
    with pytest.raises(errors, match=message):
        fastkl.KLAdam(tensors())
    model = small_model()
    optimizer = fastkl.KLAdam(model.parameters())
    train(model, optimizer, 1)
    before = snapshot(model, optimizer)
    with pytest.raises(errors, match=message):
        optimizer.add_param_group({"params": tensors()})
    assert_identical(snapshot(model, optimizer), before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m, o: setattr(m[2].bias, "grad", m[2].bias.grad.to_sparse()), "sparse"),
        (lambda m, o: m[2].bias.grad.untyped_storage().resize_(0), "has no storage"),
        (lambda m, o: o.param_groups[0].update(lr=float("inf")), "Invalid learning rate"),
        (lambda m, o: o.param_groups[0].update(betas=(1.5, 0.9)), "Invalid beta"),
    ],
)
def test_a_refused_step_changes_nothing(spoil, message):
    network = Network("expectation", topology.ring(3)).run(2)
    model, optimizer = network.models[0], network.optimizers[0]
    group = dict(optimizer.param_groups[0])
    backward(model, 0)
    spoil(model, optimizer)
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.step()
    optimizer.param_groups[0].update(group)
    untouched = Network("expectation", topology.ring(3)).run(4)
    assert_identical(network.run(2).weights(), untouched.weights())


def test_a_reshaped_parameter_is_refused():
    model = small_model()
    optimizer = fastkl.KLAdam(model.parameters())
    model[2].bias.data = torch.zeros(4)
    with pytest.raises(ValueError, match=r"parameter 3 has shape \(3,\), not \(4,\)"):
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "graph", "options", "message"),
    [
        ("expectation", LOPSIDED, {}, "use SGP"),
        ("qgm", LOPSIDED, {}, "use SGP"),
        ("expectation", topology.exponential(4), {"mixing": "size"}, "undirected"),
        ("corrected", topology.exponential(4), {}, "time-varying: use KLAdam, QGM or SGP"),
        ("corrected", LOPSIDED, {}, "directed: use KLAdam, QGM or SGP"),
        ("corrected", topology.ring(3), {"betas": (0.9, 0.8)}, "lower precision_every"),
        ("corrected", topology.ring(3), {"on_failure": "continue"}, "Use QGM or KLAdam"),
        ("tracking", topology.ring(3), {"on_failure": "continue"}, "Use QGM or KLAdam"),
        ("sgp", LOPSIDED, {"on_failure": "continue"}, "Use an undirected graph"),
    ],
)
def test_a_network_that_a_rule_cannot_serve(name, graph, options, message):
    with pytest.raises(ValueError, match=message):
        Network(name, graph, **options)


def test_kladam_needs_sample_counts():
    with pytest.raises(ValueError, match="give samples="):
        fastkl.KLAdam(small_model().parameters(), peer=fastkl.simulate(topology.ring(2))[0])


def test_float64_refuses_narrow_messages():
    with pytest.raises(TypeError, match="float64"):
        fastkl.KLAdam(small_model().double().parameters(), message_dtype=torch.bfloat16)


def test_a_named_back_end_that_cannot_run_raises():
    with pytest.raises(RuntimeError, match="the cpu back end can't take meta tensors"):
        fastkl.KLAdam([torch.zeros(2, device="meta")], backend="cpu")


def test_auto_warns_once_of_the_reference(monkeypatch):
    assert fastkl.KLAdam([torch.zeros(2)]).backend == "cpu"
    monkeypatch.setitem(sys.modules, "fastkl.ops.step.cpu", None)
    backends._warn_of_reference.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {fastkl.KLAdam([torch.zeros(2)]).backend for _ in range(3)} == {"reference"}
    assert ["can't be loaded" in str(warning.message) for warning in caught] == [True]


def test_importing_fastkl_loads_no_heavy_package():
    heavy = "{'triton', 'matplotlib', 'torchvision', 'sklearn', 'scipy', 'typer'}"
    code = f"import sys, torch; old = set(sys.modules); import fastkl; print({heavy} & set(sys.modules) - old)"  # noqa: E501
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
