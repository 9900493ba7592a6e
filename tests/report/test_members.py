"""The reports on a study, from folders of release 0.2.0 and from copies with today's records."""

import json
import shutil
from pathlib import Path

import pytest

from fastkl.deployment import scores
from fastkl.training.folder import RunFolder
from fastkl.training.task import Classification, Findings
from tests.experiments.test_reproduce import Page, lines
from tests.training.command import fails, succeeds

RELEASED = Path(__file__).parents[1] / "release" / "release-0.2.0"
STUDY = {
    "format": 1, "name": "Nodules", "fingerprint": "ab12 cd34", "sites": ["east", "north"],
    "share_scores": "totals", "smallest_count": 5, "quorum": None, "start": None,
    "disclosure": ["Every site learns the sum."],
}  # fmt: skip
START = {"weights": "/elsewhere/first/model.safetensors", "fingerprint": "ef56 7890"}
WHOLE = {"images": 30, "class_images": [20, 10], "class_hits": [15, 5]}


def released(tmp_path, member="coordinator", study="gossip-study"):
    return RunFolder(shutil.copytree(RELEASED / study / "unbroken" / member, tmp_path / member))


def record(run, study=None, **result):
    run.write("study.json", STUDY | (study or {}))
    run.write("result.json", run.read("result.json") | result)
    return run


def coordinator(tmp_path, totals, study=None, task=Classification, **result):
    """Its sites sent these totals, in one line of metrics."""
    run, heard = released(tmp_path), task(("cat", "dog"))
    sites = [scores.heard(heard, name, own and {"totals": own})[0] for name, own in totals.items()]
    clients = [{"name": name, "train": [], "test": []} for name in totals]
    run.write("partition.json", run.read("partition.json") | {"clients": clients})
    line = {"step": 14, "seconds": 1, **scores.summary(sites)}
    (run.path / "metrics.jsonl").write_text(json.dumps(line))
    run.write("result.json", line)
    return record(run, {"sites": list(totals)} | (study or {}), **result)


def report(run):
    """The words on its page, with a space between a table's cells."""
    succeeds("report", run.path)
    source = (file := run.path / "report.html").read_text(encoding="utf-8")
    spaced = source[source.index("<body") :].replace("</t", " </t").replace("</d", " </d")
    (copy := file.with_name("spaced.html")).write_text(spaced, encoding="utf-8")
    text = " ".join(Page(copy).text.split())
    for unwanted in ("client 0", "n/a", "None", "nan ", "/elsewhere", str(run.path), "Credit"):
        assert unwanted not in text
    assert "/elsewhere" not in (run.path / "report.csv").read_text(encoding="utf-8")
    return text


def assert_in_order(text, *parts):
    assert sorted(parts, key=text.index) == list(parts)


def test_the_lead_reads_what_really_happened_before_any_technical_word(tmp_path):
    participation = {
        "east": {"counted": 14},
        "north": {"counted": 9, "absent": 3, "late": 0, "on_holiday": 2},
        "west": {"not_finite": 14},
    }
    totals = {"east": WHOLE, "north": WHOLE | {"class_hits": [20, 0]}, "west": {"images": 0}}
    run = coordinator(tmp_path, totals, planned=294, epoch=0.476, participation=participation)
    text = report(run)
    assert_in_order(
        text,
        "Nodules",
        "sorts images into cat and dog. The sites were east, north and west",
        "On 60 test images from east and north, the model's balanced accuracy is 56.2%",
        "ran only 14 of the 294 planned steps, which came to 0.476 passes",
        "the work of north counted in 9.",
        "Nothing from west counted in any step",
        "There is no privacy guarantee",
        "Site Counted Absent On holiday Not finite east 14 of 14 0 0 0 north 9 of 14 3 2 0 west 0",
        "east 30 62.5 66.7 north 30 50.0 66.7 west No scores Together 60 56.2 66.7",
        "west, which had no test images",
        "cat 40 87.5 dog 20 25.0",
        "Every site learns the sum.",
        "RelayAdam",
    )
    assert "<img" not in (run.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("north", "result", "words"),
    [
        ({"images": 20, "hits": 10}, {}, "north 20 Withheld 50.0 Together 50 No total 60.0"),
        (
            {"images": 20, "hits": 10},
            {},
            "from north were withheld, since they rest on fewer than 5",
        ),
        (
            {"images": 20},
            {},
            "no score for the sites together. The model's balanced accuracy is 62",
        ),
        ({"loss": 0.5}, {}, "north, which had fewer than 5 test patients"),
        ({}, {"participation": {"north": {"counted": 14}}}, "north, which had fewer than 5"),
        ({}, {"unconfirmed": ["north"]}, "north, which could not be reached"),
        ({}, {}, "north, which either had fewer than 5 test patients, or had left"),
    ],
)
def test_it_says_why_a_score_is_missing(north, result, words, tmp_path):
    assert words in report(coordinator(tmp_path, {"east": WHOLE, "north": north}, **result))


