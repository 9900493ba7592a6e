"""What a study with a server records of its sites, and the accidents that it outlasts."""

import functools
import os
import sys

import pytest
import torch

from fastkl.deployment import participation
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
