"""One folder has one split, and what belongs together stays on one side of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL.PngImagePlugin import PngInfo

from fastkl import data
from fastkl.data.loading import find
from fastkl.data.options import LoadOptions
from fastkl.training import folder, sites
from fastkl.training.baselines import pooled_path
from fastkl.training.folder import RunFolder
from tests.data.formats import for_training, save, write_classes
from tests.data.test_deep_images import write_dicom
from tests.training.command import fastkl, succeeds


def noise(seed, dtype="u1"):
    return np.random.default_rng(seed).integers(256, size=(8, 8)).astype(dtype)


def write_scans(root, ids=lambda patient: {"PatientID": f"P{patient}"}, seed=0):
    for patient, scan in np.ndindex(10, 3):
        file = root / "ab"[patient % 2] / f"{patient}_{scan}.dcm"
        write_dicom(file, noise([seed, patient, scan]), bits=8, **ids(patient))


def owners(images):
    return {Path(name).name.partition("_")[0] for name in images.names}


@pytest.mark.parametrize("validation", [False, True])
@pytest.mark.parametrize("kind", ["files", "table", "dicom"])
def test_a_folder_has_one_split_under_any_name_and_among_any_sites(kind, validation, tmp_path):
    for seed, site in enumerate(("east", "north")):
        if kind == "dicom":
            write_scans(tmp_path / site, seed=seed)
        elif kind == "files":
            write_classes(tmp_path / site, ("north", "other"), seed=seed)
        else:
            write_classes(tmp_path / site / "images", seed=seed)
            rows = [f"{('cat', 'dog')[n % 2]}/{n},{n % 2},P{n // 4}" for n in range(40)]
            (tmp_path / site / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    alone, joined, renamed = (
        [
            each.names
            for each in for_training("classes", tmp_path / "north", name, validation=validation)
        ]
        for name in ("", "north", "west")
    )
    among = [
        [name.removeprefix("north/") for name in each.names if name.startswith("north/")]
        for each in for_training("sites", tmp_path, validation=validation)
    ]
    assert all(alone)
    assert alone == joined == renamed == among


@pytest.mark.parametrize("validation", [False, True])
@pytest.mark.parametrize("element", ["PatientID", "StudyInstanceUID", "SeriesInstanceUID"])
def test_a_dicom_patient_stays_on_one_side(element, validation, tmp_path):
    write_scans(tmp_path, lambda patient: {element: f"1.{patient}"})
    train, test = for_training("classes", tmp_path, validation=validation)
    assert (len(test), owners(train) & owners(test)) == (6, set())
    kept, held = map(train.take, train.hold_out())
    assert owners(kept).isdisjoint(owners(held))
    # A patient may have several studies, so those can't stand for patients under privacy.
    assert (train.patients is not None) == (element == "PatientID")


def test_one_id_for_all_is_named_and_a_table_overrules_it(tmp_path):
    write_scans(tmp_path / "images", lambda _: {"PatientID": "ANON"})
    with pytest.warns(UserWarning, match="are one patient's.*patient column"):
        assert not len(data.load("classes", tmp_path / "images", "test"))
    rows = [f"{'ab'[p % 2]}/{p}_{scan},{p % 2},{p}" for p, scan in np.ndindex(10, 3)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    assert len(data.load("classes", tmp_path, "test")) == 6


def test_a_given_split_that_divides_a_patient_is_refused(tmp_path):
    write_scans(tmp_path / "train")
    write_scans(tmp_path / "test", lambda patient: {"PatientID": f"p{patient + 9} "}, seed=1)
    with pytest.raises(ValueError, match=r"test/a/0_0.dcm.*PatientID or study of training"):
        data.load("classes", tmp_path, "train")


@pytest.mark.parametrize("validation", [False, True])
@pytest.mark.parametrize("ending", ["png", "jpg", "tif", "bmp", "webp", "dcm"])
def test_copies_stay_on_one_side_whatever_their_notes(ending, validation, tmp_path):
    for image, copy in np.ndindex(20, 2):
        file, note = tmp_path / "ab"[image % 2] / f"{image}_{copy}.{ending}", "edited" * copy
        (notes := PngInfo()).add_text("Comment", note)
        if ending == "dcm":
            write_dicom(file, noise(image), bits=8, PatientID=f"{image}{note}")
        else:
            save(file, noise(image), pnginfo=notes, comment=note, description=note)
    train, test = for_training("classes", tmp_path, validation=validation)
    assert len(test) == 8
    assert not owners(train.take(train.hold_out()[0])) & owners(train.take(train.hold_out()[1]))
    assert not owners(train) & owners(test)


def test_blank_images_and_those_that_differ_by_a_pixel_are_no_copies(tmp_path):
    for index in range(10):
        save(tmp_path / f"a/{index}.png", np.zeros((400, 400), "u1"))
        values = np.zeros((400, 400), "u1")
        values[100, index] = 1
        save(tmp_path / f"b/{index}.bmp", values)
    assert data.load("classes", tmp_path, "test", size=2).targets.tolist() == [0, 0, 1, 1]


def test_a_copy_across_a_given_split_or_across_sites_is_not_scored(tmp_path):
    for seed, place in enumerate(("east/train", "east/test", "north/train", "north/test")):
        write_classes(tmp_path / place, count=2, seed=seed)
    for site in ("east", "north"):
        shutil.copy(tmp_path / "east/train/cat/0.png", tmp_path / site / "test/cat/copy.png")
    with pytest.warns(
        UserWarning, match="east/test/cat/copy.png, north/test/cat/copy.png.* copies"
    ):
        assert len(data.load("sites", tmp_path, "test")) == 8
    assert len(data.load("sites", tmp_path, "all")) == 18


TRAIN = "train", "--data=sites", "--root=sites", "--model=mlp", "--epochs=1", "--out=run"


def test_a_released_run_keeps_its_split_and_gives_it_to_its_baselines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, site in enumerate(("east", "north")):
        write_classes(tmp_path / "sites" / site, count=10, seed=seed)
    with monkeypatch.context() as released:
        released.setattr(RunFolder, "earlier", folder.Earlier(split=True, pixels=True))
        released.setattr("fastkl.training.config._POOLED_NORM", None)
        succeeds(*TRAIN, "--message-bits=32", "--no-secure")
    run = RunFolder(Path("run"))
    run.write("run.json", run.read("run.json") | {"format": 3})
    recorded = run.read("partition.json")
    assert recorded != sites.prepare(run.config()).description()
    assert "already finished" in succeeds(*TRAIN, "--baselines")
    pooled = RunFolder(pooled_path(run.path))
    assert (pooled.read("partition.json"), pooled.earlier) == (recorded, run.earlier)
    alone = shutil.copy("run/model.safetensors", ".")
    for model in ("run", alone):
        said = succeeds("evaluate", model, "--root=sites", "--split=test")
        assert said.splitlines()[1:5] == succeeds("evaluate", "run").splitlines()[1:5]


def test_evaluating_leaves_out_a_trained_patients_later_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, site in enumerate(("east", "north")):
        write_scans(tmp_path / "sites" / site, seed=seed)
    succeeds(*TRAIN)
    assert not fastkl("evaluate", "run", "--root=sites/north", "--split=test").stderr
    (train,) = find("classes", "sites/north").read(["train"], LoadOptions())
    write_dicom(Path("sites/north/a/later.dcm"), noise(99), bits=8, PatientID=train.patients[0])
    assert "25 images are left out" in fastkl("evaluate", "run", "--root=sites/north").stderr


def test_a_validation_score_is_never_called_a_test_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, site in enumerate(("east", "north")):
        write_classes(tmp_path / "sites" / site, count=10, seed=seed)
    for said in (succeeds(*TRAIN, "--validation"), succeeds("evaluate", "run")):
        assert "Scores on all sites' validation images" in said
        assert "test" not in said
    run = RunFolder(Path("run"))
    for name, scored in (("north", "north's own"), ("coordinator", "only some sites'")):
        run.write("run.json", run.read("run.json") | {"member": {"name": name}})
        assert run.scored([3, 0]) == f"{scored} validation images"
    assert "the test images in sites" in succeeds("evaluate", "run", "--root=sites", "--split=test")
