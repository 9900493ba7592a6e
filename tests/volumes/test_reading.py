import gzip
import json
import shutil
import tracemalloc

import nibabel
import numpy as np
import pytest
import torch

from fastkl import data
from fastkl.data.loading import find
from fastkl.data.volumes import series
from fastkl.data.volumes.reader import VolumeReader
from tests.volumes.scans import (
    RAS,
    SHAPE,
    ct,
    oblique,
    save,
    scan,
    write_cases,
    write_series,
    write_sites,
)


def reader(*modalities, window=None, spacing=(1, 1, 1)):
    return VolumeReader.of((8, 8, 8), spacing, modalities or ["MR"], window, (0, 1, 2), None)


def load(root, layout="volumes", **options):
    return data.load(layout, root, "all", **options)


def test_a_series_has_the_values_and_the_geometry_that_were_written(tmp_path):
    values, affine = scan()[0], oblique((0.5, 0.8, 3))
    affine[2, 2] = 0.7  # A tilted gantry.
    write_series(tmp_path, values, affine, RescaleSlope=2, RescaleIntercept=-3)
    assert np.array_equal(series.values(series.header(tmp_path))[0], 2 * values - 3)
    assert np.allclose(series.header(tmp_path).grid.affine, affine, atol=1e-4)


def test_one_scan_reads_the_same_however_it_is_stored(tmp_path):
    values, expected = scan()[0], reader().read_image(save(tmp_path / "plain.nii", scan()[0]))
    turned = nibabel.Nifti1Image(values, RAS).as_reoriented([[2, -1], [0, 1], [1, -1]])
    write_series(tmp_path / "export/study/series", np.asarray(turned.dataobj), turned.affine)
    in_metres = nibabel.Nifti2Image(values[..., None] * 40.0, np.diag([1e-3, 1e-3, 1e-3, 1]))
    in_metres.header.set_xyzt_units("meter")
    nibabel.save(in_metres, tmp_path / "metres.nii.gz")
    nibabel.save(turned, tmp_path / "turned.nii.gz")
    shutil.copy(tmp_path / "plain.nii", tmp_path / "unpacked.nii.gz")
    for name in ("export", "metres.nii.gz", "turned.nii.gz", "unpacked.nii.gz"):
        torch.testing.assert_close(reader().read_image(tmp_path / name), expected)
    torch.testing.assert_close(np.corrcoef(expected.flatten(), values.flatten())[0, 1], 1.0)


def test_a_mask_goes_to_the_common_grid_and_back(tmp_path):
    file = save(tmp_path / "mask.nii", mask := scan()[1], oblique((1, 2, 3)))
    assert reader().read_image(file).shape == (1, 24, 10, 18)
    upright = reader().read_mask(file)[0].repeat_interleave(3, 0).repeat_interleave(2, 2)
    logits = torch.stack([upright == number for number in range(3)]).float()
    assert np.array_equal(reader().mask_for(file, logits), mask)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda files: files[3].unlink(), "2 mm apart, and other slices 1 mm"),
        (lambda files: shutil.copy(files[3], files[3].with_name("copy")), "lie at one place"),
        (lambda files: write_series(files[0].parent, scan()[0], series=2), "2 series"),
        (lambda files: write_series(files[0].parent, scan()[0][..., :1], oblique()), "direction"),
        (lambda files: [file.unlink() for file in files[1:]], "one slice"),
        (lambda files: files[3].write_bytes(files[3].read_bytes()[:-20]), "IM1-"),
        (lambda files: write_series(files[0].parent, scan()[0], PixelSpacing=None), "no PixelSp"),
    ],
)
def test_a_faulty_series_is_refused(spoil, message, tmp_path):
    spoil(write_series(tmp_path, scan()[0]))
    with pytest.raises(ValueError, match=message):
        reader().read_image(tmp_path)


