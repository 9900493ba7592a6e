"""One set of keys serves study after study, and each site keeps a record of them."""

import json
import os
import shutil

import pytest
import tomli_w
import torch

from fastkl.deployment import study as studies
from fastkl.deployment.enrolment import Enrolment
from fastkl.network import load_member
from fastkl.training.folder import RunFolder
from tests.data.formats import write_classes
from tests.deployment import members
from tests.deployment.members import SHARED, arguments
from tests.network.support import until
from tests.training.command import fails, succeeds

SITES = "north", "east"
EVERYONE = "coordinator", *SITES
PRIVATE = SHARED | {"privacy": "record", "rounds": 2}


def options(folder, member, name, **settings):
    """Each member has its own copy of the study, beside its own runs."""
    (home := folder / member).mkdir(exist_ok=True)
    (file := home / f"{name}.toml").write_text(tomli_w.dumps({"name": name} | settings))
    return f"--study={file}", f"--out={home / name}"


def start(folder, member, name, **settings):
    return members.start(folder, member, *options(folder, member, name, **settings))


def run(folder, name, who=EVERYONE, **settings):
    members.finish([start(folder, member, name, **settings) for member in who])


def refusal(folder, name, *more, **settings):
    return fails(*arguments(folder, "north"), *options(folder, "north", name, **settings), *more)


def result(folder, member, name):
    return RunFolder(folder / member / name).read("result.json")


def network(folder):
    members.write_sites(folder, SITES)
    members.init(folder, SITES)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = network(tmp_path_factory.mktemp("many"))
    run(folder, "first", **SHARED, epochs=2, smallest_count=1)
    return folder


@pytest.mark.parametrize("length", [{"epochs": 1}, {"method": "FedAvg", "rounds": 1}], ids=str)
def test_a_study_goes_on_from_another_as_its_rehearsal_does(trained, length):
    name, settings = f"on-{min(length)}", SHARED | length | {"weights": "first", "lr": 1e-4}
    run(trained, name, **settings)
    settings["weights"] = str(trained / "north" / "first")
    (file := trained / "rehearsal.toml").write_text(tomli_w.dumps(settings))
    root = f"--root={trained / 'hospitals'}"
    succeeds("train", file, "--data=sites", root, f"--out={trained / name}")
    assert all(members.same_weights(trained / name, trained / each / name) for each in EVERYONE)
    before, after = (members.weights(trained / "east" / each) for each in ("first", name))
    torch.testing.assert_close(after, before, rtol=0, atol=2e-3)
    assert not members.same_weights(trained / "east" / "first", trained / name)


def test_an_evaluation_gives_the_models_scores_and_adds_a_site_that_comes_later(trained):
    settings = {"evaluate": "first", "smallest_count": 1, "quorum": 1, "timeout": 2}
    run(trained, "scores", ("coordinator", "north"), **settings)
    assert result(trained, "coordinator", "scores")["unconfirmed"] == ["east"]
    east = start(trained, "east", "scores", **settings)
    while east.process.is_alive():
        run(trained, "scores", ["coordinator"], **settings)
    members.finish([east])
    for member in EVERYONE:
        found, expected = (result(trained, member, name) for name in ("scores", "first"))
        assert (found["step"], found["accuracy"]) == (0, expected["accuracy"])
        assert not (trained / member / "scores" / "model.safetensors").exists()
    assert result(trained, "coordinator", "scores")["unconfirmed"] == []


def test_a_site_waits_for_a_study_of_another_name_and_is_refused_other_weights(trained):
    settings = SHARED | {"weights": "first", "privacy": "record"}
    weights = RunFolder(trained / "north" / "other")
    weights.write_tensors(
        "model.safetensors", {k: -v for k, v in members.weights(trained / "north/first").items()}
    )
    started = [start(trained, "coordinator", "now", **settings)]
    try:
        started.append(waiting := start(trained, "east", "next", **settings))
        assert start(trained, "north", "now", **settings | {"weights": "other"}).wait() == 1
        assert "they differ in [weights]" in (trained / "north.log").read_text()
        until(lambda: "they differ in [name]" in waiting.log.read_text())
        assert waiting.process.is_alive()
    finally:
        for command in started:
            command.kill()
    for site in SITES:
        assert "private studies" not in succeeds("network", "budget", trained / "net" / site)


def test_the_lead_sees_the_counts_that_the_sites_send_and_nothing_is_trained(tmp_path):
    write_classes(network(tmp_path) / "hospitals" / "north", ["cat"], count=50, seed=7)
    members.finish([members.start(tmp_path, name, "--counts") for name in EVERYONE])
    shown = (tmp_path / "coordinator.log").read_text().splitlines()
    assert ["dog", "16", "(50.0%)", "12", "(23.1%)", "28", "(33.3%)"] in [r.split() for r in shown]
    assert '"classes": [40, 12]' in (tmp_path / "net" / "north" / "sent.jsonl").read_text()
    assert not (tmp_path / "runs").exists()


