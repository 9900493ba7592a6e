import os
import pickle
import shutil

import numpy as np
import pytest
import torch

from fastkl import data
from fastkl.data import formats, memory
from tests.data.formats import for_training, save, write_classes, write_masks


@pytest.fixture
def decoded(monkeypatch):
    files, read = [], formats.read_image
    monkeypatch.setattr(formats, "read_image", lambda f, *rest: files.append(f) or read(f, *rest))
    return files


@pytest.mark.parametrize("layout", ["classes", "masks"])
def test_a_stream_gives_what_memory_does(layout, tmp_path):
    for site in ("north", "south"):
        (write_classes if layout == "classes" else write_masks)(tmp_path / site, count=4)
    whole, stream = (data.load("sites", tmp_path, "train", size=8, stream=s) for s in (False, True))
    chosen = torch.tensor([5, 0, 2, 2])
    whole, stream = whole.take(chosen), pickle.loads(pickle.dumps(stream.take(chosen)))
    for name in ("names", "classes", "site_names", "shape", "nbytes", "reader", "has_masks"):
        assert getattr(stream, name) == getattr(whole, name)
    assert stream.sites.tolist() == [0 if name[0] == "n" else 1 for name in whole.names]
    for index in (1, -1, np.int64(2), slice(1, 3), slice(0), torch.tensor([3, 1]), chosen > 1):
        torch.testing.assert_close(stream[index], whole[index], rtol=0, atol=0)
    batches, state = [[3, 1], torch.tensor([0]), []], torch.get_rng_state()
    found = list(stream.batches(batches, workers=1))
    torch.testing.assert_close(found, list(whole.batches(batches)), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(list(stream)) == 4


def test_a_workers_error_is_one_line_that_names_the_file(tmp_path):
    write_classes(tmp_path, count=2)
    stream = data.load("classes", tmp_path, "train", stream=True)
    os.truncate(stream.paths[1], 60)
    with pytest.raises(ValueError, match=rf"\Acan't use .*{stream.names[1]}.*\Z"):
        list(stream.batches([[0], [1]], workers=1))


def test_samples_decodes_only_those_files(tmp_path, decoded):
    write_classes(tmp_path)
    train, test = for_training("classes", tmp_path, samples=5)
    assert set(decoded) == {tmp_path / name for name in train.names + test.names}
    names = data.load("classes", tmp_path, "train").names
    # Released run folders depend on this choice.
    assert train.names == [names[i] for i in np.random.default_rng(0).permutation(32)[:5]]
    with pytest.warns(UserWarning, match="images chosen include none of"):
        data.load("classes", tmp_path, "train", samples=1)


def test_what_does_not_fit_is_streamed_or_refused(tmp_path, monkeypatch):
    write_classes(tmp_path, count=2)
    assert isinstance(data.load("classes", tmp_path, "train", stream="auto"), data.ImageSet)
    monkeypatch.setattr(memory, "total", lambda: 1000)
    assert isinstance(data.load("classes", tmp_path, "train", stream="auto"), data.ImageStream)
    with pytest.raises(ValueError, match="give a smaller size, or stream"):
        data.load("classes", tmp_path, "train")


def edit(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    "change",
    [
        lambda root: save(root / "A/images/0.bmp", np.ones((300, 300), np.uint8)),
        lambda root: save(root / "B/masks/c0.jpg", np.ones((4, 4), np.uint8)),
        lambda root: edit(root / "A/labels.csv", b"cat", b"dog"),
        lambda root: edit(root / "A/labels.csv", b"P1", b"P2"),
        lambda root: edit(root / "A/labels.csv", b"test", b"train"),
        lambda root: [file.unlink() for file in root.glob("B/*/c1.jpg")],
    ],
)
def test_a_fingerprint_follows_the_data_and_not_its_place(change, tmp_path, decoded):
    def fingerprints(root):
        return data.fingerprint("classes", root / "A"), data.fingerprint("masks", root / "B")

    save(tmp_path / "old/A/images/0.bmp", np.zeros((300, 300), np.uint8))
    (tmp_path / "old/A/labels.csv").write_text("file,label,patient,split\n0.bmp,cat,P1,test")
    write_masks(tmp_path / "old/B", 2)
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    assert fingerprints(tmp_path / "new") == fingerprints(tmp_path / "old")
    change(tmp_path / "new")
    assert fingerprints(tmp_path / "new") != fingerprints(tmp_path / "old")
    assert not decoded