def with_header(file, **fields):
    content = gzip.decompress(file.read_bytes())
    header = nibabel.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    file.write_bytes(gzip.compress(header.binaryblock + content[348:]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-200]), "can't use"),
        (lambda file: file.write_bytes(file.read_bytes()[:-8] + bytes(8)), "CRC"),
        (lambda file: file.write_text("version https://git-lfs"), "not NIfTI"),
        (lambda file: with_header(file, sform_code=0), "left and right are unknown"),
        (lambda file: with_header(file, qform_code=1, srow_x=[-1, 0, 0, 0]), "disagree"),
        (lambda file: with_header(file, srow_x=[0, 0, 0, 0]), "no size"),
        (lambda file: save(file, np.full(SHAPE, np.nan, np.float32)), "NaN"),
        (lambda file: save(file, np.ones(SHAPE, np.float32)), "blank"),
        (lambda file: save(file, scan()[0][0]), "not three axes"),
        (lambda file: save(file, np.stack([scan()[0]] * 2, 3)), "2 channels"),
    ],
)
def test_a_faulty_file_is_refused_by_name(spoil, message, tmp_path):
    spoil(file := save(tmp_path / "case.nii.gz", scan()[0]))
    with pytest.raises(ValueError, match=message) as error:
        reader().read_image(file)
    assert str(file) in str(error.value)


def test_too_many_voxels_are_refused_from_the_header(tmp_path):
    with_header(save(tmp_path / "a.nii.gz", scan()[0]), dim=[3, 2000, 2000, 2000, 1, 1, 1, 1])
    save(tmp_path / "b.nii.gz", scan()[0], np.diag([1000, 1000, 1000, 1]))
    write_series(tmp_path / "c", scan(shape=(8, 8, 9))[0], Rows=8000, Columns=8000)
    reader().read_image(save(tmp_path / "usable.nii", scan()[0]))  # So that all is imported.
    tracemalloc.start()
    for name in ("a.nii.gz", "b.nii.gz", "c"):
        with pytest.raises(ValueError, match=r"^can't use .* the limit is 536,870,912$"):
            reader().read_image(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_a_mask_may_have_other_axes_but_no_other_grid(tmp_path):
    expected = load(write_cases(tmp_path))[0]
    turned = nibabel.load(tmp_path / "masks/0.nii.gz").as_reoriented([[1, -1], [0, 1], [2, -1]])
    nibabel.save(turned, tmp_path / "masks/0.nii.gz")
    torch.testing.assert_close(load(tmp_path)[0], expected)
    save(tmp_path / "masks/1.nii.gz", scan()[1], RAS + np.eye(4, k=3))
    save(tmp_path / "masks/2.nii.gz", scan()[1], np.diag([-1, 1, 1, 1]))
    save(tmp_path / "masks/3.nii.gz", scan()[1][1:])
    with pytest.raises(ValueError, match="its mask is on another grid") as error:
        load(tmp_path)
    for part in ("up to 1 mm apart", "up to 9 mm apart", "9×9×8 voxels of 1×1×1 mm, and not 10×"):
        assert part in str(error.value)


def test_unpaired_cases_are_named(tmp_path):
    (write_cases(tmp_path) / "masks/1.nii.gz").rename(tmp_path / "masks/7.nii.gz")
    with pytest.raises(FileNotFoundError, match=r"mask named like \[1.nii.gz\].*like \[7.nii.gz\]"):
        load(tmp_path)


def test_ct_keeps_its_units_and_is_never_mixed_with_mr(tmp_path):
    volumes = load(write_cases(tmp_path, make=ct), window=(-100, 500))
    assert volumes.reader.modalities == ("CT",)
    torch.testing.assert_close(
        volumes[0][0][0], ((torch.from_numpy(ct()[0]) + 100) / 600).clamp(0, 1)
    )
    write_series(tmp_path / "mr", ct()[0])
    write_series(tmp_path / "ct", scan()[0], Modality="CT")
    for its, name, message in (
        (reader("CT"), save(tmp_path / "mr.nii", scan()[0]), "not in Hounsfield units"),
        (reader("CT"), "mr", "but it is MR"),
        (reader("CT", window=(2000, 3000)), "images/0.nii.gz", "leaves it blank"),
        (reader("MR"), "images/0.nii.gz", "it is CT"),
        (reader("T1"), "ct", "it is CT"),
    ):
        with pytest.raises(ValueError, match=message):
            its.read_image(tmp_path / name)
    with pytest.raises(ValueError, match="window is for CT"):
        reader("MR", window=(0, 1))


def test_channels_go_by_their_names_or_by_the_fourth_axis(tmp_path):
    both = reader("PET", "CT")
    expected = both.read_image(save(tmp_path / "a.nii", np.stack([scan()[0], ct()[0]], 3)))
    pet = save(tmp_path / "b/b_pet.nii.gz", scan()[0])
    write_series(tmp_path / "b/CT", ct()[0], Modality="CT")
    torch.testing.assert_close(both.read_image(tmp_path / "b"), expected)
    save(pet, scan()[0], oblique())
    with pytest.raises(ValueError, match="another grid"):
        both.read_image(tmp_path / "b")
    pet.rename(pet.with_name("t1.nii.gz"))
    with pytest.raises(ValueError, match=r"holds the volumes \[ct, t1\]"):
        both.read_image(tmp_path / "b")


def test_the_decathlons_file_names_the_classes_and_sites_must_agree(tmp_path):
    labels = {"0": "background", "1": "Anterior", "2": "Posterior"}
    for seed, site in enumerate(["north", "south"]):
        write_cases(tmp_path / site, seed=seed, folders=("imagesTr", "labelsTr"))
        (tmp_path / site / "imagesTr/._0.nii.gz").touch()
        file = tmp_path / site / "dataset.json"
        file.write_text(json.dumps({"labels": labels, "modality": {"0": "MRI"}}))
    volumes = load(tmp_path, "sites")
    assert (volumes.classes, volumes.reader.modalities) == (list(labels.values()), ("MRI",))
    with pytest.raises(ValueError, match="numbers posterior 2, and not 1"):
        load(tmp_path / "north", classes=["background", "posterior", "anterior"])
    file.write_text(file.read_text().replace('"1": "Anterior",', ""))
    assert load(tmp_path, "sites").classes == volumes.classes
    file.write_text(file.read_text().replace('"2"', '"1"'))
    with pytest.raises(ValueError, match="All sites must agree"):
        load(tmp_path, "sites")


def test_a_site_that_lacks_a_class_numbers_the_others_alike(tmp_path):
    write_sites(tmp_path)
    write_cases(tmp_path / "north", make=lambda seed: (scan(seed)[0], scan(seed)[1] & 2))
    with pytest.warns(UserWarning, match=r"no mask of north holds \[1\]"):
        assert load(tmp_path, "sites").mask_counts()[6].tolist() == [645, 0, 75]
    with pytest.warns(UserWarning, match=r"holds \[1\]"):
        assert load(tmp_path / "north", classes=list("abc"))[0][1].unique().tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"hold \[0, 2\], but the 2 classes"):
        load(tmp_path / "north", classes=list("ab"))
    write_cases(tmp_path / "north", make=lambda seed: (scan(seed)[0], (scan(seed)[1] & 1) * 255))
    with pytest.raises(ValueError, match=r"north hold \[255\]"):
        load(tmp_path, "sites")


