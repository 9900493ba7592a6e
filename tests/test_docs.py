import re
import shlex
from pathlib import Path

import pytest
import timm
import torch

from fastkl.training.evaluation import Comparison, Evaluation
from fastkl.training.folder import RunFolder
from tests.data.formats import write_classes
from tests.training.command import succeeds
from tests.training.weights import tiny_pretrained
from tests.volumes.scans import write_cases

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "index.md"
"""Its blocks make two scripts. On the other pages, each block stands alone."""
HOSPITAL = ROOT / "docs" / "command-line.md"
"""Its code and its commands run in turn."""
DEPLOYMENT = ROOT / "docs" / "deployment.md"
"""Its commands run side by side, in tests/deployment/test_guide.py."""
FINE_TUNING = 4
"""The block at which the tutorial's second script begins."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fastkl ")]


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in blocks(page, "python")
        if page not in (TUTORIAL, HOSPITAL)
    ],
)
def test_an_example_trains_or_checks_itself(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    if "\nassert " not in code:
        assert names["optimizer"].steps if "optimizer" in names else names["federation"].rounds_done
        assert all(param.isfinite().all() for param in names["model"].parameters())


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if commands(p) and p not in (HOSPITAL, DEPLOYMENT, README)],
    ids=lambda page: page.name,
)
def test_a_pages_commands_run(page, standard_data, tmp_path, monkeypatch):
    """On generated data, and the long ones cut short."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(standard_data)
    for folder in ("images", "hospitals/north", "hospitals/south"):
        write_classes(tmp_path / folder)
    if page.name == "volumes.md":
        write_cases(tmp_path / "Task04", 8, folders=("imagesTr", "labelsTr"))
        write_cases(tmp_path / "Task04", 1, seed=1, folders=("imagesTs", "labelsTs"))
    for settings in blocks(page, "toml"):
        (tmp_path / "run.toml").write_text(settings)
    for command in commands(page):
        if "all" in command and "--estimate" not in command:
            command[command.index("all")] = "costs"
        shorter = {
            "reproduce": ["--scale=smoke", "--jobs=1"],
            "study": ["--steps=1", "--jobs=1", "--method=SGP", "--dataset=fashion-mnist"],
        }
        if "label-skew" in command:  # test_reproduce.py runs it with every method.
            shorter["reproduce"].append("--method=QGM")
        if command[:2] == ["study", "deep"]:
            shorter["study"] = ["--steps=1", "--method=QGM", "--no-compile"]
        assert succeeds(*command, *shorter.get(command[0], []))


def test_the_readmes_first_command_trains(standard_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(standard_data)
    succeeds(*commands(README)[0], "--model=cnn", "--epochs=1")
    assert (tmp_path / "run" / "model.safetensors").exists()


def test_the_readmes_other_commands_are_those_of_the_manual():
    papers = commands(ROOT / "docs" / "papers.md")
    assert commands(README)[1:] == [*commands(DEPLOYMENT)[1:6], papers[0]]


def test_the_tutorial_reaches_the_accuracy_that_it_promises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks(TUTORIAL, "python")[:FINE_TUNING]), names := {})
    accuracy = names["accuracy"]
    assert accuracy(names["alone"]) < 0.5
    assert min(accuracy(names["shared"]), accuracy(names["served"])) > 0.9
    assert (tmp_path / "digits.pt").exists()


@pytest.mark.filterwarnings("ignore:.*BatchNorm")
def test_the_fine_tuning_tutorial_trains_with_fixed_statistics(tmp_path, monkeypatch):
    """For a few steps, with a tiny network and generated images."""
    monkeypatch.chdir(tmp_path)
    for split in ("train", "test"):
        write_classes(tmp_path / "data" / "cifar10" / split, list("abcd"), 6)
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda _, pretrained, **kw: create("test_resnet", **kw)
    )
    script = "".join(blocks(TUTORIAL, "python")[FINE_TUNING:])
    exec(script.replace("STEPS = 150", "STEPS = 3"), names := {})
    start, shared = names["start"], names["shared"]
    assert not torch.equal(shared.conv1[0].weight, start.conv1[0].weight)
    assert torch.equal(shared.bn1.running_mean, start.bn1.running_mean)
    names["freeze_halfway"](1, [start])
    assert not start.train().bn1.training
    assert not names["model"].train()[1].training


def test_the_hospitals_gain_by_joining_and_their_model_works_elsewhere(tmp_path, monkeypatch):
    """A tiny network stands in for the pretrained one. The runs on real images are only parsed."""
    monkeypatch.chdir(tmp_path)
    text, real = HOSPITAL.read_text(encoding="utf-8").split("## Real images")
    names = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        shorter = [*tiny_pretrained(tmp_path), "--epochs=1", "--size=8"] if "timm" in code else []
        succeeds(*shlex.split(code)[1:], *shorter, *["--evaluations=1"] * (" train " in code))
    for line in re.findall("^fastkl (.*)", real, re.MULTILINE):
        succeeds(*shlex.split(line), "--help")
    comparison = Comparison(run := RunFolder(Path("run")), Evaluation.of_run(run))
    assert all(row.gain.value > 0 for row in comparison.by_model[1:])
    labels, predictions = (
        dict(line.split(",")[:2] for line in Path(file).read_text().splitlines()[1:])
        for file in ("south/labels.csv", "predictions.csv")
    )
    assert sum(predictions[file] == label for file, label in labels.items()) > 0.9 * len(labels)
    assert "resampling the test patients" in Path("run/report.html").read_text(encoding="utf-8")


def test_the_guarantee_that_is_quoted_is_the_one_printed(capsys):
    page = ROOT / "docs" / "privacy.md"
    exec(blocks(page, "python")[0], {})
    quoted = re.findall(r"^> (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert capsys.readouterr().out.strip() == " ".join(quoted)


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_from_outside_the_manual_lead_somewhere(page):
    """`make docs` checks the manual's own."""
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
