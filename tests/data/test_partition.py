import numpy as np
import pytest
import torch

from fastkl.data import dirichlet_partition

LABELS = np.random.default_rng(0).integers(10, size=6000)


@pytest.mark.parametrize("seed", range(40))
def test_a_partition_is_disjoint_complete_and_leaves_no_client_empty(seed):
    rng = np.random.default_rng(seed)
    clients = int(rng.choice([1, 2, 8, 37, 500]))
    labels = LABELS[: rng.choice([clients, clients + 1, 6000])]
    alpha, imbalance = rng.choice([1e-4, 0.01, 1, 1e4]), rng.choice([1e-6, 0.02, 1, 1, 3])
    parts = dirichlet_partition(labels, clients, alpha, imbalance=imbalance, seed=seed)
    assert len(parts) == clients
    assert min(map(len, parts)) >= 1
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(labels)))


def test_the_seed_alone_fixes_it_whatever_holds_the_labels():
    def owners(labels, seed):
        return [part.tolist() for part in dirichlet_partition(labels, 8, 0.1, seed=seed)]

    for labels in (LABELS.tolist(), torch.from_numpy(LABELS), [f"class {k}" for k in LABELS]):
        assert owners(labels, 1) == owners(LABELS, 1) != owners(LABELS, 2)


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.01, 0.7, 1.0), (1e4, 0.1, 0.12)])
def test_alpha_sets_the_skew(alpha, low, high):
    parts = dirichlet_partition(LABELS, 8, alpha)
    assert low < np.mean([np.bincount(LABELS[part]).max() / len(part) for part in parts]) <= high
    assert min(map(len, parts)) >= len(LABELS) // 80


@pytest.mark.parametrize("imbalance", [0.02, 0.5, 4])
def test_imbalance_is_client_0s_size_over_the_others(imbalance):
    first, *others = map(len, dirichlet_partition(LABELS, 8, 0.1, imbalance=imbalance))
    assert first == pytest.approx(imbalance * np.mean(others), abs=1)


@pytest.mark.parametrize("imbalance", [0.02, 1])
def test_with_equal_sizes_it_is_over_each_others(imbalance):
    parts = dirichlet_partition(LABELS, 8, 0.01, imbalance=imbalance, equal_sizes=True)
    first, *others = map(len, parts)
    assert max(others) - min(others) <= 1
    assert first == pytest.approx(imbalance * others[0], abs=1)
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(LABELS)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], 3, 0.1), "too few"),
        (([0, 1], 0, 0.1), "clients must be at least 1"),
        (([0, 1], 2, 0), "alpha must be positive"),
        (([[0, 1]], 1, 1), "one class per sample"),
        (([0, np.nan], 1, 1), "sample 1 is NaN"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        dirichlet_partition(*arguments)
