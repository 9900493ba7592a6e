"""Sites that lack a class take part in real studies, and then compare models for themselves."""

import shutil
import socket
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fastkl
from fastkl.training import thresholds
from fastkl.training.folder import RunFolder
from fastkl.training.site_comparison import SiteComparison
from tests.data.formats import write_classes
from tests.deployment import members
from tests.deployment.test_check import FINDINGS, MASKS, VOLUMES, write_outlines, write_table
from tests.release import saved_studies
from tests.training import command
from tests.training.command import fails, succeeds
from tests.training.weights import tiny_pretrained
from tests.volumes import scans

SITES = "east", "north"


def with_one_class(root):
    write_classes(root / "east", count=30)
    write_classes(root / "north", ["dog"], seed=1)


def with_no_finding(root):
    cells = [f"{k % 2},{k % 3 // 2},p{k}" for k in range(30)]
    write_table(root / "east", "file,Edema,Mass,patient", cells)
    write_table(root / "north", "file,label,patient", [f"No Finding,p{k}" for k in range(15)])


def with_empty_masks(root):
    write_outlines(root / "east", [3, 4, 5] * 3)
    write_outlines(root / "north", [0] * 6)


def with_empty_volumes(root):
    def without(value):
        return lambda seed: (scans.scan(seed)[0], scans.scan(seed)[1] % value)

    scans.write_cases(root / "east", make=without(2))
    scans.write_cases(root / "north", seed=1, make=without(1))


def finished(folder, write, settings):
    """Gives north's run. Only the settings that are given are in the study."""
    write(folder / "hospitals")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(members, "SHARED", {"privacy": "none", "evaluations": 2})
        members.init(folder, SITES, **settings)
    members.run_study(folder, SITES)
    return folder / "runs/north"


@pytest.fixture
def offline(monkeypatch):
    def refuse(*_):
        raise AssertionError("it uses the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    settings = members.SHARED | {"method": "FedAlign", "rounds": 4, "select": True}
    return finished(tmp_path_factory.mktemp("aligned"), with_one_class, settings).parent.parent


@pytest.fixture
def east(aligned, tmp_path):
    return shutil.copytree(aligned / "runs/east", tmp_path / "east")


def require_usable(run):
    """It lacks a class, so its own images would flatter a model that never predicts it."""
    folder = run.parent.parent
    root = f"--root={folder / 'hospitals/north'}"
    assert "fits the study" in succeeds("check", folder / "study.toml", root)
    said = succeeds("compare", run)
    assert "can't tell the models apart. Keep the joint model." in said
    assert "Scores on north's own test images" in succeeds("evaluate", run)
    succeeds("report", run, "--images")
    assert "Keep the joint model." in (run / "report.html").read_text()
    assert members.same_weights(run, folder / "runs/coordinator")
    return said


def test_a_site_may_have_one_class(aligned):
    require_usable(aligned / "runs/north")
    assert fastkl.load_model(aligned / "runs/north").thresholds == [0.5, 0.5]


def test_a_site_may_lack_every_finding_and_its_own_models_are_not_private(tmp_path):
    settings = FINDINGS | {"model": "mlp", "privacy": "patient", "rounds": 2}
    run = finished(tmp_path, with_no_finding, settings)
    assert "guarantee does not cover them" in require_usable(run)
    assert "guarantee does not cover them" in (run / "baselines/NOT-PRIVATE.txt").read_text()
    assert "guarantee does not cover them" in (run / "report.html").read_text()
    assert fastkl.load_model(run).card.guarantee
    assert fastkl.load_model(run / "baselines/fine-tuned").card.guarantee is None


@pytest.mark.parametrize(
    ("write", "settings"),
    [(with_empty_masks, MASKS | {"model": "small-unet"}), (with_empty_volumes, VOLUMES)],
)
def test_a_site_may_have_only_empty_masks(write, settings, tmp_path):
    run = finished(tmp_path, write, settings | {"epochs": 1, "batch_size": 2})
    require_usable(run)
    steps = [RunFolder(each).read("result.json")["step"] for each in (run, run / "baselines/alone")]
    assert abs(steps[0] - steps[1]) <= 1


def test_no_threshold_is_taken_from_images_that_all_lack_a_finding():
    logits = torch.linspace(-9, -5, 20).view(10, 2)
    assert thresholds.chosen({"logits": logits, "targets": torch.zeros(10, 2).long()}) == (0.5, 0.5)


def test_the_fine_tuned_model_keeps_the_map_and_predicts_as_scored(aligned, east, offline):
    succeeds("compare", east)
    joint, tuned = (
        fastkl.load_model(run, site="east") for run in (east, east / "baselines/fine-tuned")
    )
    assert torch.equal(joint.alignment.knots, tuned.alignment.knots)
    assert (tuned.card.method, tuned.card.align) == ("FedAlign", "four")
    assert not fastkl.load_model(east / "baselines/alone").sites
    test = fastkl.data.load("classes", aligned / "hospitals/east", "test", reader=tuned.reader)
    scored = RunFolder(east / "baselines/fine-tuned").outcomes()[0]["logits"]
    torch.testing.assert_close(tuned(test.pixels), scored)

    def distance(name):
        own, start = members.weights(east / "baselines" / name), members.weights(east)
        return sum((own[key] - start[key]).square().sum() for key in own)

    assert 0 < distance("fine-tuned") < distance("alone")
    saved = RunFolder(east).read("result.json")["comparison"]
    assert list(saved) == ["joint", "alone", "fine_tuned"]


def test_it_resumes_to_the_same_models_wherever_the_images_are(aligned, east, monkeypatch):
    unbroken = shutil.copytree(east, east.with_name("unbroken"))
    succeeds("compare", unbroken)
    record = RunFolder.record

    def stop(folder, line):
        if folder.path.name == "fine-tuned":
            raise OSError("it stops")
        record(folder, line)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "record", stop)
        assert "it stops" in fails("compare", east)
    moved = shutil.copytree(aligned / "hospitals/east", east.with_name("moved"))
    said = succeeds("compare", east, f"--root={moved}")
    assert "alone: " not in said
    assert "round 1/2" not in said
    assert members.same_weights(*(run / "baselines/fine-tuned" for run in (east, unbroken)))


