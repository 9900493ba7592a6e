import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fastkl import data
from tests.data.formats import labelled, save, write_classes, write_masks


@pytest.mark.parametrize(
    ("name", "count", "shape", "classes"),
    [
        ("cifar10", 200, (3, 32, 32), 10),
        ("cifar100", 200, (3, 32, 32), 100),
        ("mnist", 200, (1, 28, 28), 10),
        ("fashion-mnist", 200, (1, 28, 28), 10),
        ("kvasir-seg", 32, (3, 224, 224), 0),
    ],
)
def test_the_named_data_sets(name, count, shape, classes, standard_data, tmp_path):
    train = data.load(name, standard_data, "train")
    assert (len(train), train[0][0].shape, len(train.classes)) == (count, shape, classes)
    assert data.load(name, standard_data, "test", size=8)[0][0].shape == (shape[0], 8, 8)
    if name == "cifar100":
        assert torch.equal(
            train.pixels.flatten(1), torch.from_numpy(labelled(200, (3072,), 100, 0)[0])
        )
    with pytest.raises(FileNotFoundError, match=f"in {tmp_path}"):
        data.load(name, tmp_path, "train")


def only_image(tmp_path, name, image, **options):
    save(tmp_path / name / "class" / name, image, **options)
    return data.load("classes", tmp_path / name, "train", classes=["class", "other"])[0][0]


def test_an_image_is_the_same_however_it_was_saved(tmp_path):
    colour = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
    expected = torch.from_numpy(colour).permute(2, 0, 1) / 255
    turned = Image.Exif()
    turned[0x0112] = 6
    for name, image, options in [
        ("a.PNG", colour, {}),
        ("b.bmp", colour, {}),
        ("c.tiff", colour, {}),
        ("d.webp", colour, {"lossless": True}),
        ("e.png", Image.fromarray(colour).convert("RGBA"), {}),
        ("f.png", np.rot90(colour), {"exif": turned}),
        ("g.tif", np.rot90(colour), {"exif": turned}),
        ("h.tif", Image.fromarray(colour).convert("CMYK"), {}),
    ]:
        assert torch.equal(only_image(tmp_path, name, image, **options), expected), name
    assert only_image(tmp_path, "i.JPG", np.rot90(colour), exif=turned).shape == expected.shape
    grey = colour[..., 0]
    for name, image in [
        ("j.png", grey),
        ("k.png", grey.astype(np.uint16) * 257),
        ("l.tif", grey.astype(">u2") * 257),
        ("n.tif", np.ascontiguousarray(grey / np.float32(255))),
        ("o.pgm", grey.astype(np.uint16) * 257),
        ("m.png", Image.fromarray(grey).convert("LA")),
    ]:
        torch.testing.assert_close(only_image(tmp_path, name, image), expected[:1])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_orientation_is_undone_in_every_mode(orientation, tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(6, 10), dtype=np.uint8)
    exif, turn = Image.Exif(), Image.Transpose
    exif[0x0112] = orientation
    undo = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
    undo += [turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    reader = data.ImageReader(10, 6, 1, window=(0, 255))
    for mode in ("L", "P", "I;16", "RGBA"):
        stored = Image.fromarray(grey).convert(mode).transpose(undo[orientation - 2])
        for name, options in [("a.tif", {}), ("b.tif", {"compression": "tiff_lzw"}), ("c.png", {})]:
            stored.save(tmp_path / name, exif=exif, **options)
            assert (reader.read_image(tmp_path / name)[0] * 255).round().tolist() == grey.tolist()
            assert reader.original_size(tmp_path / name) == (10, 6)


def test_sixteen_bits_keep_their_precision_among_other_images(tmp_path):
    save(tmp_path / "x" / "a.png", np.array([[0, 600]] * 2, np.uint16))
    save(tmp_path / "y" / "b.png", np.full((9, 5, 3), 51, np.uint8))
    images = data.load("classes", tmp_path, "train", size=4)
    assert images.pixels.shape == (2, 3, 4, 4)
    assert images.pixels.mean((1, 2, 3)).tolist() == pytest.approx([300 / 1023, 0.2])


def test_litter_accents_and_directory_order_change_nothing(tmp_path, monkeypatch):
    names = "bénin", "malin"
    write_classes(tmp_path / "clean", names)
    write_classes(tmp_path / "mac", [unicodedata.normalize("NFD", name) for name in names])
    for litter in (".DS_Store", "malin/Thumbs.db", "malin/._1.png", "__MACOSX/a.png", ".git/a.png"):
        (tmp_path / "mac" / litter).parent.mkdir(exist_ok=True)
        (tmp_path / "mac" / litter).write_text("litter")
    clean = [data.load("classes", tmp_path / "clean", split) for split in ("train", "test")]
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listdir(folder)[::-1])
    for split, expected in zip(("train", "test"), clean, strict=True):
        found = data.load("classes", tmp_path / "mac", split)
        assert (found.names, found.classes) == (expected.names, list(names))
        assert torch.equal(found.pixels, expected.pixels)
    assert [each.targets.bincount().tolist() for each in clean] == [[16, 16], [4, 4]]
    assert not set(clean[0].names) & set(clean[1].names)


