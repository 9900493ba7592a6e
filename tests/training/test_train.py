import dataclasses
import errno
import importlib.util
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from fastkl import federated, models
from fastkl.comm import DivergenceError, PeerError
from fastkl.training import sites
from fastkl.training.config import parse
from fastkl.training.folder import Earlier, RunFolder
from fastkl.training.job import Job
from fastkl.training.loop import TrainingLoop
from fastkl.training.train import train
from tests.comm.ranks import forked_torchrun
from tests.data.formats import save, write_classes, write_masks
from tests.training.command import fails, fastkl, succeeds

GOSSIP = {"clients": 3, "batch_size": 4, "epochs": 6, "evaluations": 4}
SERVER = {"clients": 3, "method": "FedAlign", "rounds": 4}
CONVOLUTIONS = """
from torch import nn

def network(shape, classes):
    layers = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(144, classes)
    return nn.Sequential(*layers)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "images")
    return {"data": "classes", "root": str(tmp_path / "images")}


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def model_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def test_a_run_from_toml_leaves_all_that_describes_it(own, tmp_path):
    text = f"data = 'classes'\r\nroot = '{own['root']}'\r\nepochs = 1\r\nalpha = 1\r\n"
    (tmp_path / "run.toml").write_text(text, encoding="utf-8-sig")
    output = succeeds("train", "run.toml", *flags(GOSSIP))
    (path,) = (tmp_path / "runs").iterdir()
    folder = RunFolder(path)
    assert "step 16/16" in output
    assert folder.config() == parse({**own, **GOSSIP, "alpha": 1.0})
    assert folder.read("run.json")["versions"]["torch"] in torch.__version__
    clients = folder.read("partition.json")["clients"]
    assert len({name for client in clients for name in client["train"] + client["test"]}) == 40
    assert [line["step"] for line in folder.metrics()] == [4, 8, 12, 16]
    assert folder.read("result.json")["accuracy"] == 100
    models.SmallCNN((3, 8, 8), 2).load_state_dict(model_in(path))

    written = {file: file.read_bytes() for file in path.iterdir()}
    assert "already finished" in succeeds("train", path / "config.toml")
    assert "another run, with seed = 0, not 1" in fails(
        "train", path / "config.toml", "--seed=1", "--out", path
    )
    assert "not a run" in fails("train", path / "config.toml", "--out", own["root"])
    assert {file: file.read_bytes() for file in path.iterdir()} == written


def test_a_short_run_is_scored_less_often_unless_told_and_ends_the_same(own, tmp_path):
    def run(out, **settings):
        succeeds("train", *flags(own | {"clients": 2, "batch_size": 2, "out": out} | settings))
        return [line["step"] for line in RunFolder(tmp_path / out).metrics()]

    # An epoch is 8 steps, and has four times as many images as the test.
    assert run("short", epochs=1) == [4, 8]
    assert run("told", epochs=1, evaluations=10) == list(range(1, 9))
    assert run("long", epochs=10) == list(range(8, 81, 8))
    short, told = tmp_path / "short", tmp_path / "told"
    torch.testing.assert_close(model_in(short), model_in(told), atol=0, rtol=0)
    scored = [RunFolder(path).outcomes()[0] for path in (short, told)]
    torch.testing.assert_close(*scored, atol=0, rtol=0)


def test_a_private_run_prints_its_guarantee_and_saves_alignments(own, tmp_path):
    private = {"privacy": "record", "epsilon": 5, "batch_size": 99, "out": "run"}
    assert "ε = 5 at δ = 1e-05 for each record" in succeeds("train", *flags(own | SERVER | private))
    saved = safetensors.torch.load_file(tmp_path / "run" / "alignments.safetensors")
    federated.Alignment(3).load_state_dict({k[2:]: v for k, v in saved.items() if k[0] == "2"})
    assert len(list((tmp_path / "run").rglob("ledger.pt"))) == 3


@pytest.mark.parametrize(
    "settings", [GOSSIP, {**GOSSIP, "method": "KLAdam", "augment": True, "warmup": 0.5}, SERVER]
)
def test_an_interrupted_run_resumes_exactly(settings, own, tmp_path):
    config = parse(own | settings)
    whole, broken = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "broken")
    train(config, whole)
    for last in (3, whole.metrics()[-1]["step"] - 2, whole.metrics()[-1]["step"]):

        def interrupt(done, *_, last=last):
            if done >= last:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            train(config, broken, interrupt)
    train(config, broken)
    torch.testing.assert_close(model_in(broken.path), model_in(whole.path), atol=0, rtol=0)
    assert [line["step"] for line in broken.metrics()] == [line["step"] for line in whole.metrics()]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_real_signal_and_a_second_process(how, own, tmp_path):
    arguments = ["train", *flags(own | GOSSIP | {"epochs": 150, "evaluations": 40})]
    command = [sys.executable, "-m", "fastkl", *arguments, "--out=broken"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while len(RunFolder(tmp_path / "broken").metrics()) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        refusal = fails(*arguments, "--out=broken")
        process.send_signal(how)
        process.send_signal(signal.SIGCONT)
        assert ("same command" in process.stderr.read()) == (how == signal.SIGINT)
    assert "another process is training" in refusal
    assert "step 10/" not in succeeds(*arguments, "--out=broken")
    succeeds(*arguments, "--out=whole")
    torch.testing.assert_close(
        model_in(tmp_path / "broken"), model_in(tmp_path / "whole"), atol=0, rtol=0
    )


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_follows_its_images_when_they_move_and_not_when_they_change(finished, own, tmp_path):
    command = "train", *flags(own | GOSSIP | {"epochs": 1}), "--out=run"
    succeeds(*command)
    moved = (tmp_path / "images").rename(tmp_path / "moved")
    assert "already finished" in succeeds(*command, "--root", moved)
    if not finished:
        (tmp_path / "run" / "result.json").unlink()
    write_classes(moved, seed=1)
    assert "have changed since" in fails(*command, "--root", moved)
    assert RunFolder(tmp_path / "run").exists


def test_a_run_from_before_format_3_goes_on_dividing_by_65535(own, tmp_path):
    for lowest, file in enumerate(sorted((tmp_path / "images").rglob("*.png"))):
        save(file, np.linspace(lowest, 4095, 64, dtype=np.uint16).reshape(8, 8))
    config, earlier = parse(own), Earlier(True, True, (1, 8, 8))
    assert sites.prepare(config).in_memory[0].max() == 1
    assert sites.prepare(config, earlier).in_memory[0].max() == pytest.approx(4095 / 65535)


@pytest.mark.parametrize("first", ["run.json", "step-", "model.safetensors", "result.json"])
def test_a_full_disk_is_named_and_the_run_goes_on_later(first, own, tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    def open_full(path, mode="r", *rest, plain=Path.open, **options):
        name = "step-" if path.name == "partial" else path.name
        full = mode == "w+b" and name.startswith(first)
        return Full(path, "w+") if full else plain(path, mode, *rest, **options)

    command = "train", *flags(own | GOSSIP | {"epochs": 1}), "--out=run"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_full)
        assert re.search(f"can't write run/.*{first}.*: No space left", fails(*command))
    assert not list((tmp_path / "run").rglob("*partial"))
    assert "Saved run" in succeeds(*command)


@pytest.mark.parametrize(
    "settings", [{**GOSSIP, "model": "mine:network"}, {**SERVER, "model": "mine:network"}]
)
def test_torchrun_gives_the_simulations_model(settings, own, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CONVOLUTIONS)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "run.toml").write_text("" if "rounds" in settings else "augment = true")
    arguments = "train", "run.toml", *flags(own | settings | {"clients": 2})
    succeeds(*arguments, "--out=simulated")
    script = importlib.util.find_spec("fastkl.__main__").origin
    forked_torchrun(tmp_path, 2, script, *arguments, "--out=launched", imports=["fastkl.cli"])
    torch.testing.assert_close(model_in(tmp_path / "launched"), model_in(tmp_path / "simulated"))
    found, expected = (
        json.loads((tmp_path / n / "result.json").read_text()) for n in ("launched", "simulated")
    )
    for name in {"loss", "accuracy", "consensus_error", "disparity_after"} & set(expected):
        assert found[name] == pytest.approx(expected[name], rel=1e-3)


@pytest.mark.parametrize("length", [["--epochs=15"], ["--method=FedAlign", "--rounds=15"]])
def test_real_sites_with_masks(length, tmp_path):
    for site, count in (("north", 20), ("south", 10)):
        write_masks(tmp_path / "sites" / site, count)
    settings = {"data": "sites", "root": tmp_path / "sites", "size": 16, "model": "small-unet"}
    succeeds(
        "train",
        *flags(settings),
        "--batch-size=4",
        "--evaluations=1",
        *length,
        "--out",
        tmp_path / "run",
    )
    result = RunFolder(tmp_path / "run").read("result.json")
    assert len(result["clients"]) == 2
    assert result["dice"] > result["iou"] > 0.7
    samples = safetensors.torch.load_file(tmp_path / "run" / "samples.safetensors")
    assert (samples["predicted"] == samples["masks"]).float().mean() > 0.9
    pictures = []
    for asked in [], ["--images"]:
        succeeds("report", tmp_path / "run", *asked)
        page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
        assert ("the true mask in white" in page) == bool(asked)
        pictures.append(page.count("<img"))
    assert pictures[1] == pictures[0] + 1


@pytest.mark.parametrize(
    "settings",
    [
        GOSSIP | {"method": "GossipSGD", "lr": 1e30},
        SERVER | {"method": "FedAvg", "lr": 1e20},
        SERVER | {"method": "FedAvg", "lr": 1e4, "model": "cnn"},
        SERVER | {"method": "FedAvg", "lr": 1e20, "privacy": "client", "epsilon": 50},
    ],
)
def test_a_run_that_diverges_says_so_and_its_model_is_refused(settings, own):
    command = "train", *flags(own | {"model": "mlp"} | settings), "--out=run"
    assert "diverged" in fails(*command)
    assert "diverged" in fails(*command)
    assert "diverged" in fails("predict", "run", "images")
    assert "diverged" in fails("evaluate", "run")


@pytest.mark.parametrize("kind", [DivergenceError, PeerError])
def test_divergence_is_told_by_its_type(kind, own, tmp_path, monkeypatch):
    def fail(*_):
        raise kind("it blew up" if kind is DivergenceError else "a name with not finite in it")

    monkeypatch.setattr(TrainingLoop, "step", fail)
    message = fails("train", *flags(own | GOSSIP), "--out=run")
    assert ("diverged" in message) == RunFolder(tmp_path / "run").finished
    assert ("diverged" in message) == (kind is DivergenceError)


def test_the_log_is_shown_only_when_asked_for(own):
    arguments = "train", *flags(own | GOSSIP)
    assert "starts at step 0 of 16" in fastkl("--verbose", *arguments, "--out=a").stderr
    assert fastkl(*arguments, "--out=b").stderr == ""


def test_folder_names_are_those_of_the_first_release():
    settings = {"data": "cifar100", "model": "resnet18", "samples": 2000, "epochs": 1}
    settings |= {"method": "CorrectedAdam"}
    assert parse(settings).folder_name == "cifar100-CorrectedAdam-687a854531"
    assert parse(settings | {"compile": True}).folder_name == parse(settings).folder_name
    assert parse(settings | {"augment": True}).folder_name != parse(settings).folder_name


def test_the_default_relays_and_four_bits_reach_it(own, tmp_path):
    succeeds("train", *flags(own), "--clients=4", "--epochs=1", "--message-bits=4")
    (path,) = (tmp_path / "runs").iterdir()
    result = RunFolder(path).read("result.json")
    assert "-RelayAdam-" in path.name
    assert result["consensus_error"] == 0
    assert 34 / 256 < result["vectors_sent"] < 0.14


def test_data_is_held_once_and_corrupted_by_client(own):
    clean = sites.prepare(parse(own | {"clients": 4, "alpha": 100.0}))
    degraded = sites.prepare(parse(own | {"clients": 4, "alpha": 100.0, "jpeg_clients": 1}))
    for prepared in (clean, degraded):
        assert len({share.images.pixels.data_ptr() for share in prepared.train}) == 1
    moved = [
        float((a[:][0] - b[:][0]).abs().max())
        for a, b in zip(clean.train, degraded.train, strict=True)
    ]
    assert moved[0] > 0.1 > 0.002 > max(moved[1:])


def test_a_clients_test_images_have_its_classes(own):
    prepared = sites.prepare(parse(own | {"clients": 2, "alpha": 1e-3, "seed": 1}))
    for train_share, test_share in zip(prepared.train, prepared.test, strict=True):
        assert set(test_share[:][1].tolist()) <= set(train_share[:][1].tolist())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "epoch: there is no such setting. The nearest is 'epochs'"),
        ("method = 'kladam'", "The nearest is 'KLAdam'"),
        ("model = 'resnet-50'", "The nearest is 'resnet50'"),
        ("lr = -1", "lr: it should be greater than 0, not -1"),
        ("lr = nan", "lr: it should be a finite number"),
        ("epochs = '3'", "epochs: it should be a valid integer, not '3'"),
        ("[train]\nepochs = 3", "in no table"),
        ("epochs = ", "is not TOML"),
        ("privacy = 'record'\nepsilon = 1", "privacy is for FedAlign"),
        ("method = 'FedAvg'\nepsilon = 1", "epsilon does nothing unless"),
        ("method = 'FedAvg'\nprivacy = 'record'", "needs epsilon"),
        ("model = 'absent:network'", "can't import the model"),
        ("model = 'small-unet'", "but the data needs (2, 2)"),
        ("method = 'FedAvg'\ncompile = true", "compile is for RelayAdam"),
        ("method = 'SCAFFOLD'\naugment = true", "and not for SCAFFOLD"),
        ("method = 'FedAvg'\nwarmup = 0.1", "warmup is for RelayAdam"),
        ("warmup = 100", "warmup: it should be less than 1"),
        ("clients = 100", "too few for 100 clients"),
        ("graph = 'exponential'", "RelayAdam sums up and down fixed two-way links"),
        ("message_bits = 16", "message_bits: it must be one of 32, 8, 4, not 16"),
        ("method = 'QGM'\nmessage_bits = 4", "message_bits is for RelayAdam, and not for QGM"),
        ("method = 'FedRDN'\nprivacy = 'record'\nepsilon = 1", "shares exact statistics"),
        ("model = 'timm:resnet19'", "timm has no model 'resnet19'"),
        ("model = 'timm:hf-hub:timm/resnet18.a1_in1k'", "timm has no model"),
        ("model = 'timm:resnet18.absent'", "timm has no such weights"),
        ("model = 'timm:resnet18'\nweights = 'absent.pt'", "no file of weights absent.pt"),
        ("model = 'timm:test_resnet'\nweights = 'run.toml'", "with weights from run.toml"),
        ("head_only = true", "head_only is for a pretrained model"),
        ("transforms = 'Normalize([0], [1])'", "Normalize is not one"),
        ("transforms = 'RandomRotation(exit())'", "with plain values"),
        ("transforms = 'RandomCrop(4)'", "must keep the shape [3, 8, 8]"),
        ("class_weights = [1, 2, 3]", "has 3 numbers, for the classes"),
        ("class_weights = 'heavy'", "'heavy' is not numbers"),
        ("window = '400,40'", "a lowest value and a higher one"),
        ("classes = 'cat, frog'", "dog"),
        ("stream = true\nnoise = 0.1", "need the images in memory"),
        ("epochs = 1_000_000_000_000", "give fewer --epochs"),
        ("batch_size = 1_000_000_000", "give a smaller --size or --batch-size"),
        ("size = 4096\nstream = true\nmodel = 'resnet50'", "give a smaller --size"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_no_run(text, message, own, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    assert message in fails("train", "run.toml", *flags(own), "--out=run")
    assert not RunFolder(tmp_path / "run").exists


def test_info_says_why_a_back_end_is_missing():
    output = succeeds("info")
    assert "cpu back end for optimizers     available" in output
    assert (
        "triton back end for optimizers  not available: " in output
    ) != torch.cuda.is_available()


def test_info_says_that_the_driver_is_too_old(monkeypatch):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    # NVML still counts the GPU.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    output = " ".join(succeeds("info").split())
    assert re.search(r"GPUs none: .* driver on your system is too old", output)
    assert "cuda back end for noisy sums not available" in output


@pytest.mark.parametrize("settings", [GOSSIP, SERVER])
def test_mixed_precision_learns(settings, own, tmp_path, monkeypatch):
    plain = Job.of
    monkeypatch.setattr(
        Job, "of", lambda *given: dataclasses.replace(plain(*given), autocast=torch.bfloat16)
    )
    train(parse(own | settings | {"alpha": 100.0}), folder := RunFolder(tmp_path / "run"))
    assert folder.metrics()[-1]["loss"] < folder.metrics()[0]["loss"]
    assert {tensor.dtype for tensor in model_in(folder.path).values()} == {torch.float32}
