import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

from fastkl import federated, privacy
from fastkl.federated import Moments, PaperPrivacy, Privacy
from fastkl.federated.alignment import release
from fastkl.federated.modes import record_level
from fastkl.federated.trainer import Trainer
from fastkl.privacy import mechanisms
from tests.federated.federations import (
    HEAVIEST,
    WHOLE,
    ZEROS,
    dataset,
    federation,
    linear_run,
    network,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore:with .* clients")


@pytest.mark.parametrize("statistic", [release.CHEBYSHEV, release.HISTOGRAM])
def test_no_image_moves_a_statistic_past_its_sensitivity(statistic):
    others, bound = torch.rand(9, 3, 2, 2), statistic.bound(3) / 10
    without = statistic.mean(others, (0, 1), 10)
    odd = [math.nan, math.inf, -math.inf, 1e30, *torch.linspace(-0.5, 1.5, 81).tolist()]
    candidates = [
        *(torch.full((3, 2, 2), value) for value in odd),
        *torch.rand(200, 3, 2, 2).round(decimals=1),
    ]
    moves = [
        float((statistic.mean(torch.cat([others, image[None]]), (0, 1), 10) - without).norm())
        for image in candidates
    ]
    assert max(moves) == pytest.approx(bound, rel=1e-12)


def test_released_moments_are_near_without_noise_and_feasible_with_any():
    images = torch.rand(100, 2, 8, 8) ** 2 * 3 - 1
    exact = release.CHEBYSHEV.mean(images, (-1, 2), 100)
    torch.testing.assert_close(
        release.moments_from(exact, (-1, 2)).stacked(),
        Moments.of(images).stacked(),
        atol=1e-6,
        rtol=0,
    )
    for deviation in (0.01, 0.3, 10, 1e6):
        for _ in range(10):
            found = release.moments_from(exact + deviation * torch.randn(2, 4), (-1, 2))
            assert ((found.mean >= -1) & (found.mean <= 2) & (found.variance <= 2.25 + 1e-9)).all()
            assert (found.kurtosis >= (found.skewness**2 + 1) * (1 - 1e-6)).all()
            noised = deviation * torch.randn(2, 17).double()
            alignment = federated.Alignment.fit_distribution(
                *release.distribution_from(noised, (-1, 2)), found
            )
            assert alignment(images).isfinite().all()


def test_per_sample_gradients_agree_with_opacus():
    opacus = pytest.importorskip("opacus")
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 3))
    inputs, targets = dataset(0, 6).tensors
    ours = Trainer(model, F.cross_entropy, None).per_sample((inputs, targets))
    F.cross_entropy(opacus.GradSampleModule(model)(inputs.requires_grad_()), targets).backward()
    torch.testing.assert_close(
        ours, torch.cat([p.grad_sample.flatten(1) for p in model.parameters()], 1)
    )


class Centring(nn.Module):
    def forward(self, features):
        return features + 5 * features.mean(0)


@pytest.mark.filterwarnings("ignore:updates .* not finite")
def test_no_record_moves_a_step_past_the_clip_even_where_model_and_loss_mix_the_batch():
    trainer = Trainer(network(Centring()), lambda y, t: F.cross_entropy(y, t) ** 3, None)
    inputs, targets = dataset(0, 20).tensors

    def step(batch):
        return record_level.clipped_sum(trainer, batch, 0.5)

    without, moves = step((inputs[1:], targets[1:])), []
    for scale in (0, 0.1, 1, 100, 1e30, math.nan):
        for _ in range(5):
            inputs[0], targets[0] = scale * torch.randn(2, 3, 3), torch.randint(3, ())
            moves.append(float((step((inputs, targets)) - without).norm()))
    assert max(moves) == pytest.approx(0.5, rel=1e-5)


NEEDED = 2 * privacy.calibrate(1, 4, 1e-5)


