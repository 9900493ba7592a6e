import csv
import itertools
import json
import re
import statistics
from html.parser import HTMLParser

import pytest

from fastkl import experiments
from fastkl.experiments import estimate, gossip, reproduce
from fastkl.report import results
from tests.data.formats import write_classes
from tests.training.command import fails, fastkl, succeeds


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def lines(folder):
    with (folder / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", experiments.BY_NAME)
def test_every_recipe_at_smoke_scale(name, standard_data, tmp_path, monkeypatch):
    # Most of the time would go on the AUC of a hundred classes.
    if name != "costs":
        monkeypatch.setitem(gossip._CIFAR["smoke"], "data", "cifar10")
    command = "reproduce", name, "--scale=smoke", "--root", standard_data, "--out", tmp_path
    assert "The rest take roughly" in succeeds(*command)
    written = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("result.json")}
    assert f"{len(written)} of {len(written)} runs are finished" in succeeds(*command)
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("result.json")} == written
    succeeds("report", tmp_path)
    page = Page(tmp_path / "report.html")
    assert "not run" not in page.text
    assert all(link.startswith(("data:image/png", "#")) for link in page.links)
    assert ("img" in page.tags) == (name != "costs")
    overall = [line for line in lines(tmp_path) if line["client"] == "all"]
    cells = experiments.BY_NAME[name]("smoke").cells
    assert {(line["setting"], line["method"]) for line in overall} == {cell[:2] for cell in cells}
    if name == "costs":
        sent = {
            line["method"]: float(line["mean"])
            for line in overall
            if line["metric"] == "vectors_sent"
        }
        assert [round(sent[method]) for method in ("QGM", "GradientTracking", "KLAdam")] == [
            1,
            2,
            2,
        ]


def test_an_estimate_needs_no_data_and_writes_nothing(tmp_path):
    places = "--root", tmp_path, "--out", tmp_path, "--device=cpu"
    said = succeeds("reproduce", "graphs", "kvasir", "--scale=smoke", "--estimate", *places)
    assert re.search(r"roughly .* on this CPU with \d+ threads? .* [\d.]+ GB", said)
    assert list(tmp_path.iterdir()) == []


def test_a_row_a_method_and_seeds_pick_one_cell_and_leave_the_table_whole(tmp_path):
    def chosen(name, rows, methods, seeds):
        return reproduce.plan([name], "paper", tmp_path, {}, rows, methods, seeds)

    for row in "alpha=0.01", "α = 0.01":
        plan = chosen("label-skew", [row], ["KLAdam"], 1)
        assert [(c.method, c.alpha, c.seed) for c in plan.runs.values()] == [("KLAdam", 0.01, 0)]
        assert plan.tables == chosen("label-skew", (), (), None).tables
    runs = chosen("fedalign", ["MNIST,beta=0.1"], ["FedAlign as published"], 7).runs.values()
    assert [(c.label_aware, c.seed) for c in runs] == [(False, seed) for seed in range(7)]
    assert "All: alpha=1, alpha=0.1, alpha=0.01" in fails("reproduce", "label-skew", "--row=0.01")


def test_sgp_on_a_ring_takes_gossip_sgds_runs(tmp_path):
    def methods(name):
        runs = reproduce.plan([name], "paper", tmp_path, {}, methods=["SGP"]).runs
        return {config.method for config in runs.values()}

    assert methods("label-skew") == methods("kvasir") == {"GossipSGD"}
    assert methods("graphs") == methods("costs") == {"SGP"}


def test_fedaligns_tables_have_the_supplements_set_up(tmp_path):
    runs = reproduce.plan(["fedalign", "moments", "rho"], "paper", tmp_path, {}).runs.values()
    assert {
        (c.client_count, c.participation, c.local_epochs, c.batch, c.lr, c.delay, c.alpha)
        for c in runs
    } == {(10, 1, 1, 10, 0.01, 0.1, 0.5)}
    assert {(c.model, c.data, c.noise) for c in runs if not c.site_shift} == set(
        itertools.product(("dropout-cnn", "resnet50"), ("cifar10", "mnist"), (0.05, 0.1))
    )
    assert {c.paper_rho for c in runs if c.resplit and not c.label_aware} == {0.1, 0.5, 1}
    runs = reproduce.plan(["paper-setup"], "small", tmp_path, {}).runs.values()
    assert {(c.samples, c.size, c.privacy) for c in runs} == {
        (None, None, privacy) for privacy in ("none", "record", "paper")
    }


def test_the_paper_scale_has_the_published_settings_and_is_reported_as_not_run(tmp_path):
    plan = reproduce.plan(["all"], "paper", tmp_path, {})
    plan.save()
    ours = {
        (c.data, c.model, c.client_count, c.batch, c.epochs, c.weight_decay, c.lr)
        for c in plan.runs.values()
        if c.method == "KLAdam"
    }
    assert ours == {
        ("cifar100", "resnet50", 8, 16, 250, 5e-4, 0.01),
        ("cifar100", "resnet50", 16, 8, 250, 5e-4, 0.01),
        ("cifar100", "resnet50", 8, 16, 1, 5e-4, 0.01),
        ("kvasir-seg", None, 8, 2, 100, 1e-4, 0.005),
    }
    assert not any(c.mixed_precision for c in plan.runs.values() if c.lr)
    assert all(c.equal_sizes for c in plan.runs.values() if c.imbalance != 1)
    pooled = {(c.data, c.batch) for c in plan.runs.values() if c.method == "CentralizedSGD"}
    assert pooled == {("cifar100", 128), ("kvasir-seg", 16)}
    skews = [
        {(c.alpha, c.imbalance) for c in reproduce.plan(names, "paper", tmp_path, {}).runs.values()}
        for names in (["label-skew", "imbalance"], ["16-clients"])
    ]
    assert skews[0] == skews[1] == {(1, 1), (0.1, 1), (0.01, 1), (0.1, 0.5), (0.1, 0.02)}
    succeeds("report", tmp_path)
    assert "paper 54.39" in Page(tmp_path / "report.html").text
    assert {(line["mean"], line["runs"]) for line in lines(tmp_path)} == {("", "0")}


