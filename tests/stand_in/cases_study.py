"""Studies whose members use the device.

The members are forked, so that they have it and nothing left to import. Autograd refuses a fork
after a backward pass, so this process takes none.
"""

import importlib
import multiprocessing
from pathlib import Path

import pytest

from tests.deployment import members
from tests.deployment.members import SITES
from tests.stand_in.runs import (
    MASKS,
    PRIVATE,
    assert_same_files,
    named,
    prepared,
    replace_the_gpu,
    write_run,
)

for module in ("grpc", "sklearn.metrics", "tests.comm.preload"):
    importlib.import_module(module)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "RelayAdam", "message_bits": 8},
        {"method": "CorrectedAdam"},
        {"method": "FedAlign", **MASKS, "rounds": 1},
        {"method": "FedRDN", **MASKS, "rounds": 1},
        {"method": "FedAvg", "privacy": "record", "secure": True, **PRIVATE},
    ],
    ids=named,
)
def test_a_study_with_one_site_on_a_cpu_equals_its_simulation(settings, monkeypatch, tmp_path):
    replace_the_gpu(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(members, "CONTEXT", multiprocessing.get_context("fork"))
    settings = members.SHARED | prepared(settings)
    members.init(tmp_path, **settings)
    simulation = "train", write_run(settings), "--out=simulated", "--device=cpu"
    members.finish(
        [
            members.Command(tmp_path / "simulated.log", *simulation),
            members.start(tmp_path, SITES[0], "--device=cpu"),
            *(members.start(tmp_path, name) for name in (*SITES[1:], "coordinator")),
        ]
    )
    for name in (*SITES, "coordinator"):
        assert_same_files(Path("runs", name), Path("simulated"), "model.safetensors")
    members.finish([members.Command(tmp_path / "compare.log", "compare", "runs/east")])
    assert Path("runs/east/baselines/fine-tuned/result.json").exists()
