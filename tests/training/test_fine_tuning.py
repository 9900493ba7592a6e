"""Pretrained models, transforms, streaming and baselines."""

import socket
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import fastkl
from fastkl.models import pretrained
from fastkl.training.baselines import planned
from fastkl.training.config import parse
from fastkl.training.folder import RunFolder
from fastkl.training.job import Job
from fastkl.training.train import train
from fastkl.training.transforms import Transforms
from tests.data.formats import labelled, save, write_classes, write_masks
from tests.experiments.test_reproduce import Page, lines
from tests.training.command import fails, succeeds
from tests.training.test_loop import interrupted, trained
from tests.training.weights import tiny_pretrained

OWN = {"data": "classes", "root": "images", "clients": 2, "batch_size": 8, "evaluations": 2}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OWN.items()]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def changed(prefix=""):
    """The saved tensors that are not the published ones."""
    start, end = map(
        safetensors.torch.load_file, ("published.safetensors", "run/model.safetensors")
    )
    pairs = ((name, value, start.get(name.removeprefix(prefix))) for name, value in end.items())
    return {name for name, new, old in pairs if old is None or not torch.equal(new, old)}


@pytest.mark.parametrize("how", [["--epochs=1"], ["--method=FedAlign", "--rounds=2"]])
def test_a_pretrained_model_keeps_its_statistics_and_its_normalisation(how, tmp_path, monkeypatch):
    for index, (pixels, label) in enumerate(zip(*labelled(20, (8, 8), 2, 0), strict=True)):
        save(Path(f"images/{label}/{index}.png"), pixels)
    succeeds("train", *FLAGS, *tiny_pretrained(tmp_path), *how, "--out=run")
    assert {"conv1.0.weight", "bn1.weight"} <= changed()
    assert not any("running" in name for name in changed())
    Path("published.safetensors").unlink()
    monkeypatch.setattr(socket, "socket", None)
    predictor, plain = fastkl.load_model("run"), timm.create_model("test_resnet", num_classes=2)
    plain.eval().load_state_dict(safetensors.torch.load_file("run/model.safetensors"))
    assert predictor.reader.shape == (1, 64, 64)
    if not predictor.sites:
        grey = torch.rand(2, 1, 64, 64)
        mean, std = (torch.tensor(plain.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
        torch.testing.assert_close(predictor(grey), plain((grey - mean) / std))
        assert RunFolder(Path("run")).config().warmup == 0.1


def test_only_a_transformers_head_trains(tmp_path):
    write_classes(Path("images"), count=10)
    model = tiny_pretrained(tmp_path, "test_vit")
    succeeds("train", *FLAGS, *model, "--head-only", "--size=32", "--epochs=1", "--out=run")
    assert changed() == {"head.weight", "head.bias", "pos_embed"}  # The last is resized.
    assert fastkl.load_model("run")(torch.rand(1, 3, 8, 8)).shape == (1, 2)


def test_a_file_is_read_by_its_own_format_where_the_authors_published_npz(tmp_path):
    name = "vit_tiny_patch16_224"
    assert pretrained.published_config(name).custom_load
    file = tiny_pretrained(tmp_path, name)[1].removeprefix("--weights=")
    model = pretrained.classifier((3, 224, 224), 2, name=name, weights=file, head_only=False)
    assert torch.equal(model.pos_embed, safetensors.torch.load_file(file)["pos_embed"])


def test_a_unet_trains_its_decoder_on_a_pretrained_encoder(tmp_path):
    write_masks(Path("images"), 5)
    model = *tiny_pretrained(tmp_path), "--head-only", "--size=32", "--epochs=1", "--batch-size=2"
    succeeds("train", "--data=masks", "--root=images", "--clients=2", *model, "--out=run")
    assert {name.split(".")[0] for name in changed("encoder.model.")} == {
        "decoder",
        "segmentation_head",
    }
    assert next(fastkl.load_model("run").predict("images/images")).mask.shape == (40, 48)


def test_balanced_weights_follow_the_data_that_trains():
    write_classes(Path("images"), ["cat"], 30)
    write_classes(Path("images"), ["dog"], 10)
    job = Job.of(parse(OWN | {"class_weights": "balanced", "device": "cpu"}))
    assert job.task.class_weights.tolist() == pytest.approx([2 / 3, 2])


def test_transforms_keep_a_mask_with_its_image_and_differ_by_image():
    pixels = (torch.rand(1, 1, 48, 48) > 0.5).byte().mul(255).expand(6, 3, 48, 48)
    masks = pixels[:, :1] > 0
    transforms = Transforms("RandomRotation(90), RandomVerticalFlip, ColorJitter(brightness=0.2)")
    images, moved = transforms.seeded(pixels, masks, 0)
    assert torch.equal(images[:, :1] > 0, moved)
    assert len(moved.unique(dim=0)) == 6
    assert set(images.unique().tolist()) > {0, 255}


@pytest.mark.parametrize(
    "length", [{"epochs": 3, "augment": True}, {"method": "FedAvg", "rounds": 4}]
)
def test_streaming_workers_and_a_resume_change_nothing(length):
    write_classes(Path("images"))
    settings = OWN | length | {"transforms": ["RandomRotation(30)"], "device": "cpu"}
    expected = trained(settings, Path("whole"))
    streamed = settings | {"stream": True} | ({"workers": 1} if "epochs" in length else {})
    assert Job.of(parse(streamed)).sites.streamed
    interrupted(streamed, Path("broken"), 3)
    torch.testing.assert_close(trained(streamed, Path("broken")), expected, atol=0, rtol=0)
    plain = trained(OWN | length, Path("plain"))
    assert not torch.equal(plain["classifier.weight"], expected["classifier.weight"])


def test_a_file_that_a_worker_cannot_read_is_named_briefly():
    write_classes(Path("images"))

    def damage(done, *_):
        for file in Path("images/dog").iterdir() if done == 0 else ():
            file.write_bytes(b"")

    with pytest.raises(ValueError, match=r"^can't use .*dog.*$"):
        train(parse(OWN | {"stream": True, "workers": 1}), RunFolder(Path("run")), damage)


def test_baselines_are_the_joint_run_with_one_client_and_share_its_report():
    for site, pair in {"north": (0, 1), "<b>east": (1, 2)}.items():
        for label in pair:
            for index in range(10):
                pixels = (
                    np.full((8, 8, 3), index, np.uint8) + 200 * np.eye(3, dtype=np.uint8)[label]
                )
                save(Path(f"sites/{site}/{'abc'[label]}/{index}.png"), pixels)
    own = "train", "--data=sites", "--batch-size=4", "--evaluations=1"
    succeeds(*own, "--root=sites", "--out=runs/a")
    output = succeeds(*own, "--root=sites", "--out=runs/a", "--baselines")
    assert "north alone: step 40/40" in output
    assert "pooled: step 40/40" in output
    uneven = RunFolder(Path("uneven"))
    clients = [{"name": name, "train": name} for name in ("a", "bbbbb")]
    uneven.write("partition.json", {"shape": [3, 8, 8], "clients": clients})
    assert [config.epochs for _, config, _ in planned(uneven, parse(OWN))] == [30, 10, 10]
    private = "--privacy=record", "--epsilon=5", "--rounds=1", "--batch-size=99", "--baselines"
    output = succeeds(*own, "--root=./sites/", "--method=FedAvg", *private, "--out=runs/b")
    assert "runs/b/baselines are not private" in output
    succeeds("report", "runs")
    found = lines(Path("runs"))
    assert len({(line["experiment"], line["setting"]) for line in found}) == 1
    scores = {
        line["method"]: float(line["mean"])
        for line in found
        if (line["client"], line["metric"]) == ("all", "accuracy")
    }
    names = "RelayAdam, batch_size = 4", "pooled, as RelayAdam, batch_size = 4"
    assert [scores[name] for name in (*names, names[1].replace("pooled", "north alone"))] == [
        100,
        100,
        75,
    ]
    page = Page(Path("runs/report.html"))
    parts = "Gain from joining", "All runs", "ROC curves", "Confusion matrix", "ε = 5 at δ"
    assert sorted(parts, key=page.text.index) == list(parts)
    assert page.text.count("Learning curves") == 1
    assert "b" not in page.tags
    assert "The nearest is 'north'" in fails(*own, "--root=sites", "--only-site=nort")
