import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from fastkl.federated import Alignment, FedAlign, Federation, Moments, PaperPrivacy, Privacy
from fastkl.federated.alignment import labels, release
from fastkl.federated.alignment.by_class import SiteClasses
from tests.federated.federations import WHOLE, dataset, federation, trained, weights

pytestmark = pytest.mark.filterwarnings("ignore:with . clients")

MIXES = (8, 1, 1), (1, 8, 1), (1, 2, 7), (4, 3, 3)
SCANNERS = (1.0, 0.0), (0.7, 0.25), (0.8, 0.0), (0.9, 0.1)
AWARE, PLAIN = FedAlign(2, label_aware=True), FedAlign(2, label_aware=False)


def scene(mix, times=20, seed=0):
    """The higher a class's number, the brighter it is."""
    classes = torch.arange(3).repeat_interleave(torch.tensor(mix) * times)
    texture = torch.rand(len(classes), 2, 3, 3, generator=torch.Generator().manual_seed(seed))
    return 0.1 + 0.6 * texture + 0.1 * classes.view(-1, 1, 1, 1), classes


def sites(times=20):
    scenes = [scene(mix, times, seed) for seed, mix in enumerate(MIXES)]
    return [
        TensorDataset(gain * images + offset, classes)
        for (images, classes), (gain, offset) in zip(scenes, SCANNERS, strict=True)
    ]


def disagreement(run, curves=None):
    """How differently one scene reaches the model through each site's scanner and map."""
    curves = curves or [lambda x, g=gain, o=offset: g * x + o for gain, offset in SCANNERS]
    images = scene((1, 1, 1))[0]
    seen = torch.stack([run.model_for(k)[0](curve(images)) for k, curve in enumerate(curves)])
    return float((seen - seen.mean(0)).square().mean().sqrt() / seen.mean(0).std())


def aligned(method, datasets=None, **options):
    return trained(method, datasets=datasets or sites(), rounds=1, batch_size=10**5, **options)


def test_the_scanners_are_undone_and_the_classes_are_kept():
    assert disagreement(aligned(AWARE, sites(100))) < 0.02
    assert disagreement(aligned(PLAIN)) > 0.2


def test_four_moments_undo_a_gamma_too():
    curves = [lambda x, gamma=gamma: x**gamma for gamma in (0.5, 1, 1.5, 2)]
    scenes = [scene(mix, 50, seed) for seed, mix in enumerate(MIXES)]
    data = [TensorDataset(curve(x), y) for curve, (x, y) in zip(curves, scenes, strict=True)]
    bent = disagreement(aligned(FedAlign(label_aware=True), data), curves)
    assert bent < 0.05
    assert bent < disagreement(aligned(AWARE, data), curves) / 2


def test_with_one_mix_of_classes_it_is_plain_fedalign():
    data = [
        TensorDataset(gain * scene((3, 2, 1), seed=k)[0] + offset, scene((3, 2, 1))[1])
        for k, (gain, offset) in enumerate(SCANNERS)
    ]
    torch.testing.assert_close(weights(aligned(AWARE, data)), weights(aligned(PLAIN, data)))


@pytest.mark.parametrize("public", [None, Moments(0, 1, 0, 2)])
def test_a_new_site_without_labels_takes_the_pooled_shares(public):
    run = aligned(FedAlign(2, label_aware=True, target=public))
    pooled = 0.5 * scene(np.sum(MIXES, 0), seed=9)[0]
    for client in range(4):
        torch.testing.assert_close(
            run.model_for(client)[0].target.stacked(),
            run.target.stacked().expand(4, 2),
            rtol=1e-6,
            atol=1e-6,
        )
    new, images = Alignment.fit(pooled, run.target, 2), scene((1, 1, 1))[0]
    expected = run.model_for(0)[0](images)
    assert (new(0.5 * images) - expected).abs().max() < 0.05 * expected.std()


def test_masks_change_nothing():
    torch.testing.assert_close(weights(aligned(AWARE, secure=True)), weights(aligned(AWARE)))


