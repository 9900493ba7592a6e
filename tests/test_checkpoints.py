import shutil
import warnings

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import fastkl
from fastkl.topology import ring
from tests.helpers import Network, assert_identical, small_model


def opened(folder, **others):
    network = Network("qgm", ring(3))
    pairs = zip(network.models, network.optimizers, strict=True)
    return network, [fastkl.Checkpoints(folder, *pair, **others) for pair in pairs]


def fill(folder, steps):
    network, folders = opened(folder)
    assert [checkpoints.resume() for checkpoints in folders] == [0] * 3
    for _ in range(steps):
        network.run(1)
        for checkpoints in folders:
            checkpoints.save()
    return network


def names(folder, client=0):
    return sorted(file.name for file in (folder / f"client-{client}").iterdir())


def test_pruning_keeps_what_the_slowest_client_may_need(tmp_path):
    fill(tmp_path, 9)
    assert names(tmp_path) == [f"step-{step}.pt" for step in range(5, 10)]


def test_checkpoints_past_the_agreed_step_are_set_aside(tmp_path):
    fill(tmp_path, 3)
    (tmp_path / "client-2" / "step-3.pt").unlink()
    (tmp_path / "client-0" / "step-1 copy.pt").touch()
    network, folders = opened(tmp_path)
    assert [checkpoints.resume() for checkpoints in folders] == [2] * 3
    assert "step-3.abandoned" in names(tmp_path)
    assert_identical(network.run(2).weights(), Network("qgm", ring(3)).run(4).weights())


def test_other_state_and_the_random_generator_come_back(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    network, folders = opened(tmp_path, scaler=scaler)
    network.run(1)
    for checkpoints in folders:
        checkpoints.save()
    expected, scaler = torch.rand(3), torch.amp.GradScaler("cpu")
    opened(tmp_path, scaler=scaler)[1][0].resume()
    assert (scaler.get_scale(), torch.rand(3).tolist()) == (4, expected.tolist())
    with pytest.raises(ValueError, match=r"holds \['optimizer', 'model', 'scaler'\]"):
        opened(tmp_path)[1][0].resume()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(folder / "client-1"), r"clients \[1\] lack step 2"),
        (
            lambda folder: (folder / "client-0" / "step-2.pt").write_bytes(b"PK"),
            "can't read .*2.pt",
        ),
        (lambda f: torch.save({"format": 3}, f / "client-0" / "step-2.pt"), "format version 3"),
    ],
)
def test_a_damaged_folder_is_refused_and_left_as_it_is(damage, message, tmp_path):
    fill(tmp_path, 2)
    damage(tmp_path)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        opened(tmp_path)[1][0].resume()
    assert names(tmp_path) == ["step-0.pt", "step-1.pt", "step-2.pt"]


def test_a_half_mixed_step_is_kept_but_not_resumed_from(tmp_path):
    network, folders = opened(tmp_path)
    network.run(1)
    assert {checkpoints.save().name for checkpoints in folders} == {"step-1.pt"}
    network.peers[0].cut(1)
    with pytest.raises(fastkl.PeerError):
        network.run(1)
    assert [c.save().suffix for c in folders] == [".unmixed", ".unmixed", ".pt"]
    assert opened(tmp_path)[1][2].resume() == 1


def test_another_run_is_not_overwritten(tmp_path):
    fill(tmp_path, 2)
    with pytest.raises(FileExistsError, match=r"call resume\(\) first"):
        opened(tmp_path)[1][0].save()


def test_what_could_not_be_resumed_is_refused_when_saving(tmp_path):
    network = Network("qgm", ring(1))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(network.optimizers[0], factor=np.sqrt(0.5))
    checkpoints = fastkl.Checkpoints(
        tmp_path, *network.models, *network.optimizers, plateau=plateau
    )
    with pytest.raises(TypeError, match="numpy"):
        checkpoints.resume()


def test_a_lone_optimizer_is_refused(tmp_path):
    with pytest.raises(TypeError, match="with a peer"):
        fastkl.Checkpoints(tmp_path, model := small_model(), fastkl.KLAdam(model.parameters()))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def swap(a, b):
    a.rename(spare := a.with_name("spare"))
    b.rename(a)
    spare.rename(b)


