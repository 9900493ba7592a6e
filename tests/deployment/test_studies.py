"""Whole studies, with a process for each member."""

import json
import shutil

import pytest
import tomli_w
import torch

import fastkl
from fastkl.deployment import scores
from fastkl.training.folder import RunFolder
from fastkl.training.task import Classification
from tests.data.formats import write_masks
from tests.deployment import members
from tests.deployment.members import SHARED, SITES, arguments, init, run_study, write_sites
from tests.network.support import until
from tests.training.command import fails, succeeds

EVERYONE = "coordinator", *SITES
PRIVATE = {"method": "FedAvg", "rounds": 3, "privacy": "record", "epsilon": 3}
SCORES = "accuracy", "balanced_accuracy", "dice", "iou", "auc"


def simulate(folder, settings):
    (file := folder / "run.toml").write_text(tomli_w.dumps(SHARED | settings))
    out = folder / "simulated"
    succeeds("train", file, "--data=sites", f"--root={folder / 'hospitals'}", f"--out={out}")
    return RunFolder(out)


def run(folder, name):
    return RunFolder(folder / "runs" / name)


def assert_equals_the_simulation(folder, settings):
    simulated = simulate(folder, settings)
    expected = simulated.read("result.json")
    for name in EVERYONE:
        assert members.same_weights(simulated.path, run(folder, name).path), name
    for name, its_scores in zip(sorted(SITES), expected["clients"], strict=True):
        assert run(folder, name).read("result.json")["clients"] == [its_scores]
    return simulated


def assert_same_metrics(folder, simulated):
    lines = run(folder, "coordinator").metrics()
    for found, expected in zip(lines, simulated.metrics(), strict=True):
        shared = ["step", "loss", *(name for name in SCORES if name in expected)]
        assert [found[name] for name in shared] == pytest.approx([expected[n] for n in shared])


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("aligned"), {"method": "FedAlign", "rounds": 3}
    write_sites(folder)
    init(folder, smallest_count=1, **settings)
    run_study(folder)
    return folder, settings


def test_a_study_with_a_server_equals_its_simulation_and_its_runs_are_usable(aligned):
    folder, settings = aligned
    simulated = assert_equals_the_simulation(folder, settings)
    assert_same_metrics(folder, simulated)
    images, north = torch.rand(30, 3, 8, 8), run(folder, "north").path
    expected = fastkl.load_model(simulated.path)
    assert torch.equal(
        fastkl.load_model(north, site="north")(images), expected.at_site("north")(images)
    )
    central = fastkl.load_model(run(folder, "coordinator").path)
    assert torch.equal(central.aligned_to(images)(images), expected.aligned_to(images)(images))
    with pytest.raises(ValueError, match="Give images to align to"):
        central(images)
    assert "Balanced accuracy" in succeeds("evaluate", north)
    assert "give --root" in fails("evaluate", run(folder, "coordinator").path)
    succeeds("report", folder / "runs")
    rows = (folder / "runs" / "report.csv").read_text()
    assert all(f",{name},accuracy," in rows for name in SITES)
    shown = (folder / "coordinator.log").read_text()
    assert all(words in shown for words in ("round 2/3", "west has connected", " kB", "Delay"))


def test_the_same_command_changes_nothing_after_the_end_and_no_other_is_let_in(aligned, tmp_path):
    folder, _ = aligned

    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    before = contents()
    for name in EVERYONE:
        assert "already finished" in succeeds(*arguments(folder, name))
    east, north = run(folder, "east").path, arguments(folder, "north")
    assert "holds the run of east" in fails(*north, f"--out={east}")
    assert "are not those of" in fails(*north, f"--root={folder / 'hospitals' / 'east'}")
    assert "holds the run of east" in fails("train", east / "config.toml", f"--out={east}")
    init(tmp_path, method="FedAlign", rounds=3)
    assert "in another study" in fails(*arguments(tmp_path, "east"), f"--out={east}")
    assert contents() == before


