"""Folders that could be misread, and the options that make sites agree."""

import json
import warnings

import numpy as np
import pytest
import torch

from fastkl import data
from fastkl.data.loading import load_splits
from tests.data.formats import for_training, save

pytestmark = pytest.mark.filterwarnings("error")


def fill(root, paths):
    """A folder gets one image. A name with a dot is a file that is no image, unless it is a PNG."""
    for path in paths.split():
        file = root / (path if "." in path else f"{path}/0.png")
        save(file, np.zeros((2, 2), np.uint8), format="PNG")


@pytest.mark.parametrize(
    ("layout", "paths", "classes", "labels"),
    [
        ("classes", "Training/a Training/b Testing/a", ["a", "b"], [0, 1]),
        ("classes", "train/Cat train/Dog test/cat test/DOG", ["Cat", "DOG"], [0, 1]),
        ("sites", "A/Benign A/Other B/benign B/other", ["Benign", "Other"], [0, 1, 0, 1]),
        ("classes", "test_neg/p1 test_pos/p2", ["test_neg", "test_pos"], [0, 1]),
        ("classes", "a/patient1 a/patient2 b/patient3", ["a", "b"], [0, 0, 1]),
    ],
)
def test_folders_are_read_as_they_were_meant(layout, paths, classes, labels, tmp_path):
    fill(tmp_path, paths)
    images = data.load(layout, tmp_path, "train")
    assert (images.classes, images.labels.tolist()) == (classes, labels)


@pytest.mark.parametrize(
    ("layout", "paths", "message"),
    [
        ("classes", "images", "the one class 'images'"),
        ("sites", "A/x B/X", "the one class 'X'"),
        ("classes", "seg_train/a seg_test/a", "seem to be splits"),
        ("classes", "val/a test/a", "seem to be splits"),
        ("classes", "A/images A/masks B/images B/masks", "seems to be a site"),
        ("classes", "train/cat train/dog test/dogs", r"\[dogs\] have test images and no training"),
        ("classes", "a b c/1.heic", "class .*c has no image that is read"),
        ("classes", "train/a Train/b", "differ only in case"),
        ("sites", "Training/a Testing/a", "needs a folder for each site"),
        ("sites", "A/x A/y B/x.zip", "found no images in .*B"),
        ("sites", "A/x A/y B/test/x B/test/y", "seem to be splits"),
        ("sites", "A/x A/y B/images", "B/images needs labels.csv or masks"),
        ("sites", "A/x A/y B/images B/masks", "some sites .* have classes, and others masks"),
    ],
)
def test_a_training_refuses_a_folder_that_would_be_misread(layout, paths, message, tmp_path):
    fill(tmp_path, paths)
    warnings.filterwarnings("ignore", ".*not read as images")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_splits(layout, tmp_path, ["train", "test"])


@pytest.mark.parametrize(
    ("layout", "paths", "message"),
    [
        ("classes", "a", "the one class 'a'"),
        ("classes", "A/x A/y B/x B/y", 'the layout is "sites"'),
        ("classes", "a b b/0_mask.png", "seem to be masks"),
        ("classes", "a b labels.csv", r"labels.csv\] are in no class"),
        ("classes", "train/a train/b test/a val/a", r"val\] beside train is left out"),
        ("sites", "A/x A/y B.zip", r"B.zip\] are in no site"),
    ],
)
def test_a_doubtful_folder_gets_a_warning(layout, paths, message, tmp_path):
    fill(tmp_path, paths)
    with pytest.warns(UserWarning, match=message):
        data.load(layout, tmp_path, "train")


@pytest.mark.parametrize("link", ["C", "A/z", "A/x/1.png", "A/x/loop"])
def test_a_broken_link_drops_nothing_in_silence(link, tmp_path):
    fill(tmp_path, "A/x A/y")
    (tmp_path / link).symlink_to(tmp_path / ("A" if "loop" in link else "unmounted"))
    with pytest.raises((FileNotFoundError, ValueError), match=f"{link} is a link to"):
        data.load("sites", tmp_path, "train")


