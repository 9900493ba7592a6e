import errno
import sys
from collections import defaultdict

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer
from tensorboard.summary.writer.record_writer import RecordWriter

from fastkl.report.tensorboard import mirroring
from fastkl.training.config import parse
from fastkl.training.folder import RunFolder
from fastkl.training.train import train
from tests.data.formats import write_classes, write_masks
from tests.deployment import members
from tests.experiments.test_reproduce import Page
from tests.training.command import fails, succeeds

SITES = "St. Mary's", "Zürich"


@pytest.fixture
def settings(tmp_path):
    for seed, name in enumerate(SITES):
        write_classes(tmp_path / "sites" / name, count=10, seed=seed)
    quick = {"model": "mlp", "batch_size": 4, "epochs": 2, "evaluations": 4}
    return {"data": "sites", "root": str(tmp_path / "sites"), **quick}


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def events(run):
    """Every step and value in the files, by tag. A TensorBoard would hide some that are doubled."""
    found = defaultdict(list)
    for file in sorted((run.path / "tensorboard").glob("*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, value.simple_value))
    return found


def assert_mirrored(run, sites, metric="accuracy"):
    found, lines = events(run), run.metrics()
    assert lines
    for name in ("loss", metric):
        assert found[name] == [(line["step"], pytest.approx(line[name])) for line in lines]
    for place, site in enumerate(sites):
        own = [(line["step"], pytest.approx(line["clients"][place][metric])) for line in lines]
        assert found[f"{metric}/{site}"] == own


def test_it_is_written_only_if_asked_and_then_also_for_a_finished_run(settings, tmp_path):
    run = RunFolder(tmp_path / "run")
    succeeds("train", *flags(settings), "--out", run.path)
    assert not events(run)
    for _ in range(2):
        succeeds("train", *flags(settings), "--out", run.path, "--tensorboard")
        assert_mirrored(run, SITES)


def test_it_is_live_and_a_resume_doubles_and_loses_no_step(settings, tmp_path, monkeypatch):
    # Files of one second are read in the order of this number as text, where 10 comes before 9.
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(0))
    config, run = parse(settings), RunFolder(tmp_path / "run")
    running = EventAccumulator(str(run.path / "tensorboard"))

    def go(until, on):
        def watch(done, total, line):
            if on and run.metrics():
                assert_mirrored(run, SITES)
                running.Reload()
            # Its line is written and its checkpoint is not, so the step comes again.
            if line and done == until:
                raise KeyboardInterrupt

        with mirroring(run, watch, on) as watching:
            train(config, run, watching)

    for until, on in ((2, False), (4, True), (6, True)):
        with pytest.raises(KeyboardInterrupt):
            go(until, on)
    go(None, True)
    assert_mirrored(run, SITES)
    assert [event.step for event in running.Tensors("loss")] == [2, 4, 6, 8]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_write_that_fails_stops_nothing_and_is_made_good(settings, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def watch(done, *_):
        if done == 3:
            monkeypatch.setattr(RecordWriter, "write", full)
        if done == 7:
            monkeypatch.undo()

    run = RunFolder(tmp_path / "run")
    with pytest.warns(UserWarning, match="No space"), mirroring(run, watch, True) as watching:
        train(parse(settings), run, watching)
    assert_mirrored(run, SITES)


def test_without_the_library_it_is_refused_before_training(settings, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch.utils.tensorboard", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    message = fails("train", *flags(settings), "--out", tmp_path / "run", "--tensorboard")
    assert "needs tensorboard: in a clone, pip install '.[tensorboard]'" in message
    assert not (tmp_path / "run").exists()


def test_a_real_study_of_masks_has_its_events_and_its_reports(tmp_path):
    for name in SITES:
        write_masks(tmp_path / "hospitals" / name, 25)
    masks = {"data": "masks", "classes": ["background", "polyp"], "model": "small-unet", "size": 16}
    members.init(tmp_path, SITES, method="FedAvg", rounds=2, **masks)
    everyone = "coordinator", *SITES
    members.finish([members.start(tmp_path, name, "--tensorboard") for name in everyone])
    lead, site = (RunFolder(tmp_path / "runs" / name) for name in everyone[:2])
    assert_mirrored(lead, SITES, "dice")
    assert [step for step, _ in events(site)[f"dice/{SITES[0]}"]] == [1, 2]
    for run in (lead, site):
        succeeds("report", run.path, "--images")
        text = Page(run.path / "report.html").text
        assert "outlines polyp in images" in text
        assert f"Dice overlap is {run.read('result.json')['dice']:.3f}" in text
        assert ("the true mask in white" in text) == (run is site)
        assert str(tmp_path) not in text