def test_other_images_and_other_runs_are_refused(aligned, east):
    assert "are not those of" in fails("compare", east, f"--root={aligned / 'hospitals/north'}")
    assert "not a site's run" in fails("compare", aligned / "runs/coordinator")


def test_a_pretrained_model_trains_alone_only_from_weights_that_are_here(tmp_path, request):
    tiny_pretrained(tmp_path)
    settings = {"model": "timm:test_resnet", "weights": "published.safetensors", "head_only": True}
    settings |= {"classes": ["cat", "dog"], "size": 32, "method": "FedAvg", "rounds": 1}
    run = finished(tmp_path, with_one_class, settings)
    (run / "study.json").unlink(missing_ok=True)  # It would lead to the lead's own file.
    request.getfixturevalue("offline")
    assert "north does not train alone" in command.fastkl("compare", run).stderr
    assert not (run / "baselines/alone").exists()
    other = shutil.copytree(run, run.with_name("other"))
    succeeds("compare", run, f"--weights={tmp_path / 'published.safetensors'}")
    succeeds("compare", other, f"--weights={tmp_path / 'net/coordinator/weights.safetensors'}")
    assert members.same_weights(run / "baselines/alone", other / "baselines/alone")
    published = safetensors.torch.load_file(tmp_path / "published.safetensors")
    body = members.weights(run / "baselines/alone")["conv1.0.weight"]
    assert torch.equal(body, published["conv1.0.weight"])


def test_a_released_run_is_compared_and_imports_only_what_is_named(tmp_path):
    kept = Path(saved_studies.__file__).with_name("release-0.2.0") / "private-study/unbroken/north"
    run, model = shutil.copytree(kept, tmp_path / "run"), saved_studies.SHARED["model"]
    members.write_sites(tmp_path, saved_studies.SITES)
    words = "compare", run, f"--root={tmp_path / 'hospitals/north'}"
    assert "importing that runs its code" in fails(*words)
    assert f"--site north --model {model}" in succeeds(*words, f"--model={model}")


def judged(run, targets, **wrong):
    """The comparison of three models, of which each errs on those images."""
    targets = torch.tensor(targets)
    for name, place in (
        ("joint", ""),
        ("alone", "baselines/alone"),
        ("tuned", "baselines/fine-tuned"),
    ):
        folder, answers = RunFolder(run / place), targets.clone()
        answers[wrong.get(name, [])] += 1
        if place:
            folder.path.mkdir(parents=True)
            for file in ("run.json", "config.toml", "result.json"):
                shutil.copy(run / file, folder.path)
        outcomes = {"logits": torch.eye(3)[answers % 3], "targets": targets, "sites": 0 * targets}
        folder.write_outcomes(outcomes, ["cat", "dog", "fox"], ["east"])
    return SiteComparison.of(RunFolder(run))


MANY, TWO = list(range(15)), [0, 1] * 20


@pytest.mark.parametrize(
    ("targets", "wrong", "choice", "verdict"),
    [
        (TWO, {"joint": MANY, "alone": MANY}, "fine-tuned", "serves east best"),
        (TWO, {"alone": MANY, "tuned": MANY}, "joint", "The joint model serves east best"),
        (TWO, {"joint": [0, 1], "tuned": [2]}, "joint", "no clear difference between the joint"),
        (TWO, {"joint": MANY, "tuned": [2]}, "alone", "clearly ahead of the joint model. There"),
        ([2, *TWO], {"joint": [0]}, "joint", "no clear difference"),
        ([0] * 40, {"joint": MANY}, "joint", "can't tell the models apart"),
    ],
)
def test_only_a_clear_lead_counts(targets, wrong, choice, verdict, east):
    found = judged(east, targets, **wrong)
    assert found.choice == choice
    assert verdict in found.verdict
    assert found.command().split()[2] == str(found.folders[choice].path)
    assert ("--site east" in found.command()) == (choice == "joint")
