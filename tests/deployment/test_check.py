"""`fastkl check`, and the counts that a site may tell."""

import itertools
import json
import logging
from collections import defaultdict

import numpy as np
import pytest
import tomli_w
import torch

from fastkl.cli import checking
from fastkl.data import ImageSet
from fastkl.deployment import counts
from fastkl.deployment import study as studies
from fastkl.training.sites import ClientDataset, Sites
from tests.data.formats import disc, save, write_classes
from tests.training.command import fails, fastkl, succeeds
from tests.volumes import scans

CLASSES = {"classes": ["cat", "dog", "fox"], "size": 8}
FINDINGS = {"labels": ["Edema", "Mass"], "size": 8}
MASKS = {"data": "masks", "classes": ["rest", "polyp"], "size": 16}
VOLUMES = {
    "classes": ["rest", "bright", "dark"],
    **{"modalities": ["MR"], "spacing": [1.0, 1.0, 1.0], "patch": [8, 8, 8]},
}


def study_file(folder, settings):
    (folder / "study.toml").write_text(tomli_w.dumps({"privacy": "none"} | settings))
    return folder / "study.toml"


def check(folder, settings, *options):
    return "check", study_file(folder, settings), f"--root={folder / 'site'}", *options


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def write_table(root, header, cells):
    for index in range(len(cells)):
        pixels = np.random.default_rng(index).integers(256, size=(8, 8), dtype=np.uint8)
        save(root / "images" / f"{index}.png", pixels)
    lines = [header, *(f"{index}.png,{cell}" for index, cell in enumerate(cells))]
    (root / "labels.csv").write_text("\n".join(lines))


def write_outlines(root, radii, extension="png", value=255):
    for index, radius in enumerate(radii):
        mask = disc(16, 16, radius)
        noise = np.random.default_rng(index).integers(60, size=mask.shape)
        save(root / "images" / f"{index}.png", (noise + 150 * mask).astype(np.uint8))
        save(root / "masks" / f"{index}.{extension}", (value * mask).astype(np.uint8), quality=100)


def test_it_counts_images_and_patients_names_what_it_skips_and_writes_nothing(tmp_path):
    cells = [f"{'cat' if k < 30 else 'dog'},p{k // 2}" for k in range(40)]
    write_table(tmp_path / "site", "Path,Kind,Who", cells)
    save(tmp_path / "site/images/stray\x1b.png", np.zeros((8, 8), np.uint8))
    command = check(tmp_path, CLASSES, "--columns=file=Path,label=Kind,patient=Who")
    before = sorted(tmp_path.rglob("*"))
    shown = rows(succeeds(*command))
    held = ["cat 24 (12) 6 (3)", "dog 8 (4) 2 (1)", "fox 0 (0) 0 (0)", "all 32 (16) 8 (4)"]
    assert shown[2:6] == held
    assert r"Skipped files: ['images/stray\x1b.png']" in shown
    assert {"Images 32", "Patients 16", "cat –", "dog –", "fox –"} <= {*shown}
    assert sorted(tmp_path.rglob("*")) == before


def test_every_damaged_image_is_named_beside_the_misfit(tmp_path):
    write_classes(tmp_path / "site", ("cat", "wolf"), side=32)
    cut, empty = tmp_path / "site/cat/2.png", tmp_path / "site/wolf/31.png"
    cut.write_bytes(cut.read_bytes()[:-900])
    empty.write_bytes(b"")
    message = fails(*check(tmp_path, CLASSES))
    assert "the class 'wolf'" in message
    assert [message.count(f"can't use {file}") for file in (cut, empty)] == [1, 1]
    assert message.count("can't use") == 2


def test_a_file_that_only_decoding_finds_fails_the_check(tmp_path):
    write_classes(tmp_path / "site", side=32)
    (cut := tmp_path / "site/cat/2.png").write_bytes(cut.read_bytes()[:-900])
    assert f"do not fit the study:\n  can't use {cut}" in fails(*check(tmp_path, CLASSES))


def test_a_missing_window_or_folder_is_said_once(tmp_path):
    assert "there is no folder" in fails(*check(tmp_path, CLASSES))
    for index in range(6):
        save(
            tmp_path / f"site/cat/{index}.png", np.arange(64, dtype="u2").reshape(8, 8) * 9 + index
        )
    (line,) = fails(*check(tmp_path, CLASSES)).splitlines()
    assert "the study has no window" in line


