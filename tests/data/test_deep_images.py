import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

from fastkl import data
from tests.data.formats import save

pytestmark = pytest.mark.filterwarnings("error")
RAMP = np.linspace(0, 1, 48).reshape(6, 8)


def write_dicom(file, stored, interpretation="MONOCHROME2", bits=12, preamble=True, **elements):
    found = pydicom.Dataset()
    found.set_pixel_data(stored, interpretation, bits)
    found.update({"SOPClassUID": pydicom.uid.CTImageStorage, **elements})
    file.parent.mkdir(parents=True, exist_ok=True)
    if not preamble:
        del found.file_meta
    found.save_as(file, enforce_file_format=preamble, implicit_vr=not preamble)


def load(root, layout="classes", **options):
    return data.load(layout, root, "all", classes=["a", "b"], **options)


def ramp(low, high, dtype):
    return (low + RAMP * (high - low)).round(0 if np.dtype(dtype).kind != "f" else 6).astype(dtype)


@pytest.mark.parametrize(
    ("name", "low", "high", "dtype", "window"),
    [
        ("x.png", 3, 1000, "u2", (0, 1023)),
        ("x.png", 0, 4095, "u2", (0, 4095)),
        ("x.tif", 0, 16000, "u2", (0, 16383)),
        ("x.pgm", 0, 4095, "u2", (0, 4095)),
        ("x.png", 31744, 35000, "u2", (31744, 35840)),
        ("x.tif", -1000, 3000, "i4", (-1024, 4095)),
        ("x.tif", 0, 10**6, "i4", (0, 2**20 - 1)),
        ("x.tif", 0, 0.9, "f4", (0, 1)),
        ("x.tif", -0.003, 0.003, "f4", (-(2**-8), 2**-8)),
    ],
)
def test_any_depth_uses_its_range(name, low, high, dtype, window, tmp_path):
    save(tmp_path / "a" / name, values := ramp(low, high, dtype))
    images = load(tmp_path)
    assert images.reader.window == window
    expected = (values.astype(float) - window[0]) / (window[1] - window[0])
    np.testing.assert_allclose(images[0][0][0], expected, atol=1e-6)


def write_deep_png(file, values, colour_type, orientation=1):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = struct.pack(">2I5B", *values.shape[1::-1], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    (exif := Image.Exif())[0x0112] = orientation
    chunks = chunk(b"IHDR", header) + chunk(b"eXIf", exif.tobytes()[6:])
    chunks += chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def write_deep_tiff(file, values, compressed, orientation=1):
    body = values.astype("<u2").tobytes()
    body = zlib.compress(body) if compressed else body
    tags = {256: 8, 257: 6, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 122}
    tags |= {274: orientation, 277: 3, 279: len(body)}
    entries = [struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items()]
    file.write_bytes(b"II*\0" + struct.pack("<IH", 8, 9) + b"".join(entries) + bytes(4) + body)


def test_twelve_bit_colour_is_read_whole_or_refused(tmp_path):
    values = np.random.default_rng(0).integers(4096, size=(6, 8, 3), dtype=np.uint16)
    (folder := tmp_path / "a").mkdir()
    write_deep_png(folder / "1.png", values, 2)
    write_deep_png(folder / "2.png", np.dstack([values, np.full((6, 8), 65535)]), 6)
    write_deep_tiff(folder / "3.tif", values, compressed=False)
    write_deep_tiff(folder / "4.tif", values, compressed=True)
    write_dicom(folder / "5.dcm", values, "RGB")
    for image in load(tmp_path).pixels:
        np.testing.assert_allclose(image.permute(1, 2, 0), values / 4095, atol=1e-6)
    (tmp_path / "6.ppm").write_bytes(b"P6 8 6 65535 " + values.astype(">u2").tobytes())
    write_deep_png(tmp_path / "7.png", np.dstack([values[..., 0], np.full((6, 8), 65535)]), 4)
    for name in ("6.ppm", "7.png"):
        with pytest.raises(ValueError, match=f"{name}: only the top 8 of its 16 bits"):
            data.ImageReader(8, 6).read_image(tmp_path / name)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colour_is_turned_as_any_picture_and_darkened_by_its_alpha(orientation, tmp_path):
    values = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint16)
    (exif := Image.Exif())[0x0112] = orientation
    save(tmp_path / "8.png", values.astype(np.uint8), exif=exif)
    write_deep_png(tmp_path / "16.png", values, 2, orientation)
    write_deep_png(
        tmp_path / "a.png", np.dstack([values * 5, np.full((6, 8), 13107)]), 6, orientation
    )
    write_deep_tiff(tmp_path / "16.tif", values, orientation % 2, orientation)
    reader = data.ImageReader(*((6, 8) if orientation > 4 else (8, 6)), window=(0, 255))
    for name in ("16.png", "a.png", "16.tif"):
        torch.testing.assert_close(*map(reader.read_image, (tmp_path / name, tmp_path / "8.png")))


