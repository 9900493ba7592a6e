import shutil

import numpy as np
import pytest
import torch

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
        (lambda f: torch.save({"format": 2}, f / "client-0" / "step-2.pt"), "format version 2"),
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