def test_the_aucs_of_findings_are_not_combined(tmp_path):
    totals = {"east": {"images": 30, "auc": 0.75}, "north": {"images": 20, "auc": 0.5}}
    text = report(coordinator(tmp_path, totals, task=Findings))
    assert_in_order(text, "mean AUC is 0.750 at east and 0.500 at north", "can't be combined")


def test_a_private_study_that_began_with_a_model_and_shared_nothing(tmp_path):
    run = released(tmp_path, study="private-study")
    guarantee = "ε = 50 at δ = 1e-05 for each record."
    study = {"share_scores": "none", "start": START}
    assert_in_order(
        report(record(run, study, guarantee=guarantee, participation_withheld="all")),
        "began with an existing model, “first”",
        "since no scores were shared",
        "Training ran in full: 4 of the 4 planned rounds",
        "in which round is kept secret",
        "any one image, though not about a patient who has several. The limit is ε = 50,",
        "does not cover the model that the study began with",
        "no score leaves a site",
        "ef56 7890",
        guarantee,
    )


def test_an_evaluation_speaks_of_no_training(tmp_path):
    study, missed = {"evaluation": True, "start": START}, WHOLE | {"class_hits": [20, 0]}
    run = coordinator(tmp_path, {"east": missed, "north": {}}, study, step=0, heard=["north"])
    (run.path / "model.safetensors").unlink()
    (run.path / "config.toml").write_text('data = "classes"\nmodel = "mlp"')
    text = report(run)
    assert_in_order(
        text,
        "trained nothing. It evaluated an existing model, “first”",
        "is 50.0%. Guessing at random gives 50.0%",
        "never finds dog",
        "north, which had fewer than 5",
    )
    assert not [word for word in ("raining", "step", "RelayAdam", "took part") if word in text]
    assert {line["method"] for line in lines(run.path)} == {"evaluation"}


def test_release_2_recorded_less_and_its_report_claims_no_more(tmp_path):
    text = report(released(tmp_path / "gossip"))
    assert_in_order(
        text,
        "On 14 test images from all the sites, the model's balanced accuracy is 78.6%",
        "How many steps were planned, and how many really ran, was not recorded",
        "How often each site took part was not recorded",
        "east 8 75.0 75.0 north 6 83.3 83.3",
        "in the course of training",
        "Who could learn what This was not recorded",
    )
    assert "passes" not in text
    text = report(released(tmp_path / "private", study="private-study"))
    assert_in_order(text, "no privacy guarantee, since", "No scores came from east and north")


def test_a_site_reads_of_its_own_part(tmp_path):
    participation = {"east": {"counted": 10, "late": 4}}
    run = record(released(tmp_path, "east"), planned=14, participation=participation)
    assert_in_order(
        report(run),
        "Nodules The report for east",
        "On 8 test images from east, the model's balanced accuracy is 75.0% (95% interval: 50.0%",
        "14 of the 14 planned steps, which came to 2 passes",
        "32 images to train on, and kept 8 apart",
        "Site Counted Late east 10 of 14 4 Late:",
        "Every site learns the sum.",
        "Confusion matrix",
    )


def test_a_site_without_test_images_in_a_study_that_diverged(tmp_path):
    run = released(tmp_path, "east")
    (run.path / "outcomes.safetensors").unlink()
    run.write("result.json", {"step": 14, "loss": None, "clients": [{}], "diverged": True})
    assert_in_order(report(run), "of no use", "no image was scored", "which had no test images")


def test_the_studies_of_one_network_stay_apart_and_names_stay_text(tmp_path):
    names = "<script>alert(1)</script>", r"=<i>$\x^$"
    for number, name in enumerate(names):
        run = record(released(tmp_path / str(number)), {"name": name, "disclosure": [name]})
        clients = [{"name": each, "train": [], "test": []} for each in names]
        run.write("partition.json", {"shape": [3, 2, 2], "labels": names, "clients": clients})
    succeeds("report", tmp_path)
    page = Page(tmp_path / "report.html")
    assert not {"script", "i"} & set(page.tags)
    assert (page.tags.count("h2"), page.tags.count("img")) == (2, 2)
    assert all(name in page.text for name in names)
    assert {line["experiment"] for line in lines(tmp_path)} == {names[0], f"'{names[1]}"}


def test_a_later_format_is_refused(tmp_path):
    run = record(released(tmp_path), {"format": 99})
    assert "format version 99: upgrade fastkl" in fails("report", run.path)
