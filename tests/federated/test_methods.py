import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from fastkl import federated
from fastkl.federated import Moments
from fastkl.storage import files
from tests.federated.federations import (
    METHODS,
    SIZES,
    dataset,
    federation,
    network,
    scalar_run,
    trained,
    weights,
)


@pytest.mark.filterwarnings("ignore:the sites' inputs are skewed")
def test_fedavg_is_the_weighted_mean_of_torchs_sgd():
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    model, datasets = network(nn.BatchNorm1d(8)), [dataset(k, n) for k, n in enumerate(SIZES)]
    expected = copy.deepcopy(model).state_dict()
    for _ in range(2):
        states = []
        for data in datasets:
            local = copy.deepcopy(model)
            local.load_state_dict(expected)
            optimizer = torch.optim.SGD(local.parameters(), **options)
            for _ in range(3):
                optimizer.zero_grad()
                F.cross_entropy(local(data.tensors[0]), data.tensors[1]).backward()
                optimizer.step()
            states.append(local.state_dict())
        for name in expected:
            if expected[name].is_floating_point():
                expected[name] = sum(n * s[name] for n, s in zip(SIZES, states, strict=True)) / sum(
                    SIZES
                )
    trained("FedAvg", model=model, rounds=2, local_epochs=3, batch_size=100, **options)
    torch.testing.assert_close(model.state_dict(), expected)


def test_fedprox_by_hand_and_at_zero():
    # 0 → 0.1, then the gradient is (0.1 − 1) + 2·0.1.
    assert scalar_run(federated.FedProx(2), [(2, 1, 1)]) == pytest.approx(0.17)
    assert torch.equal(weights(trained(federated.FedProx(0))), weights(trained("FedAvg")))


def test_fednova_by_hand_and_with_equal_steps():
    # Changes of 0.1 in one step and 3·(1 − 0.9³) in three, at weights 1/4 and 3/4.
    expected = 2.5 * (0.25 * 0.1 + 0.75 * 3 * (1 - 0.9**3) / 3)
    assert scalar_run(federated.FedNova(), [(1, 1, 1), (3, 1, 3)]) == pytest.approx(expected)
    equal = {"sizes": (17, 20, 24)}
    torch.testing.assert_close(
        weights(trained("FedNova", **equal)), weights(trained("FedAvg", **equal))
    )
    assert federation(sizes=(80,))._state.schedule.effective_steps(0, 0) == pytest.approx(41.38106)


@pytest.mark.parametrize("options", [{}, {"participation": 0.5}, {"momentum": 0.5, "delay": 0.5}])
def test_scaffold_reaches_the_optimum_that_fedavg_misses(options):
    sites, optimum = [(6, 1, 1), (3, 2, -4)], (6 * 1 - 3 * 8) / (6 + 3 * 4)
    options = {"rounds": 150, "lr": 0.03, **options}
    assert scalar_run(federated.SCAFFOLD(), sites, **options) == pytest.approx(optimum, abs=1e-5)
    assert abs(scalar_run(federated.FedAvg(), sites, **options) - optimum) > 0.05


def test_fedrdn_trains_on_every_clients_pair_and_tests_on_its_own():
    run, seen = federation("FedRDN", rounds=1), []
    run._state.trainer._model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    list(run.run())
    sources = [dataset(k, n).tensors[0] for k, n in enumerate(SIZES)]
    pairs = [(x.mean((0, 2, 3)), x.flatten(2).std(2, correction=0).mean(0)) for x in sources]
    normalised = [(sources[0] - m.view(2, 1, 1)) / s.view(2, 1, 1) for m, s in pairs]
    torch.testing.assert_close(run.model_for(0)[0](sources[0]), normalised[0])
    distances = torch.stack(seen[:24])[:, None, None] - torch.stack(normalised)
    nearest = distances.abs().flatten(3).amax(3).amin(2).min(1)
    assert nearest.values.max() < 1e-5
    assert set(nearest.indices.tolist()) == {0, 1, 2}


def test_fedalign_aligns_every_client_to_the_weighted_mean():
    run = trained(federated.FedAlign(label_aware=False))
    sources = [dataset(k, n).tensors[0] for k, n in enumerate(SIZES)]
    target = Moments.average(map(Moments.of, sources), SIZES)
    torch.testing.assert_close(run.target.stacked(), target.stacked())
    for client, source in enumerate(sources):
        after = Moments.of(run.model_for(client)[0](source))
        torch.testing.assert_close(after.stacked(), target.stacked(), atol=0.05, rtol=0)


