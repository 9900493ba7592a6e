"""load_model, predict, evaluate and export."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fastkl
from fastkl.training.folder import RunFolder
from tests.data.formats import disc, save, write_classes
from tests.training.command import fails, succeeds
from tests.training.command import fastkl as run_command

RELEASED = Path(__file__).parent.parent / "release" / "format-1" / "finished-run"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    write_classes(root / "images", ("cat", "=é", "dog"))
    settings = "--data=classes", "--clients=2", "--batch-size=4", "--size=4", "--model=mlp"
    settings += "--evaluations=1", "--lr=0.01", "--alpha=100"
    succeeds("train", *settings, "--root", root / "images", "--out", root / "run")
    return root


def rows(file):
    with open(file, encoding="utf-8-sig", newline="") as opened:
        return list(csv.DictReader(opened))


def saved_logits(run, site=None):
    """The test images' names, with the logits that training gave them."""
    folder = RunFolder(Path(run))
    names = [name for client in folder.read("partition.json")["clients"] for name in client["test"]]
    pairs = zip(names, folder.outcomes()[0]["logits"], strict=True)
    return {name: logits for name, logits in pairs if site is None or name.startswith(site)}


def test_every_way_in_gives_the_logits_of_training(trained):
    expected = saved_logits(trained / "run")
    shutil.copy(trained / "run" / "model.safetensors", "alone.safetensors")
    predictor = fastkl.load_model("alone.safetensors")
    images = fastkl.data.load("classes", trained / "images", "test", size=4)
    stacked = torch.stack([expected[name] for name in images.names])
    larger = images.pixels.repeat_interleave(2, 2).repeat_interleave(3, 3)
    for given in (images[:][0], images.pixels, larger):
        torch.testing.assert_close(predictor(given), stacked)
    succeeds("predict", "alone.safetensors", trained / "images")
    found = {row.pop("file").removeprefix("./"): row for row in rows("predictions.csv")}
    assert len(found) == 60
    for name, logits in expected.items():
        assert found[name].pop("prediction") == ["'=é", "cat", "dog"][logits.argmax()]
        assert list(map(float, found[name].values())) == pytest.approx(logits.softmax(0), abs=1e-5)
    with pytest.warns(UserWarning, match="outside"):
        predictor(images[:][0] * 255)


def test_a_model_names_no_file_and_no_folder(trained):
    content = (trained / "run" / "model.safetensors").read_bytes()
    assert b".png" not in content
    assert trained.name.encode() not in content


def test_predictions_replace_only_predictions(trained):
    command = "predict", trained / "run", trained / "images" / "cat" / "0.png", "--out=out.csv"
    assert succeeds(*command) == succeeds(*command)
    Path("out.csv").write_text("file,label\n")
    assert "other than predictions" in fails(*command)
    assert Path("out.csv").read_text() == "file,label\n"
    result = trained / "run" / "result.json"
    assert "other than scores" in fails("evaluate", trained / "run", "--out", result)


def test_another_hospital_keeps_the_class_numbers(trained):
    shutil.copytree(trained / "images" / "dog", "other/east/DOG")
    for root in ("other", "other/east"):
        succeeds("evaluate", trained / "run", "--root", root, "--out=scores.json")
        site = json.loads(Path("scores.json").read_text())["sites"]["east"]
        assert site["confusion"] == [[0, 0, 0], [0, 0, 0], [0, 0, 20]]
        assert site["auc"]["value"] is None
    shutil.copytree("other/east/DOG", "other/east/frog")
    assert "frog" in fails("evaluate", trained / "run", "--root=other")


def test_training_images_are_not_scored(trained):
    shutil.copytree(trained / "images", "copy")
    told = run_command("evaluate", trained / "run", "--root=copy", "--out=a.json").stderr
    assert "48 images are left out" in told
    succeeds("evaluate", trained / "run", "--out=b.json")
    found, own = (json.loads(Path(name).read_text()) for name in ("a.json", "b.json"))
    assert (found["images"], found["confusion"]) == (12, own["confusion"])


def test_a_released_run_works_and_imports_only_what_is_named(monkeypatch):
    run = shutil.copytree(RELEASED, Path("run"))
    write_classes(Path("images"))
    monkeypatch.setitem(sys.modules, "tests.release.saved", None)
    assert "If you trust it, name it: --model tests.release" in fails("predict", run, "images")
    monkeypatch.delitem(sys.modules, "tests.release.saved")
    own = "--model=tests.release.saved:tiny"
    succeeds("predict", run, "images", own)
    predicted = {row["file"]: row["prediction"] for row in rows("predictions.csv")}
    assert all(
        name.startswith(predicted[name])
        for name in RunFolder(run).read("partition.json")["clients"][0]["test"]
    )
    succeeds("evaluate", run, own, "--out=scores.json")
    assert json.loads(Path("scores.json").read_text())["confusion"] == [[4, 0], [0, 4]]