def test_a_scan_is_the_same_however_it_was_saved(tmp_path):
    stored, folder = ramp(0, 4095, "u2"), tmp_path / "a"
    write_dicom(folder / "plain.DCM", stored)
    write_dicom(folder / "IM0001", stored)
    write_dicom(folder / "1.2.840.7", stored)
    write_dicom(folder / "old.dcm", stored, preamble=False)
    write_dicom(folder / "inverted.dcm", 4095 - stored, "MONOCHROME1")
    write_dicom(
        folder / "scaled.dcm", 2 * stored + 20, bits=16, RescaleSlope=0.5, RescaleIntercept=-10
    )
    write_dicom(folder / "signed.dcm", stored.astype("i2") - 2048, RescaleIntercept=2048)
    group, scale = pydicom.Dataset(), pydicom.Dataset()
    scale.update({"RescaleSlope": 1, "RescaleIntercept": -7})
    group.PixelValueTransformationSequence = [scale]
    write_dicom(
        folder / "enhanced.dcm", stored + 7, bits=16, SharedFunctionalGroupsSequence=[group]
    )
    save(folder / "exported.png", stored)
    save(folder / "white-is-zero.tif", 4095 - stored, tiffinfo={262: 0})
    (folder / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    images = load(tmp_path)
    assert len(images) == 10
    for name, image in zip(images.names, images.pixels, strict=True):
        np.testing.assert_allclose(image[0], stored / 4095, atol=1e-6, err_msg=name)


def test_eight_bit_dicom_is_like_any_picture(tmp_path):
    stored = ramp(0, 200, "u1")
    write_dicom(tmp_path / "a/1.dcm", stored, bits=8)
    write_dicom(tmp_path / "a/2.dcm", 255 - stored, "MONOCHROME1", bits=8)
    assert load(tmp_path).pixels.tolist() == [[stored.tolist()]] * 2
    with pytest.warns(UserWarning, match="the window is not used"):
        load(tmp_path, window=(0, 100))


def test_a_window_is_in_hounsfield_units_and_padding_is_no_intensity(tmp_path):
    stored = ramp(24, 2024, "i2")
    stored[0, 1] = -2000
    write_dicom(
        tmp_path / "a/1.dcm", stored, bits=16, RescaleIntercept=-1024, PixelPaddingValue=-2000
    )
    assert load(tmp_path).reader.window == (-1024, 1023)
    expected = ((stored - 1024 + 160) / 400).clip(0, 1)
    np.testing.assert_allclose(load(tmp_path, window=(-160, 240))[0][0][0], expected, atol=1e-6)
    with pytest.raises(ValueError, match="the window 2000 to 3000 leaves it under a tenth"):
        load(tmp_path, window=(2000, 3000))


def test_sites_share_one_range_and_a_misfit_is_named(tmp_path):
    save(tmp_path / "north/a/1.png", ramp(0, 4000, "u2"))
    save(tmp_path / "south/a/1.png", ramp(0, 1000, "u2"))
    images = load(tmp_path, "sites")
    assert images.pixels.amax((1, 2, 3)).tolist() == pytest.approx([4000 / 4095, 1000 / 4095])
    save(tmp_path / "west/a/1.png", ramp(0, 60000, "u2"))
    with pytest.raises(ValueError, match=r"north/a/1.png: its values run from 0 to 4000"):
        load(tmp_path, "sites")
    with pytest.raises(ValueError, match=r"1.png: .* 0 to 4095 turns 92% of it white"):
        images.reader.read_image(tmp_path / "west/a/1.png")
    save(tmp_path / "bright.png", ramp(0, 5000, "u2"))
    with pytest.warns(UserWarning, match="bright.png has values from 0 to 5000, and is clipped"):
        images.reader.read_image(tmp_path / "bright.png")


@pytest.mark.parametrize("name", ["odd.png", "odd.tif", "odd.pgm", "odd.dcm"])
@pytest.mark.parametrize(
    ("low", "high", "fault"), [(20000, 30000, "88% of it white"), (5, 255, "under a tenth")]
)
def test_one_misfit_among_many_is_refused(name, low, high, fault, tmp_path):
    for index in range(9):
        save(tmp_path / f"a/{index}.png", ramp(index, 4000, "u2"))
    stored = ramp(low, high, "u2")
    stored[:, 0] = 0  # A collimator's edge.
    file = tmp_path / "a" / name
    write_dicom(file, stored, bits=16) if name == "odd.dcm" else save(file, stored)
    with pytest.raises(ValueError, match=f"{name}: .*{fault}"):
        load(tmp_path, window=(0, 4095))


def test_ct_that_has_lost_its_rescale_is_refused(tmp_path):
    write_dicom(
        tmp_path / "a/1.dcm", np.where(RAMP < 0.4, ramp(0, 50, "u2"), ramp(900, 1100, "u2"))
    )
    with pytest.raises(ValueError, match="-160 to 240 turns 60% of it white"):
        load(tmp_path, window=(-160, 240))


def test_what_was_blank_or_is_meant_to_be_white_is_no_misfit(tmp_path):
    save(tmp_path / "a/blank.png", np.zeros((6, 8), "u2"))
    save(tmp_path / "a/binary.png", 65535 * (RAMP > 0.1).astype("u2"))
    write_dicom(tmp_path / "a/air.dcm", ramp(0, 50, "u2"), RescaleIntercept=-1024)
    write_dicom(tmp_path / "a/bone.dcm", ramp(900, 2000, "u2"), RescaleIntercept=-1024)
    assert len(load(tmp_path, window=(-160, 240))) == 4


def test_what_has_no_right_reading_is_refused_by_name(tmp_path):
    write_dicom(tmp_path / "frames.dcm", np.zeros((3, 6, 8), "u2"))
    write_dicom(tmp_path / "cut.dcm", np.zeros((6, 8), "u2"))
    (tmp_path / "cut.dcm").write_bytes((tmp_path / "cut.dcm").read_bytes()[:-9])
    (tmp_path / "empty.dcm").touch()
    save(tmp_path / "nan.tif", np.full((6, 8), np.nan, "f4"))
    save(tmp_path / "pages.tif", RAMP > 0, save_all=True, append_images=[Image.new("1", (8, 6))])
    write_deep_png(tmp_path / "cut.png", noise := np.arange(144).reshape(6, 8, 3) * 401, 2)
    write_deep_tiff(tmp_path / "cut.tif", noise, compressed=False)
    for file in (tmp_path / "cut.png", tmp_path / "cut.tif"):
        file.write_bytes(file.read_bytes()[:-60])
    for file in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"can't use .*{file.name}"):
            data.ImageReader(8, 6, window=(0, 1)).read_image(file)
    save(tmp_path / "deep.png", ramp(0, 4095, "u2"))
    with pytest.raises(ValueError, match=r"deep\.png: it is not an 8-bit image"):
        data.load_unlabelled(tmp_path / "deep.png", data.ImageReader(8, 6))


def test_pydicoms_own_samples_load_or_are_refused_by_name():
    """Only the files that are installed with it: its helper functions would download more."""
    folder = Path(pydicom.__file__).parent / "data" / "test_files"
    reader, loaded, refused = data.ImageReader(16, 16, window=(0, 2047)), {}, {}
    with warnings.catch_warnings(action="ignore"):  # Many are malformed on purpose.
        for file in data.list_images(folder):
            try:
                loaded[file.name] = data.load_unlabelled(file, reader)[0][0]
            except ValueError as error:
                refused[file] = str(error)
    assert all(str(file) in message for file, message in refused.items())
    assert all(image.min() >= 0 and image.max() <= 1 for image in loaded.values())
    assert {"MR_truncated.dcm", "liver_1frame.dcm"} <= {file.name for file in refused}
    assert not {"rtplan.dcm", "rtdose.dcm"} & {file.name for file in refused}
    assert {"CT_small.dcm", "SC_rgb_jpeg_dcmtk.dcm", "examples_palette.dcm"} <= loaded.keys()
    for encoding in ("RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless", "padded"):
        assert torch.equal(loaded[f"MR_small_{encoding}.dcm"], loaded["MR_small.dcm"])