def test_the_medium_scale_is_five_runs_of_one_size(tmp_path):
    runs = reproduce.plan(["all"], "medium", tmp_path, {}).runs.values()
    methods = ["CentralizedAdam", "RelayAdam", "CorrectedAdam", "KLAdam", "QGM"]
    assert [c.method for c in runs] == methods
    assert [c.batch for c in runs] == [256, 32, 32, 32, 32]
    assert {c.alpha for c in runs} == {0.01}
    assert {(c.data, c.samples, c.size, c.model, c.epochs, c.augment, c.compile) for c in runs} == {
        ("cifar100", None, None, "resnet18", 20, True, True)
    }
    message = fails("reproduce", "label-skew", "rho", "--scale=medium", "--out", tmp_path)
    assert "rho has no medium scale" in message
    assert list(tmp_path.iterdir()) == []


def test_the_medium_scale_runs_a_method_at_a_time_on_a_small_model(tmp_path):
    write_classes(tmp_path / "images")
    command = "reproduce", "--scale=medium", "--no-compile", "--model=mlp", "--data=classes"
    command += "--root", tmp_path / "images", "--out", tmp_path / "runs"
    assert "0 of 1 runs are finished" in succeeds(*command, "--method=QGM")
    assert "1 of 5 runs are finished" in succeeds(*command)
    assert "The nearest is 'KLAdam'" in fails(*command, "--method=kladam")
    succeeds("report", tmp_path / "runs")
    assert [line["runs"] for line in lines(tmp_path / "runs") if line["client"] == "all"] == [
        "1"
    ] * 5


def test_the_log_of_other_processes_is_shown(tmp_path):
    write_classes(tmp_path / "images")
    command = "reproduce", "graphs", "--scale=smoke", "--method=QGM", "--jobs=2", "--data=classes"
    log = fastkl("-v", *command, "--root", tmp_path / "images", "--out", tmp_path / "runs").stderr
    assert log.count("is finished after") == 2


def test_the_best_and_worst_of_five_are_dropped_and_reversals_found(tmp_path):
    scores = {"FedAvg": [50, 10, 52, 99, 54], "FedAlign": [51] * 5, "FedNova": [70] * 2}
    plan = reproduce.plan(["fedalign"], "small", tmp_path, {})
    plan.save()
    for path, config in plan.runs.items():
        values = [] if config.label_aware else scores.get(config.method, [])
        if (config.data, config.noise) == ("cifar10", 0.05) and config.seed < len(values):
            path.mkdir(parents=True)
            (path / "run.json").write_text('{"format": 1}')
            (path / "result.json").write_text(json.dumps({"accuracy": values[config.seed]}))
    (table,), row = results.collect(tmp_path), "CIFAR-10, β = 0.05"
    assert table.cells[row, "FedAvg"].figure("accuracy") == (52, statistics.stdev([50, 52, 54]), 5)
    assert table.orderings(row, "accuracy") == (
        3,
        [("FedAlign as published", "FedNova"), ("FedAlign as published", "FedAvg")],
    )


def test_a_users_sites_get_the_same_comparison_and_their_names_stay_text(tmp_path):
    names = "=1+1", "<script>alert(1)", '@é, "b" $x^$', "-2"
    for site in names:
        write_classes(tmp_path / "sites" / site, ("<b>cat", r"$\dog$"), 10)
    own = "--data=sites", "--root", tmp_path / "sites"
    succeeds("reproduce", "16-clients", "--scale=smoke", *own, "--out", tmp_path / "runs")
    for seed in (0, 1):
        succeeds(
            "train", *own, "--epochs=1", f"--seed={seed}", "--out", tmp_path / "runs" / str(seed)
        )
    succeeds("report", tmp_path / "runs")
    page, found = Page(tmp_path / "runs" / "report.html"), lines(tmp_path / "runs")
    assert not {"script", "b"} & set(page.tags)
    assert all(name in page.text for name in names)
    assert {line["client"] for line in found} == {"all", "'=1+1", names[1], f"'{names[2]}", "-2"}
    assert {line["published"] for line in found} == {""}
    assert found[0]["runs"] == "2"


def test_mistakes_get_a_message(tmp_path):
    assert "The nearest is 'label-skew'" in fails("reproduce", "labelskew", "--out", tmp_path)
    assert "The nearest is 'small'" in fails("reproduce", "rho", "--scale=smal", "--out", tmp_path)
    assert "holds no finished run" in fails("report", tmp_path)
    assert "Kvasir-SEG/images" in fails(
        "reproduce", "kvasir", "--root", tmp_path, "--out", tmp_path
    )


@pytest.mark.parametrize(("name", "weights"), [("16-clients", 95e6), ("kvasir", 98e6)])
def test_the_largest_paper_scale_runs_add_up_to_under_24_gb(name, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate._Network, "_pass", lambda *_: 1)
    # Compiled, all the clients' passes run at once.
    config = next(iter(reproduce.plan([name], "paper", tmp_path, {"compile": True}).runs.values()))
    assert 10 * config.client_count * weights < estimate.costs([config])[0].bytes < 23e9