@pytest.mark.parametrize("bond", ["table", "name", "PatientID", "copy"])
def test_a_patient_stays_on_one_side(bond, tmp_path):
    names = [f"{'sub-' * (bond == 'name')}{n // 2}_{n % 2}" for n in range(20)]
    for number, name in enumerate(names):
        values, mask = scan(number // 2 if bond == "copy" else number)
        save(tmp_path / f"masks/{name}.nii", mask)
        if bond == "PatientID":
            write_series(tmp_path / "images" / name, values, series=number, PatientID=name[0])
        else:
            save(tmp_path / f"images/{name}.nii{'.gz' * (number % 2)}", values)
    if bond == "table":
        rows = [f"{name},{name[0]}" for name in names]
        (tmp_path / "labels.csv").write_text("\n".join(["file,patient", *rows]))
    splits = find("volumes", tmp_path).splits
    train, test = ({s.name.split("_")[0] for s in splits[side]} for side in ("train", "test"))
    assert (len(train), len(test)) == (8, 2)


def test_patches_favour_the_foreground_and_overviews_do_not(tmp_path):
    write_cases(tmp_path, 1, make=lambda seed: scan(seed, (40, 40, 7)))
    patches = load(tmp_path, reader=reader()).patches
    images, masks = patches.draw(torch.zeros(60, dtype=torch.int64))
    assert images.shape == masks.shape == (60, 1, 8, 8, 8)
    assert (masks[..., -1] == data.IGNORE_INDEX).all()
    assert 20 < ((masks == 1) | (masks == 2)).flatten(1).any(1).sum() < 45
    assert images[masks == 1].min() > images[masks == 0].max()
    assert (patches.overviews(torch.tensor([0]))[1] > 0).float().mean() < 0.03
