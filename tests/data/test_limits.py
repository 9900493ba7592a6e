"""Input past a limit is refused from its header, before it takes any memory."""

import struct
import tomllib
import tracemalloc
import zlib

import numpy as np
import pydicom
import pytest
from pydicom import uid

from fastkl import data
from fastkl.data.formats import dicom
from fastkl.deployment import study
from fastkl.network import settings as network
from fastkl.network.study import digests
from fastkl.storage.settings import read_toml
from tests.data.formats import save
from tests.data.test_deep_images import write_dicom
from tests.data.test_dicom import ENCODERS, write_compressed
from tests.training.command import fails

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SMALL = np.zeros((57, 59), "u1")


def refused(file, words):
    for read in (data.ImageReader(8, 8).read_image, data.ImageReader(8, 8).read_mask):
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match=f"^can't use .*{file.name}: .*{words}.*$"):
                read(file)
            assert tracemalloc.get_traced_memory()[1] < 3e7
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("side", [8193, 13000, 60000])
@pytest.mark.parametrize("ending", ["png", "jpg", "bmp", "gif", "pgm", "dcm"])
def test_an_image_of_too_many_pixels(ending, side, tmp_path):
    file = tmp_path / f"big.{ending}"
    if ending == "dcm":
        write_dicom(file, SMALL, bits=8, Rows=side, Columns=side)
    elif ending == "pgm":
        file.write_text(f"P5 {side} {side} 255 0")
    else:
        save(file, SMALL)
        form = {"png": ">2I", "jpg": ">2H", "bmp": "<2I", "gif": "<2H"}[ending]
        size = struct.pack(form, *(SMALL.shape if ending == "jpg" else SMALL.shape[::-1]))
        content = bytearray(file.read_bytes().replace(size, struct.pack(form, side, side)))
        if ending == "png":
            content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
        file.write_bytes(content)
    refused(file, "the limit is 67,108,864")


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_a_frame_that_is_larger_than_its_dicom_header_says(syntax, tmp_path, monkeypatch):
    form = ">2I" if syntax == uid.JPEG2000Lossless else ">2H"
    size = struct.pack(form, *(SMALL.shape[::-1] if form == ">2I" else SMALL.shape))
    frame = bytes(ENCODERS[syntax](SMALL.astype("u2"), 12))
    frame = frame.replace(size, struct.pack(form, 13000, 13000))
    write_compressed(file := tmp_path / "big.dcm", SMALL.astype("u2"), syntax, frame)
    decoder = pydicom.pixels.get_decoder(syntax)
    monkeypatch.setattr(decoder, "_available", {"fastkl": dicom.decoders.decode})
    refused(file, "")


def test_a_deflated_dicom_file(tmp_path, monkeypatch):
    write_dicom(file := tmp_path / "big.dcm", SMALL, bits=8)
    found = pydicom.dcmread(file)
    found.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    found.save_as(file)
    monkeypatch.setattr(dicom, "_MOST_INFLATED", SMALL.size)
    refused(file, "it inflates to over")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested over 16 deep"),
        ("a = " + "{a = " * 5000, "nested over 16 deep"),
        ("a = " + '["]", ' * 5000, "nested over 16 deep"),
        ("a." * 100_000 + "a = 1", "nested over 16 deep"),
        ("[" + '"=,".' * 100_000 + "a]", "nested over 16 deep"),
        (" " * 8_000_001, "MB, the limit"),
    ],
    ids=["lists", "tables", "quoted", "key", "header", "size"],
)
def test_settings_that_are_too_deep_or_too_long(text, words, tmp_path):
    for name in ("study.toml", "network.json", "revoked.json"):
        (tmp_path / name).write_text(text)
    file = tmp_path / "study.toml"
    readers = {study.read: file, digests: file}
    readers |= {network.read_settings: tmp_path, network.read_revoked: tmp_path}
    for read, source in readers.items():
        with pytest.raises(ValueError, match=f"^can't read .*{words}.*$"):
            read(source)
    assert words in fails("train", file)


def test_brackets_and_dots_in_text_and_in_numbers_are_no_depth(tmp_path):
    many = "[{." * 20
    text = (
        f"# {many}\na = '{many}'\nb = \"\\\"{many}\"\nc = '''\n'{many}''''\n"
        f'd = """"{many}\n""""\ne = {[0.5] * 20}\nf = {"[" * 16}{"]" * 16}\n'
    )
    (file := tmp_path / "settings.toml").write_text(text)
    assert read_toml(file) == tomllib.loads(text)
