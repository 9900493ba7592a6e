"""Steps that are recorded as graphs, against the same steps taken one launch at a time."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

import fastkl
from fastkl.training import networks
from fastkl.training.config import parse
from fastkl.training.folder import RunFolder
from fastkl.training.gossip_training import GossipTraining
from fastkl.training.job import Job
from tests.optim import test_captured
from tests.optim.test_captured import Training, short_warm_up  # noqa: F401 (a fixture)
from tests.stand_in import graphs, streams
from tests.stand_in.device import DEVICE
from tests.stand_in.kernels import use_triton
from tests.stand_in.runs import assert_same_files, interrupt, prepared, replace_the_gpu, train

# Those tests run here too, on this file's device.
globals().update({k: v for k, v in vars(test_captured).items() if k.startswith("test_")})


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(autouse=True)
def _triton(monkeypatch):
    use_triton(monkeypatch)


def test_a_replayed_relay_takes_no_copy_of_the_gradients():
    training = Training(DEVICE, "relay")
    training.run(3)
    (kind,) = training.captured._queue._graphs
    assert len(kind) == 2 * 2


def test_a_users_own_graph_replays_a_lone_step_and_refuses_a_client():
    lr, graph = torch.tensor(0.1, device=DEVICE), graphs.CUDAGraph()
    params = [torch.ones(70, device=DEVICE) for _ in range(2)]
    replayed, eager = (fastkl.KLAdam([param], lr=lr) for param in params)
    for param, optimizer in zip(params, (replayed, eager), strict=True):
        param.grad = torch.ones_like(param)
        optimizer.step()
    with graphs.graph(graph):
        replayed.step()
    for _ in range(3):
        lr.mul_(0.5)
        graph.replay()
        eager.step()
    assert torch.equal(*params)
    training = Training(DEVICE, "sgd", captures=False)
    training.run(1)
    with pytest.raises(RuntimeError, match="CapturedStep"), graphs.graph(graphs.CUDAGraph()):
        training.optimizers[0].step()
    assert training.optimizers[0].steps == 1


def tiny(shape, classes):
    return nn.Sequential(nn.Dropout(), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(12, classes, False))


@pytest.fixture
def command(monkeypatch, tmp_path):
    replace_the_gpu(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(networks.BUILT_IN, "dropout-cnn", tiny)
    # Inductor has no back end for this device.
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return {"model": "dropout-cnn", "augment": True, "warmup": 0.5, "epochs": 4}


@pytest.mark.parametrize("method", ["RelayAdam", "KLAdam"])
def test_the_compiled_loop_equals_the_eager_one_and_resumes(method, command):
    settings = prepared(command | {"method": method})
    eager, settings = train(settings, "eager", "auto"), settings | {"compile": True}
    assert_same_files(whole := train(settings, "whole", "auto"), eager)
    assert RunFolder(whole).read("result.json")["step_ms"] > 0
    interrupt(settings, "broken", "auto")
    assert_same_files(train(settings, "broken", "auto"), eager)


@pytest.mark.parametrize("method", ["RelayAdam", "KLAdam"])
def test_a_step_of_the_compiled_loop_is_two_replays(method, command):
    settings = prepared(command | {"method": method, "compile": True})
    job = Job.of(parse(settings | {"data": "sites", "root": "hospitals"}))
    steps = GossipTraining(job, Path("run")).run()
    list(itertools.islice(steps, 4))  # KLAdam records another graph when its warm-up ends.
    with streams.counting() as counts:
        next(steps)
    # The launches copy the step's indices and crops in, and its losses out.
    assert counts == {"replays": 2, "uploads": 1, "launches": 3, "allocations": 1}
