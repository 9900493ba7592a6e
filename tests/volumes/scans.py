"""Small volumes as NIfTI files and DICOM series."""

import nibabel
import numpy as np
import pydicom
from pydicom import uid

SITES = "north", "east", "west"
SHAPE = 10, 9, 8
RAS = np.eye(4)


def scan(seed=0, shape=SHAPE):
    """Noise with a bright block and a dark one, and their mask."""
    rng, mask = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    x, y, z = rng.integers(0, 3, 3)
    mask[x : x + 3, y : y + 5, z : z + 5], mask[x + 4 : x + 7, y : y + 5, z : z + 5] = 1, 2
    return rng.normal(np.array([500, 900, 100])[mask], 20).astype(np.int16), mask


def ct(seed=0):
    """The dark block is air."""
    values, mask = scan(seed)
    return np.where(mask == 2, values - 1100, values - 500), mask


def save(file, values, affine=RAS):
    file.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, affine), file)
    return file


def write_cases(root, count=5, seed=0, make=scan, folders=("images", "masks"), affine=RAS):
    for case in range(count):
        for folder, values in zip(folders, make(100 * seed + case), strict=True):
            save(root / folder / f"{case}.nii.gz", values, affine)
    return root


def write_sites(root, count=5):
    for seed, site in enumerate(SITES):
        write_cases(root / site, count + seed, seed)
    return root


def write_series(folder, values, affine=RAS, series=1, **elements):
    """Neither the files' names nor their numbers follow the positions. Returns them in order."""
    folder.mkdir(parents=True, exist_ok=True)
    lps, files = np.diag([-1, -1, 1, 1]) @ affine, []
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    for index, number in enumerate(np.random.default_rng(0).permutation(values.shape[2])):
        found = pydicom.Dataset()
        found.set_pixel_data(values[:, :, index].T.copy(), "MONOCHROME2", 16)
        found.SOPClassUID, found.Modality = uid.MRImageStorage, "MR"
        found.SeriesInstanceUID, found.InstanceNumber = f"1.2.{series}", int(number)
        found.ImagePositionPatient = (lps @ [0, 0, index, 1])[:3].round(5).tolist()
        found.ImageOrientationPatient = (lps[:3, :2] / spacing).T.ravel().round(6).tolist()
        found.PixelSpacing = spacing[::-1].round(6).tolist()
        found.update(elements)
        files.append(folder / f"IM{series}-{number}")
        found.save_as(files[-1], enforce_file_format=True)
    return files


def oblique(spacing=(1.0, 1.1, 0.9)):
    """Sagittal slices, turned a little."""
    cos, sin, affine = np.cos(0.2), np.sin(0.2), np.eye(4)
    affine[:3, :3] = np.array([[0, 0, 1], [-cos, sin, 0], [-sin, -cos, 0]]) * spacing
    affine[:3, 3] = 5, -7, 11
    return affine
