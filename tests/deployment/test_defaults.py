"""A study and its rehearsal share their defaults, and what began under others keeps those."""

import shutil
from pathlib import Path

import pytest

from fastkl.deployment import study
from fastkl.training.config import parse
from fastkl.training.folder import Earlier, RunFolder, find_run
from tests.deployment.members import SHARED, write_sites
from tests.deployment.test_study_file import read
from tests.training.command import succeeds

NAMES = "method", "secure", "message_bits", "epsilon"


def chosen(config):
    return tuple(getattr(config, name) for name in NAMES)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("RelayAdam", True, 8, None)),
        ({"message_bits": 32}, ("RelayAdam", True, 32, None)),
        ({"method": "KLAdam"}, ("KLAdam", False, 32, None)),
        ({"method": "FedAvg"}, ("FedAvg", True, 32, None)),
        ({"method": "FedAvg", "secure": False}, ("FedAvg", False, 32, None)),
        ({"privacy": "patient"}, ("FedSGD", True, 32, 3)),
        ({"privacy": "record", "method": "FedAvg", "epsilon": 1}, ("FedAvg", True, 32, 1)),
    ],
    ids=str,
)
def test_a_study_and_its_rehearsal_have_the_same_defaults(settings, expected, tmp_path):
    assert chosen(read(tmp_path, **settings).config) == expected
    rehearsal, _ = find_run(SHARED | settings | {"data": "sites"}, "", tmp_path / "run")
    assert chosen(rehearsal) == expected


@pytest.mark.parametrize("settings", [{"data": "classes"}, {"data": "sites", "pooled": True}])
def test_other_runs_keep_theirs(settings, tmp_path):
    assert chosen(find_run(settings, "", tmp_path)[0]) == ("RelayAdam", False, 32, None)


def test_a_study_of_format_1_keeps_its_settings(tmp_path):
    file = tmp_path / "study.toml"
    for method, more in ("RelayAdam", ""), ("RelayAdam", "secure = false"), ("FedAvg", ""):
        file.write_text(f'classes = ["a", "b"]\nsize = 8\nmethod = "{method}"\n{more}')
        found = study.read(file, network_format=1)
        assert (chosen(found.config), found.smallest_count) == ((method, False, 32, None), 1)


@pytest.mark.parametrize("method", [{"epochs": 1}, {"method": "FedAvg", "rounds": 1}], ids=str)
def test_a_run_of_format_3_on_real_sites_keeps_its_settings(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sites(tmp_path)
    settings = {"data": "sites", "root": "hospitals", "model": "mlp", **method}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with monkeypatch.context() as released:
        released.setattr(RunFolder, "earlier", Earlier(split=True, pixels=True))
        released.setattr("fastkl.training.folder.for_real_sites", dict)
        succeeds("train", *flags)
    run = RunFolder(Path("runs") / parse(settings).folder_name)
    assert find_run(settings, "", None)[1].path != run.path
    run.write("run.json", run.read("run.json") | {"format": 3})
    shutil.copytree(run.path, "moved")
    assert "already finished" in succeeds("train", *flags)
    assert "already finished" in succeeds("train", *flags, "--out=moved")
