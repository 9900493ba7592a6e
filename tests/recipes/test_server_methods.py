from pathlib import Path

import pytest
import torch

import fastkl
from fastkl.recipes import reproduce, sites
from fastkl.recipes.config import parse
from tests.data.formats import write_classes
from tests.recipes.command import fails, succeeds

DATA = "--data=classes", "--root=images", "--model=mlp", "--evaluations=1", "--out=run"


@pytest.fixture(autouse=True)
def _images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "images")


def test_a_label_aware_model_keeps_its_sites_apart_and_serves_a_new_one():
    method = "--method=FedAlign", "--label-aware", "--align=both", "--paper-rho=0.9", "--resplit"
    succeeds("train", *DATA, *method, "--clients=3", "--alpha=0.5", "--rounds=3", "--lr=0.05")
    predictor = fastkl.load_model("run")
    maps = list(predictor._alignments.values())
    assert all(torch.equal(each.target_moments, maps[0].target_moments) for each in maps)
    # The sites differ only in their classes, so their maps must agree.
    prepared = sites.prepare(parse({"data": "classes", "root": "images", "clients": 1}))
    seen = torch.stack([each(prepared.train[0][:][0]) for each in maps])
    assert (seen - seen.mean(0)).std() < 0.1 * seen.std()
    succeeds("predict", "run", "images")
    rows = [line.split(",") for line in Path("predictions.csv").read_text().splitlines()[1:]]
    assert [row[0].startswith(row[1]) for row in rows] == [True] * 40


def test_site_noise_rises_evenly_from_nothing():
    settings = {"data": "classes", "root": "images", "clients": 3, "alpha": 100.0}
    clean, noised = (sites.prepare(parse(settings | more)) for more in ({}, {"site_noise": 0.2}))
    added = [
        0.25 * (b[:][0] - a[:][0]).std() for a, b in zip(clean.train, noised.train, strict=True)
    ]
    assert added == pytest.approx([0, 0.1, 0.2], abs=0.01)


def test_the_papers_set_up_has_resnet_50_cells(tmp_path):
    runs = reproduce.plan(["paper-setup"], "paper", tmp_path, {}).runs.values()
    assert {(run.model, run.data, run.site_noise) for run in runs} == {
        (model, data, beta)
        for model in ("dropout-cnn", "resnet50")
        for data in ("cifar10", "mnist")
        for beta in (0.05, 0.1)
    }
    assert {run.paper_rho for run in runs if run.resplit} == {0.1, 0.5, 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method=FedAvg --label-aware", "label_aware is for FedAlign"),
        ("--method=FedAlign --resplit", "resplit does nothing"),
        ("--method=FedAlign --rho=0.1 --resplit --privacy=record --epsilon=1", "no resplit"),
    ],
)
def test_a_setting_that_would_not_hold_is_refused(flags, message):
    assert message in fails("train", *DATA, *flags.split())
    assert not Path("run").exists()
