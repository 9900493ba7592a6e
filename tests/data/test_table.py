import re
import tracemalloc

import numpy as np
import pytest

from fastkl import data
from fastkl.data import class_names
from fastkl.data.loading import find, load_splits
from fastkl.data.options import LoadOptions
from tests.data.formats import disc, for_training, save

pytestmark = pytest.mark.filterwarnings("error")
FILES = "a.png", "b.png", "sub/é.png"
CLEAN = "file,label,patient,split\na.png,1,7,train\nb.png,0,8,train\nsub/é.png,1,9,test\n"


def write(root, table, files=FILES):
    for file in files:
        save(root / "images" / file, np.zeros((2, 2), np.uint8))
    (root / "labels.csv").write_bytes(table if isinstance(table, bytes) else table.encode())


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "sep=;\nStudy, 2024;;\n;;;\n" + CLEAN.replace(",", " ; ").replace("\n", ";;\n;;;\n\n"),
        CLEAN.replace("file,label,patient,split", '"File Name",LABEL,Patient_ID,Split'),
        CLEAN.replace("train", "Training").replace("test", "VAL"),
        CLEAN.replace("test", "ｔｅｓｔ"),
        CLEAN.replace("\n", ',"a, note;\nof two lines"\n'),
        CLEAN.replace("sub/é", "images\\sub\\e\u0301").replace("a.png", "./A.PNG"),
        CLEAN.replace(".png", "").replace(",7,", ",007,"),
        CLEAN.replace(",0,", ",0\0,"),
        CLEAN + CLEAN,
    ],
)
def test_a_table_is_the_same_however_it_was_saved(table, tmp_path):
    write(tmp_path, table)
    train, test = load_splits("classes", tmp_path, ["train", "test"])
    assert (train.names, test.names) == (["images/a.png", "images/b.png"], ["images/sub/é.png"])
    assert (train.classes, train.labels.tolist(), test.labels.tolist()) == (["0", "1"], [1, 0], [1])
    assert (train.patients, test.patients) == (["7", "8"], ["9"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.replace("label", "grade"), "no column for the label. .*'grade', 'patient'"),
        (CLEAN.replace("patient", "Label"), "two label columns"),
        (CLEAN.split()[0], "no rows below its header"),
        (CLEAN.encode("cp1252"), 'save it as "CSV UTF-8"'),
        (CLEAN.replace("b.png", "c.png"), "line 3: images/ has no image 'c.png'"),
        (CLEAN.replace("b.png", "../labels.csv"), "line 3: images/ has no image"),
        (CLEAN.replace(",0,", ",,"), "line 3: the label is empty"),
        (CLEAN.replace(",0,", ",#N/A,"), "label of images/b.png is '#N/A'"),
        (CLEAN.replace(",0,", ",#DIV/0!,"), "label of images/b.png is '#DIV/0!'"),
        (CLEAN.replace("b.png", "1.2E+11"), r"line 3: .* no image '1.2E\+11'. A spreadsheet"),
        (CLEAN.replace(",9,", ",07,"), "line 4: the patient '07' is '7' on line 2, .* as text"),
        (CLEAN.replace(",8,", ",NaN,"), "line 3: the patient is 'NaN'"),
        (re.sub(r",(\d),t", r",12345678901234\g<1>0,t", CLEAN), "as if a spreadsheet had rounded"),
        (CLEAN.replace(",8,", ",,"), "line 3: the patient is empty"),
        (CLEAN.replace(",0,", ",0,5,"), "line 3: there are more cells than headers"),
        (CLEAN.replace(",0,", ',"0,'), "line 3: a quote in the label is not closed"),
        (CLEAN.replace("test", "fold 2"), "line 4: the split is 'fold 2'"),
        (CLEAN + "a.png,0,7,train", "line 5: an earlier row for a.png differs"),
        (CLEAN.replace(",9,", ",7,"), r"patients \[7\] are in both train and test"),
        (CLEAN.replace(",0,", ",1,"), "every image is of the one class '1'"),
        (CLEAN.replace("train", "test"), "no training images"),
    ],
)
def test_a_faulty_table_names_the_cause(table, message, tmp_path):
    write(tmp_path, table)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_splits("classes", tmp_path, ["train"])


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        *(("patient", cell) for cell in ("1.23457E+11", "1,2e+16", "8.0", "8,00", "#N/A", "####")),
        *(("patient", f"1{separator}001") for separator in ",. '\u202f"),
        *(("patient", cell) for cell in ("3-Mar", "01.02.2024", "1/2/24", "2024-03-01 00:00:00")),
        *(("label", cell) for cell in ("0.0", "-1,00", "1.00E+00", "Jan-02", "02. Mrz", "???")),
    ],
)
def test_an_id_that_a_spreadsheet_changed_is_refused(column, cell, tmp_path):
    write(tmp_path, CLEAN.replace({"patient": ",8,", "label": ",0,"}[column], f',"{cell}",'))
    with pytest.raises(ValueError, match=f"line 3: the {column} {re.escape(repr(cell))}.* as text"):
        data.load("classes", tmp_path, "train")