def test_given_classes_have_the_same_numbers_at_every_site(tmp_path):
    fill(tmp_path, "A/cat A/Dog B/dog C/newt")
    classes = ["frog", "dog", "cat"]
    sites = [data.load("classes", tmp_path / site, "train", classes=classes) for site in "AB"]
    assert [(s.classes, s.labels.tolist()) for s in sites] == [(classes, [1, 2]), (classes, [1])]
    with pytest.raises(ValueError, match=r"'newt' of newt/0\.png is not among"):
        data.load("classes", tmp_path / "C", "train", classes=classes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["a", "A"]}, "different names"),
        ({"classes": "ab"}, "a list of names"),
        ({"window": (400, 40)}, "a lowest value and a higher one"),
        ({"window": (0, float("nan"))}, "a lowest value and a higher one"),
        ({"channels": 0}, "channels must be one of 1, 3"),
        ({"samples": 0}, "samples must be at least 1"),
        ({"size": 10**5, "stream": True}, "give a smaller size"),
        ({"size": 8, "reader": data.ImageReader(4, 4)}, "size or a reader, not both"),
        ({"ignore": 255}, "are for masks"),
    ],
)
def test_a_wrong_option_is_refused(options, message, tmp_path):
    fill(tmp_path, "a b")
    with pytest.raises((ValueError, TypeError), match=message):
        data.load("classes", tmp_path, "train", **options)


@pytest.mark.parametrize(("side", "shape"), [(512, (1, 512, 512)), (513, (1, 224, 224))])
def test_large_photos_are_made_smaller(side, shape, tmp_path):
    save(tmp_path / "a/0.jpg", np.zeros((side, side), np.uint8))
    assert data.load("classes", tmp_path, "train", classes=["a", "b"]).shape == shape


def test_a_saved_reader_reads_new_files_as_the_old_were_read(tmp_path):
    values = np.random.default_rng(0).integers(4096, size=(6, 10), dtype=np.uint16)
    for name in ("old/a/secret.png", "old/b/secret.png", "new/deep/1.tif"):
        save(tmp_path / name, values)
    old = data.load("classes", tmp_path / "old", "train", size=4, channels=3)
    saved = json.dumps(old.reader.to_dict())
    reader = data.ImageReader.from_dict(json.loads(saved))
    assert (reader, "secret" in saved) == (old.reader, False)
    new = data.load_unlabelled(tmp_path / "new", reader)
    assert (new.names, new.paths) == (["deep/1.tif"], data.list_images(tmp_path / "new"))
    assert torch.equal(new[0][0], old[0][0])
    with pytest.raises(ValueError, match="no ImageReader of format 1"):
        data.ImageReader.from_dict({**reader.to_dict(), "format": 3})


def test_the_options_apply_to_torchvisions_files(standard_data):
    whole = data.load("mnist", standard_data, "all")
    reader, classes = data.ImageReader(28, 28, 3, window=(0, 1)), whole.classes[::-1]
    some = data.load("mnist", standard_data, "all", samples=9, classes=classes, reader=reader)
    pixels, labels = whole[torch.tensor([*map(int, some.names)])]
    assert (len(whole), some.labels.tolist()) == (250, (9 - labels).tolist())
    assert torch.equal(some.pixels, pixels.expand(9, 3, 28, 28))
    assert len({data.fingerprint(name, standard_data) for name in ("mnist", "cifar10")}) == 2


@pytest.mark.parametrize("table", [None, "file,label", "file,label,patient"])
def test_a_site_alone_is_split_as_it_is_among_the_others(table, tmp_path):
    for site in ("east", "north"):
        rows = [(f"{n}.png", "ab"[n % 2], f"p{n // 4}") for n in range(40)]
        for file, label, _ in rows:
            folder = "images" if table else label
            save(tmp_path / site / folder / file, np.zeros((2, 2), np.uint8))
        if table:
            lines = [",".join(row[: table.count(",") + 1]) for row in rows]
            (tmp_path / site / "labels.csv").write_text("\n".join([table, *lines]))
    together = load_splits("sites", tmp_path, ("train", "test"))
    alone = for_training("classes", tmp_path / "north", site="north")
    for all_sites, own in zip(together, alone, strict=True):
        north = all_sites.take((all_sites.sites == 1).nonzero().flatten())
        assert [f"north/{name}" for name in own.names] == north.names
        assert own.patients == north.patients