class Recording(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


def test_rho_keeps_the_statistics_samples_out_of_training():
    data = Recording(*dataset(0, 40).tensors)
    rounds = federation(federated.FedAlign(rho=0.25), datasets=[data]).run()
    data.read.clear()
    next(rounds)
    measured, trained_on = set(data.read[:-30]), set(data.read[-30:])
    assert (len(measured), len(trained_on), measured & trained_on) == (10, 30, set())


def test_delay_and_participation():
    run = federation("FedAvg", sizes=[800] * 10, delay=0.3, participation=0.3, rounds=30)
    schedule = run._state.schedule
    steps = [schedule.steps(round, client) for round in range(30) for client in range(10)]
    assert (min(steps), max(steps)) == (71, 100)
    cohorts = [schedule.cohort(round) for round in range(30)]
    assert {len(cohort) for cohort in cohorts} == {3}
    assert {client for cohort in cohorts for client in cohort} == set(range(10))
    assert next(run.run()).clients == cohorts[0]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_with_odd_clients_and_masks_change_nothing(method):
    options = {"sizes": (40, 0, 1, 9), "rounds": 24, "lr": 0.05}
    run, state = federation(method, **options), torch.get_rng_state()
    rounds = list(run.run())
    assert torch.equal(torch.get_rng_state(), state)
    assert rounds[-1].clients == [0, 2, 3]
    assert rounds[-1].loss < 0.7 * rounds[0].loss
    torch.testing.assert_close(
        weights(trained(method, secure=True, **options)), weights(run), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_run_resumes_exactly_and_may_be_extended(method, tmp_path):
    options = {"participation": 0.7, "delay": 0.3, "lr": lambda round: 0.05 / (1 + round)}
    trained(method, folder=tmp_path, rounds=3, **options)
    resumed = federation(method, folder=tmp_path, rounds=6, **options)
    assert [round.number for round in resumed.run()] == [4, 5, 6]
    assert torch.equal(weights(resumed), weights(trained(method, rounds=6, **options)))


@pytest.mark.parametrize("method", ["SCAFFOLD", "FedAlign"])
def test_a_crash_at_any_save_resumes_exactly(method, tmp_path, monkeypatch):
    expected, save = weights(trained(method, rounds=2)), files.save
    for fatal in range(1, 13):
        saves = iter(range(1, 100))

        def crashing(*arguments, saves=saves, fatal=fatal):
            if next(saves) == fatal:
                raise KeyboardInterrupt
            save(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(files, "save", crashing)
            trained(method, rounds=2, folder=tmp_path / str(fatal))
        assert torch.equal(
            weights(trained(method, rounds=2, folder=tmp_path / str(fatal))), expected
        )


def test_another_run_is_not_resumed(tmp_path):
    trained(folder=tmp_path, rounds=1)
    for change, message in [
        ({"lr": 0.5}, "disagree on the lr"),
        ({"sizes": (24, 37, 12)}, "clients' sizes"),
        ({"model": network(nn.LayerNorm(8))}, "different models"),
    ]:
        with pytest.raises(ValueError, match=message):
            federation(folder=tmp_path, **change)


def test_frozen_tied_and_unused_parameters():
    model = network(nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].weight = model[2].weight
    model[1].requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2))
    before = copy.deepcopy(model)
    trained("FedProx", model=model)
    assert torch.equal(model[1].weight, before[1].weight)
    assert torch.equal(model.unused, before.unused)
    assert not torch.equal(model[2].weight, before[2].weight)


def test_a_client_that_turns_nan_counts_as_zero():
    datasets = [dataset(0, 8), dataset(1, 8)]
    datasets[1].tensors[0][3] = math.nan
    with pytest.warns(RuntimeWarning, match="client 1's update is not finite"):
        run = trained("SCAFFOLD", datasets=datasets)
    assert weights(run).isfinite().all()


def test_a_thousand_clients_share_one_working_model():
    run = federation("FedAvg", datasets=[dataset(0, 2)] * 1000, rounds=1)
    assert len(next(run.run()).clients) == 1000
    assert not any(client._memory or client._trained for client in run._clients.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": [DataLoader(dataset(0, 4))]}, "covers no other sampler"),
        ({"datasets": [TensorDataset(torch.ones(3, 2))]}, r"a pair \(input, target\)"),
        ({"sizes": (0, 0)}, "no client has any samples"),
        ({"sizes": (5,), "secure": True}, "needs 2 clients"),
        ({"method": federated.FedAvg}, "such as FedAlign"),
        ({"rounds": 0}, "rounds must be at least 1"),
        ({"participation": 0}, r"participation must be in \(0, 1\]"),
        ({"delay": 1.5}, "delay must be in"),
        ({"lr": math.nan}, "lr must be positive"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        federation(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_gpu_gives_the_same_run(method):
    on_gpu = trained(method, model=network().cuda(), secure=True)
    torch.testing.assert_close(
        weights(on_gpu).cpu(), weights(trained(method, model=network())), atol=1e-4, rtol=0
    )