def test_a_private_study_equals_its_simulation_and_keeps_its_scores_at_home(tmp_path, monkeypatch):
    write_sites(tmp_path)
    init(tmp_path, **PRIVATE)
    run_study(tmp_path, prepare=members.seed_the_noise)
    members.seed_the_noise(monkeypatch)
    expected = assert_equals_the_simulation(tmp_path, PRIVATE).read("result.json")
    result = run(tmp_path, "coordinator").read("result.json")
    assert result["epsilon"] == expected["epsilon"]
    assert (result["clients"], result["loss"], result["unconfirmed"]) == ([{}] * 3, None, [])
    assert not set(result) & set(SCORES)
    for name in SITES:
        sent = (tmp_path / "net" / name / "sent.jsonl").read_text()
        assert not any(word in sent for word in ("totals", "logits", '"cat', ".png"))
    assert "counts" not in (run(tmp_path, "coordinator").path / "partition.json").read_text()

    for name in ("coordinator", "north"):
        assert "would spend the budget again" in fails(*arguments(tmp_path, name), "--out=other")
    shutil.move(run(tmp_path, "north").path, tmp_path / "moved")
    assert "already finished" in succeeds(*arguments(tmp_path, "north"), f"--out={tmp_path}/moved")


def test_relayed_gossip_equals_its_simulation_with_every_images_outcome(tmp_path):
    settings = {"epochs": 2, "evaluations": 3, "augment": True}
    write_sites(tmp_path)
    init(tmp_path, share_scores="images", **settings)
    run_study(tmp_path)
    simulated = assert_equals_the_simulation(tmp_path, settings)
    assert_same_metrics(tmp_path, simulated)
    central = run(tmp_path, "coordinator")
    torch.testing.assert_close(central.outcomes()[0], simulated.outcomes()[0], rtol=0, atol=0)
    assert central.read("result.json")["auc"] == simulated.read("result.json")["auc"]