@pytest.mark.parametrize("patient", ["1e5", "1.2.840.10", "p17.0", "12-345", "943 476 5919"])
def test_an_id_that_only_resembles_a_number_is_kept(patient, tmp_path):
    write(tmp_path, CLEAN.replace(",0,8,", f",0.5,{patient},"))
    train = data.load("classes", tmp_path, "train")
    assert (train.patients, train.classes) == (["7", patient], ["0.5", "1"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.rpartition("sub")[0], r"é.png\] are not in .*labels.csv"),
        (CLEAN.replace("patient", "site"), "site column is not read"),
    ],
)
def test_what_a_table_leaves_out_is_named(table, message, tmp_path):
    write(tmp_path, table)
    with pytest.warns(UserWarning, match=message):
        data.load("classes", tmp_path, "train")


def test_a_label_that_stands_alone_is_named(tmp_path):
    rows = [f"{index}.png,{'benign' if index else 'redo'}\n" for index in range(11)]
    write(tmp_path, "file,label\n" + "".join(rows), [f"{index}.png" for index in range(11)])
    with pytest.warns(UserWarning, match=r"only one row has \[redo\]"):
        data.load("classes", tmp_path, "train")


@pytest.mark.parametrize("seed", range(3))
def test_no_patient_is_on_two_sides_of_any_split(seed, tmp_path):
    rng = np.random.default_rng(seed)
    for site in ("north", "south"):
        patients = rng.integers(30, size=60)
        rows = [f"{i}.png,{int(p < 8 and i % 3 > 0)},P{p}\n" for i, p in enumerate(patients)]
        write(
            tmp_path / site, "file,label,patient\n" + "".join(rows), [f"{i}.png" for i in range(60)]
        )
    train, test = load_splits("sites", tmp_path, ["train", "test"])
    kept, held = for_training("sites", tmp_path, validation=True)
    assert [kept.names, held.names] == [train.take(part).names for part in train.hold_out()]
    for rest, part in ((train, test), (kept, held)):
        assert not set(rest.patients) & set(part.patients)
        assert 0.15 < len(part) / (len(rest) + len(part)) < 0.25
        assert (
            {*rest.labels.tolist()} == {*part.labels.tolist()} == {*part.sites.tolist()} == {0, 1}
        )
    assert sorted(kept.names + held.names) == train.names


def test_a_table_gives_masks_their_patients_and_split(tmp_path):
    write(tmp_path, CLEAN.replace("label", "note"))
    for file in FILES:
        save(tmp_path / "masks" / file, disc(9, 9, 3))
    test = data.load("masks", tmp_path, "test")
    assert (test.names, test.patients, test.has_masks) == (["images/sub/é.png"], ["9"], True)


def labelled(root, counts):
    labels = [label for label, count in counts.items() for _ in range(count)]
    rows = "".join(f'{index}.png,"{label}"\n' for index, label in enumerate(labels))
    write(root, "file,label\n" + rows, [f"{index}.png" for index in range(len(labels))])


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"gesund": 3, "gesund.": 3}, "'gesund.', the label of images/3.png, .* of 'gesund'"),
        ({"malignant": 6, "malignnat": 2, "benign": 2}, "'malignnat', .* misspelling"),
        ({"Mass": 2, "Edema": 2, "Edema; Mass": 2}, "'Edema; Mass', .* list of findings"),
        ({"['a', 'b']": 2, "['a']": 2}, "list of findings"),
        ({"Mass+Edema": 2, "Edema+Mass": 2}, "list of findings"),
        ({"Mass": 2, "Edema": 2, "Edema Mass": 2}, "list of findings"),
        ({f"{size},5 mm": 2 for size in range(6)}, "measured numbers"),
        ({str(age): 2 for age in range(40, 52)}, "measured numbers"),
        ({str(row): 1 for row in range(12)}, "measured numbers"),
    ],
)
def test_what_only_looks_like_a_class_is_refused_unless_it_is_named(counts, message, tmp_path):
    labelled(tmp_path, counts)
    with pytest.raises(ValueError, match=message):
        data.load("classes", tmp_path, "all")
    assert data.load("classes", tmp_path, "all", classes=list(counts)).classes == list(counts)


def tally(counts):
    return class_names.tally((name, "") for name, count in counts.items() for _ in range(count))


