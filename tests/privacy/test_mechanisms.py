import math
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fastkl import privacy


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield request.param


def test_the_sum_by_hand(backend):
    updates = torch.tensor([[3.0, 4], [0.3, 0.4], [0, 0]])
    total = privacy.weighted_sum(updates, [0.5, 2, 1], clip=1, backend=backend)
    assert total.tolist() == pytest.approx([0.9, 1.2], rel=1e-6)
    assert torch.equal(privacy.clip(updates[1], 1, backend=backend), updates[1])


@pytest.mark.parametrize("per_client", [False, True])
def test_every_form_of_the_updates_gives_the_same(backend, per_client):
    updates = torch.randn(5, 1000).bfloat16().float()
    forms = [
        list(updates),
        iter(updates),
        updates.T.contiguous().T,
        updates.bfloat16(),
        torch._neg_view(-updates),
        updates.clone().requires_grad_(),
    ]
    options = {
        "clip": 20,
        "noise_std": 0.1,
        "seed": 3,
        "per_client": per_client,
        "backend": backend,
    }
    expected = privacy.noisy_aggregate(updates, torch.arange(5.0), **options)
    for form in forms:
        torch.testing.assert_close(privacy.noisy_aggregate(form, range(5), **options), expected)


def test_the_result_can_go_into_a_given_vector(backend):
    updates, out = torch.randn(3, 50), torch.full((50,), math.nan)
    options = {"clip": 1, "noise_std": 1, "seed": 0, "backend": backend}
    assert privacy.noisy_aggregate(iter(updates), [1] * 3, **options, out=out) is out
    torch.testing.assert_close(out, privacy.noisy_aggregate(updates, [1] * 3, **options))
    for bad, message in ((updates[2], "shares memory"), (out[1:], "like the updates")):
        with pytest.raises(ValueError, match=message):
            privacy.noisy_aggregate(updates, [1] * 3, **options, out=bad)