@pytest.mark.parametrize(
    "method",
    [
        {"method": "CorrectedAdam", "epochs": 1},
        pytest.param({"method": "SCAFFOLD", "rounds": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda method: method["method"],
)
def test_masks_equal_their_simulation(method, tmp_path):
    settings = {"data": "masks", "model": "small-unet", "size": 16, "evaluations": 1, **method}
    for number, name in enumerate(SITES):
        # A simulation would not score one site's copy of another's training image.
        write_masks(tmp_path / "hospitals" / name, 10 + 5 * number, shade=60 + 5 * number)
    init(tmp_path, smallest_count=1, **settings)
    run_study(tmp_path)
    assert_same_metrics(tmp_path, assert_equals_the_simulation(tmp_path, settings))
    images, out = tmp_path / "hospitals" / "east" / "images", f"--out={tmp_path / 'predicted'}"
    assert "15 predictions" in succeeds("predict", run(tmp_path, "coordinator").path, images, out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "FedSGD", "privacy": "patient"},
        {"method": "FedAvg", "privacy": "client", "epsilon": 3, "share_scores": "images"},
        {"method": "FedProx", "privacy": "client", "epsilon": 3, "secure": False},
        {"method": "FedAlign", "label_aware": True, "server_optimizer": "Adam(lr=0.01)"},
        {"method": "FedRDN"},
        {"method": "FedNova", "participation": 0.7, "transforms": "RandomRotation(15)"},
        {"method": "RelayAdam", "message_bits": 8, "transforms": "RandomRotation(15)"},
        {"method": "KLAdam", "graph": "star"},
        {"method": "GradientTracking", "gossip_every": 2, "class_weights": [1.0, 2.0]},
    ],
    ids=lambda settings: settings["method"],
)
def test_other_methods_equal_their_simulation(settings, tmp_path, monkeypatch):
    """With labels.csv and patients, in place of class folders."""
    settings = settings | {"rounds" if "Fed" in settings["method"] else "epochs": 2}
    write_sites(tmp_path)
    for site in (tmp_path / "hospitals").iterdir():
        (site / "images").mkdir()
        files = sorted(site.glob("*/*.png"))
        rows = [f"{file.name},{file.parent.name},{int(file.stem) // 3}" for file in files]
        (site / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
        for file in files:
            file.rename(site / "images" / file.name)
    init(tmp_path, **settings)
    run_study(tmp_path, prepare=members.seed_the_noise)
    members.seed_the_noise(monkeypatch)
    assert_equals_the_simulation(
        tmp_path, {k: v for k, v in settings.items() if k != "share_scores"}
    )
    succeeds("report", tmp_path / "runs")


@pytest.mark.parametrize(
    "method", [{"method": "FedAvg", "rounds": 5}, {"method": "GossipSGD"}], ids=["server", "gossip"]
)
def test_a_study_that_diverges_fails_at_every_member(method, tmp_path):
    write_sites(tmp_path, SITES[:2])
    init(tmp_path, SITES[:2], lr=1e30, **method)
    commands = [members.start(tmp_path, name) for name in EVERYONE[:3]]
    try:
        for command in commands:
            assert command.wait() == 1
            assert "diverged" in command.log.read_text().splitlines()[-1]
    finally:
        for command in commands:
            command.kill()


@pytest.mark.parametrize(
    "method", [{"method": "FedAvg", "rounds": 2}, {"epochs": 1}], ids=["server", "gossip"]
)
def test_a_site_that_misses_the_whole_study_is_given_its_model_afterwards(method, tmp_path):
    write_sites(tmp_path)
    init(tmp_path, quorum=2, timeout=3, smallest_count=1, **method)
    run_study(tmp_path, ("north", "east"))
    central = run(tmp_path, "coordinator")
    before, weights = central.read("result.json"), members.weights(central.path)
    assert before["unconfirmed"] == ["west"]
    assert "west did not confirm" in (tmp_path / "coordinator.log").read_text()
    west = members.start(tmp_path, "west")
    try:
        while not run(tmp_path, "west").finished:
            assert members.start(tmp_path, "coordinator").wait() == 0
            assert not west.process.exitcode, west.log.read_text()
    finally:
        members.finish([west])
    torch.testing.assert_close(members.weights(run(tmp_path, "west").path), weights, rtol=0, atol=0)
    assert members.same_weights(central.path, run(tmp_path, "west").path)
    after = central.read("result.json")
    assert (after["clients"][:2], after["loss"]) == (before["clients"][:2], before["loss"])
    if "epochs" in method:
        away = run(tmp_path, "west").read("result.json")
        assert away["participation"] == {"west": {"counted": 0, "absent": after["step"]}}
        assert away["epoch"] == after["epoch"] == 2 * after["step"] * 8 / 56


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [{"method": "FedAvg", "rounds": 40}, {"epochs": 10}], ids=["server", "gossip"]
)
def test_a_study_goes_on_with_a_new_site_in_place_of_a_revoked_one(method, tmp_path):
    write_sites(tmp_path, (*SITES, "south"))
    init(tmp_path, timeout=15, smallest_count=1, **method)
    started = {name: members.start(tmp_path, name) for name in ("coordinator", "north", "east")}
    west = members.start(tmp_path, "west", prepare=members.stop_midway)
    try:
        until(lambda: "it stops" in west.log.read_text() if west.log.exists() else False)
        started["coordinator"].kill()
        west.kill()
        net = f"--out={tmp_path / 'net'}"
        succeeds("network", "init", "--add=south", net)
        started["coordinator"] = members.start(tmp_path, "coordinator")
        started["south"] = members.start(tmp_path, "south")
        until(lambda: "south has connected" in started["coordinator"].log.read_text())
        succeeds("network", "init", "--revoke=west", net)
    finally:
        west.kill()
        members.finish(list(started.values()))
    central = run(tmp_path, "coordinator")
    assert members.same_weights(central.path, run(tmp_path, "south").path)
    result = central.read("result.json")
    assert [bool(own) for own in result["clients"]] == [True, True, False, True]
    assert (result["unconfirmed"], result["step"]) == ([], 40)
    succeeds("report", central.path)
    assert ",south,accuracy," in (central.path / "report.csv").read_text()


TOTALS = {"images": 3, "class_images": [2, 1], "class_hits": [1, 1]}


@pytest.mark.parametrize(
    "message",
    [
        "text",
        {"totals": [1]},
        {"totals": TOTALS | {"class_hits": [3, 0]}},
        {"totals": TOTALS | {"class_images": [1, 1, 1], "class_hits": [0, 0, 0]}},
        {"totals": TOTALS | {"images": -3}},
        {"totals": {"images": 3, "hits": 4}},
        {"totals": {"hits": 0}},
        {"totals": {"images": 3, "class_hits": [1, 1]}},
        {"totals": {"images": 3, "dice": 0.5, "iou": 0.5}},
        {"totals": TOTALS, "outcomes": {"logits": [0.5]}},
        {"totals": TOTALS, "outcomes": {"logits": torch.zeros(3, 2), "targets": torch.arange(3)}},
    ],
    ids=lambda message: json.dumps(message, default=lambda _: "tensor"),
)
def test_malformed_scores_are_left_out(message, caplog):
    task = Classification(("cat", "dog"))
    assert scores.heard(task, "east", {"totals": TOTALS})[0]["balanced_accuracy"] == 75
    assert scores.heard(task, "east", message) == ({}, {})
    assert "the scores of east are malformed" in caplog.text
