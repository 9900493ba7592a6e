"""A study without a server, in which one site is late, faulty, or has another processor."""

import errno
import functools
import itertools
import time

import numpy as np
import pytest
import torch
from torch import nn

import fastkl
from fastkl.storage import files
from fastkl.training import networks, schedule
from fastkl.training.config import for_real_sites, parse
from fastkl.training.folder import RunFolder
from fastkl.training.gossip_training import GossipTraining
from fastkl.training.job import Job
from fastkl.training.loop import TrainingLoop
from fastkl.training.task import Classification
from tests.data.formats import write_classes
from tests.deployment import members
from tests.deployment.members import arguments, init, write_sites
from tests.helpers import flat
from tests.network.support import until
from tests.training.command import fails

PAIR = "north", "east"


def result(folder, name):
    return RunFolder(folder / "runs" / name).read("result.json")


def spoil(factors, monkeypatch=None):
    """Multiplies this process's nth loss by `factors[n]`."""
    loss, count = Classification.loss, itertools.count()

    def spoilt(*given):
        return loss(*given) * factors.get(next(count), 1)

    (monkeypatch.setattr if monkeypatch else setattr)(Classification, "loss", spoilt)


def have_accidents():
    """Weights that are seeded as on another processor, a bad gradient and a huge one."""
    build = networks.build

    def rounded_otherwise(*given, **options):
        model = build(*given, **options)
        for param in model.parameters():
            param.data = param.nextafter(torch.ones(()))
        return model

    networks.build = rounded_otherwise
    spoil({1: torch.nan, 5: 1e12})


def test_a_faulty_site_is_recorded_and_spoils_nothing(tmp_path):
    write_sites(tmp_path, PAIR)
    init(tmp_path, PAIR, epochs=2, evaluations=2)
    started = [members.start(tmp_path, name) for name in ("coordinator", "east")]
    members.finish([*started, members.start(tmp_path, "north", prepare=have_accidents)])
    central, north = result(tmp_path, "coordinator"), {"counted": 6, "not_finite": 1}
    assert central["participation"] == {"east": {"counted": 7}, "north": north}
    assert (central["step"], central["planned"], central["diverged"]) == (7, 7, False)
    assert central["epoch"] == 13 * 8 / 56
    assert result(tmp_path, "north")["participation"] == {"north": north}
    assert "north counted in 6 of 7 steps (1 not finite)" in started[0].log.read_text()
    assert members.same_weights(*(tmp_path / "runs" / name for name in PAIR))


def wait_for_west(folder):
    """In a site's process: from its third step on, it dawdles until west has taken one."""
    step = TrainingLoop.step

    def dawdling(loop, number):
        if number == 2:
            (folder / "begun").touch()
            until(lambda: "west has connected" in (folder / "coordinator.log").read_text())
        if number >= 2 and "west" not in loop._optimizers[0].peer.members:
            time.sleep(1)
        return step(loop, number)

    TrainingLoop.step = dawdling


