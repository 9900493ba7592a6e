"""What a release promised to programs and to saved files."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fastkl
from fastkl.training.folder import RunFolder
from tests.data.formats import write_classes
from tests.deployment import members
from tests.helpers import assert_identical
from tests.release import api, saved, saved_since_0_3, saved_studies
from tests.training.command import fails, succeeds

FORMATS = [Path(__file__).parent / name for name in ("format-1", "release-0.2.0", "release-0.3.0")]
FORMAT_1, RELEASE_2, RELEASE_3 = FORMATS
# Format 1's CorrectedAdam took two passes. These are its checkpoint's weights after two more steps
# of today's rule.
ONE_PASS_WEIGHTS = [
    *(-0.001164774, 0.9948876, 1.998689, 2.995024, 3.99495, 4.995012),
    *(-0.002456472, 0.9947233, 1.997396, 2.994862, 3.995049, 4.995144),
]


def test_the_public_signatures():
    """A line may be added, or gain an optional argument at its end. None may go."""
    assert list(api.lines()) == api.FILE.read_text(encoding="utf-8").splitlines()


@pytest.fixture
def kept(release, tmp_path):
    return shutil.copytree(release, tmp_path / release.name)


def in_each_release(*added):
    """`added` holds the names that each release added."""
    cases = [(each, n) for k, each in enumerate(FORMATS) for names in added[: k + 1] for n in names]
    ids = [f"{release.name}-{name}" for release, name in cases]
    return pytest.mark.parametrize(("release", "name"), cases, ids=ids)


each_release = pytest.mark.parametrize("release", FORMATS, ids=lambda folder: folder.name)
since_0_2_0 = pytest.mark.parametrize("release", FORMATS[1:], ids=lambda folder: folder.name)
since_0_3_0 = pytest.mark.parametrize("release", FORMATS[2:], ids=lambda folder: folder.name)


@pytest.mark.filterwarnings("ignore:with 3 clients", "error:.*learning-rate")
@in_each_release(
    [*saved.OPTIMIZERS, *saved.FEDERATIONS],
    [*saved.NEW_OPTIMIZERS, *saved.NEW_FEDERATIONS],
    [*saved.OPTIMIZERS_0_3, *saved.FEDERATIONS_0_3],
)
def test_a_released_checkpoint_resumes_to_the_expected_weights(name, kept):
    start, weights = saved.resume(name, kept / name, 4)
    assert start == 2
    expected = torch.load(kept / "after-4-steps.pt")
    if (kept.name, name) == ("format-1", "CorrectedAdam"):
        expected[name] = torch.tensor(ONE_PASS_WEIGHTS)
    torch.testing.assert_close(weights.float(), expected[name].float())


@pytest.mark.parametrize(("release", "name"), [(FORMAT_1, "QGM"), (FORMAT_1, "FedAlign")])
def test_a_run_of_format_1_can_be_resumed_again(name, kept):
    assert [saved.resume(name, kept / name, until)[0] for until in (3, 4)] == [2, 3]


@in_each_release(saved.OPTIMIZERS, saved.NEW_OPTIMIZERS, ["RelayAdam-8bit"])
def test_the_loaded_state_is_the_saved_one(name, kept):
    files = [kept / name / f"client-{client}/step-2.pt" for client in range(2)]
    _, optimizers, stores = saved.network(name, kept / name)
    assert [store.resume() for store in stores] == [2, 2]
    for file, optimizer in zip(files, optimizers, strict=True):
        loaded = optimizer.state_dict()["state"]
        for key, entries in torch.load(file)["objects"]["optimizer"]["state"].items():
            assert_identical({name: loaded[key][name] for name in entries}, entries)


@each_release
def test_a_released_run_folder_resumes_and_is_reported(kept, monkeypatch):
    monkeypatch.chdir(kept)
    write_classes(kept / "images")
    assert "step 4/" not in succeeds(
        "train", "interrupted-run/config.toml", "--out=interrupted-run"
    )
    runs = "interrupted-run", "finished-run"
    torch.testing.assert_close(
        *(safetensors.torch.load_file(f"{r}/model.safetensors") for r in runs)
    )
    succeeds("report", "finished-run")
    report = Path("finished-run/report.csv").read_text("utf-8-sig")
    method = "CorrectedAdam" if kept.name == FORMAT_1.name else "RelayAdam"
    assert f"{method},all,accuracy" in report
    predictor = fastkl.load_model("finished-run", model=saved.RUN["model"])
    assert predictor(torch.rand(1, 3, 2, 2)).shape == (1, 2)

    RunFolder(kept / "finished-run").write("run.json", {"format": 99})
    assert "format version 99: upgrade fastkl" in fails("report", "finished-run")


@each_release
@pytest.mark.parametrize("out", [[], ["--out=interrupted-run"]])
def test_the_released_command_finds_its_run_and_keeps_its_defaults(out, kept, monkeypatch):
    monkeypatch.chdir(kept)
    write_classes(kept / "images")
    run = Path("interrupted-run")
    if not out:
        Path("runs").mkdir()
        run = run.rename(Path("runs") / RunFolder(run).config().folder_name)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in saved.RUN.items()]
    assert "step 4/" not in succeeds("train", *flags, *out)
    torch.testing.assert_close(
        *(safetensors.torch.load_file(f"{r}/model.safetensors") for r in (run, "finished-run"))
    )


@since_0_2_0
def test_a_released_ledger_finds_its_second_copy(kept, monkeypatch):
    assert saved.own_ledger(kept).releases == 1
    monkeypatch.setenv("XDG_STATE_HOME", str(kept / "ledger" / "state"))
    assert saved.own_ledger(kept).state_dict()["charged"] == [[4, 1, 1], [2, 0.5, 2]]


@since_0_2_0
@pytest.mark.parametrize("name", saved_studies.STUDIES)
def test_a_released_study_resumes_and_its_runs_are_usable(name, kept):
    study, everyone = kept / name, saved_studies.EVERYONE
    logs = [study / "net" / member / "sent.jsonl" for member in everyone]
    sent = [log.read_text() for log in logs]
    first = RunFolder(study / "runs" / "coordinator").metrics()[0]
    saved_studies.resume(study)
    for member, log, before in zip(everyone, logs, sent, strict=True):
        resumed, unbroken = (study / runs / member for runs in ("runs", "unbroken"))
        torch.testing.assert_close(members.weights(resumed), members.weights(unbroken))
        found, expected = (RunFolder(run).read("result.json") for run in (resumed, unbroken))
        assert found.get("epsilon", 0) == pytest.approx(expected.get("epsilon", 0), rel=0.01)
        assert log.read_text().startswith(before)
        old, new = (json.loads(text.splitlines()[-1]) for text in (before, log.read_text()))
        assert old["time"] != new["time"]
        assert old.keys() - {"content"} <= new.keys()
    assert RunFolder(study / "runs" / "coordinator").metrics()[0] == first
    site = "north" if saved_studies.STUDIES[name]["method"] == "FedAlign" else None
    predictor = fastkl.load_model(study / "unbroken/north", site=site, model=saved.RUN["model"])
    assert predictor(torch.rand(1, 3, 2, 2)).shape == (1, 2)


@since_0_3_0
def test_a_released_state_of_the_ddp_hook_resumes(kept):
    expected = torch.load(kept / "after-4-steps.pt")["hook"]
    torch.testing.assert_close(saved_since_0_3.hook(kept / "hook.pt", range(2, 4)), expected)


@since_0_3_0
@pytest.mark.parametrize("name", saved_since_0_3.MODELS)
def test_a_released_model_predicts_as_it_did(name, kept):
    images = saved_since_0_3.write_inputs(name, kept / "inputs")
    labels, found = saved_since_0_3.predictions(name, kept / name / "model.safetensors", images)
    expected = torch.load(kept / "after-4-steps.pt")[name]
    assert labels == expected[0]
    torch.testing.assert_close(found, expected[1])
    succeeds("report", kept / name)


@since_0_3_0
def test_a_released_network_keeps_its_studies_and_its_cap(kept):
    folder = kept / "later-studies"
    members.write_sites(folder, saved_studies.SITES)
    saved_studies.sign_again(folder / "net")

    def join(name, **changes):
        options = saved_since_0_3.options(folder, "north", name, **changes)
        return *members.arguments(folder, "north"), *options

    for name in saved_since_0_3.LATER_STUDIES:
        assert "already finished" in succeeds(*join(name))
        for member in ("coordinator", "north"):
            succeeds("report", folder / member / name)
    assert "would spend the budget again" in fails(*join("second"), f"--out={kept / 'new'}")
    assert "this site's cap is ε = 3" in fails(
        *join("second", epsilon=1.5), f"--out={kept / 'new'}"
    )


def test_no_private_key_is_kept():
    held = [file for release in FORMATS for file in release.rglob("*") if file.is_file()]
    assert any(file.suffix == ".pem" for file in held)
    assert not [file for file in held if b"PRIVATE KEY" in file.read_bytes()]