@pytest.mark.parametrize(
    "pair",
    [
        *("benign/benigm", "benign/enign", "benign/ben1gn", "tumor/tumour", "mass/mas", "yes/yse"),
        *("no tumor/no_tumor", "ödem/odem", "1/01", "COVID-19/covid19", "pneumonia/pnuemonai"),
        *("grade 1/grde 1", "mass/mass?", "mass/**mass**", "0.5/0,5", "良性/良性."),
    ],
)
def test_a_slip_is_found(pair):
    meant, slip = pair.split("/")
    with pytest.raises(ValueError, match=re.escape(f"misspelling of {meant!r}")):
        class_names.require_classes(*tally({meant: 20, slip: 2}), True)


@pytest.mark.parametrize(
    "names",
    [
        *("grade1,grade2", "Grade II,Grade III", "stage IIa,stage IIb", "type_a,type_b", "T2,T2*"),
        *("ClassA,ClassB", "HER2+,HER2-,HER2", "-1,1,0", "1.5,15", "<5,>5", "3+4,4+3,3+3"),
        *("normal,abnormal", "typical,atypical", "male,female", "hypodense,hyperdense", "cat,car"),
        *("LSIL,HSIL", "microcalcification,macrocalcification", "tumor,no tumor", "良性,悪性"),
        *("0,0.5,1,2,3", "Nodule/Mass,Normal", "A+,A-,AB+,B+", "BI-RADS 4a,BI-RADS 4b"),
    ],
)
def test_similar_names_that_differ_are_classes(names, tmp_path):
    first, *others = names.split(",")
    labelled(tmp_path, {first: 7} | dict.fromkeys(others, 2))
    assert data.load("classes", tmp_path, "all").classes == sorted(names.split(","))


def test_many_numbered_classes_are_no_measurement():
    assert not class_names.are_measured(tally(dict.fromkeys(map(str, range(100)), 3))[0])


@pytest.mark.parametrize("name", ["masks", "train", "test", "images", "a|b"])
def test_a_class_may_have_any_name(name, tmp_path):
    for site in ("north", "south"):
        for folder in (name, "other"):
            save(tmp_path / site / folder / "0.png", np.zeros((2, 2), np.uint8))
    for layout, root in (("sites", tmp_path), ("classes", tmp_path / "north")):
        assert data.load(layout, root, "all").classes == sorted([name, "other"])


def with_column(root, header, cell):
    rows = [f"{index}.png,{index % 2},{cell(index)}\n" for index in range(6)]
    write(root, f"file,label,{header}\n" + "".join(rows), [f"{index}.png" for index in range(6)])


@pytest.mark.parametrize("header", ["MRN", "NHS Number", "PatID", "participant_id"])
def test_a_patient_is_known_by_other_names(header, tmp_path):
    with_column(tmp_path, header, lambda index: index // 2)
    assert data.load("classes", tmp_path, "all").patients == list("001122")


def test_a_released_run_keeps_its_patients_and_classes(tmp_path):
    write(
        tmp_path, "file,label,MRN,case\na,x|y,1,1\nb,x|y.,1,1\nc,z,2,2", ["a.png", "b.png", "c.png"]
    )
    (found,) = find("classes", tmp_path, released=True).read(["all"], LoadOptions())
    assert (found.patients, found.classes) == (None, ["x|y", "x|y.", "z"])


@pytest.mark.parametrize("header", ["case_id", "Patienten-Nr.", "anon_patient", "Study UID"])
def test_a_column_that_may_be_the_patient_is_asked_about(header, tmp_path):
    with_column(tmp_path, header, lambda index: index // 2)
    with pytest.raises(ValueError, match=f"patient={header}"):
        data.load("classes", tmp_path, "all")
    for answer, patients in ((header, list("001122")), ("", None)):
        found = data.load("classes", tmp_path, "all", columns={"patient": answer})
        assert found.patients == patients
    with_column(tmp_path, header, lambda index: index)
    assert data.load("classes", tmp_path, "all").patients is None


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (lambda: "x" * 1001, "the label has over 1,000"),
        (lambda: "x" * 100_001, "a cell has over 100,000"),
        (lambda: "x" * 30_000_000, "a cell has over 100,000"),
        (lambda: "," * 30_000_000, "the line over 1,000,000"),
        (lambda: '"' + "x\n" * 15_000_000, "a cell has over 100,000"),
    ],
)
def test_a_huge_cell_is_refused_before_it_is_read(cell, message, tmp_path):
    write(tmp_path, CLEAN)
    data.load("classes", tmp_path, "all")  # Its imports take memory too.
    write(tmp_path, CLEAN.replace(",0,", f",{cell()},"))
    tracemalloc.start()
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        data.load("classes", tmp_path, "all")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
