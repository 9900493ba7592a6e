"""Several findings an image, and tables in the layouts of the published chest X-rays."""

import numpy as np
import pytest

from fastkl import data
from fastkl.data.columns import Columns
from fastkl.data.loading import find
from fastkl.data.options import LoadOptions
from tests.data.formats import save
from tests.data.test_table import write

pytestmark = pytest.mark.filterwarnings("error")
FILES = "a.png", "b.png", "c.png"
NAMES = ["Edema", "Mass"]
COLUMNS = "file,Edema,Mass\na,1,0\nb,0,1\nc,1,\n"
LISTS = "file,label\na,Edema\nb,Mass\nc,Edema|?Mass\n"


def fill(root, *files):
    for file in files:
        save(root / file, np.zeros((2, 2), np.uint8))


@pytest.mark.parametrize(
    ("table", "labels"),
    [
        (COLUMNS, NAMES),
        ("file;MASS;edema;label\na;0,0;1,0;x\nb;1.0E+00;0.0;x\nc;-1.0;1;x", NAMES),
        ("file,Edema,Mass\na,TRUE,FALSE\nb,no,Yes\nc,y,uncertain", NAMES),
        (LISTS, None),
        (LISTS.replace("|?", " | ? ").replace("a,Edema", "a,edema|Hernia"), NAMES),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_findings_are_the_same_however_they_were_written(table, labels, stream, tmp_path):
    write(tmp_path, table, FILES)
    images = data.load("classes", tmp_path, "all", labels=labels, stream=stream)
    assert (images.classes, images.has_findings) == (NAMES, True)
    assert images[:][1].tolist() == [[1, 0], [0, 1], [1, -1]]
    assert images[2][1].is_floating_point()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (COLUMNS, {}, r"no column for the label. Its columns are \['file', 'Edema', 'Mass'\]"),
        (COLUMNS, {"labels": ["Edema", "Nodule"]}, "no column 'Nodule'. Its columns are"),
        (LISTS, {"columns": {"patient": "MRN"}}, "no column 'MRN'"),
        (LISTS, {"columns": {"person": "MRN"}}, "a role in columns"),
        (COLUMNS.replace("b,0", "b,0.7"), {"labels": NAMES}, "line 3: Edema is '0.7'"),
        (COLUMNS.replace("b,0", "b,#N/A"), {"labels": NAMES}, "line 3: Edema is '#N/A'"),
        (COLUMNS.replace("0", ""), {"labels": NAMES}, "never says that a finding is absent"),
        (COLUMNS.replace("b,0", "b,"), {"labels": NAMES}, r"\[Edema\] are absent in no training"),
        (LISTS, {"labels": ["Edema", "Hernia"]}, r"\[Hernia\] are present in no .* have \[Mass\]"),
        (LISTS, {"labels": ["Erguss"]}, r"have \[edema, mass\], and none of the labels"),
        (LISTS.replace("a,Edema", "a,Edmea"), {"labels": NAMES}, "'Edmea', .* mean 'Edema'"),
        (LISTS.replace("a,Edema", "a,Edema."), {}, "'Edema.', .* misspelling of 'Edema'"),
        (LISTS.replace("|?", ";"), {"labels": NAMES}, "'Edema;Mass', .* between findings"),
        (LISTS.replace("b,Mass", "b,Mass;Edema"), {}, "'Mass;Edema' .* between its findings"),
        (LISTS.replace("b,Mass", "b,"), {"labels": NAMES}, "write No Finding"),
        (LISTS.replace("b,Mass", "b,nan"), {"labels": NAMES}, "label of images/b.png is 'nan'"),
    ],
)
def test_faulty_findings_name_the_cause(table, options, message, tmp_path):
    write(tmp_path, table, FILES)
    with pytest.raises((ValueError, UserWarning), match=message):
        data.load("classes", tmp_path, "all", **options)


def test_the_fingerprint_covers_findings_and_the_split_does_not_depend_on_them(tmp_path):
    rows = "".join(f"{index},{index % 2},{int(index % 3 > 0)}\n" for index in range(20))
    write(tmp_path, "file,Edema,Mass\n" + rows, [f"{index}.png" for index in range(20)])
    one, both = (data.load("classes", tmp_path, "test", labels=NAMES[:n]) for n in (1, 2))
    assert (len(one), one.names) == (4, both.names)
    before = data.fingerprint("classes", tmp_path, labels=NAMES)
    write(tmp_path, "file,Edema,Mass\n" + rows.replace("0,0,0", "0,,0"), [])
    assert data.fingerprint("classes", tmp_path, labels=NAMES) != before


