"""Volumes on a device that is not the host."""

from pathlib import Path

import nibabel
import numpy as np
import pytest

from tests.stand_in.runs import replace_the_gpu, train
from tests.training.command import succeeds
from tests.volumes.scans import oblique, write_cases


@pytest.mark.parametrize(
    "settings", [{"epochs": 1}, {"method": "FedAlign", "rounds": 1}], ids=["RelayAdam", "FedAlign"]
)
def test_a_model_trains_and_predicts_there(settings, monkeypatch, tmp_path):
    replace_the_gpu(monkeypatch)
    monkeypatch.chdir(tmp_path)
    for seed, site in enumerate(["north", "south"]):
        write_cases(Path("hospitals", site), 3, seed, affine=oblique())
    geometry = {"spacing": [0.8, 0.8, 0.8], "patch": [8, 8, 8]}
    # The stand-in's autocast lacks PReLU, which CUDA's has.
    run = train(settings | geometry | {"mixed_precision": False}, "run", "auto")
    site = ["--site=north"] * ("method" in settings)
    for device in ("auto", "cpu"):
        succeeds(
            "predict", run, "hospitals/north/images", "--device", device, "--out", device, *site
        )
    assert np.array_equal(*(nibabel.load(f"{out}/0.nii.gz").dataobj for out in ("auto", "cpu")))
