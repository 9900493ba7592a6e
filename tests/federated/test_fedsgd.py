"""FedSGD, and privacy for patients."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fastkl import PeerError, privacy
from fastkl.federated import FedAlign, FedAvg, Federation, FedSGD, Privacy
from fastkl.federated.modes import record_level
from tests.federated.federations import (
    SIZES,
    ZEROS,
    Failing,
    dataset,
    federation,
    linear_run,
    network,
    trained,
    weights,
)


@pytest.mark.parametrize(
    ("options", "pooled_optimizer"),
    [
        ({}, partial(torch.optim.SGD, lr=0.01)),
        (
            {"lr": 0.3, "momentum": 0.9, "weight_decay": 0.1, "batch_size": 7, "secure": True},
            partial(torch.optim.SGD, lr=0.3, momentum=0.9, weight_decay=0.1),
        ),
        ({"server_optimizer": partial(torch.optim.SGD, lr=0.2)}, partial(torch.optim.SGD, lr=0.2)),
        ({"server_optimizer": torch.optim.AdamW}, torch.optim.AdamW),
        (
            {"lr": 0.5, "server_optimizer": partial(torch.optim.SGD, lr=0.2, momentum=0.5)},
            partial(torch.optim.SGD, lr=0.1, momentum=0.5),
        ),
    ],
)
def test_it_is_pooled_training_and_resumes(options, pooled_optimizer, tmp_path):
    datasets = [dataset(client, size) for client, size in enumerate(SIZES)]
    model, pooled = network(), network()
    inputs, targets = (torch.cat(part) for part in zip(*(d.tensors for d in datasets), strict=True))
    optimizer, found, expected = pooled_optimizer(pooled.parameters()), [], []
    for rounds in (2, 5):
        options |= {"rounds": rounds, "folder": tmp_path}
        run = Federation(model, F.cross_entropy, datasets, FedSGD(1), **options)
        found += [round.loss for round in run.run()]
    for _ in range(5):
        optimizer.zero_grad()
        (loss := F.cross_entropy(pooled(inputs), targets)).backward()
        optimizer.step()
        expected.append(loss.item())
    torch.testing.assert_close(model.state_dict(), pooled.state_dict())
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_sample_is_never_empty_and_weighs_as_its_client():
    found, _ = linear_run([[1] * 2, [5] * 18], None, width=1, method=FedSGD(0.1))
    assert float(found) == pytest.approx(0.1 * 1 + 0.9 * 5)


@pytest.mark.parametrize(
    ("secure", "colluding", "variance", "trusted"),
    [(False, 1, 3, "nobody"), (True, 0, 1, "follow the protocol"), (True, 1, 3 / 2, "all but 1")],
)
def test_the_step_gets_the_noise_that_was_charged(secure, colluding, variance, trusted):
    setting = Privacy("record", 1, 1e-5, clip=2, colluding=colluding)
    noise, guarantee = linear_run(ZEROS, setting, method=FedSGD(0.5), rounds=4, secure=secure)
    needed = 2 * privacy.calibrate(1, 4, 1e-5, sampling_rate=0.5) / (0.5 * 10)
    assert noise.std() == pytest.approx(2 * needed * math.sqrt(variance), rel=0.03)
    assert 0.98 < guarantee.epsilon <= 1
    assert trusted in guarantee.trusted


def test_after_a_dropout_the_shares_grow_and_the_lost_attempt_stays_charged():
    datasets = [Failing(torch.zeros(5, 1), torch.zeros(5)) for _ in range(3)]
    model = nn.Linear(1, 20_000, bias=False)
    setting = Privacy("record", 1, 1e-5, colluding=0)
    options = {"rounds": 4, "lr": 1.0, "privacy": setting, "secure": True}
    run = Federation(model, lambda y, _: y.sum(), datasets, FedSGD(1), **options)
    rounds = run.run()
    next(rounds)
    datasets[2].error, before = PeerError("gone"), model.weight.detach().clone()
    with pytest.warns(UserWarning, match="dropped out"):
        assert next(rounds).clients == [0, 1]
    step = (model.weight.detach() - before).std()
    assert step == pytest.approx(privacy.calibrate(1, 4, 1e-5) / 10, rel=0.03)
    with pytest.warns(UserWarning, match="budget is spent after 3 rounds"):
        list(rounds)
    assert run.guarantee.epsilon == pytest.approx(1)


@pytest.mark.parametrize("option", [{"local_epochs": 2}, {"participation": 0.5}, {"delay": 0.1}])
def test_settings_of_local_training_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        federation(FedSGD(), **option)


def test_a_hook_that_would_never_run_is_refused():
    with pytest.raises(TypeError, match="never call upload"):
        type("Signs", (FedSGD,), {"upload": lambda self, context, change: change.sign()})


def with_patients(data, patients):
    data.patients = patients
    return data


def step_of(data, unit, method):
    """The seeded noise is the same for every data set of a size."""
    setting = Privacy(unit, 1, 1e-5, clip=0.5, seed=0)
    options = {"rounds": 1, "lr": 1.0, "momentum": 0, "batch_size": 99}
    return weights(trained(method, model=network(), datasets=[data], privacy=setting, **options))


@pytest.mark.parametrize("method", [FedAvg(), FedSGD(1)])
@pytest.mark.parametrize("rows", [1, 3, 99])
def test_a_patient_is_the_clipped_mean_of_their_gradients(method, rows, monkeypatch):
    monkeypatch.setattr(record_level, "_GRADIENT_ELEMENTS", rows * 179)
    patients = np.array(list("abacccccdb"))
    inputs, targets = dataset(0, 10).tensors
    total = 0
    for patient in "abcd":
        model = network()
        F.cross_entropy(model(inputs[patients == patient]), targets[patients == patient]).backward()
        gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
        total = total + privacy.clip(gradient, 0.5)
    found = step_of(with_patients(TensorDataset(inputs, targets), patients), "patient", method)
    with pytest.warns(RuntimeWarning, match="not finite"):
        noise = step_of(TensorDataset(inputs[:4] * math.nan, targets[:4]), "record", method)
    torch.testing.assert_close(4 * (noise - found), total.double(), atol=1e-5, rtol=0)


def test_patients_are_drawn_whole():
    """One patient of 50 samples is in a step with all of them or with none."""
    data = TensorDataset(torch.tensor([0.0, 2.0]).repeat(25)[:, None], torch.zeros(50))
    model, setting = nn.Linear(1, 1, bias=False), Privacy("patient", 1, 1e-5, clip=2, seed=0)
    steps = []
    for scale in (1, 0):
        nn.init.zeros_(model.weight)
        own = with_patients(TensorDataset(data.tensors[0] * scale, data.tensors[1]), [7] * 50)
        options = {"rounds": 12, "lr": 0.5, "privacy": setting}
        run = Federation(model, lambda y, _: -y.mean(), [own], FedSGD(0.5), **options)
        steps.append(np.diff([0, *(model.weight.item() for _ in run.run())]))
    assert set((steps[0] - steps[1]).round(3).tolist()) == {0, 1}
    assert "for each patient" in str(run.guarantee)


def test_a_patient_moves_the_statistics_no_more_than_one_image():
    found = []
    for value in (0.0, 1.0):
        inputs, targets = dataset(0, 40).tensors
        inputs[:31] = value
        data = with_patients(TensorDataset(inputs, targets), [0] * 31 + list(range(1, 10)))
        setting = Privacy("patient", 1, 1e-5, seed=0)
        run = trained(FedAlign(), datasets=[data], privacy=setting, rounds=1, batch_size=10)
        found.append(run._clients[0]._memory["histogram"])
    # Replacing one of ten patients moves all their mass, in both channels.
    assert float((found[0] - found[1]).norm()) == pytest.approx(2 / 10)


def test_patient_ids_are_found_through_subsets_and_in_any_column_type():
    plain = with_patients(dataset(0, 6), ["1", "2", "1", "3", "2", "1"])
    expected = step_of(plain, "patient", FedSGD(1))
    columns = (
        torch.tensor([1, 2, 1, 3, 2, 1]),
        np.array([1.0, 2, 1, 3, 2, 1]),
        [1, 2, "1", 3, "2 ", 1],
    )
    for ids in columns:
        data = with_patients(copy.copy(plain), ids)
        joined = ConcatDataset([Subset(data, [0, 1]), Subset(data, range(2, 6))])
        assert torch.equal(step_of(joined, "patient", FedSGD(1)), expected)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (None, "attribute `patients`"),
        ([1, 2], "3 samples, but 2 patient ids"),
        (["a", " ", "b"], "sample 1 of client 0 has no patient id"),
        ([1, 2, None], "sample 2"),
        ([1.0, math.nan, 2.0], "sample 1"),
    ],
)
def test_missing_patient_ids_are_refused(ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step_of(with_patients(dataset(0, 3), ids), "patient", FedAvg())