def test_a_runs_folder_holds_one_study(trained):
    out = f"--out={trained / 'north' / 'first'}"
    assert "in another study" in refusal(trained, "renamed", out, **SHARED, epochs=2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"evaluate": "first", "size": 8}, "leave out [size]"),
        ({"evaluate": "first", "share_scores": "none"}, "is for fastkl evaluate"),
        ({"evaluate": "first", "model": "os:abort"}, 'it needs model = "mlp"'),
        ({"evaluate": "missing"}, "there is no file of weights"),
        (SHARED | {"weights": "missing"}, "there is no file of weights"),
        (SHARED | {"weights": "first", "classes": ["dog", "cat"]}, "Only a timm model can change"),
        (SHARED | {"weights": "first", "model": "cnn"}, "holds the weights of mlp"),
        (SHARED | {"weights": "first", "size": 9}, "does not hold the weights"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(trained, settings, cause):
    assert cause in refusal(trained, "unfit", **settings)


def test_no_test_image_of_a_warm_start_has_trained_its_model(tmp_path):
    network(tmp_path)
    run(tmp_path, "first", **SHARED, epochs=1)
    first = RunFolder(tmp_path / "north" / "first")
    (before,) = first.read("partition.json")["clients"]
    # Without its old test images, the site has to hold out some that it has trained on.
    for name in before["test"][1:]:
        (tmp_path / "hospitals" / "north" / name).unlink()
    for name, earlier in ("second", "first"), ("third", "second"):
        run(tmp_path, name, **SHARED, epochs=1, weights=earlier)
        (after,) = RunFolder(tmp_path / "north" / name).read("partition.json")["clients"]
        assert after["test"] == before["test"][:1]
    run(tmp_path, "scores", evaluate="third")
    (scored, *_) = RunFolder(tmp_path / "north" / "scores").outcomes()
    assert len(scored["targets"]) == 1
    succeeds("compare", tmp_path / "north" / "third")
    assert result(tmp_path, "north", "third")["comparison"].keys() == {
        "joint",
        "alone",
        "fine_tuned",
    }


def test_a_site_adds_up_its_studies_and_keeps_to_its_cap(tmp_path):
    budget = "network", "budget", network(tmp_path) / "net" / "north"
    assert "The cap is ε = 5 at" in succeeds(*budget, "--cap=5", "--unit=record")
    run(tmp_path, "a", **PRIVATE, epsilon=3)
    assert "bring its total to ε = 5.9" in refusal(tmp_path, "b", **PRIVATE, epsilon=3)
    assert "at δ = 0.01" in refusal(tmp_path, "b", **PRIVATE, epsilon=1, delta=0.01)
    assert 'this study has privacy = "none"' in refusal(tmp_path, "b", **SHARED)
    run(tmp_path, "b", **PRIVATE, epsilon=2, weights="a")
    assert "starting weights" in result(tmp_path, "north", "b")["guarantee"]
    spent = sum(result(tmp_path, "north", name)["epsilon"] for name in "ab")
    assert 4.9 < spent <= 5
    assert f"take ε = {spent:.4g} at δ = 2e-05 for each record" in succeeds(*budget)

    shutil.rmtree(tmp_path / "north" / "a")
    assert "would spend the budget again" in refusal(tmp_path, "a", **PRIVATE, epsilon=3)
    assert "There is no cap" in succeeds(*budget, "--cap=inf")


def test_a_site_that_has_lost_its_run_is_refused_other_images(tmp_path):
    network(tmp_path)
    started = [members.start(tmp_path, name, prepare=members.stop_midway) for name in EVERYONE]
    try:
        until((tmp_path / "net" / "north" / "studies.json").exists)
    finally:
        for command in started:
            command.kill()
    shutil.rmtree(tmp_path / "runs" / "north")
    write_classes(tmp_path / "hospitals" / "north", count=15, seed=9)
    assert "the images have changed" in fails(*arguments(tmp_path, "north"))


def test_a_read_only_folder_needs_a_lasting_state_only_under_privacy(tmp_path, monkeypatch):
    member, file = load_member(network(tmp_path) / "net" / "north"), tmp_path / "private.toml"
    file.write_text(tomli_w.dumps(PRIVATE))
    monkeypatch.setattr(os, "access", lambda *_: False)
    out, state = tmp_path / "out", tmp_path / "state"
    assert Enrolment.of(member, out=out).member.log == out / "sent.jsonl"
    with pytest.raises(PermissionError, match="give --state"):
        Enrolment.of(member, file, out=out)
    assert Enrolment.of(member, file, state, out).history.file.parent == state


def test_a_ledgers_note_from_before_the_record_counts_in_it(tmp_path):
    members.init(tmp_path, SITES, **PRIVATE)
    note = {"format": 1, "run": "somewhere", "id": "0"}
    (tmp_path / "net" / "north" / "budget.json").write_text(json.dumps(note))
    assert "take ε = 3 at" in succeeds("network", "budget", tmp_path / "net" / "north")
    assert "is in somewhere" in fails(*arguments(tmp_path, "north"))


def test_a_study_is_named_after_its_file_unless_it_says_otherwise(tmp_path):
    (file := tmp_path / "pilot.toml").write_text(tomli_w.dumps(SHARED))
    assert studies.read(file).name == "pilot"
    for name in ("Étude\u00a0: peau", "بیماری\u200cها"):
        file.write_text(tomli_w.dumps(SHARED | {"name": name}), encoding="utf-8")
        assert studies.read(file).name == name
    file.write_text(tomli_w.dumps(SHARED | {"name": "a\x1b[2J"}))
    with pytest.raises(ValueError, match="name must be a line"):
        studies.read(file)
