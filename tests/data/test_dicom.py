"""DICOM's pixels: the standard's steps, compressed forms, and what released models still see."""

import shutil
import warnings

import imagecodecs
import numpy as np
import pydicom
import pytest
import torch
from pydicom import uid
from pydicom.encaps import encapsulate

from benchmarks import dicom_dcmtk
from fastkl import data
from tests.data.test_deep_images import RAMP, load, ramp, write_dicom

pytestmark = pytest.mark.filterwarnings("error")
XRAY = {"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR"}
INTO_WINDOW = {"WindowCenter": [2000, 50], "WindowWidth": [2001, 10]}


def table(values, first, bits):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(values), first, bits])
    item.add_new("LUTData", "OW", np.asarray(values).round().astype("<u2").tobytes())
    return [item]


def frame_window(center, width):
    group, window = pydicom.Dataset(), pydicom.Dataset()
    window.WindowCenter, window.WindowWidth = center, width
    group.FrameVOILUTSequence = [window]
    return [group]


RADIOGRAPHS = {
    "14 bits": (ramp(0, 16383, "u2"), {"bits": 14}),
    "inverted": (ramp(4095, 0, "u2"), {"interpretation": "MONOCHROME1"}),
    "inverted once": (
        ramp(4095, 0, "u2"),
        {"interpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
    ),
    "inverse shape": (ramp(4095, 0, "u2"), {"PresentationLUTShape": "INVERSE"}),
    "signed": (ramp(-2048, 2047, "i2"), {}),
    "window": (ramp(1000, 3000, "u2"), INTO_WINDOW),
    "inverted window": (ramp(3000, 1000, "u2"), {"interpretation": "MONOCHROME1", **INTO_WINDOW}),
    "rescaled": (ramp(0, 1000, "u2"), {"RescaleSlope": 2, "RescaleIntercept": 1000, **INTO_WINDOW}),
    "table": (
        ramp(500, 1499, "u2"),
        {"VOILUTSequence": table(np.linspace(0, 4095, 1000), 500, 12), **INTO_WINDOW},
    ),
    "modality table": (
        ramp(0, 999, "u2"),
        {"ModalityLUTSequence": table(np.linspace(1000, 3000, 1000), 0, 16), **INTO_WINDOW},
    ),
}
BEYOND_DCMTK = {
    "12 bits called 16": (ramp(0, 4095, "u2"), {"bits": 16}),
    "enhanced": (
        ramp(1000, 3000, "u2"),
        {"SharedFunctionalGroupsSequence": frame_window(2000, 2001)},
    ),
    "8-bit table": (
        ramp(0, 999, "u2"),
        {"VOILUTSequence": table(np.linspace(0, 255, 1000), 0, 8)},
    ),
    "8-bit window": (ramp(0, 235, "u1"), {"bits": 8, "WindowCenter": 118, "WindowWidth": 236}),
    "MR": (ramp(10, 900, "u2"), {"Modality": "MR"}),
}


def test_a_radiograph_is_the_same_from_any_scanner(tmp_path):
    for name, (stored, elements) in (RADIOGRAPHS | BEYOND_DCMTK).items():
        write_dicom(tmp_path / f"a/{name}.dcm", stored, **XRAY | elements)
    images = load(tmp_path)
    assert (images.reader.window, images.pixels.dtype) == (None, torch.float32)
    for name, image in zip(images.names, images.pixels, strict=True):
        np.testing.assert_allclose(image[0], RAMP, atol=0.7 / 255, err_msg=name)
    with pytest.warns(UserWarning, match="the window is not used"):
        assert torch.equal(load(tmp_path, window=(0, 100)).pixels, images.pixels)
    as_bytes = data.ImageReader(8, 6, 1).read_image(tmp_path / "a/14 bits.dcm")
    assert as_bytes[0].tolist() == (RAMP * 255).round().tolist()


def test_a_dark_radiograph_stays_dark_and_a_stale_window_is_refused(tmp_path):
    write_dicom(tmp_path / "a/1.dcm", ramp(0, 1024, "u2"), **XRAY)
    assert load(tmp_path).pixels.max() == pytest.approx(1024 / 4095)
    for center, fault in ((128, "white"), (30000, "under a tenth")):
        stale = {"WindowCenter": center, "WindowWidth": 256}
        write_dicom(tmp_path / "a/2.dcm", ramp(300, 4000, "u2"), **XRAY | stale)
        with pytest.raises(ValueError, match=f"2.dcm: .* its own window .*{fault}"):
            load(tmp_path)


@pytest.mark.parametrize("elements", [{"RescaleIntercept": -1024, **INTO_WINDOW}, XRAY])
@pytest.mark.parametrize(
    ("dtype", "vr", "marks"), [("u2", "US", [65535]), ("i2", "SS", [-32768, -32000])]
)
def test_padding_is_black_and_takes_no_contrast(dtype, vr, marks, elements, tmp_path):
    stored, file = ramp(0, 2047, dtype), tmp_path / "a/1.dcm"
    stored[0, 1:3] = marks[0], marks[-1]
    write_dicom(file, stored, bits=16, **elements)
    found = pydicom.dcmread(file)
    for name, mark in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), marks, strict=False):
        found.add_new(name, vr, mark)
    found.save_as(file)
    expected = RAMP.copy()
    expected[0, 1:3] = 0
    np.testing.assert_allclose(load(tmp_path).pixels[0, 0], expected, atol=1e-3)


