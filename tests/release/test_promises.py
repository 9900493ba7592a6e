"""What a release promised to programs and to saved files."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fastkl.recipes.folder import RunFolder
from tests.data.formats import write_classes
from tests.recipes.command import fails, succeeds
from tests.release import api, saved

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


def test_the_public_signatures():
    """A line may be added, or gain an optional argument at its end. None may go."""
    assert list(api.lines()) == api.FILE.read_text(encoding="utf-8").splitlines()


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def kept(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "kept")


@pytest.mark.parametrize("name", [*saved.OPTIMIZERS, *saved.FEDERATIONS])
def test_a_released_checkpoint_resumes_to_the_same_weights(name, kept):
    resume = saved.gossip if name in saved.OPTIMIZERS else saved.federated
    start, weights = resume(name, kept / name, 4)
    assert start == 2
    torch.testing.assert_close(weights.float(), torch.load(kept / "after-4-steps.pt")[name].float())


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