@pytest.mark.parametrize(
    ("protection", "options", "per_round", "trusted"),
    [
        (Privacy("record", 1, 1e-5, clip=2), {}, NEEDED * math.sqrt(3) / 10, "nobody outside"),
        (Privacy("client", 1, 1e-5, clip=2), {}, NEEDED * HEAVIEST, "the server, and"),
        (
            Privacy("client", 1, 1e-5, clip=2),
            {"secure": True},
            NEEDED * HEAVIEST * math.sqrt(3 / 2),
            "all but 1",
        ),
        (
            Privacy("client", 1, 1e-5, clip=2, colluding=0, hardened=True),
            {"secure": True},
            NEEDED * HEAVIEST,
            "all but 0",
        ),
        (
            PaperPrivacy(1, 1e-5, clip=2),
            {},
            math.sqrt(8 * 4 * math.log(1.25e5) * 0.38),
            "nobody outside",
        ),
    ],
)
def test_the_model_gets_the_noise_that_was_charged(protection, options, per_round, trusted):
    noise, guarantee = linear_run(ZEROS, protection, rounds=4, **options)
    # Noise that repeated between rounds or clients would add up to more.
    assert noise.std() == pytest.approx(2 * per_round, rel=0.03)
    paper = privacy.epsilon(privacy.paper_noise_multiplier(1, 1e-5), 4, 1e-5)
    assert guarantee.epsilon == pytest.approx(paper if isinstance(protection, PaperPrivacy) else 1)
    assert guarantee.private
    assert trusted in str(guarantee)


def test_secret_cohorts_are_noised_when_empty_and_divided_by_a_constant():
    noise, guarantee = linear_run(
        ZEROS, Privacy("client", 2, 1e-5, seed=0), rounds=9, participation=0.1
    )
    multiplier = privacy.calibrate(2, 9, 1e-5, sampling_rate=0.1)
    assert noise.std() == pytest.approx(3 * multiplier * HEAVIEST / 0.1, rel=0.03)
    assert 1.98 <= guarantee.epsilon <= 2
    assert str(guarantee).startswith("NOT PRIVATE")


def test_batches_are_poisson_and_an_empty_one_is_noised(monkeypatch):
    sizes, original = [], record_level.RecordLevel._clipped_sum

    def counting(mode, data, load, units, weights):
        sizes.append(len(units))
        return original(mode, data, load, units, weights)

    monkeypatch.setattr(record_level.RecordLevel, "_clipped_sum", counting)
    noise, _ = linear_run([[0] * 10], Privacy("record", 4, 1e-5, seed=0), batch_size=1, rounds=30)
    counts = np.bincount(np.minimum(sizes, 3))
    chances = [*stats.binom.pmf(range(3), 10, 0.1), stats.binom.sf(2, 10, 0.1)]
    assert stats.chisquare(counts, 300 * np.array(chances)).pvalue > 1e-3
    multiplier = privacy.calibrate(4, 300, 1e-5, sampling_rate=0.1)
    assert noise.std() == pytest.approx(math.sqrt(300) * multiplier, rel=0.03)


def audited_epsilon(secure, trials=250):
    """A 99% lower bound, from telling runs with a canary from runs without by one threshold."""
    outputs = [
        np.array(
            [
                float(
                    linear_run(
                        [[canary, 0], [0, 0]],
                        Privacy("client", 1, 1e-5, seed=seed + canary),
                        width=1,
                        secure=secure,
                    )[0]
                )
                for seed in range(trials)
            ]
        )
        for canary in (0, 1000)
    ]
    threshold = 0.25
    false, true = (int((each > threshold).sum()) for each in outputs)
    rates = [stats.binomtest(count, trials).proportion_ci(0.99) for count in (false, true)]
    return math.log(max(rates[1].low - 1e-5, 1e-9) / rates[0].high)


@pytest.mark.parametrize("secure", [False, True])
def test_a_client_level_audit_stays_under_the_claim_until_the_noise_is_cut(secure, monkeypatch):
    assert audited_epsilon(secure) < 1
    whole = mechanisms._noise
    monkeypatch.setattr(mechanisms, "_noise", lambda deviation, *rest: whole(deviation / 20, *rest))
    assert audited_epsilon(secure, trials=50) > 1  # So little noise shows in fewer trials.