def test_objects_that_are_no_images_are_left_out_with_one_warning(tmp_path):
    for study in range(3):
        write_dicom(tmp_path / f"a/{study}/IM1", ramp(study, 4095, "u2"), **XRAY)
        for name in ("reportsi.dcm", "rtdose_1frame.dcm", "rtstruct.dcm", "waveform_ecg.dcm"):
            shutil.copy(dicom_dcmtk.SAMPLES / name, tmp_path / f"a/{study}")
    mapping = pydicom.dcmread(dicom_dcmtk.SAMPLES / "reportsi.dcm")
    mapping.SOPClassUID = uid.RealWorldValueMappingStorage
    mapping.save_as(tmp_path / "a/RW1", enforce_file_format=True)
    with pytest.warns(UserWarning, match="0/reportsi.dcm.* are not read as images") as said:
        assert load(tmp_path).names == [f"a/{study}/IM1" for study in range(3)]
    assert len(said) == 1


def write_compressed(file, stored, syntax, frame, interpretation="MONOCHROME2", bits=12):
    write_dicom(file, stored, interpretation, bits, **XRAY)
    found = pydicom.dcmread(file)
    found.file_meta.TransferSyntaxUID, found.PixelData = syntax, encapsulate([bytes(frame)])
    found.save_as(file)


def lossless_jpeg(values, bits):
    colours = {"colorspace": "RGB", "outcolorspace": "RGB"} if values.ndim == 3 else {}
    return imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=bits, **colours)


ENCODERS = {
    uid.JPEGLosslessSV1: lossless_jpeg,
    uid.JPEGLossless: lossless_jpeg,
    uid.JPEGLSLossless: lambda values, bits: imagecodecs.jpegls_encode(values),
    uid.JPEG2000Lossless: lambda values, bits: imagecodecs.jpeg2k_encode(
        values, codecformat="j2k", bitspersample=bits, mct=False
    ),
}


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize(
    ("dtype", "bits", "shape"),
    [("u2", 12, (40, 48)), ("i2", 16, (40, 48)), ("u1", 8, (40, 48, 3)), ("u2", 16, (40, 48, 3))],
)
def test_lossless_compression_changes_nothing(syntax, dtype, bits, shape, tmp_path):
    unsigned = np.random.default_rng(0).integers(2**bits, size=shape).astype(f"u{dtype[1]}")
    stored, kind = unsigned.view(dtype), "RGB" if shape[2:] else "MONOCHROME2"
    frame = ENCODERS[syntax](stored if syntax == uid.JPEG2000Lossless else unsigned, bits)
    write_dicom(tmp_path / "a/plain.dcm", stored, kind, bits, **XRAY)
    write_compressed(file := tmp_path / "a/packed.dcm", stored, syntax, frame, kind, bits)
    assert torch.equal(*load(tmp_path).pixels)
    # With the plugin alone, whatever other decoders are installed.
    assert np.array_equal(pydicom.pixels.pixel_array(file, decoding_plugin="fastkl"), stored)
    write_compressed(file, stored, syntax, frame[: len(frame) // 2], kind, bits)
    with pytest.raises(ValueError, match=r"can't use .*packed\.dcm"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("syntax", "words"),
    [("1.2.840.10008.1.2.4.55", r"Progression.*dcmdjpeg \(BSD"), (uid.MPEG2MPML, r"FFmpeg \(LGPL")],
)
def test_another_syntax_is_named_before_any_pixel_is_read(syntax, words, tmp_path):
    write_compressed(tmp_path / "a/1.dcm", ramp(0, 4095, "u2"), uid.UID(syntax), b"00")
    with pytest.raises(ValueError, match=f"1.dcm: .*{words}"):
        load(tmp_path, stream=True)


def test_a_released_reader_goes_on_scaling_all_by_its_one_window(tmp_path):
    saved = {"format": 1, "width": 8, "height": 6, "channels": 1, "window": [0, 65535]}
    saved |= {"window_inferred": False, "mask_values": [], "ignore": None}
    reader = data.ImageReader.from_dict(saved)
    assert data.ImageReader.from_dict(reader.to_dict()) == reader
    stored, elements = RADIOGRAPHS["inverted window"]
    write_dicom(tmp_path / "1.dcm", stored, **XRAY | elements)
    stored_8, elements = BEYOND_DCMTK["8-bit window"]
    write_dicom(tmp_path / "2.dcm", stored_8, **XRAY | elements)
    found = data.load_unlabelled(tmp_path, reader)[:][0][:, 0]
    np.testing.assert_allclose(found, [1 - stored / 65535, stored_8 / 255], atol=1e-6)


@pytest.mark.skipif(not shutil.which("dcmj2pnm"), reason="needs dcmtk")
def test_dcmtk_shows_the_same(tmp_path):
    sigmoid = ramp(0, 4095, "u2"), {"VOILUTFunction": "SIGMOID", **INTO_WINDOW}
    for name, (stored, elements) in {**RADIOGRAPHS, "sigmoid": sigmoid}.items():
        write_dicom(tmp_path / f"{name}.dcm", stored, **XRAY | elements)
    names = "CT_small", "JPGExtended", "MR_small_jpeg_ls_lossless", "SC_rgb_jpeg_gdcm"
    with warnings.catch_warnings(action="ignore"):
        for file in [*tmp_path.iterdir(), *(dicom_dcmtk.SAMPLES / f"{n}.dcm" for n in names)]:
            outcome, detail = dicom_dcmtk.compared(file)
            assert outcome == "agrees", f"{file.name} {detail}"