def test_damaged_volumes_and_foreign_values_are_all_named(tmp_path):
    root = scans.write_cases(tmp_path / "site")
    assert {"bright 4 1", "dark 4 1"} <= {*rows(succeeds(*check(tmp_path, VOLUMES)))}
    (cut := root / "images/1.nii.gz").write_bytes(cut.read_bytes()[:-200])
    odd = [scans.save(root / f"masks/{case}.nii.gz", 7 * scans.scan()[1]) for case in (2, 3)]
    message = fails(*check(tmp_path, VOLUMES))
    assert all(f"can't use {file}" in message for file in (cut, *odd))


def test_masks_count_the_images_that_show_a_class(tmp_path):
    write_outlines(tmp_path / "site", [0] * 6 + [4] * 9)
    assert "polyp" in (shown := rows(succeeds(*check(tmp_path, MASKS))))[2]
    assert sum(map(int, shown[2].split()[1:])) == 9


def test_masks_that_only_seem_empty_are_still_refused(tmp_path):
    write_outlines(tmp_path / "site", [5] * 6, "jpg", value=1)
    assert "A JPEG mask must be bright" in fails(*check(tmp_path, MASKS))


def test_a_site_whose_patients_all_have_the_findings_fits(tmp_path):
    write_table(tmp_path / "site", "file,Edema,Mass", ["1,1"] * 10)
    assert "Edema 8 (100.0%)" in rows(fastkl(*check(tmp_path, FINDINGS)).stdout)


def told(study, labels, patients=None):
    labels, names = torch.as_tensor(labels), list(map(str, range(len(labels))))
    pixels = torch.zeros(len(labels), 1, 1, 1)
    images = ImageSet(pixels, labels, names, study.task.classes, patients=patients)
    part = [ClientDataset(images, np.arange(len(labels)), study.task)]
    return counts.told(study, Sites(study.task, ["a"], part, part, labels, study.reader, ""))


def of_sizes(study, sizes):
    return told(study, np.repeat(range(len(sizes)), sizes))


def test_no_message_gives_a_small_count_away(tmp_path):
    """Whoever knows the rule and the total is left with several values for it."""
    study = studies.read(study_file(tmp_path, CLASSES | {"smallest_count": 3}))
    alike = defaultdict(list)
    for sizes in itertools.product(range(8), repeat=3):
        if sum(sizes):
            alike[sum(sizes), json.dumps(of_sizes(study, sizes))].append(sizes)
    for candidates in alike.values():
        for values in map(set, zip(*candidates, strict=True)):
            assert values not in ({1}, {2}), candidates
    assert of_sizes(study, [7, 0, 3])["classes"] == [7, 0, 3]
    assert of_sizes(study, [7, 2, 3])["classes"] == [7, None, None]


def test_it_is_patients_that_must_be_many_with_a_finding_and_without(tmp_path):
    study = studies.read(study_file(tmp_path, FINDINGS))
    labels, own = [[k < 8, 0] for k in range(16)], [f"p{k}" for k in range(16)]
    labels = torch.tensor(labels, dtype=torch.int8)
    assert told(study, labels, own) == {"images": 16, "patients": 16, "classes": [8, 0]}
    for patients in (["x"] * 8 + own[8:], own[:8] + ["x"] * 8):
        assert told(study, labels, patients)["classes"] == [None, None]
    nothing = {"images": None, "patients": None, "classes": [None, None]}
    assert told(study, labels, ["x", "y"] * 8) == nothing


@pytest.mark.parametrize(
    "change",
    [{"classes": [1, 2]}, {"classes": [9, 9, 9]}, {"images": -1}, {"patients": 99}, {"more": 1}],
)
def test_a_malformed_message_is_left_out(change, tmp_path, caplog):
    study = studies.read(study_file(tmp_path, CLASSES))
    sent = json.loads(json.dumps(of_sizes(study, [10, 0, 10])))
    assert counts.heard(study, "north", sent) == sent
    with caplog.at_level(logging.WARNING):
        assert counts.heard(study, "north", sent | change) == counts.heard(study, "east", []) == {}
    assert "the counts of north are malformed" in caplog.text


def test_the_table_of_all_sites_adds_up_only_what_was_told(tmp_path, capsys):
    study = studies.read(study_file(tmp_path, CLASSES | {"privacy": "patient"}))
    sites = {"[b]a": of_sizes(study, [30, 10, 0]), "b": of_sizes(study, [30, 8, 2]), "c": {}}
    checking.show_counts(study, sites)
    shown = rows(capsys.readouterr().out)
    assert shown[:2] == ["In training [b]a b all", "Images 40 40 80"]
    assert shown[3:5] == ["cat 30 (75.0%) 30 (75.0%) 60 (75.0%)", "dog 10 (25.0%) – 10 or more"]
    assert "Sites that sent no counts: c" in shown
    assert "ε does not cover them" in shown[-1]
