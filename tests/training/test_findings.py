"""Several findings an image, from the loss to the report and a deployed study."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch.nn import functional as F

import fastkl
from fastkl.deployment import scores
from fastkl.training import methods, metrics
from fastkl.training.folder import RunFolder, find_run
from fastkl.training.task import Findings
from fastkl.training.train import train
from tests.data.formats import save
from tests.deployment import members
from tests.deployment.test_study_file import read
from tests.training.command import fails, succeeds

NAMES = ["Edema", "Mass"]
SETTINGS = {"data": "sites", "root": "hospitals", "labels": NAMES, "model": "mlp", "batch_size": 8}
FLAGS = "--data=sites", "--root=hospitals", "--labels=Edema,Mass", "--model=mlp", "--batch-size=8"


def write_sites(sites=("east", "north"), count=60):
    """Each finding is a bright row. Every seventh image's mass is not known."""
    rng = np.random.default_rng(0)
    for number, site in enumerate(sites):
        lines = ["file,patient,Edema,Mass"]
        for index in range(count):
            has, pixels = rng.random(2) < np.roll([0.6, 0.3], number), rng.integers(90, size=(8, 8))
            pixels[[2, 5]] += 160 * has[:, None]
            save(Path("hospitals", site, "images", f"{index}.png"), pixels.astype(np.uint8))
            lines.append(f"{index},{index // 2},{has[0]:d},{int(has[1]) if index % 7 else ''}")
        Path("hospitals", site, "labels.csv").write_text("\n".join(lines))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_unknown_finding_is_left_out_of_the_loss():
    logits, targets = torch.randn(2, 2, requires_grad=True), torch.tensor([[1.0, -1], [0, 1]])
    loss = Findings(("a", "b"), class_weights=torch.tensor([3.0, 1])).loss(logits, targets)
    terms = 3 * F.softplus(-logits[0, 0]) + F.softplus(logits[1, 0]) + F.softplus(-logits[1, 1])
    torch.testing.assert_close(loss, terms / 4)
    assert torch.autograd.grad(loss, logits)[0][0, 1] == 0


def test_each_findings_scores_are_scikit_learns_on_the_known_entries():
    targets = torch.randint(-1, 2, (80, 3))
    logits = (torch.randint(-2, 2, (80, 3)) + targets).float()
    found = metrics.scores({"logits": logits, "targets": targets})
    for number, known in enumerate((targets >= 0).T):
        truth, own = targets[known, number].numpy(), logits[known, number].numpy()
        assert {name: each[number].value for name, each in found.by_class.items()} == pytest.approx(
            {
                "sensitivity": 100 * reference.recall_score(truth, own > 0),
                "specificity": 100 * reference.recall_score(1 - truth, own <= 0),
                "precision": 100 * reference.precision_score(truth, own > 0),
                "auc": reference.roc_auc_score(truth, own),
            }
        )
    assert found.overall["auc"].value == pytest.approx(np.mean(found.by_class["auc"], 0)[0])


PRIVATE = {"epsilon": 1000.0, "rounds": 4}


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": name} for name in methods.NAMES),
        {
            "method": "RelayAdam",
            "transforms": "RandomHorizontalFlip()",
            "class_weights": "balanced",
        },
        {"method": "FedSGD", "privacy": "patient", **PRIVATE},
        {"method": "FedSGD", "privacy": "record", "class_weights": [2.0, 3.0], **PRIVATE},
        {"method": "FedAvg", "privacy": "client", **PRIVATE, "epsilon": 1e5},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_every_method_learns_findings(settings):
    write_sites(count=40)
    length = {"rounds": 8} if settings["method"] in methods.FEDERATED else {"epochs": 12}
    length |= {"sampling_rate": 1.0, "lr": 1.0} if settings["method"] == "FedSGD" else {}
    config, folder = find_run(SETTINGS | length | settings | {"evaluations": 1}, "", Path("run"))
    train(config, folder)
    assert folder.read("result.json")["auc"] > 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--privacy=patient", "--class-weights=balanced"], "findings can't be balanced"),
        (["--classes=a,b"], "leave classes out"),
        (["--columns=MRN"], "is not like"),
    ],
)
def test_what_can_not_work_with_findings_is_refused(flags, message):
    write_sites(count=10)
    assert message in fails("train", *FLAGS, *flags)


def test_findings_are_predicted_scored_and_reported():
    write_sites()
    assert "Precision" in succeeds("train", *FLAGS, "--epochs=8", "--select", "--out=run")
    succeeds("predict", "run", "hospitals/east/images")
    with open("predictions.csv") as found, open("hospitals/east/labels.csv") as given:
        rows, truth = list(csv.DictReader(found)), list(csv.DictReader(given))
    assert list(rows[0]) == ["file", "prediction", *NAMES]
    thresholds = dict(zip(NAMES, fastkl.load_model("run").thresholds, strict=True))
    for row in rows:
        assert row["prediction"] == "|".join(n for n in NAMES if float(row[n]) > thresholds[n])
        assert ("Edema" in row["prediction"]) == (truth[int(row["file"][:-4])]["Edema"] == "1")
    Path("hospitals/east").rename("south")
    table = Path("south/labels.csv")
    table.write_text(table.read_text().replace("file", "Bild"))
    succeeds("evaluate", "run", "--root=south", "--columns=file=Bild", "--out=scores.json")
    assert json.loads(Path("scores.json").read_text())["classes"]["Mass"]["auc"]["value"] == 1
    succeeds("report", "run")
    page = Path("run/report.html").read_text()
    assert all(words in page for words in ("mean AUC", "Calibration", "Precision", "thresholds"))


def test_a_sites_auc_is_withheld_if_few_patients_have_a_finding(tmp_path):
    study, targets = read(tmp_path), torch.tensor([[0, 1], [1, 0]]).repeat(6, 1)
    outcomes = {"logits": targets.float(), "targets": targets}
    told = scores.told(study, outcomes, None, last=True)
    assert scores.heard(Findings(("a", "b")), "north", told)[0] == {"images": 12, "auc": 1}
    targets[:4, 0] = 0
    assert scores.told(study, outcomes, None, last=True) == {"totals": {"images": 12}}


def test_in_a_study_each_site_keeps_its_thresholds_to_itself(tmp_path, monkeypatch):
    sites = "east", "north"
    write_sites(sites)
    monkeypatch.delitem(members.SHARED, "classes")
    settings = {"method": "FedAvg", "rounds": 3, "share_scores": "images", "select": True}
    members.init(tmp_path, sites, labels=NAMES, **settings)
    table = Path("hospitals/east/labels.csv")
    table.write_text(table.read_text().replace("patient", "Fall"))
    others = [members.start(tmp_path, name) for name in ("north", "coordinator")]
    members.finish([members.start(tmp_path, "east", "--columns=patient=Fall"), *others])
    east, north, coordinator = (tmp_path / "runs" / name for name in (*sites, "coordinator"))
    assert members.same_weights(east, coordinator)
    assert members.same_weights(north, coordinator)
    assert [len(fastkl.load_model(run).thresholds) for run in (east, coordinator)] == [2, 0]
    sent = (tmp_path / "net/east/sent.jsonl").read_text()
    assert "logits" in sent
    assert not any(word in sent for word in ("decisions", "thresholds", "validation_auc"))
    heard = RunFolder(coordinator)
    tested = sum(metrics.count(RunFolder(run).outcomes()[0]) for run in (east, north))
    assert metrics.count(heard.outcomes()[0]) == tested
    assert heard.read("result.json")["auc"] > 0.9