def test_what_is_left_out_is_named(tmp_path):
    write_classes(tmp_path)
    (tmp_path / "cat" / "scan.nii").write_text("")
    with pytest.warns(UserWarning, match=r"scan.nii\] are not read"):
        data.load("classes", tmp_path, "train")


def test_given_splits_share_their_classes(tmp_path):
    write_classes(tmp_path / "Train", ("a", "b", "c"))
    write_classes(tmp_path / "val", ("c",), 3, seed=1)
    assert len(data.load("classes", tmp_path, "train")) == 60
    assert data.load("classes", tmp_path, "test").targets.tolist() == [2] * 3


def test_sites_may_lack_classes_and_have_their_own_splits(tmp_path):
    write_classes(tmp_path / "north", ("a", "b"), 5)
    write_classes(tmp_path / "south" / "train", ("b", "c"), 2, seed=1)
    write_classes(tmp_path / "south" / "test", ("c",), 1, seed=2)
    train = data.load("sites", tmp_path, "train")
    assert train.site_names == ["north", "south"]
    assert train.sites.tolist() == [0] * 8 + [1] * 4
    assert train.targets.tolist() == [0] * 4 + [1] * 6 + [2] * 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "masks/c3.jpg").unlink(), "no mask named like .*c3.jpg"),
        (lambda root: (root / "images/c3.jpg").unlink(), "no image named like .*c3.jpg"),
        (lambda root: shutil.copy(root / "masks/c3.jpg", root / "masks/c3.png"), "share a name"),
        (lambda root: os.truncate(root / "images/c3.jpg", 650), "can't use .*c3.jpg.*truncated"),
        (lambda root: os.truncate(root / "masks/c3.jpg", 0), "can't use .*c3.jpg"),
        (lambda root: shutil.rmtree(root / "images"), "put them there"),
    ],
)
def test_a_faulty_file_is_named(damage, message, tmp_path):
    write_masks(tmp_path, 5)
    damage(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        [data.load("masks", tmp_path, split) for split in ("train", "test")]


def test_a_wrong_layout_or_too_large_a_size_is_refused(tmp_path):
    write_masks(tmp_path, 5)
    with pytest.raises(ValueError, match='its layout is "masks"'):
        data.load("classes", tmp_path, "train")
    with pytest.raises(ValueError, match="give a smaller size"):
        data.load("masks", tmp_path, "train", size=10**6)


def test_corruptions():
    images = torch.rand(50, 3, 16, 16)
    assert (data.add_noise(images, 0.05) - images).var() == pytest.approx(0.05, rel=0.03)
    assert torch.equal(data.add_noise(images, 0.05, seed=1), data.add_noise(images, 0.05, seed=1))
    assert data.gamma_contrast(torch.full((1, 1, 1, 1), 0.5), 2, 0.5).item() == 0.375
    for channels in (1, 3):
        smooth = torch.nn.functional.interpolate(images[:, :channels, :2, :2], 16, mode="bilinear")
        errors = [(data.jpeg(smooth, quality) - smooth).abs().mean() for quality in (95, 5)]
        assert errors[0] < 0.02 < errors[1]
