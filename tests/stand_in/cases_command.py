"""The command on a device that is not the host."""

import copy
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fastkl.training import methods
from fastkl.training.folder import RunFolder
from tests.deployment.members import SITES
from tests.helpers import saved
from tests.stand_in.device import DEVICE
from tests.stand_in.runs import (
    MASKS,
    PRIVATE,
    assert_same_files,
    interrupt,
    named,
    prepared,
    replace_the_gpu,
    train,
)
from tests.training.command import succeeds
from tests.training.weights import tiny_pretrained


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(2), "same device"),
        (lambda x: torch.ones(2)[x.long()], "same device"),
        (lambda x: torch.zeros(()).add_(x.sum()), "same device"),
        (lambda x: torch.stack([x.sum(), torch.ones(())]), "same device"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: x.numpy(), "to numpy"),
        (lambda x: x.pin_memory(), "pinned"),
    ],
)
def test_the_device_refuses_what_cuda_refuses(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(2, device=DEVICE))


def test_the_device_computes_as_the_cpu_does():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.ReLU())
    moved, inputs = copy.deepcopy(copy.deepcopy(model).to(DEVICE)), torch.randn(2, 3, 4, 4)
    (model(inputs)[torch.tensor([1])] / 3).sum().backward()
    (moved(inputs.to(DEVICE))[torch.tensor([1])] / torch.tensor(3)).sum().backward()
    grad = saved(moved[0].weight.grad)
    assert grad.device == DEVICE
    assert torch.equal(grad.cpu(), model[0].weight.grad)


def test_the_device_has_a_random_stream_of_its_own():
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand(4, device=DEVICE), torch.rand(4, device=DEVICE))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture(autouse=True)
def _on_the_device(monkeypatch, tmp_path):
    replace_the_gpu(monkeypatch)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": name} for name in methods.NAMES),
        *({"method": name, **MASKS, "rounds": 1} for name in methods.ALIGNING),
        {"method": "RelayAdam", "message_bits": 4, "max_grad_norm": 0.1, "augment": True},
        {"method": "KLAdam", **MASKS, "augment": True, "class_weights": [1.0, 2.0]},
        {"method": "QGM", "transforms": "RandomRotation(15)", "workers": 0, "model": "cnn"},
        {"method": "FedAvg", "stream": True, "server_optimizer": "Adam(lr=0.01)", "secure": True},
        {"method": "FedAlign", "label_aware": True, "rounds": 1, "class_weights": "balanced"},
        {"method": "FedAlign", "privacy": "record", **PRIVATE},
        {"method": "FedAlign", "privacy": "paper", "align": "variance", **PRIVATE},
        {"method": "FedNova", "privacy": "client", **PRIVATE},
        {"method": "FedSGD", "privacy": "patient", "secure": True, **PRIVATE},
    ],
    ids=named,
)
def test_training_gives_the_cpus_model(settings):
    short = {} if settings["method"] in methods.FEDERATED else {"epochs": 1}
    settings = prepared(settings | short | {"evaluations": 1})
    assert_same_files(train(settings, "device", "auto"), train(settings, "cpu", "cpu"))


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "RelayAdam", "message_bits": 8},
        {"method": "KLAdam"},
        {"method": "SCAFFOLD", "server_optimizer": "Adam(lr=0.01)"},
        {"method": "FedAlign", "align": "mean", "privacy": "client", **PRIVATE},
    ],
    ids=named,
)
def test_a_run_resumes_on_another_device(settings):
    settings = prepared(settings)
    whole = train(settings, "whole", "cpu")
    for first, then in (("cpu", "auto"), ("auto", "cpu")):
        interrupt(settings, first, first)
        assert_same_files(train(settings, first, then), whole)


@pytest.mark.parametrize("method", ["GossipSGD", "FedAvg"])
def test_dropout_on_the_device_resumes_exactly(method):
    settings = prepared({"method": method, "model": "dropout-cnn"})
    whole = train(settings, "whole", "auto")
    interrupt(settings, "broken", "auto")
    assert_same_files(train(settings, "broken", "auto"), whole)


@pytest.mark.parametrize("devices", [("cpu", "auto"), ("auto", "cpu")], ids="-".join)
@pytest.mark.parametrize("method", ["RelayAdam", "FedAvg"])
def test_a_run_resumes_where_mixed_precision_differs(method, devices, caplog):
    caplog.set_level(logging.INFO, "fastkl")
    settings = prepared({"method": method, "mixed_precision": True})
    interrupt(settings, "run", devices[0])
    halfway, end = RunFolder(train(settings, "run", devices[1])).metrics()
    assert end["loss"] < halfway["loss"]
    assert all(words in caplog.text for words in ("cpu, no autocast", f"{DEVICE}, torch.bfloat16"))
    assert f"starts at step {halfway['step']} " in caplog.text


@pytest.mark.parametrize("method", ["RelayAdam", "FedRDN"])
def test_findings_and_the_choice_of_a_model_are_the_cpus(method):
    chosen = {"labels": ["cat", "dog"], "select": True, "class_weights": "balanced"}
    settings = prepared({"method": method, **chosen})
    assert_same_files(train(settings, "device", "auto"), train(settings, "cpu", "cpu"))


def test_a_pretrained_model_trains_privately_in_mixed_precision(tmp_path):
    weights = tiny_pretrained(tmp_path)[1].removeprefix("--weights=")
    model = {"model": "timm:test_resnet", "weights": weights, "size": 32, "mixed_precision": True}
    settings = prepared({"method": "FedSGD", "privacy": "record", "rounds": 1, **model, **PRIVATE})
    trained = load_file(train(settings, "run", "auto") / "model.safetensors")["conv1.0.weight"]
    assert trained.isfinite().all()
    assert not torch.equal(trained, load_file(weights)["conv1.0.weight"])


@pytest.mark.parametrize(
    "settings",
    [{"method": "FedAlign", "rounds": 1}, {"method": "FedRDN", **MASKS, "rounds": 1}],
    ids=named,
)
def test_predictions_and_scores_are_the_cpus(settings):
    run = train(prepared(settings), "run", "cpu")
    images, found = Path("hospitals", SITES[1], "images"), {}
    for device in ("cpu", "auto"):
        (out := Path(device)).mkdir()
        name, on = "masks" if "data" in settings else "classes.csv", f"--device={device}"
        succeeds("predict", run, images, f"--site={SITES[0]}", f"--out={out / name}", on)
        succeeds("predict", run, images, "--align-to=hospitals", f"--out={out / f'new-{name}'}", on)
        succeeds("evaluate", run, "--root=hospitals", f"--out={out / 'scores.json'}", on)
        found[device] = {file.relative_to(out): file.read_bytes() for file in out.rglob("*.*")}
    assert len(found["cpu"]) >= 3
    assert found["auto"] == found["cpu"]