@pytest.mark.parametrize("folders", [["images"] * 2, ["images_001/images", "images_002/images"]])
def test_nihs_layout_loads_as_it_is(folders, tmp_path):
    names = "00000001_000.png", "00000001_001.png", "00000002_000.png", "00000003_000.png"
    fill(tmp_path, *(f"{folders[index // 2]}/{name}" for index, name in enumerate(names)))
    labels = "Mass|Edema", "No Finding", "Mass", "Edema"
    (tmp_path / "Data_Entry_2017.csv").write_text(
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Image[Width,Height],\n"
        + "".join(f"{n},{x},0,{int(n[:8])},58,2,2\n" for n, x in zip(names, labels, strict=True))
    )
    (tmp_path / "BBox_List_2017.csv").write_text(f"Image Index,Finding Label\n{names[0]},Mass")
    (tmp_path / "test_list.txt").write_text(names[3])
    train, test = (data.load("classes", tmp_path, split) for split in ("train", "test"))
    assert (train.classes, train.labels.tolist()) == (NAMES, [[1, 1], [0, 0], [0, 1]])
    assert (train.patients, test.patients, test.labels.tolist()) == (list("112"), ["3"], [[1, 0]])


def test_chexperts_layout_loads_as_it_is(tmp_path):
    tables = {
        "train": {"1/study1": "1.0,", "1/study2": "0.0,1.0", "2/study1": "-1.0,0.0"},
        "valid": {"3/study1": "0.0,1.0"},
    }
    for split, rows in tables.items():
        files = {f"{split}/patient0000{k}/view1_frontal.jpg": row for k, row in rows.items()}
        fill(tmp_path, *files)
        lines = [f"CheXpert-v1.0-small/{file},Female,68,{row}" for file, row in files.items()]
        (tmp_path / f"{split}.csv").write_text("\n".join(["Path,Sex,Age,Edema,Mass", *lines]))
    with pytest.raises(
        ValueError, match=r"Its columns are \['Path', 'Sex', 'Age', 'Edema', 'Mass'"
    ):
        data.load("classes", tmp_path, "train")
    train, test = (data.load("classes", tmp_path, s, labels=NAMES) for s in ("train", "test"))
    assert (train.labels.tolist(), test.labels.tolist()) == ([[1, -1], [0, 1], [-1, 0]], [[0, 1]])
    assert train.patients == ["patient00001", "patient00001", "patient00002"]


def test_a_table_beside_class_folders_is_read_only_when_its_columns_are_named(tmp_path):
    fill(tmp_path, "cat/1.png", "dog/2.png")
    (tmp_path / "notes.csv").write_text("Picture,path,Coat\n1,cat/1.png,long\n2,dog/2.png,short")
    assert data.load("classes", tmp_path, "all").classes == ["cat", "dog"]
    found = data.load("classes", tmp_path, "all", columns={"file": "picture", "label": "coat"})
    assert (found.classes, found.labels.tolist()) == (["long", "short"], [0, 1])


@pytest.mark.parametrize(
    ("header", "rows", "labels"),
    [
        ("StudyInstanceUID", "1.1,a\n1.2,b", [0, 0, 1]),
        ("SeriesInstanceUID", "1.1.0,a\n1.1.1,b\n1.2.2,a", [0, 1, 0]),
    ],
)
def test_a_label_may_belong_to_a_dicom_study_or_series(header, rows, labels, tmp_path):
    from pydicom import examples

    (tmp_path / "images").mkdir()
    for index, study in enumerate(("1.1", "1.1", "1.2")):
        scan = examples.mr
        scan.PatientID, scan.StudyInstanceUID = study, study
        scan.SeriesInstanceUID, scan.PixelData = (
            f"{study}.{index}",
            np.roll(scan.pixel_array, index).tobytes(),
        )
        scan.save_as(tmp_path / f"images/{index}.dcm")
    (tmp_path / "labels.csv").write_text(f"{header},label\n{rows}")
    assert data.load("classes", tmp_path, "all").labels.tolist() == labels


def test_a_study_may_be_a_folder_whose_patient_is_then_needed(tmp_path):
    write(tmp_path, "Exam,label\ns1,a\ns2,b", ["s1/pa.png", "s1/lateral.png", "s2/pa.png"])
    with pytest.raises(ValueError, match="patient=Exam"):
        data.load("classes", tmp_path, "all", columns={"study": "Exam"})
    found = data.load("classes", tmp_path, "all", columns={"study": "Exam", "patient": "Exam"})
    assert (found.labels.tolist(), found.patients) == ([0, 0, 1], ["s1", "s1", "s2"])


def test_sites_may_write_their_findings_differently_and_one_may_lack_some(tmp_path):
    write(tmp_path / "north", COLUMNS, FILES)
    write(tmp_path / "south", "file,label\na,No Finding\nb,Mass", FILES[:2])
    found = data.load("sites", tmp_path, "all", labels=NAMES)
    assert found.labels.tolist() == [[1, 0], [0, 1], [1, -1], [0, 0], [0, 1]]
    alone = find("classes", tmp_path / "south", "south", columns=Columns.of(NAMES, None))
    assert alone.read(["all"], LoadOptions(strict=True))[0].labels.tolist() == [[0, 0], [0, 1]]
