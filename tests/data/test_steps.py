"""Reading is a list, a split and a reader. A new kind of file or of target is one new file."""

import importlib
import sys

import numpy as np
import pytest
import torch

from fastkl import data
from fastkl.data import formats, listing, loading, splitting, survey, targets
from fastkl.data.options import LoadOptions
from fastkl.training import sites
from fastkl.training.config import parse
from fastkl.training.folder import Earlier
from tests.data.formats import save, write_classes, write_masks

ARRAYS = """
import numpy as np
from fastkl.data.formats import Decoded, Format, ImageHeader

class Arrays(Format):
    extensions = (".array.npy",)

    def header(self, file):
        return ImageHeader(np.load(file, mmap_mode="r").shape[::-1], grey=True, deep=True)

    def image(self, file):
        return Decoded(np.load(file).astype(np.float32))

    def mask(self, file):
        return Decoded(np.load(file))

FORMAT = Arrays()
"""
TAGS = """
import torch
from fastkl.data import table, walking
from fastkl.data.samples import Sample, joined
from fastkl.data.targets import Target

class Tags(Target):
    def is_in(self, folder):
        return (folder / "tagged").is_dir()

    def samples(self, root, folder, site):
        found = [Sample(path, site=site) for path in walking.images(folder / "tagged", root)]
        return table.applied(found, root, folder / "tagged", labelled=True)

    def classes(self, listed, used, options):
        return sorted({tag for sample in joined(listed) for tag in sample.label.split("|")})

    def labels(self, samples, classes):
        return torch.tensor([[tag in s.label.split("|") for tag in classes] for s in samples])

TARGET = Tags()
"""


@pytest.fixture
def add_file(tmp_path_factory):
    """As if the file lay in that package when fastkl was imported."""
    folder, added = tmp_path_factory.mktemp("package"), []

    def discover():
        formats.by_extension.cache_clear()
        importlib.reload(loading)

    def add(package, name, source):
        (folder / f"{name}.py").write_text(source)
        package.__path__.append(str(folder))
        added.append((package, name))
        discover()

    yield add
    for package, name in added:
        package.__path__.pop()
        sys.modules.pop(f"{package.__name__}.{name}", None)
    discover()


def test_a_new_kind_of_file_is_one_new_file(add_file, tmp_path):
    add_file(formats, "arrays", ARRAYS)
    values = np.arange(24).reshape(4, 6) * 40
    for folder, array in (("images", values), ("masks", values // 400)):
        save(tmp_path / folder / "0.png", array.astype(np.uint16))
        np.save(tmp_path / folder / "1.array.npy", array)
    images = data.load("masks", tmp_path, "all")
    assert images.names == ["images/0.png", "images/1.array.npy"]
    assert (images.reader.window, images.classes) == ((0, 1023), ["0", "1", "2"])
    torch.testing.assert_close(images[1], images[0], rtol=0, atol=0)
    (tmp_path / "images/1.array.npy").write_text("damaged")
    with pytest.raises(ValueError, match=r"can't use .*1\.array\.npy"):
        data.load("masks", tmp_path, "all")


@pytest.mark.parametrize("stream", [False, True])
def test_a_new_kind_of_target_is_one_new_file(stream, add_file, tmp_path):
    add_file(targets, "tags", TAGS)
    for name in "abc":
        save(tmp_path / f"north/tagged/{name}.png", np.zeros((2, 2), np.uint8))
    table = "file,label,split\na,x|y,train\nb,y,train\nc,z|x,test"
    (tmp_path / "north/labels.csv").write_text(table)
    for layout, root in (("tags", tmp_path / "north"), ("sites", tmp_path)):
        train, test = (data.load(layout, root, s, stream=stream) for s in ("train", "test"))
        assert train.classes == ["x", "y", "z"]
        assert (train[:][1].tolist(), test[0][1].tolist()) == ([[1, 1, 0], [0, 1, 0]], [1, 0, 1])


@pytest.mark.parametrize(
    ("settings", "earlier_shape", "shape"),
    [
        ({"data": "classes", "validation": True, "samples": 6}, None, (3, 8, 8)),
        ({"data": "classes", "model": "timm:resnet18"}, None, (3, 64, 64)),
        ({"data": "classes"}, [1, 4, 4], (1, 4, 4)),
        ({"data": "masks", "size": 8}, None, (3, 8, 8)),
    ],
)
def test_a_run_takes_each_step_once(settings, earlier_shape, shape, tmp_path, monkeypatch):
    (write_masks if settings["data"] == "masks" else write_classes)(tmp_path, count=10)
    steps, decoded = [], []

    def record(module, name, calls):
        step = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(name) or step(*args))

    for module, name in ((listing, "samples"), (splitting, "split"), (survey, "reader")):
        record(module, name, steps)
    record(formats, "read_image", decoded)
    config = parse({"root": str(tmp_path), "clients": 2, **settings})
    prepared = sites.prepare(config, Earlier(shape=tuple(earlier_shape or ())))
    assert (steps, prepared.shape) == (["samples", "split", "reader"], shape)
    assert len(decoded) == len(prepared.train[0].images) + len(prepared.test[0].images)


@pytest.mark.parametrize(
    ("columns", "validation", "fingerprint", "held"),
    [
        (2, False, "a5667b812e31", [11, 16, 19, 4]),
        (2, True, "831358776811", [10, 5, 12]),
        (3, False, "2f9265444d18", [6, 7, 8, 9]),
        (3, True, "b605b0760bc5", [10, 19, 11, 18]),
    ],
)
def test_a_sites_fingerprint_and_split_are_as_released(
    columns, validation, fingerprint, held, tmp_path
):
    """fastkl 0.2.0 gave these values, and its run folders resume only if they stay."""
    rows = [("file", "label", "patient")]
    (tmp_path / "images").mkdir()
    for number in range(20):
        (tmp_path / f"images/{number}.pgm").write_bytes(b"P5 1 1 255 %c" % number)
        rows.append((str(number), "ab"[number % 2], f"{number // 2:03}"))
    (tmp_path / "labels.csv").write_text("\n".join(",".join(row[:columns]) for row in rows))
    for site in ("", "north"):
        found = loading.find("classes", tmp_path, site, released=True).fingerprint(None, validation)
        assert found.startswith(fingerprint)
    released = loading.find("classes", tmp_path, "north", released=True)
    (test,) = released.read(["test"], LoadOptions(validation=validation))
    assert test.pixels.flatten().tolist() == held