def test_a_large_site_that_comes_late_lengthens_the_study(tmp_path):
    write_sites(tmp_path, PAIR)
    write_classes(tmp_path / "hospitals" / "west", count=60, seed=2)
    init(tmp_path, epochs=8, quorum=2, timeout=8, evaluations=2)
    started = [
        members.start(tmp_path, "north", prepare=functools.partial(wait_for_west, tmp_path)),
        *(members.start(tmp_path, name) for name in ("east", "coordinator")),
    ]
    try:
        until((tmp_path / "begun").exists)
        started.append(members.start(tmp_path, "west"))
    finally:
        members.finish(started)
    central, images = result(tmp_path, "coordinator"), 24 + 32 + 96
    assert central["step"] == central["planned"] == -(-images // 3)
    assert central["participation"]["west"]["absent"] >= 2
    batches = sum(own["counted"] for own in central["participation"].values())
    assert central["epoch"] == result(tmp_path, "west")["epoch"] == batches * 8 / images < 8
    assert members.same_weights(*(tmp_path / "runs" / name for name in ("west", "coordinator")))


def fill_the_disk():
    """In a member's process: its first checkpoint after the start can't be written."""
    save = files.save

    def full(file, version, content, label):
        if label.get("step") or content.get("report", [0])[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(file, version, content, label)

    files.save = full


def test_the_others_wait_for_a_member_whose_disk_is_full(tmp_path):
    write_sites(tmp_path, PAIR)
    init(tmp_path, PAIR, epochs=2, evaluations=2)
    unlucky = "coordinator", "north"
    started = [members.start(tmp_path, name, prepare=fill_the_disk) for name in unlucky]
    started.append(members.start(tmp_path, "east"))
    try:
        for place, name in enumerate(unlucky):
            assert started[place].wait() == 1
            assert "No space left" in started[place].log.read_text()
            started[place] = members.start(tmp_path, name)
    finally:
        members.finish(started)
    assert list(result(tmp_path, "coordinator")["participation"].values()) == [{"counted": 7}] * 2


def rehearsal(folder, released=False, **settings):
    settings = {"data": "sites", "root": str(folder / "hospitals"), "model": "mlp", **settings}
    return GossipTraining(Job.of(parse(for_real_sites(settings))), None, released)


@pytest.mark.parametrize("method", ["RelayAdam", "CorrectedAdam", "KLAdam", "QGM"])
def test_how_wild_a_gradient_is_makes_no_difference(method, tmp_path, monkeypatch):
    write_sites(tmp_path)
    found = []
    for factor in (1e10, 1e15):
        with monkeypatch.context() as patch:
            spoil({4: factor, 8: torch.inf}, patch)
            training = rehearsal(tmp_path, method=method, batch_size=8, epochs=2, size=8)
            list(training.run())
        assert training.evaluate()[0]["loss"] < 1e4
        with pytest.warns(UserWarning, match="not finite in 1 of the steps of west"):
            final = training.finish()
        assert not final.summary["diverged"]
        found.append(flat(final.model))
    assert (found[0] - found[1]).norm() < 0.01 * (found[0] - flat(training._job.model)).norm()


def test_a_sites_batches_do_not_depend_on_the_others(tmp_path):
    write_sites(tmp_path)
    training = rehearsal(tmp_path, augment=True, size=8)
    parts = training._job.parts
    indices, crops = training._draws(parts, [0, 1, 2])
    alone = training._draws([None, parts[1], None], [1])
    torch.testing.assert_close(alone, (indices[:, 1:2], crops[:, 1:2]))
    assert np.array_equal(indices[:, 1].flatten()[: len(parts[1])].sort().values, np.sort(parts[1]))
    assert not torch.equal(crops[:, 0], crops[:, 1])
    earlier = rehearsal(tmp_path, released=True, size=8)._draws(parts, [0, 1, 2])[0]
    assert torch.equal(earlier, schedule.batch_indices(parts, training.steps, 32, 0))


def live(shape, classes):
    return nn.Sequential(nn.BatchNorm2d(shape[0]), nn.Flatten(), nn.LazyLinear(classes))


def frozen(shape, classes):
    return fastkl.freeze_batchnorm(live(shape, classes))


@pytest.mark.parametrize("method", ["RelayAdam", "FedAvg"])
def test_live_batchnorm_is_refused_before_training(method, tmp_path):
    write_sites(tmp_path)
    init(tmp_path, model=f"{__name__}:frozen", method=method)
    for study in tmp_path.rglob("study.toml"):
        study.write_text(study.read_text().replace(":frozen", ":live"))
    again = "--sites=a,b", "--address=127.0.0.1:1", f"--out={tmp_path / 'other'}"
    for command in (
        ("network", "init", tmp_path / "study.toml", *again),
        arguments(tmp_path, "coordinator"),
        arguments(tmp_path, "north"),
    ):
        assert "has a live BatchNorm, its layer '0'" in fails(*command)
    assert not any((tmp_path / name).exists() for name in ("other", "runs"))
