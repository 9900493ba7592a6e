"""The studies' commands, their choice of rates and their tables."""

import json
import math
import re
import shutil

import pytest
import torch
from PIL import Image

from fastkl.cli.studies import run
from fastkl.experiments import calibration, runner, search, studies
from fastkl.report import studies as report
from tests.training.command import fails, succeeds


def test_the_demo_trains_on_the_compiled_kernel_and_plots(tmp_path):
    output = succeeds("demo", "--plot", tmp_path / "new" / "demo.png")
    rows = re.findall(r"(\w+) +([\d.]+)% +\S+ +(\S+)", output)
    accuracy = {method: float(value) for method, value, _ in rows}
    assert [backend for *_, backend in rows] == ["cpu"] * 5
    assert accuracy["KLAdam"] > max(85, accuracy["EuclideanAdam"])
    assert min(accuracy[name] for name in ("CentralizedAdam", "RelayAdam", "CorrectedAdam")) > 95
    assert Image.open(tmp_path / "new" / "demo.png").width > 1000


def written(out):
    return {file: file.stat().st_mtime_ns for file in out.glob("*/result.json")}


def test_the_accuracy_study_reports_and_skips_what_is_done(data, tmp_path):
    command = ["study", "accuracy", "--out", tmp_path, "--steps=4", "--jobs=1"]
    command += ["--dataset=fashion-mnist", "--method=SGP", "--method=CentralizedAdam"]
    first, before = succeeds(*command, "--data", data), written(tmp_path)
    assert "|  | tree | two rings |" in first
    assert "CentralizedAdam: 100.0 ± 0.0" in first
    assert succeeds(*command, "--data=absent") == first
    assert written(tmp_path) == before
    file = next(iter(before))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    assert "format version 3" in fails(*command)


def test_the_deep_study_reports_plots_and_repeats_only_a_missing_run(data, tmp_path, monkeypatch):
    monkeypatch.setitem(studies._DEEP, "model", "mlp")
    command = ["study", "deep", "--data", data, "--out", tmp_path, "--steps=8", "--no-compile"]
    command += ["--method=CentralizedAdam", "--method=LocalAdam"]
    first, before = succeeds(*command), written(tmp_path)
    assert "| Pooled Adam | 100.0 ± 0.0 |" in first
    assert "| LocalAdam, 8 steps | 100.0 | 100.0 |" in first
    assert Image.open(tmp_path / "accuracy-bytes.png").width > 1000
    missing = next(file for file in before if "LocalAdam" in file.parent.name)
    result = json.loads(missing.read_text())
    assert result["consensus_error"] == 0
    assert result["bytes"] == 4 * result["parameters"] * 2 * 7 / 8
    shutil.rmtree(missing.parent)
    assert succeeds(*command) == first
    assert json.loads(missing.read_text()) | {"seconds": 0} == result | {"seconds": 0}
    assert written(tmp_path) | {missing: 0} == before | {missing: 0}


def test_the_study_of_real_models_reports_and_skips_what_is_done(data, tmp_path):
    command = "study", "real", "--task=batchnorm", "--steps=2", "--seeds=1", "--out", tmp_path
    first = succeeds(*command, "--data", data)
    assert "| RelayAdam, 4 bits | frozen halfway |" in first
    assert succeeds(*command, "--data=absent") == first
    assert "holds no finished run" in fails("report", tmp_path)


def test_the_calibration_study(data):
    output = succeeds("study", "calibration", "--data", data, "--steps=2")
    assert len(re.findall(r"temperature [\d.]+ \| [\d.]+ \| [\d.]+ \| [\d.]+ \|", output)) == 18


def test_calibration_scores_by_hand():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]])
    nll = -math.log(0.9 * 0.1 * 0.7 * 0.7) / 4
    scores = calibration.scores(probabilities, torch.tensor([0, 1, 1, 1]))
    assert scores == pytest.approx((75, nll, (0.4 + 0.3) / 2))


def with_results(table, out, result_of):
    """Runs a table on a training that is only a formula."""

    def train(config, folder, watch):
        assert not folder.finished
        folder.write("result.json", {"chance": 1, "diverged": False} | result_of(config))

    return run(table, out, train=train)


def test_rates_are_chosen_on_validation_and_relaying_takes_the_pooled_rate(tmp_path):
    def result_of(config):
        peak = 0.004 if config.method == studies.REFERENCE else 0.1
        validation = 20 - abs(math.log2(config.lr / peak))
        return {"validation": validation, "test": config.lr * 1000 + config.seed, "bytes": 2e6}

    entries = with_results(studies.deep(10, 1, ["RelayAdam-4bit", "QGM"]), tmp_path, result_of)
    assert report.deep(entries).splitlines()[2:] == [
        "| RelayAdam, 4 bits | 5.0 ± 1.0 | 4.0, 5.0, 6.0 | 2 | 0.004 |  |",
        "| RelayAdam, 4 bits, 16-ring | 5.0 ± 1.0 | 4.0, 5.0, 6.0 | 2 | 0.004 |  |",
        "| QGM | 100.0 | 100.0 | 2 | 0.1 | 0.05: 19.0, 0.1: 20.0, 0.2: 19.0 |",
    ]
    assert len(written(tmp_path)) == 3 + 6 + 3


def test_fine_tuning_shows_a_divergence(tmp_path):
    def result_of(config):
        peak = 1e-3 if config.method == studies.REFERENCE else 2.5e-4
        diverged = config.method == "KLAdam" and config.seed == 1
        validation = 50 - abs(config.lr - peak)
        return {"validation": validation, "test": 70 + config.seed, "diverged": diverged}

    (table,) = studies.real(None, 3, ["fine-tuning"])
    text = report.real(table, with_results(table, tmp_path, result_of))
    assert "| RelayAdam, 4 bits | frozen | 71.0 ± 1.0 | 0.001 |  |" in text
    assert "| KLAdam | frozen | 1 of 3 diverged | 0.00025 |" in text


def test_every_cell_of_every_study_has_valid_settings_of_its_own(tmp_path):
    tables = [*studies.accuracy(9, (), ()), studies.deep(9, 1, ()), *studies.real(None, 1, ())]
    assert [len(table.cells) for table in tables] == [47, 41, 18, 4, 4, 3]
    for table in tables:
        untuned = table._replace(cells=[c._replace(tuned_on=None) for c in table.cells])
        runs = runner.runs_of(runner.entries(untuned, tmp_path)).values()
        assert sum(config.seed == 0 for config in runs) == len(table.cells)


@pytest.mark.parametrize(
    ("peak", "size"), [(1, 4), (2.2, 4), (0.5, 4), (4, 4), (16, 6), (1 / 8, 6)]
)
def test_the_search_ends_with_the_best_rate_inside(peak, size):
    scores = {}
    while lr := search.next_rate(scores, 1.0, 4):
        scores[lr] = -abs(math.log(lr / peak))
    assert len(scores) == size
    assert min(scores) < search.best(scores) < max(scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--plot", "demo.docx"], "must end in one of"),
        (["study", "accuracy", "--method", "Adam"], "method must be one of 'CentralizedAdam'"),
        (["study", "real", "--device", "gpu"], "device: 'gpu' is unknown"),
    ],
)
def test_bad_input_gets_a_message(arguments, message):
    assert message in fails(*arguments)
