"""Compares how fastkl reads DICOM files with how DCMTK renders them.

    python -m benchmarks.dicom_dcmtk [FOLDER]

It needs Debian's dcmtk, and libgdcm-tools to unpack JPEG 2000, which DCMTK lacks. By default it
takes the sample files that are installed with pydicom.
"""

import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image

from fastkl.data import ImageReader, formats, walking

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
CT_WINDOW = -160, 240
AGREEMENT = 1.01
"""In levels of 255. DCMTK rounds down."""


def ours(file: Path) -> np.ndarray:
    header = formats.read_header(file)
    reader = ImageReader(*header.size, 1 if header.grey else 3, CT_WINDOW)
    return 255 * reader.read_image(file).permute(1, 2, 0).numpy()


def dcmtks(file: Path) -> np.ndarray | None:
    """With the VOI step that the manual states, and no overlays. None if DCMTK can't read it."""
    found = pydicom.dcmread(file, force=True, stop_before_pixels=True)
    voi = []
    if found.PhotometricInterpretation.startswith("MONO"):
        if found.get("Modality") == "CT" and found.BitsStored > 8:
            low, high = CT_WINDOW
            voi = ["+Ww", str((low + high + 1) / 2), str(high - low + 1)]
        elif "VOILUTSequence" in found:
            voi = ["+Wl", "1"]
        elif found.get("WindowWidth"):
            voi = ["+Wi", "1"]
        elif found.BitsStored > 8 and found.get("Modality") not in ("CR", "DX", "MG"):
            voi = ["+Wm"]
    syntax = found.file_meta.get("TransferSyntaxUID")
    program = "dcml2pnm" if syntax in pydicom.uid.JPEGLSTransferSyntaxes else "dcmj2pnm"
    with tempfile.TemporaryDirectory() as folder:
        if syntax in pydicom.uid.JPEG2000TransferSyntaxes:
            packed, file = file, Path(folder, "raw.dcm")
            subprocess.run(["gdcmconv", "--raw", packed, file], capture_output=True)
        command = [program, "-O", *voi, file, f"{folder}/shown.pnm"]
        if subprocess.run(command, capture_output=True).returncode:
            return None
        with Image.open(f"{folder}/shown.pnm") as image:
            return np.atleast_3d(np.asarray(image, float))


def compared(file: Path) -> tuple[str, str]:
    """The outcome, and its detail."""
    if not walking.is_image(str(file)):
        return "left out", ""
    try:
        shown = ours(file)
    except ValueError as error:
        name, _, cause = str(error).partition(": ")
        return "refused by name" if name.endswith(file.name) else "refused", cause
    if (expected := dcmtks(file)) is None:
        return "read, but not by DCMTK", ""
    errors = abs(shown - expected)
    outcome = "agrees" if errors.max() <= AGREEMENT else "differs"
    return outcome, f"by at most {errors.max():.2f} levels, and {errors.mean():.2f} on average"


def main(folder: Path) -> None:
    counts: Counter[str] = Counter()
    warnings.simplefilter("ignore")  # Many samples are malformed on purpose.
    for file in sorted(folder.glob("*.dcm")):
        outcome, detail = compared(file)
        counts[outcome] += 1
        print(f"{file.name:42}{outcome} {detail}")
    print(dict(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else SAMPLES)
