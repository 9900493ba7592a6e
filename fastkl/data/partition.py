"""Label-skewed partitions."""

import numpy as np
from numpy.typing import ArrayLike

from fastkl import checks


def dirichlet_partition(
    labels: ArrayLike,
    clients: int,
    alpha: float,
    *,
    imbalance: float = 1.0,
    equal_sizes: bool = False,
    seed: int = 0,
) -> list[np.ndarray]:
    """Shares samples out among clients so that each has a different mix of classes.

    Each class is divided in proportions drawn from a Dirichlet distribution. A client that ends
    with under a tenth of the mean size is then topped up from the largest client.

    Args:
        labels: Each sample's class, as a list, array or tensor of numbers or strings.
        clients: The number of clients.
        alpha: The Dirichlet concentration. At 0.01 nearly all of a class goes to one client, and
            at 100 it is divided almost evenly.
        imbalance: At 1, the clients' sizes are left as drawn. At any other value, samples are
            moved until client 0's size is this multiple of the other clients' mean size.
        equal_sizes: Also moves samples until those others are of one size, and at an `imbalance`
            of 1 until all are.
        seed: Fixes the partition.

    Returns:
        For each client, an array of its samples' indices. Every sample is in exactly one.

    Raises:
        ValueError: If there are fewer samples than clients, the labels are not one class for each
            sample, or a number is out of range.
        TypeError: If `clients` or `seed` is not an integer, or `alpha` or `imbalance` not a number.

    Examples:
        >>> labels = [0] * 50 + [1] * 60
        >>> parts = fastkl.data.dirichlet_partition(labels, clients=2, alpha=0.5, imbalance=0.1)
        >>> [len(part) for part in parts]
        [10, 100]
    """
    labels = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels)
    clients = checks.integer("clients", clients)
    checks.positive("alpha", alpha)
    checks.positive("imbalance", imbalance)
    if labels.ndim != 1:
        raise ValueError(f"labels must hold one class per sample, but its shape is {labels.shape}")
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise ValueError(f"the label of sample {np.isnan(labels).argmax()} is NaN")
    if len(labels) < clients:
        raise ValueError(f"{len(labels)} samples are too few for {clients} clients")
    rng = np.random.default_rng(checks.integer("seed", seed, 0))
    classes = np.unique(labels, return_inverse=True)[1]
    owners = np.empty(len(labels), dtype=np.int64)
    for members in _grouped(classes, classes.max() + 1):
        counts = _apportion(rng.dirichlet(np.full(clients, alpha)), len(members))
        owners[rng.permutation(members)] = np.repeat(np.arange(clients), counts)

    _top_up(owners, classes, clients)
    if (imbalance != 1 or equal_sizes) and clients > 1:
        sizes = np.bincount(owners, minlength=clients)
        targets = _imbalanced_sizes(sizes, imbalance, equal_sizes)
        givers = zip(_grouped(owners, clients), sizes - targets, strict=True)
        moved = np.concatenate([rng.permutation(part)[: max(0, spare)] for part, spare in givers])
        # In class order, so that each taker gains few classes and stays skewed.
        moved = moved[np.argsort(classes[moved], kind="stable")]
        owners[moved] = np.repeat(np.arange(clients), np.maximum(0, targets - sizes))
    return _grouped(owners, clients)


def _top_up(owners: np.ndarray, classes: np.ndarray, clients: int) -> None:
    """A small client takes from the largest, a class at a time, so that it too is skewed."""
    sizes, least = np.bincount(owners, minlength=clients), _least(len(owners), clients)
    by_class, starts = np.lexsort((classes, owners)), sizes.cumsum() - sizes
    kept = sizes.copy()
    for client in np.flatnonzero(sizes < least):
        donor, needed = kept.argmax(), least - sizes[client]
        kept[donor] -= needed
        owners[by_class[starts[donor] + kept[donor] :][:needed]] = client


def _least(total: int, clients: int) -> int:
    return max(1, total // (10 * clients))


def _grouped(keys: np.ndarray, count: int) -> list[np.ndarray]:
    ends = np.bincount(keys, minlength=count).cumsum()
    return np.split(np.argsort(keys, kind="stable"), ends[:-1])


def _apportion(weights: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in proportion to `weights` that add up to `total`."""
    if not weights.any():
        weights = np.ones(len(weights))
    cumulative = weights.cumsum()
    return np.diff(np.rint(cumulative / cumulative[-1] * total).astype(np.int64), prepend=0)


def _imbalanced_sizes(sizes: np.ndarray, imbalance: float, equal: bool) -> np.ndarray:
    total, others = int(sizes.sum()), len(sizes) - 1
    first = min(max(1, round(total * imbalance / (imbalance + others))), total - others)
    least = _least(total - first, others)
    weights = np.ones(others) if equal else np.maximum(0, sizes[1:] - least)
    extra = _apportion(weights, total - first - least * others)
    return np.concatenate([[first], least + extra])