@pytest.mark.parametrize(("unit", "secure"), [("record", False), ("patient", True)])
def test_two_noised_histograms_are_all_that_it_releases(unit, secure):
    data = sites(100)
    for each in data:
        each.patients = [index // 2 for index in range(len(each))]
    run = aligned(AWARE, data, privacy=Privacy(unit, 30, 1e-5, seed=0), secure=secure)
    assert disagreement(run) < 0.1
    assert [sum(n for *_, n in spent) for spent in run._state.spent.values()] == [3] * 4
    assert run.guarantee.epsilon == pytest.approx(30)


def test_one_pass_serves_at_client_level():
    """Nearly without noise, which takes thousands of sites."""
    run = aligned(AWARE, privacy=PaperPrivacy(1e4, 1e-5, seed=0))
    assert disagreement(run) < 0.6 * disagreement(aligned(PLAIN))
    assert run.target.mean.tolist() == pytest.approx([0.51, 0.51], abs=0.02)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("goal", [None, "released"])
def test_client_level_pays_for_one_sum_and_shrinks_what_the_noise_drowns(secure, goal):
    method = FedAlign(2, label_aware=True, target=goal)
    run = aligned(method, privacy=Privacy("client", 1, 1e-5, seed=0), secure=secure)
    assert {sum(n for *_, n in spent) for spent in run._state.spent.values()} == {2}
    assert run.guarantee.epsilon == pytest.approx(1)
    assert run._state.statistics[4:].abs().max() < 0.05


def test_what_a_client_sends_at_client_level_is_within_its_bound():
    classes = torch.arange(40) % 2
    apart = TensorDataset(classes.view(-1, 1, 1).expand(-1, 3, 5).float(), classes)
    assert SiteClasses.measured(apart, 2).bounded_sums().norm() <= AWARE.statistics_bound(3)


class Mixing(TensorDataset):
    def __getitems__(self, indices):
        images, targets = self[indices]
        return list(zip(images / images.max(), targets, strict=True))


@pytest.mark.filterwarnings("ignore:many of a client's targets")
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "statistic",
    [release.CHEBYSHEV, release.HISTOGRAM, release.CLASS_HISTOGRAM._replace(classes=3)],
)
def test_one_record_or_patient_moves_a_sum_by_at_most_its_bound(statistic, grouped):
    images, classes = dataset(0, 70).tensors
    groups = np.split(np.random.default_rng(0).permutation(70), [9, 10, 40])
    if not grouped:
        groups = list(np.arange(70)[:, None])
    rest = np.sort(np.concatenate(groups[1:]))
    others = [np.searchsorted(rest, group) for group in groups[1:]]

    def total(images, targets, groups):
        return statistic.mean(Mixing(images, targets), (0, 1), 1, groups if grouped else None)

    moves = []
    for value, weights_ in (1e6, (0, 1, 0)), (math.nan, (5, 5, -3)), (0.3, (math.inf, 0, math.nan)):
        changed, targets = images.clone(), F.one_hot(classes, 3).float()
        changed[groups[0]], targets[groups[0]] = value, torch.tensor(weights_).float()
        moved = total(changed, targets, groups) - total(changed[rest], targets[rest], others)
        moves.append(float(moved.norm()))
    assert max(moves) == pytest.approx(statistic.bound(2))


@pytest.mark.parametrize("groups", [[[0, 1], [1, 2, 3]], [[0, 1], [2]], [[0, 1], [2, 3, 4]]])
def test_groups_must_hold_each_image_once(groups):
    with pytest.raises(ValueError, match="exactly one group"):
        release.HISTOGRAM.mean(dataset(0, 4), (0, 1), 2, list(map(np.array, groups)))


def test_the_forms_of_a_label_agree():
    classes = torch.tensor([0, 1, 1, -100])
    expected = torch.tensor([[1.0, 0], [0, 1], [0, 1], [0, 0]]).double()
    for form in classes, classes[:, None], classes.float(), classes.float()[:, None], expected:
        assert torch.equal(labels.memberships(form, 2), expected)
    assert labels.count_classes(nn.Linear(4, 1), torch.ones(1, 4)) == 2


