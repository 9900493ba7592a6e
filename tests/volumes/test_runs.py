import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

import fastkl
from fastkl.federated import Moments
from fastkl.federated.modes import record_level
from fastkl.training import methods
from fastkl.training.folder import RunFolder, find_run
from fastkl.training.train import train
from tests.deployment import members
from tests.training.command import fails, succeeds
from tests.volumes.scans import SITES, oblique, save, scan, write_cases, write_series, write_sites

SETTINGS = {"data": "sites", "root": "hospitals", "evaluations": 1}


@pytest.fixture(autouse=True)
def _hospitals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sites(tmp_path / "hospitals", 4)


def trained(out="run", watch=lambda *_: None, **settings):
    length = "rounds" if settings.get("method") in methods.FEDERATED else "epochs"
    train(*find_run(SETTINGS | {length: 1} | settings, "the test", Path(out)), watch)
    return RunFolder(Path(out))


def test_a_model_learns_and_writes_masks_on_each_inputs_grid():
    succeeds("train", "--data=sites", "--root=hospitals", "--epochs=16", "--lr=0.02", "--out=run")
    assert RunFolder(Path("run")).read("result.json")["dice"] > 0.8
    affine, masks = oblique((0.5, 1, 1)), {}
    for seed, name in enumerate(["file", "series"], 50):
        turned = (each.transpose(1, 2, 0)[::-1, ::-1].repeat(2, 0) for each in scan(seed))
        values, masks[name] = turned
        save(Path(f"new/masks/{name}.nii"), masks[name], affine)
        if name == "file":
            save(Path("new/images/file.nii.gz"), values, affine)
        else:
            write_series(Path("new/images/series"), values, affine)
    for _ in range(2):
        succeeds("predict", "run", "new/images", "--out=found")
    dice = []
    for name, mask in masks.items():
        found = nibabel.load(f"found/{name}.nii.gz")
        assert np.allclose(found.affine, affine, atol=1e-4)
        pairs = ((np.asarray(found.dataobj) == k, mask == k) for k in (1, 2))
        dice.append([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    assert np.min(dice) > 0.7
    succeeds("evaluate", "run", "--root=new", "--out=scores.json")
    by_class = json.loads(Path("scores.json").read_text())["classes"]
    assert [by_class[k]["dice"]["value"] for k in "12"] == pytest.approx(np.mean(dice, 0))
    site = "hospitals/north"
    assert "not an earlier" in fails("predict", "run", f"{site}/images", f"--out={site}/masks")
    succeeds("report", "run", "--images")
    assert "axial, coronal and sagittal" in Path("run/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("method", methods.NAMES)
def test_every_method_trains(method):
    assert not trained(method=method).read("result.json")["diverged"]


@pytest.mark.parametrize("settings", [{"epochs": 2}, {"method": "FedAvg", "rounds": 2}], ids=str)
def test_a_resumed_run_draws_the_same_patches(settings):
    def interrupt(done, steps, _):
        if done == steps - 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained("broken", interrupt, **settings | {"evaluations": 2})
    runs = (trained(out, **settings | {"evaluations": 2}).path for out in ("broken", "whole"))
    assert members.same_weights(*runs)


def test_fedalign_measures_whole_volumes_as_a_new_site_will():
    write_cases(Path("large"), 5, make=lambda seed: scan(seed, (24, 24, 8)))
    trained(data="volumes", root="large", clients=2, patch=[8, 8, 8], method="FedAlign")
    model = fastkl.load_model("run", site="client 0")
    whole = torch.stack([image for image, _ in fastkl.data.load("volumes", "large", "train")])
    expected = Moments.of((whole - 0.5) / 0.25).variance.item()
    assert model.alignment.target.variance.item() == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("method", ["FedSGD", "FedAlign"])
def test_a_record_is_a_case(method, monkeypatch):
    """In a step that samples every record, each case gives one patch, which is clipped alone."""
    patches, clipped_sum = [], record_level.clipped_sum

    def counted(trainer, batch, *others):
        patches.extend(batch[0])
        return clipped_sum(trainer, batch, *others)

    monkeypatch.setattr(record_level, "clipped_sum", counted)
    every = {"sampling_rate": 1.0} if method == "FedSGD" else {"batch_size": 99}
    run = trained(method=method, privacy="record", epsilon=50.0, **every)
    assert len(patches) == sum(len(each["train"]) for each in run.read("partition.json")["clients"])
    assert "set spacing, patch" in run.read("result.json")["guarantee"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--size=8", "size is not for volumes"),
        ("--augment", "augment is not for volumes"),
        ("--model=unet", "unet is for flat images"),
        ("--window=0,100", "window is for CT"),
        ("--patch=3,3,3", "even sides of 8"),
    ],
)
def test_a_setting_that_does_not_suit_volumes_is_refused(flag, message):
    assert message in fails("train", "--data=sites", "--root=hospitals", flag)


def test_a_study_gives_the_model_of_its_rehearsal(tmp_path, monkeypatch):
    shared = {"classes": ["a", "b", "c"], "privacy": "none", "epochs": 1, "evaluations": 1}
    geometry = {"spacing": [1, 1, 1], "patch": [8, 8, 8], "modalities": ["MR"]}
    Path("study.toml").write_text('data = "volumes"')
    refusal = fails("network", "init", "study.toml", "--sites=a,b", "--address=127.0.0.1:1")
    assert all(f"{name}: it is needed" in refusal for name in geometry)
    monkeypatch.setattr(members, "SHARED", shared | geometry)
    members.init(tmp_path, sorted(SITES), share_scores="images")
    members.run_study(tmp_path)
    rehearsal, served = trained(**shared, **geometry), RunFolder(tmp_path / "runs/coordinator")
    assert members.same_weights(rehearsal.path, served.path)
    torch.testing.assert_close(served.outcomes()[0]["dice"], rehearsal.outcomes()[0]["dice"])
