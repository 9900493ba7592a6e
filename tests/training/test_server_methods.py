import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastkl
from fastkl.training import baselines, sites
from fastkl.training.config import parse
from fastkl.training.folder import RunFolder, find_run
from fastkl.training.job import Job
from tests.data.formats import write_classes
from tests.training.command import fails, succeeds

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


def test_fedsgd_with_adam_takes_torchs_steps_on_the_pooled_images():
    method = "--method=FedSGD", "--sampling-rate=1", "--server-optimizer=Adam(eps=0.01)"
    succeeds("train", *DATA, *method, "--lr=0.02", "--rounds=3", "--clients=3", "--batch-size=5")
    job = Job.of(RunFolder(Path("run")).config())
    optimizer = torch.optim.Adam(job.model.parameters(), lr=0.02, eps=0.01)
    images, targets = job.preprocess(*job.sites.in_memory)
    for _ in range(3):
        optimizer.zero_grad()
        job.task.loss(job.model(images), targets).backward()
        optimizer.step()
    torch.testing.assert_close(load_file("run/model.safetensors"), job.model.state_dict())


def test_a_server_optimizer_scales_another_methods_change():
    common = *DATA[:-1], "--method=FedAvg", "--rounds=1", "--clients=2"
    succeeds("train", *common, "--out=plain")
    succeeds("train", *common, "--out=twice", "--server-optimizer=SGD(lr=2)")
    start = Job.of(RunFolder(Path("plain")).config()).model.state_dict()
    plain = load_file("plain/model.safetensors")
    expected = {name: 2 * plain[name] - start[name] for name in start}
    torch.testing.assert_close(load_file("twice/model.safetensors"), expected)


def write_patients():
    """Ten, each with two cats and two dogs."""
    shutil.rmtree("images")
    write_classes(Path("images/images"))
    files = sorted(Path("images").rglob("*.png"))
    patients = {f"{file.parent.name}/{file.name}": f"p{int(file.stem) // 2}" for file in files}
    rows = [f"{name},{name[:3]},{patient}" for name, patient in patients.items()]
    Path("images/labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    return patients


@pytest.mark.parametrize(
    "method",
    [
        "--method=FedSGD --sampling-rate=1 --secure",
        "--method=FedAlign --label-aware --align=both --batch-size=99",
    ],
)
def test_a_protected_patient_is_at_one_client_in_the_baselines_too(method):
    patients, private = write_patients(), ("--privacy=patient", "--epsilon=4")
    output = succeeds("train", *DATA, *method.split(), *private, "--rounds=2", "--clients=2")
    assert "ε = 4 at δ = 1e-05 for each patient" in output
    run = RunFolder(Path("run"))
    first, second = (
        {patients[name.removeprefix("images/")] for name in client["train"]}
        for client in run.read("partition.json")["clients"]
    )
    assert first
    assert second
    assert not first & second
    for _, config, _ in baselines.planned(run, run.config()):
        assert sites.prepare(config).description() == run.read("partition.json")


def test_a_site_without_patients_is_named():
    write_patients()
    shutil.copytree("images", "sites/north")
    write_classes(Path("sites/south"))
    private = "--method=FedAvg", "--privacy=patient", "--epsilon=1"
    message = fails("train", "--data=sites", "--root=sites", *private)
    assert re.search(r"\[south/cat[^]]*\] have no patient", message)


def test_site_noise_rises_evenly_from_nothing():
    settings = {"data": "classes", "root": "images", "clients": 3, "alpha": 100.0}
    clean, noised = (sites.prepare(parse(settings | more)) for more in ({}, {"site_noise": 0.2}))
    added = [
        0.25 * (b[:][0] - a[:][0]).std() for a, b in zip(clean.train, noised.train, strict=True)
    ]
    assert added == pytest.approx([0, 0.1, 0.2], abs=0.01)


def test_fedalign_is_label_aware_unless_its_run_began_without(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"data": "cifar10", "method": "FedAlign"}
    assert find_run(settings, "", None)[0].label_aware
    earlier = parse(settings | {"label_aware": False})
    folder = RunFolder(Path("runs", earlier.folder_name))
    folder.write("run.json", {"format": 1})
    (folder.path / "config.toml").write_text('data = "cifar10"\nmethod = "FedAlign"')
    assert folder.config() == earlier
    folder.write("run.json", {"format": 3})
    assert find_run(settings, "", None)[0] == find_run(settings, "", folder.path)[0] == earlier


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method=FedAvg --label-aware", "label_aware is for FedAlign"),
        ("--method=FedAvg --sampling-rate=0.5", "sampling_rate is for FedSGD"),
        ("--method=FedSGD --local-epochs=2", "and not for FedSGD"),
        ("--method=FedAvg --server-optimizer=Adam", "needs its own"),
        ("--method=FedSGD --server-optimizer=Adam(lr=1) --lr=1", "one learning rate"),
        ("--method=FedSGD --server-optimizer=adam", "'Adam'"),
        ("--method=FedSGD --server-optimizer=Adam(lr=exit())", "with plain values"),
        ("--method=FedSGD --server-optimizer=SGD(betas=1)", "betas"),
        ("--method=FedSGD --privacy=patient --epsilon=1", "a patient column"),
        ("--method=FedAlign --resplit", "resplit does nothing"),
        ("--method=FedAlign --rho=0.1 --resplit --privacy=record --epsilon=1", "no resplit"),
    ],
)
def test_a_setting_that_would_not_hold_is_refused(flags, message):
    assert message in fails("train", *DATA, *flags.split())
    assert not Path("run").exists()
