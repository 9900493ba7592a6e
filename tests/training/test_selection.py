"""Choosing a checkpoint and thresholds on validation images, and starting from a finished run."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file

import fastkl
from fastkl.training import metrics, thresholds
from fastkl.training.folder import RunFolder, find_run
from fastkl.training.task import Classification
from fastkl.training.train import train
from tests.data.formats import save, write_classes, write_masks
from tests.training.command import fails, succeeds
from tests.training.weights import tiny_pretrained

OWN = {"data": "classes", "root": "data", "clients": 2, "model": "mlp", "batch_size": 8}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OWN.items()]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_threshold_is_half_way_across_the_best_cut():
    probabilities = torch.tensor([0.01] * 8 + [0.02, 0.04, 0.1] + [0.06] * 5, dtype=torch.float64)
    targets = torch.tensor([0] * 11 + [1] * 5)
    logits = torch.stack([1 - probabilities, probabilities], 1).log()
    found = thresholds.chosen({"logits": logits, "targets": targets})
    assert found == pytest.approx((0.95, 0.05))
    outcomes = Classification(("well", "ill"), thresholds=found).outcomes(logits, targets)
    assert metrics.scores(outcomes).confusion == [[10, 1], [0, 5]]
    as_finding = {"logits": probabilities.logit()[:, None], "targets": targets[:, None]}
    assert thresholds.chosen(as_finding) == pytest.approx((0.05,))
    as_finding["targets"][-1] = -1
    assert thresholds.chosen(as_finding) == pytest.approx((probabilities.mean().item(),))


def test_thresholds_find_the_rare_classes_of_a_calibrated_model():
    priors = torch.tensor([0.9, 0.07, 0.03])
    targets = torch.multinomial(priors, 4000, replacement=True)
    logits = torch.eye(3)[targets] + torch.randn(4000, 3) + priors.log()
    found = thresholds.chosen({"logits": logits[:2000], "targets": targets[:2000]})
    plain, chosen = (
        metrics.summary(task.outcomes(logits[2000:], targets[2000:]))["balanced_accuracy"]
        for task in (Classification(tuple("abc"), thresholds=each) for each in ((), found))
    )
    assert plain < 45 < 58 < chosen


@pytest.mark.parametrize(
    "settings", [{"epochs": 4}, {"method": "FedRDN", "rounds": 4}], ids=["RelayAdam", "FedRDN"]
)
def test_the_best_checkpoint_is_kept_across_a_resume(settings, monkeypatch):
    write_classes(Path("data"), count=25)
    settings = OWN | settings | {"select": True, "evaluations": 4}

    def run(out, scores, stop=None):
        def watch(done, steps, line):
            if line and done == stop:
                raise KeyboardInterrupt

        monkeypatch.setattr(metrics, "mean_auc", lambda _: scores.pop(0) if scores else 0.0)
        train(*find_run(settings, "", Path(out)), watch)
        return RunFolder(Path(out))

    whole = run("whole", [0.6, 0.9, 0.7, 0.8])
    steps = [line["step"] for line in whole.metrics()]
    assert [line["validation_auc"] for line in whole.metrics()] == [0.6, 0.9, 0.7, 0.8]
    assert whole.read("result.json")["selected"]["step"] == steps[1]
    with pytest.raises(KeyboardInterrupt):
        run("broken", [0.6, 0.9, 0.7], stop=steps[2])
    kept = load_file("broken/checkpoints/best.safetensors")
    run("broken", [0.7, 0.8])
    run("last", [0.9] * 4)
    best, resumed, last = (load_file(f"{r}/model.safetensors") for r in ("whole", "broken", "last"))
    for name, value in best.items():
        assert torch.equal(value, kept[f"model.{name}"])
        assert torch.equal(value, resumed[name])
        assert not torch.equal(value, last[name])


def test_a_given_validation_split_is_used_and_its_thresholds_travel():
    for seed, split in enumerate(("train", "val", "test")):
        write_classes(Path("data", split), count=10, seed=seed)
    command = "train", *FLAGS, "--epochs=2", "--out=run"
    assert "20 validation images chose step" in succeeds(*command)
    assert "already finished" in succeeds(*command)
    clients = RunFolder(Path("run")).read("partition.json")["clients"]
    assert {name.split("/")[0] for client in clients for name in client["train"]} == {"train"}
    chosen = RunFolder(Path("run")).read("result.json")["selected"]["thresholds"]
    assert fastkl.load_model("run/model.safetensors").thresholds == list(chosen.values())
    succeeds("export", "run", "model.onnx")
    notes = {each.key: each.value for each in onnx.load("model.onnx").metadata_props}
    assert json.loads(notes["thresholds"]) == list(chosen.values())


def test_a_validation_image_must_not_be_trained_on():
    for split, seed in (("train", 0), ("val", 0), ("test", 1)):
        write_classes(Path("data", split), count=5, seed=seed)
    assert "are in both train and validation" in fails("train", *FLAGS)


def test_evaluating_the_runs_own_folder_leaves_its_validation_images_out():
    write_classes(Path("data"), count=25)
    succeeds("train", *FLAGS, "--epochs=1", "--select", "--out=run")
    for out, root in (("own.json", []), ("again.json", ["--root=data"])):
        succeeds("evaluate", "run", *root, f"--out={out}")
    own, again = (json.loads(Path(f"{name}.json").read_text()) for name in ("own", "again"))
    assert (again["images"], again["confusion"]) == (10, own["confusion"])


def test_a_private_run_chooses_nothing():
    for seed, split in enumerate(("train", "val", "test")):
        write_classes(Path("data", split), count=10, seed=seed)
    private = "train", *FLAGS, "--method=FedSGD", "--privacy=record", "--epsilon=3", "--rounds=1"
    assert "no ε would cover" in fails(*private, "--select")
    succeeds(*private, "--out=run")
    assert not fastkl.load_model("run").thresholds


def test_names_come_out_as_they_went_in():
    names, labels = ["-a.png", "=b.png", "c.png", "d.png"] * 2, ["-1", "++", "=1+1", "masks"] * 2
    rows = [
        (f"{i // 4 * '@'}{name}", x) for i, (name, x) in enumerate(zip(names, labels, strict=True))
    ]
    for index, (name, _) in enumerate(rows):
        save(Path("data/images", name), np.full((8, 8), index, np.uint8))
    lines = [f"{name},{x},{'test' if name[0] == '@' else 'train'}" for name, x in rows]
    Path("data/labels.csv").write_text("\n".join(["file,label,split", *lines]))
    succeeds("train", *FLAGS, "--epochs=1", "--out=run")
    succeeds("predict", "run", "data/images")
    header, *found = csv.reader(Path("predictions.csv").read_text().splitlines())
    assert header[2:] == ["++", "-1", "'=1+1", "masks"]
    assert all(Path("data/images", row[0]).exists() and row[0][0] not in "-=@" for row in found)


def test_weights_from_a_finished_run_keep_each_classs_row_of_the_head(tmp_path):
    write_classes(Path("data"), count=5)
    model, published = tiny_pretrained(tmp_path)
    common = "train", *FLAGS[:3], model, "--size=32", "--epochs=1", "--evaluations=1"
    succeeds(*common, published, "--out=first")
    succeeds(*common, "--weights=first", "--lr=1e-12", "--classes=dog,newt,cat", "--out=second")
    first, second = (load_file(f"{run}/model.safetensors") for run in ("first", "second"))
    for name, value in first.items():
        torch.testing.assert_close(second[name][[2, 0]] if "fc." in name else second[name], value)
    other = "--model=timm:test_vit", "--weights=first/model.safetensors"
    assert "holds the weights of timm:test_resnet" in fails(*common, *other)


def test_a_segmentation_model_is_chosen_by_dice_and_can_be_trained_further(tmp_path):
    write_masks(Path("data"), 10)
    model, published = tiny_pretrained(tmp_path)
    common = "train", "--data=masks", "--clients=1", model, "--size=32", "--epochs=1"
    assert "validation dice" in succeeds(
        *common, published, "--batch-size=2", "--select", "--out=a"
    )
    succeeds(*common, "--weights=a/model.safetensors", "--lr=1e-12", "--batch-size=2", "--out=b")
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in "ab"))