def test_unused_classes_empty_sites_and_constant_channels_do_no_harm():
    data = [*sites(), TensorDataset(torch.zeros(0, 2, 3, 3), torch.zeros(0).long())]
    for each in data:
        each.tensors[0][:, 1] = 7
    run = aligned(FedAlign(2, label_aware=True, classes=5), data)
    assert (
        disagreement(
            run,
            [
                lambda x, g=g, o=o: torch.stack([g * x[:, 0] + o, x[:, 1] * 0 + 7], 1)
                for g, o in SCANNERS
            ],
        )
        < 1e-3
    )
    assert weights(run).isfinite().all()


def test_targets_that_are_no_classes_are_refused_before_anything_is_charged():
    masks = TensorDataset(torch.rand(4, 1, 2, 2), torch.rand(4, 1, 2, 2))
    with pytest.raises(ValueError, match=r"class's number.*shape \[1, 2, 2\]"):
        Federation(nn.Conv2d(1, 1, 1), F.mse_loss, [masks], AWARE, rounds=1)
    maps = TensorDataset(torch.rand(4, 1, 2, 2), torch.zeros(4))
    for model in nn.Conv2d(1, 1, 1), nn.Conv2d(3, 1, 1):
        with pytest.raises(ValueError, match=r"FedAlign\(classes="):
            Federation(model, F.mse_loss, [maps], AWARE, rounds=1)
    ages = TensorDataset(torch.rand(4, 1), torch.rand(4, 1) + 40)
    with pytest.warns(UserWarning, match="none of the classes 0 to 1"):
        list(Federation(nn.Linear(1, 1), F.mse_loss, [ages], AWARE, rounds=1).run())


@pytest.mark.parametrize(
    "method", [AWARE, FedAlign(2, label_aware=True, rho=0.3, paper_rho=0.5, resplit=True)]
)
def test_a_resumed_run_equals_an_unbroken_one(method, tmp_path):
    next(federation(method, folder=tmp_path, rounds=2).run())
    resumed = trained(method, folder=tmp_path, rounds=2)
    assert torch.equal(weights(resumed), weights(trained(method, rounds=2)))
    with pytest.raises(ValueError, match="method"):
        federation(PLAIN, folder=tmp_path, rounds=2)


class Watched(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.reads = []

    def __getitems__(self, indices):
        self.reads.append(frozenset(indices))
        return [self[index] for index in indices]


@pytest.mark.parametrize("resplit", [False, True])
@pytest.mark.parametrize(("rho", "measured", "used"), [(None, 10, 40), (0.5, 5, 20)])
def test_the_papers_rho_takes_nothing_from_training(rho, measured, used, resplit):
    data, method = (
        Watched(*dataset(0, 40).tensors),
        FedAlign(2, rho=rho, paper_rho=0.25, resplit=resplit),
    )
    run, splits = federation(method, datasets=[data], rounds=3, **WHOLE), set()
    data.reads.clear()
    for _ in run.run():
        *statistics, batch = data.reads
        assert len(batch) == used
        for held in statistics:
            assert len(held) == measured
            assert not rho or not held & batch
        splits |= set(statistics)
        data.reads.clear()
    assert len(splits) == (3 if resplit else 1)


def test_a_new_split_is_measured_anew_under_the_papers_noise():
    method, privacy = FedAlign(2, paper_rho=0.2, resplit=True), PaperPrivacy(1e9, 1e-5, seed=0)
    run = federation(method, privacy=privacy, rounds=2)
    first, second = (run.target.mean for _ in run.run())
    assert (first - second).abs().max() > 1e-3


@pytest.mark.parametrize("unit", ["record", "client"])
def test_a_new_split_is_refused_where_statistics_are_paid_for_once(unit):
    with pytest.raises(ValueError, match="leave resplit off"):
        federation(FedAlign(rho=0.2, resplit=True), privacy=Privacy(unit, 1, 1e-5))


@pytest.mark.parametrize(
    "options",
    [
        {"paper_rho": 0},
        {"paper_rho": 1.5},
        {"resplit": True},
        {"classes": 3, "label_aware": False},
        {"label_aware": "no"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FedAlign(**options)
