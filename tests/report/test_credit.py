from tests.data.formats import write_classes, write_idx
from tests.experiments.test_reproduce import Page
from tests.training.command import succeeds


def test_only_the_data_that_was_used_is_credited(tmp_path):
    write_idx(tmp_path, "MNIST")
    write_classes(tmp_path / "own")
    quick = "--model=mlp", "--epochs=1", "--clients=2", "--samples=20"
    succeeds("train", "--data=mnist", "--root", tmp_path, *quick, "--out", tmp_path / "run")
    succeeds("report", tmp_path / "run")
    credit = Page(tmp_path / "run" / "report.html").text.partition("Credit")[2]
    assert credit.strip() == "MNIST: LeCun, Cortes and Burges."

    own = "--data=classes", "--root", tmp_path / "own", "--out", tmp_path / "runs"
    succeeds("reproduce", "graphs", "--scale=smoke", "--method=QGM", *own)
    succeeds("report", tmp_path / "runs")
    text = Page(tmp_path / "runs" / "report.html").text
    assert 'These runs used the data "classes"' in text
    assert "Credit" not in text
