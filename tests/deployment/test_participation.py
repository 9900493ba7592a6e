"""What a study with a server records of its sites, and the accidents that it outlasts."""

import functools
import logging
import os
import sys
import types

import pytest
import torch

from fastkl.cli.messages import showing_news
from fastkl.deployment import folders, participation
from fastkl.federated.modes.record_level import RecordLevel
from fastkl.training.folder import RunFolder
from fastkl.training.task import Classification
from tests.deployment import members, witness
from tests.deployment.members import SITES, init, start, write_sites

TWO = SITES[:2]


def result(folder, name):
    return RunFolder(folder / "runs" / name).read("result.json")


def go_wild():
    loss = Classification.loss
    Classification.loss = lambda *arguments: 1e5 * loss(*arguments)


def test_broken_sites_are_named_and_spoil_nothing(tmp_path):
    write_sites(tmp_path)
    init(tmp_path, method="FedAvg", rounds=4)
    broken = {"east": functools.partial(witness.watch, tmp_path, "east", 2), "west": go_wild}
    members.finish([start(tmp_path, n, prepare=broken.get(n)) for n in ("coordinator", *SITES)])
    found = result(tmp_path, "coordinator")
    assert list(participation.lines(found, "round")) == [
        "Warning: east counted in 2 of 4 rounds: not finite in 2.",
        "Warning: west counted in 0 of 4 rounds: too large in 4.",
    ]
    assert found["loss"] < 1
    partitions = [RunFolder(tmp_path / "runs" / name).read("partition.json") for name in SITES]
    north, east, west = (len(each["clients"][0]["train"]) for each in partitions)
    for name in SITES:
        own = result(tmp_path, name)
        assert own["participation"] == {name: found["participation"][name]}
        assert (own["step"], own["planned"], own["diverged"]) == (4, 4, False)
        assert own["epoch"] == found["epoch"] == (4 * north + 2 * east) / (north + east + west)
    assert "east's update in round 2 is not finite" in (tmp_path / "coordinator.log").read_text()


def test_a_broken_site_that_is_alone_in_a_round_does_not_end_the_study(tmp_path):
    write_sites(tmp_path, TWO)
    init(tmp_path, TWO, method="FedAvg", rounds=6, secure=False, participation=0.5)
    others = [start(tmp_path, name) for name in ("coordinator", "north")]
    members.finish([*others, start(tmp_path, "east", prepare=go_wild)])
    north, east = (result(tmp_path, "coordinator")["participation"][name] for name in TWO)
    assert east == {"counted": 0, "too_large": north["not_called"], "not_called": north["counted"]}


def afford_two_rounds():
    RecordLevel.can_afford = lambda mode, *_: mode._state.round < 2


def test_a_private_study_says_what_it_withholds_and_that_its_budget_cut_it_short(tmp_path):
    write_sites(tmp_path, TWO)
    init(tmp_path, TWO, method="FedAvg", rounds=4, privacy="record", epsilon=8, batch_size=64)
    members.run_study(tmp_path, TWO, prepare=afford_two_rounds)
    for name in ("coordinator", *TWO):
        assert result(tmp_path, name)["epoch"] == 2
        assert list(participation.lines(result(tmp_path, name), "round")) == [
            "Warning: the study ended after 2 of its 4 rounds, since the privacy budget was spent.",
            "Whether each update was finite is withheld, since no ε would cover that.",
        ]


def test_a_record_with_nothing_missed_has_no_lines():
    record = {"north": {"counted": 2, "not_called": 1, "absent": 0}}
    assert not list(participation.lines({"step": 3, "planned": 3, "participation": record}, "step"))
    assert not list(participation.lines({"step": 3}, "step"))


def test_a_model_over_the_message_limit_is_refused_before_any_key_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "LARGEST_MESSAGE", 150_000)
    with pytest.raises(AssertionError, match="masked update under FedAvg needs a message of"):
        init(tmp_path, method="FedAvg")
    assert not (tmp_path / "net").exists()
    init(tmp_path, method="FedAvg", secure=False)


def test_a_log_on_a_full_disk_stops_no_thread(monkeypatch):
    def write(text):
        tried.append(text)
        raise OSError("No space left on device")

    tried = []
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=write))
    with showing_news():
        logging.getLogger("fastkl.network.hub").info("east has connected")
    assert "east has connected" in tried[0]


def use_other_instructions(words):
    check = "import torch; assert torch.backends.cpu.get_cpu_capability() == 'DEFAULT'"
    command = [sys.executable, "-c", f"{check}; import fastkl.cli; fastkl.cli.app()", *words]
    os.execve(sys.executable, command, os.environ | {"ATEN_CPU_CAPABILITY": "default"})


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs two kinds")
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "FedAlign", "privacy": "record", "epsilon": 8},
        pytest.param({"method": "FedAlign", "size": 12}, marks=pytest.mark.slow),
        pytest.param({"method": "FedSGD", "privacy": "record"}, marks=pytest.mark.slow),
    ],
)
def test_a_site_with_other_cpu_instructions_takes_part(settings, tmp_path):
    write_sites(tmp_path, TWO)
    init(tmp_path, TWO, rounds=2, **settings)
    words = list(map(str, members.arguments(tmp_path, "east")))
    other = start(tmp_path, "east", prepare=functools.partial(use_other_instructions, words))
    members.finish([other, start(tmp_path, "north"), start(tmp_path, "coordinator")])
    assert result(tmp_path, "coordinator")["participation"] == {key: {"counted": 2} for key in TWO}
    assert members.same_weights(*(tmp_path / "runs" / name for name in TWO))