def test_what_is_not_a_usable_model_is_named(trained):
    assert "neither a run's folder" in fails("predict", "absent", ".")
    run = shutil.copytree(trained / "run", Path("run"))
    assert "suits every site" in fails("predict", run, trained / "images", "--site=north")
    assert "not those of this network" in fails("predict", run, ".", "--model=cnn")
    (run / "model.safetensors").write_bytes(b"cut off")
    assert "can't read run/model.safetensors" in fails("predict", run, ".")
    (run / "model.safetensors").unlink()
    assert "has no model.safetensors" in fails("export", run, "model.onnx")
    (run / "result.json").unlink()
    assert "is not finished" in fails("export", run, "model.onnx")


@pytest.mark.parametrize("method", ["FedAlign", "FedRDN"])
def test_an_aligned_model_works_at_its_sites_and_at_a_new_one(method):
    write_classes(Path("sites/north"))
    for site, gain, offset in (("sites/east", 0.5, 0), ("new", 0.4, 150)):
        for file in Path("sites/north").rglob("*.png"):
            pixels = np.asarray(Image.open(file)) * gain + offset
            save(Path(site, *file.parts[2:]), pixels.astype(np.uint8))
    succeeds(
        "train",
        "--data=sites",
        "--root=sites",
        f"--method={method}",
        "--rounds=4",
        "--lr=0.05" if method == "FedAlign" else "--lr=0.01",
        "--evaluations=1",
        "--model=mlp",
        "--out=run",
    )
    expected, predictor = saved_logits("run", "east"), fastkl.load_model("run")
    images = torch.stack([predictor.reader.read_image(f"sites/{name}") for name in expected])
    east = fastkl.load_model("run", site="east")
    torch.testing.assert_close(east(images), torch.stack(list(expected.values())))
    trained_on = RunFolder(Path("run")).read("partition.json")["clients"][0]["train"]
    again = predictor.aligned_to(
        torch.stack([east.reader.read_image(f"sites/{n}") for n in trained_on])
    )
    torch.testing.assert_close(again(images), east(images), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="needs its site's alignment"):
        predictor(images)

    def right(*flags):
        succeeds("predict", "run", "new", *flags)
        return sum(row["file"].startswith(row["prediction"]) for row in rows("predictions.csv"))

    assert (right(), right("--site=north")) == (40, 20)
    assert "100.0 (100.0 to" in succeeds("evaluate", "run", "--root=new")
    assert "needs 20 images" in fails("predict", "run", "new/cat/0.png")
    if method == "FedAlign":
        succeeds("export", "run", "east.onnx", "--site=east")
        session = onnxruntime.InferenceSession("east.onnx")
        logits, _ = session.run(None, {"images": (images[:1] / 255).numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), east(images[:1]), atol=1e-4, rtol=0)
        assert session.get_modelmeta().custom_metadata_map["classes"] == '["cat", "dog"]'
        assert b".py" not in Path("east.onnx").read_bytes()


def test_a_window_travels_with_the_model():
    """A scan spans only part of it, and must not be stretched to fit."""
    ramp = np.linspace(0, 900, 16, dtype=np.uint16).reshape(4, 4)
    for index in range(20):
        level = (1000, 1400)[index % 2] + index
        save(Path(f"scans/{'ab'[index % 2]}/{index}.png"), ramp + level)
    settings = "--data=classes", "--root=scans", "--model=mlp", "--clients=1", "--evaluations=1"
    succeeds("train", *settings, "--window", "-1000,3000", "--epochs=1", "--out=run")
    predictor = fastkl.load_model("run")
    (found,) = predictor.predict("scans/a/0.png")
    expected = predictor.probabilities(0.5 + torch.tensor(ramp[None, None]).float() / 4000)
    torch.testing.assert_close(found.probabilities, expected[0])


def test_masks_of_several_classes_come_back_at_their_own_size_and_values():
    for index in range(20):
        inside, value = disc(32 + index % 3, 40, 8 + index % 5), (100, 200)[index % 2]
        mask = np.where(disc(*inside.shape, 10 + index % 5), 255, 0)
        save(
            Path(f"data/images/{index}.jpg"),
            (inside[..., None] * np.eye(3)[index % 2] * 250).astype(np.uint8),
        )
        save(Path(f"data/masks/{index}.png"), np.where(inside, value, mask).astype(np.uint8))
    settings = "--data=masks", "--root=data", "--model=small-unet", "--size=16", "--clients=1"
    marks = "--mask-values=0,100,200", "--ignore=255", "--classes=none,liver,kidney"
    assert "kidney" in succeeds(
        "train",
        *settings,
        *marks,
        "--lr=0.02",
        "--epochs=15",
        "--evaluations=1",
        "--batch-size=4",
        "--out=run",
    )
    assert succeeds("predict", "run", "data/images") == succeeds("predict", "run", "data/images")
    agreement = []
    for index in range(20):
        found, truth = (
            np.asarray(Image.open(f"{f}/{index}.png")) for f in ("predictions", "data/masks")
        )
        assert found.shape == truth.shape
        assert set(found.flat) == {0, truth[16, 20]}
        agreement.append((found == truth)[truth != 255].mean())
    assert np.mean(agreement) > 0.95
    assert "not an earlier prediction" in fails("predict", "run", "data/images", "--out=data/masks")
    assert "must be a folder" in fails("predict", "run", "data/images", "--out=a.csv")
    assert "liver" in succeeds("evaluate", "run", "--root=data")
