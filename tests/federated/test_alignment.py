import math

import pytest
import safetensors.torch
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastkl import federated
from fastkl.federated import Alignment, Moments
from tests.federated.federations import dataset, network


def images(gamma=1.0, count=200):
    return torch.distributions.Beta(2.0, 3.0).sample((count, 3, 8, 8)) ** gamma


def test_moments_agree_with_scipy_however_the_images_come():
    pixels = images(2).double() + torch.tensor([0, -5, 1e6]).view(3, 1, 1)
    values = pixels.transpose(0, 1).flatten(1).numpy()
    expected = [values.mean(1), values.var(1), stats.skew(values, 1), stats.kurtosis(values, 1) + 3]
    labelled = TensorDataset(pixels, torch.zeros(len(pixels)))
    for source in (
        pixels,
        pixels.numpy(),
        labelled,
        DataLoader(labelled, 7),
        list(pixels.split(1)),
    ):
        for found, wanted in zip(Moments.of(source).stacked(), expected, strict=True):
            assert found.tolist() == pytest.approx(wanted.tolist(), rel=1e-7)


def test_the_average_is_weighted_and_not_pooled():
    mean = Moments.average([Moments(0, 1, 0, 3), Moments(4, 1, 1, 7)], [3, 1])
    assert mean.stacked().flatten().tolist() == [1, 1, 0.25, 4]


@pytest.mark.parametrize(
    ("order", "matched"),
    [(1, [0]), ("variance", [1]), (2, [0, 1]), (3, [0, 1, 2]), (4, [0, 1, 2, 3])],
)
def test_each_order_matches_its_moments_and_an_affine_one_keeps_the_rest(order, matched):
    own, target = images(1.8), Moments.of(images())
    after = Moments.of(Alignment.fit(own, target, order)(own)).stacked()
    for index, tolerance in enumerate([1e-6, 1e-6, 0.01, 0.02]):
        if index in matched:
            torch.testing.assert_close(
                after[index], target.stacked()[index], atol=tolerance, rtol=0
            )
        elif order != 3:
            torch.testing.assert_close(
                after[index], Moments.of(own).stacked()[index], atol=1e-5, rtol=0
            )


def test_any_fit_is_monotone_with_exact_mean_and_variance():
    outlier = torch.zeros(500, 1, 8, 8)
    outlier[0, 0, 0, 0] = 1
    sources = [
        outlier,
        (torch.rand(50, 1, 4, 4) > 0.8).float(),
        torch.randn(50, 1, 4, 4).exp() ** 2,
        torch.randint(4096, (50, 1, 4, 4)).float() + 30_000,
        torch.randint(256, (50, 1, 4, 4), dtype=torch.uint8),
        torch.randn(300, 1),
    ]
    for source in sources:
        for target in (Moments(0.5, 0.04, 0, 1.8), Moments(-1, 9, -5, 60)):
            alignment = Alignment.fit(source, target)
            after = Moments.of(alignment(source))
            assert float(after.mean) == pytest.approx(float(target.mean), abs=1e-4)
            assert float(after.variance) == pytest.approx(float(target.variance), rel=1e-4)
            span = float(source.max()) - float(source.min())
            line = torch.linspace(float(source.min()) - span, float(source.max()) + span, 500)
            assert (alignment(line[:, None]).diff(dim=0) > 0).all()


@pytest.mark.parametrize("order", [2, 4])
def test_a_nearly_constant_channel_is_only_shifted(order):
    own = images()
    own[:, 0], own[:, 1] = 0, 0.7 + 1e-7 * own[:, 1]
    alignment = Alignment.fit(own, Moments(0.5, 0.04, 0, 2), order)
    assert alignment(own)[:, :2].flatten().tolist() == pytest.approx([0.5] * 25600, abs=1e-5)
    assert alignment(own + 0.1)[0, 0, 0, 0] == pytest.approx(0.6, abs=1e-5)


def test_it_is_saved_with_the_model_and_tells_a_new_site_its_target(tmp_path):
    own, elsewhere = images(2), images(0.6)
    model = nn.Sequential(Alignment.fit(own, Moments.of(images())), nn.Conv2d(3, 2, 3))
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    loaded = nn.Sequential(Alignment(3), nn.Conv2d(3, 2, 3))
    torch.testing.assert_close(loaded[0](own), own)
    safetensors.torch.load_model(loaded, tmp_path / "model.safetensors")
    assert torch.equal(loaded(own), model(own))
    assert list(loaded[0].parameters()) == []
    new = Alignment.fit(elsewhere, loaded[0].target)
    before = federated.disparity([Moments.of(own), Moments.of(elsewhere)])
    after = federated.disparity([Moments.of(loaded[0](own)), Moments.of(new(elsewhere))])
    assert after.total < before.total / 20


def test_it_passes_gradients_and_nan_and_keeps_the_dtype():
    alignment = Alignment.fit(images(2), Moments.of(images()))
    assert torch.autograd.gradcheck(alignment, images(count=1).double().requires_grad_())
    assert alignment(torch.full((1, 3), math.nan)).isnan().all()
    assert alignment(images().bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Moments.of(torch.zeros(0, 3, 2, 2)), "no images"),
        (lambda: Moments.of(torch.zeros(5)), r"\[N, C, ...\]"),
        (lambda: Moments.of(torch.full((1, 1), math.nan)), "NaN or infinite"),
        (lambda: Moments.of(iter([images()])), "not an iterator"),
        (lambda: Moments.of([images(), images()[:, :1]]), "3 channels, and some 1"),
        (lambda: Moments(0, -1, 0, 3), "can't be a variance"),
        (lambda: Alignment.fit(images(), Moments([0, 0], 1, 0, 3)), "target has 2 channels"),
        (lambda: Alignment.fit(images(), Moments(0, 1, 0, 3), 5), "order must be one of"),
        (lambda: Alignment(3)(images().permute(0, 2, 3, 1)), r"expected the shape \[N, 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_disparity_by_hand():
    found = federated.disparity([Moments(0, 1, 0, 3), Moments(2, 5, 1, 9)])
    assert (*found, found.total) == (1, 4, 0.5, 3, 8.5)


def test_theorem_1s_terms_add_up_to_the_distance_that_is_measured():
    model, datasets, seen = network(), [dataset(0, 30), dataset(1, 10)], []

    def loss(outputs, targets):
        value = nn.functional.cross_entropy(outputs, targets)
        gradients = torch.autograd.grad(value, list(model.parameters()), retain_graph=True)
        seen.append(torch.cat([gradient.flatten() for gradient in gradients]))
        return value

    terms = federated.decompose(model, loss, datasets, draws=20, noise_std=0.01)
    gradients = torch.stack(seen).view(20, 2, -1)
    common = 0.75 * gradients[:, 0] + 0.25 * gradients[:, 1]
    for site, found in enumerate(terms):
        distance = (gradients[:, site] - common).square().sum(1).mean()
        assert found.total - found.noise == pytest.approx(float(distance), rel=1e-5)
        assert found.drift == pytest.approx(
            float((gradients[:, site] - common).mean(0).square().sum()), rel=1e-5
        )
        assert found.noise == pytest.approx(gradients.shape[2] * 1e-4)