@pytest.mark.parametrize(
    ("method", "protection", "statistics"),
    [
        (federated.FedAlign(), Privacy("record", 3, 1e-5), 2),
        (
            federated.FedAlign(rho=0.3, target=Moments(0.5, 0.1, 0, 2), label_aware=False),
            Privacy("record", 3, 1e-5),
            1,
        ),
        (federated.FedAlign(), Privacy("client", 3, 1e-5), 1),
        (federated.FedAlign(label_aware=False), Privacy("client", 3, 1e-5), 0),
        (federated.FedAlign(target="released", label_aware=False), Privacy("client", 3, 1e-5), 1),
        (federated.FedAlign(), PaperPrivacy(3, 1e-5), 4),
        (federated.SCAFFOLD(), Privacy("record", 3, 1e-5), 0),
    ],
)
def test_every_release_is_counted_once_and_no_loss_is_sent(
    method, protection, statistics, tmp_path
):
    options = {"privacy": protection, "folder": tmp_path, "secure": True, **WHOLE}
    assert next(federation(method, **options).run()).loss is None
    run = trained(method, **options)
    for charged in run._state.spent.values():
        assert sum(count for *_, count in charged) == 4 + statistics
    expected = (
        3
        if isinstance(protection, Privacy)
        else privacy.epsilon(privacy.paper_noise_multiplier(3, 1e-5), 8, 1e-5)
    )
    assert run.guarantee.epsilon == pytest.approx(expected)


def test_at_record_level_the_alignment_comes_from_the_noised_histogram_alone():
    data, plain = dataset(0, 4000), federated.FedAlign(label_aware=False)
    run = trained(
        plain, datasets=[data], privacy=Privacy("record", 1, 1e-5), rounds=1, batch_size=4000
    )
    noised = run._clients[0]._memory["histogram"]
    error = noised - release.HISTOGRAM.mean(data, (0, 1), 4000)
    assert 0.4 < error.std() / (privacy.calibrate(0.35, 2, 1e-5) * math.sqrt(2) / 4000) < 1.8
    refitted = federated.Alignment.fit_distribution(
        *release.distribution_from(noised, (0, 1)), run.target
    )
    torch.testing.assert_close(run.model_for(0)[0].state_dict(), refitted.state_dict())


def test_buffers_never_leave_a_private_client():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(()))

        def forward(self, features):
            self.last.copy_(features.detach().sum())
            return features

    model = network(Remembering())
    assert trained(model=copy.deepcopy(model)).model[2].last != 0
    assert trained(model=model, privacy=Privacy("client", 1, 1e-5)).model[2].last == 0


def test_warnings():
    with pytest.warns(UserWarning, match="with 3 clients"):
        federation(privacy=Privacy("client", 1, 1e-5))
    with pytest.warns(UserWarning, match="outside value_range"):
        trained(federated.FedAlign(value_range=(2, 3)), privacy=Privacy("record", 1, 1e-5), **WHOLE)


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
@pytest.mark.parametrize("name", ["epsilon", "delta", "clip"])
def test_senseless_numbers_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        Privacy("record", **{"epsilon": 1, "delta": 1e-5, name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": network(nn.BatchNorm1d(8))}, "2 is a BatchNorm1d"),
        ({"model": network(nn.InstanceNorm1d(8, track_running_stats=True))}, "InstanceNorm1d"),
        ({"method": "FedRDN"}, "shares exact statistics"),
        ({"method": "SCAFFOLD"}, "control variates"),
        ({"secure": True, "privacy": Privacy("client", 1, 1e-5, colluding=3)}, "needs 4 clients"),
    ],
)
def test_what_no_epsilon_covers_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        federation(**{"privacy": Privacy("client", 1, 1e-5), **options})