def test_the_parts_make_the_whole(backend):
    updates, options = torch.randn(4, 500), {"seed": 1, "backend": backend}
    clipped = [privacy.clip(update, 2, backend=backend) for update in updates]
    apart = privacy.add_noise(privacy.weighted_sum(clipped, [0.25] * 4), 0.5, **options)
    fused = privacy.noisy_aggregate(updates, [0.25] * 4, clip=2, noise_std=0.5, **options)
    torch.testing.assert_close(apart, fused)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_update_moves_the_sum_by_more_than_its_clip(backend, dtype):
    for scale in (1e-3, 1, 1e10, 1e30, 5e37):
        for length in (1, 7, 100_000):
            for bound in (1e-5, 0.3, 1.0):
                update = torch.rand(length, dtype=dtype).add_(1).mul_(scale)
                norm = privacy.clip(update, bound, backend=backend).double().norm()
                assert norm <= bound
                if scale < 1e35:
                    assert norm >= min(bound, update.double().norm()) * (1 - 1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_update_that_is_not_finite_counts_as_zero(backend, value):
    updates = torch.ones(3, 40)
    updates[1, 17] = value
    with pytest.warns(RuntimeWarning, match=r"updates \[1\] are not finite"):
        total = privacy.weighted_sum(updates, [1, 1, 1], clip=100, backend=backend)
    assert total.tolist() == [2] * 40


def noise(count=2_000_000, **options):
    return privacy.add_noise(torch.zeros(count), 1, **options).double().numpy()


@pytest.mark.parametrize("hardened", [False, True])
def test_the_noise_is_gaussian_into_its_tails(hardened):
    stats = pytest.importorskip("scipy.stats")
    draws = noise(seed=0, hardened=hardened)
    assert stats.kstest(draws, "norm").pvalue > 1e-3
    assert stats.kurtosistest(draws).pvalue > 1e-3
    assert abs(draws.var() - 1) < 4 * math.sqrt(2 / len(draws))
    draws = draws if hardened else noise(30_000_000, seed=1)
    for edge in (3, 4, 5):
        for side in (draws > edge, draws < -edge):
            assert stats.binomtest(side.sum(), len(draws), stats.norm.sf(edge)).pvalue > 1e-3


@pytest.mark.parametrize("hardened", [False, True])
def test_draws_are_independent(hardened):
    draws = noise(1_000_000, seed=2, hardened=hardened)
    # Squares too: the two halves of a Box-Muller pair, 16 apart, share a radius.
    for values in (draws, (draws**2 - 1) / math.sqrt(2)):
        spectrum = np.fft.rfft(values)
        correlations = np.fft.irfft(spectrum * spectrum.conj())[1:3000] / len(values)
        assert np.abs(correlations).max() < 5 / math.sqrt(len(values))


def test_noise_is_fresh_unless_seeded_and_ignores_torchs_seed():
    torch.manual_seed(0)
    first = noise(100_000)
    torch.manual_seed(0)
    for other in (noise(100_000), noise(100_000, seed=0)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.025
    assert (noise(1000, seed=5) == noise(1000, seed=5)).all()


def test_each_client_gets_its_own_stream():
    weights = [0.1, 0.2, 0.3, 0.4]
    options = {"clip": 1, "noise_std": 2, "per_client": True, "seed": 0}
    total = privacy.noisy_aggregate(torch.zeros(4, 400_000), weights, **options)
    assert total.std() == pytest.approx(2 * math.hypot(*weights), rel=0.005)


def test_float64_noise_fills_the_low_bits():
    noised = privacy.add_noise(torch.zeros(1000, dtype=torch.float64), 1, seed=0)
    assert (noised != noised.float()).all()


def test_a_thousand_updates_are_held_one_at_a_time():
    alive, most = weakref.WeakSet(), 0

    def updates():
        nonlocal most
        for _ in range(1000):
            assert torch.is_grad_enabled()
            update = torch.ones(1000)
            alive.add(update.untyped_storage())
            most = max(most, len(alive))
            yield update

    total = privacy.noisy_aggregate(updates(), [1e-3] * 1000, clip=100, noise_std=1e-6)
    assert total.tolist() == pytest.approx([1] * 1000, abs=1e-4)
    assert most <= 2


def test_nothing_the_size_of_the_updates_is_allocated():
    updates = torch.randn(20, 100_000)
    privacy.add_noise(torch.zeros(1), 1)  # A first call imports modules.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        tracemalloc.start()
        privacy.noisy_aggregate(updates, [1] * 20, clip=1, noise_std=1, per_client=True)
        by_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    by_torch = sum(max(0, event.self_cpu_memory_usage) for event in recording.events())
    assert updates[0].nbytes <= by_numpy + by_torch < 1.2 * updates[0].nbytes


@pytest.mark.parametrize("name", ["clip", "noise_std"])
@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
def test_a_senseless_clip_or_noise_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        privacy.noisy_aggregate(torch.ones(1, 2), [1], **{"clip": 1, "noise_std": 1, name: value})


@pytest.mark.parametrize(
    ("updates", "weights", "message"),
    [
        (torch.ones(3), [1], r"shape \[K, d\]"),
        (torch.ones(2, 3), [1], "more updates than the 1 weights"),
        (iter(torch.ones(1, 3)), [1, 1], "1 updates but 2 weights"),
        ([], [], "nothing to sum"),
        ([torch.ones(3), torch.ones(4)], [1, 1], "update 1 has 4 elements"),
        (
            [torch.ones(3), torch.ones(3).double()],
            [1, 1],
            "update 1 has 3 elements of torch.float64",
        ),
        ([torch.ones(3).long()], [1], "floating-point vector"),
        ([torch.ones(3).to_sparse()], [1], "dense"),
        ([[1.0]], [1], "is a list, not a tensor"),
        (torch.ones(1, 3), [math.nan], "weight 0 must be finite"),
        (torch.ones(1, 3), [-1], "not negative"),
    ],
)
def test_bad_updates_are_named(updates, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        privacy.noisy_aggregate(updates, weights, clip=1, noise_std=1)


def test_a_named_back_end_that_cannot_run_raises():
    with pytest.raises(RuntimeError, match="cuda back end can't take cpu"):
        privacy.clip(torch.ones(2), 1, backend="cuda")
