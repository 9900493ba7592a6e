"""What a release promised to programs and to saved files."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fastkl.recipes.folder import RunFolder
from tests.data.formats import write_classes
from tests.helpers import assert_identical
from tests.recipes.command import fails, succeeds
from tests.release import api, saved

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
# Format 1's CorrectedAdam took two passes. These are its checkpoint's weights after two more steps
# of today's rule.
ONE_PASS_WEIGHTS = [
    *(-0.001164774, 0.9948876, 1.998689, 2.995024, 3.99495, 4.995012),
    *(-0.002456472, 0.9947233, 1.997396, 2.994862, 3.995049, 4.995144),
]


def test_the_public_signatures():
    """A line may be added, or gain an optional argument at its end. None may go."""
    assert list(api.lines()) == api.FILE.read_text(encoding="utf-8").splitlines()


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def kept(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


@pytest.mark.parametrize("name", [*saved.OPTIMIZERS, *saved.FEDERATIONS])
def test_a_released_checkpoint_resumes_to_the_expected_weights(name, kept):
    resume = saved.gossip if name in saved.OPTIMIZERS else saved.federated
    start, weights = resume(name, kept / name, 4)
    assert start == 2
    expected = torch.load(kept / "after-4-steps.pt")
    if (kept.name, name) == ("format-1", "CorrectedAdam"):
        expected[name] = torch.tensor(ONE_PASS_WEIGHTS)
    torch.testing.assert_close(weights.float(), expected[name].float())


@pytest.mark.parametrize("name", saved.OPTIMIZERS)
def test_the_loaded_state_is_the_saved_one(name, kept):
    files = [kept / name / f"client-{client}/step-2.pt" for client in range(2)]
    _, optimizers, stores = saved.network(name, kept / name)
    assert [store.resume() for store in stores] == [2, 2]
    for file, optimizer in zip(files, optimizers, strict=True):
        loaded = optimizer.state_dict()["state"]
        for key, entries in torch.load(file)["objects"]["optimizer"]["state"].items():
            assert_identical({name: loaded[key][name] for name in entries}, entries)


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
    assert "CorrectedAdam,all,accuracy" in Path("finished-run/report.csv").read_text("utf-8-sig")

    RunFolder(kept / "finished-run").write("run.json", {"format": 99})
    assert "format version 99: upgrade fastkl" in fails("report", "finished-run")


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