@pytest.mark.parametrize(
    ("mix_up", "message"),
    [
        (lambda a, b: flip_a_bit(a / "client-1/step-2.pt"), "client-1/step-2.pt.*damaged"),
        (
            lambda a, b: shutil.copy(b / "client-1/step-2.pt", a / "client-1"),
            "another run.*client-1/step-2.pt",
        ),
        (lambda a, b: swap(a / "client-0", b / "client-0"), "client-0/step-0.pt is from another"),
        (lambda a, b: swap(a / "client-1", a / "client-2"), "client-1/step-0.pt belongs to an"),
        (
            lambda a, b: (a / "client-1/step-2.pt").rename(a / "client-1/step-3.pt"),
            "client-1/step-3.pt was renamed: its step is 2",
        ),
    ],
)
def test_a_file_that_is_out_of_place_is_named(mix_up, message, tmp_path):
    fill(tmp_path / "a", 2)
    fill(tmp_path / "b", 2)
    mix_up(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ValueError, match=message):
        [checkpoints.resume() for checkpoints in opened(tmp_path / "a")[1]]
    assert not list(tmp_path.rglob("*.abandoned"))


def test_runs_that_never_called_resume_are_told_apart(tmp_path):
    for name in "ab":
        network, folders = opened(tmp_path / name)
        network.run(1)
        for checkpoints in folders:
            checkpoints.save()
    shutil.copy(tmp_path / "b/client-2/step-1.pt", tmp_path / "a/client-2")
    assert opened(tmp_path / "b")[1][0].resume() == 1
    with pytest.raises(ValueError, match=r"clients \[2\] hold checkpoints from another run"):
        opened(tmp_path / "a")[1][0].resume()


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("first", [0, 1])
def test_of_two_runs_in_one_folder_the_first_to_save_goes_on(first, steps, tmp_path):
    fill(tmp_path, steps)
    runs = [opened(tmp_path) for _ in range(2)]
    for network, folders in runs:
        assert [checkpoints.resume() for checkpoints in folders] == [steps] * 3
        network.run(1)
    for checkpoints in runs[first][1]:
        checkpoints.save()
    with pytest.raises(RuntimeError, match=r"client-0 has changed .* another run is writing"):
        runs[1 - first][1][0].save()
    assert [checkpoints.resume() for checkpoints in runs[1 - first][1]] == [steps + 1] * 3
    runs[1 - first][1][0].save()


def warm_up_then_cosine(optimizer, switch=2, length=10):
    parts = lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, length)
    return lr_scheduler.SequentialLR(optimizer, list(parts), [switch])


SCHEDULES = [
    (lambda o, x=10: lr_scheduler.CosineAnnealingLR(o, x), "T_max was 10, and is now 3"),
    (lambda o, x=10: lr_scheduler.MultiStepLR(o, [x]), "milestones was"),
    (lambda o, x=10: lr_scheduler.OneCycleLR(o, 0.1, x * 10), "total_steps was 100"),
    (lambda o, x=10: lr_scheduler.LambdaLR(o, lambda t: 1 / (x + t)), "function gave"),
    (lambda o, x=10: warm_up_then_cosine(o, length=x), r"scheduler\[1\].T_max was 10"),
    (lambda o, x=2: warm_up_then_cosine(o, switch=x), "milestones was"),
    (lambda o, x=1: o.param_groups[0].update(lr=x), r"lr was \[1\], and is now \[3\]"),
]


@pytest.mark.parametrize(("build", "message"), SCHEDULES)
def test_another_learning_rate_schedule_is_noticed(build, message, tmp_path):
    def train(*changed):
        network = Network("expectation", ring(1))
        scheduler = build(network.optimizers[0], *changed)
        others = {} if scheduler is None else {"scheduler": scheduler}
        checkpoints = fastkl.Checkpoints(tmp_path, *network.models, *network.optimizers, **others)
        checkpoints.resume()
        for _ in range(2):
            network.run(1)
            if scheduler is not None:
                scheduler.step()
        checkpoints.save()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*another learning-rate schedule")
        train()
        train()
    with pytest.warns(UserWarning, match=f"step-4.pt has another learning-rate .*{message}"):
        train(3)
