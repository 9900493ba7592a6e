"""The benchmarks' peers must compute what the kernels do, or the ratios mean nothing."""

import copy
import json
import re
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from benchmarks import (
    deep_figure,
    deep_study,
    gpu_check,
    long_study,
    one_client,
    resnet20_pass,
    shapes,
    tune,
)
from benchmarks.one_client import Case
from benchmarks.torch_rules import TorchRule
from fastkl import models
from fastkl.experiments import reproduce
from fastkl.ops.step import tuning
from tests.data.formats import write_classes


def test_the_shapes_are_the_real_networks():
    for listed, build, outputs in (
        (shapes.resnet50(), models.resnet, 100),
        (shapes.resnet34(), partial(models.resnet, depth=34), 100),
        (shapes.unet(), models.unet, 1),
    ):
        with torch.device("meta"):
            assert listed == [param.shape for param in build((3, 224, 224), outputs).parameters()]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("rule", ["KLAdam", "KLAdam natural", "KLAdam means only", "CorrectedAdam"])
def test_a_torch_rule_takes_the_kernels_step(rule, foreach):
    case = Case(rule, "100k")
    params = one_client.parameters(case, "cpu")
    ours = one_client.optimizer(case, params)
    ours.param_groups[0]["lr"] = 0.01
    for _ in range(2):
        ours.step()
    peer, start = TorchRule(ours, foreach), copy.deepcopy([param.detach() for param in params])
    peer()
    theirs = copy.deepcopy([param.detach() for param in params])
    torch._foreach_copy_([param.detach() for param in params], start)
    ours.step()
    assert (theirs[0] - start[0]).abs().mean() > 1e-4
    torch.testing.assert_close(theirs, params, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("case", "vectors"),
    [
        (Case("KLAdam", degree=0), 7),
        (Case("KLAdam means only"), 11),
        (Case("KLAdam"), 14),
        (Case("CorrectedAdam"), 18),
    ],
)
def test_the_traffic_by_hand(case, vectors):
    params = one_client.parameters(case._replace(model="100k"), "cpu")
    ours = one_client.optimizer(case, params)
    moved = sum(one_client.bytes_moved(ours, args) for args in one_client.passes_of_steps(ours, 1))
    assert moved == vectors * sum(param.nbytes for param in params)


def test_tuning_records_a_candidate(tmp_path, monkeypatch):
    monkeypatch.setitem(shapes.MODELS, "one", [(8,)])
    monkeypatch.setattr(tune, "CASES", [Case("KLAdam", "one", 0)])
    monkeypatch.setattr(tuning, "CANDIDATES", tuning.CANDIDATES[:2])
    monkeypatch.setattr(tuning, "FILE", tmp_path / "tuned.json")
    tuning.FILE.write_text('{"another": [512, 2]}')
    tune.tune(torch.device("cuda" if torch.cuda.is_available() else "cpu"), "this")
    recorded = json.loads(tuning.FILE.read_text())
    assert recorded["another"] == [512, 2]
    assert tuple(recorded["this"]) in tuning.CANDIDATES


def test_gpu_check_keeps_each_stage_and_goes_on_from_there(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "LIMIT_SECONDS", 3)
    hangs = ["-c", "import time; print('half'); time.sleep(60)"]
    stages = {"first": [["-c", "print(6 * 7)"]], "second": [hangs]}
    assert gpu_check.run_stages(stages, tmp_path, "a") == ["second"]
    assert (tmp_path / "second.log").read_text().startswith("half\nstopped")
    assert "42" in capsys.readouterr().out
    stages["second"] = [["-c", "pass"]]
    assert gpu_check.run_stages(stages, tmp_path, "a") == []
    assert "42" not in capsys.readouterr().out
    gpu_check.run_stages(stages, tmp_path, "other sources")
    assert "42" in capsys.readouterr().out


def test_gpu_check_covers_every_gpu_test_and_medium_run(request, tmp_path):
    root = request.config.rootpath
    covered = [root / path for paths in gpu_check.TESTS.values() for path in paths]
    for file in root.glob("tests/*/test_*.py"):
        if re.search(r"mark\.gpu|def test.*\btarget\b", file.read_text(encoding="utf-8")):
            assert any(file.is_relative_to(path) for path in covered), file
    runs = reproduce.plan(["all"], "medium", tmp_path, {}).runs.values()
    assert tuple(config.method for config in runs) == gpu_check.MEDIUM


@pytest.mark.parametrize("count", [3, 20])
def test_the_cpp_pass_gives_autograds_gradients(count):
    torch.manual_seed(0)
    model = models.resnet20((3, 16, 16), 7)
    for param in model.parameters():
        if param.dim() == 1:
            param.data += 0.2 * torch.randn_like(param)
    exact, clients = copy.deepcopy(model).double(), resnet20_pass.ResNet20Clients([model])
    for _ in range(2):  # The second pass must keep nothing of the first.
        inputs, targets = torch.randn(count, 3, 16, 16), torch.randint(7, (count,))
        loss = clients.backward([(inputs, targets)])
    expected = F.cross_entropy(exact(inputs.double()), targets)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


@pytest.mark.parametrize("shape", [(4, 3, 8, 8), (4, 1, 16, 16)])
def test_the_cpp_pass_refuses_other_shapes(shape):
    clients = resnet20_pass.ResNet20Clients([models.resnet20(shape[1:], 2)])
    with pytest.raises(ValueError, match="takes images of shape"):
        clients.backward([(torch.zeros(shape), torch.zeros(shape[0], dtype=torch.long))])


def test_the_manuals_figure_is_drawn_from_its_table():
    points = {point.method: point for point in deep_figure.points()}
    assert points["CentralizedAdam"].megabytes == round(1562 * 4 * 278_324 * 2 * 7 / 8 / 1e6)
    assert points["CentralizedAdam"].deviation > 0


def test_the_deep_and_long_studies_take_the_cpp_pass(tmp_path, monkeypatch, capsys):
    for split in ("train", "test"):
        write_classes(tmp_path / "cifar100" / split, ("cat", "dog"), 10, 32)
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_: pytest.fail("autograd ran"))
    # Its one trial pass is autograd's.
    monkeypatch.setattr("fastkl.training.job.runs_channels_last", lambda *_: True)
    places = ["--data", str(tmp_path), "--out", str(tmp_path / "runs")]
    deep_study.main([*places, "--steps=10", "--method=CentralizedAdam"])
    assert "| Pooled Adam | 100.0 ± 0.0 |" in capsys.readouterr().out
    long_study.main([*places, "--method=CentralizedAdam", "--steps", "12", "10"])
    assert "| CentralizedAdam | 100.0 | 100.0 |" in capsys.readouterr().out
    assert (tmp_path / "runs" / "accuracy-length.png").exists()
