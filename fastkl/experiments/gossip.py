"""The experiments of KL-barycentric gossip. Published figures are from summaries of the paper.

The authors' code is at https://github.com/x-lu/Beyond-euclidean-gossip. We have not read it.
docs/papers.md lists what the supplement leaves open, and why we chose as we did.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastkl.experiments.table import Cell, Experiment, RunSettings

_PAPERS_METHODS = "GossipSGD", "SGP", "GradientTracking", "QGM", "EuclideanAdam", "KLAdam"
_METHODS = *_PAPERS_METHODS, "CorrectedAdam"
_CENTRALIZED = "CentralizedSGD"
_SEEDS = {"smoke": 1, "small": 2, "paper": 3}

# Here batch_size counts a step's images over all the clients.
_CIFAR: dict[str, RunSettings] = {
    "smoke": {"size": 8, "samples": 160, "batch_size": 32, "epochs": 1, "evaluations": 2},
    "small": {"size": 16, "batch_size": 128, "epochs": 2, "evaluations": 5},
    "paper": {
        "model": "resnet50", "batch_size": 128, "epochs": 250, "weight_decay": 5e-4,
        "mixed_precision": False, "evaluations": 50,
    },
}  # fmt: skip
_KVASIR: dict[str, RunSettings] = {
    "smoke": {"model": "small-unet", "size": 16, "samples": 32, "batch_size": 16, "epochs": 1},
    "small": {"model": "small-unet", "size": 32, "batch_size": 32, "epochs": 15},
    "paper": {
        "size": 256, "batch_size": 16, "epochs": 100, "mixed_precision": False, "evaluations": 20,
    },
}  # fmt: skip

# In the order of _METHODS, then centralized. The paper gives none for EuclideanAdam or
# CorrectedAdam, which take KLAdam's.
_PAPER_LR = {
    "cifar100": (0.1,) * 4 + (0.01,) * 3 + (0.1,),
    "kvasir-seg": (0.01,) * 4 + (0.005,) * 3 + (0.01,),
}
# From the same search for every method: the accuracy study's scenarios, and one on Kvasir-SEG.
_SMALL_LR = {
    "IID": (0.16, 0.16, 0.08, 0.14, 0.016, 0.014, 0.04, 0.1),
    "imbalanced": (0.16, 0.16, 0.02, 0.2, 0.008, 0.014, 0.04, 0.1),
    "8-ring": (0.08, 0.08, 0.16, 0.2, 0.008, 0.014, 0.02, 0.1),
    "16-ring": (0.08, 0.08, 0.04, 0.05, 0.008, 0.014, 0.01, 0.1),
    "tree": (0.04, 0.028, 0.04, 0.1, 0.004, 0.02, 0.01, 0.1),
    "two rings": (0.16, 0.08, 0.04, 0.1, 0.008, 0.02, 0.014, 0.1),
    "kvasir": (0.025, 0.025, 0.05, 0.14, 0.0035, 0.005, 0.014, 0.025),
}

# On an H100, a step of 256 images took 12 ms in a prototype of the compiled loop. That makes 50 s
# for 20 epochs, which leaves about a minute for compiling, scoring and checkpoints.
_MEDIUM: RunSettings = {
    "data": "cifar100", "alpha": 0.01, "model": "resnet18", "epochs": 20, "weight_decay": 5e-4,
    "augment": True, "warmup": 0.03, "compile": True, "evaluations": 4,
}  # fmt: skip
_MEDIUM_BATCH = 256
# Untuned. The centralized rate worked once on this network, and the gossip rules take their rates
# from the deep study's much smaller ResNet.
_MEDIUM_CENTRALIZED_LR = 0.002
_MEDIUM_LR = {
    "RelayAdam": _MEDIUM_CENTRALIZED_LR, "CorrectedAdam": 0.002, "KLAdam": 0.01, "QGM": 0.025,
}  # fmt: skip

_AT_ALPHA_001 = 10.77, 8.89, 28.61, 40.85, 35.18, 54.39


def _row(
    label: str,
    scale: str,
    tuned_on: str,
    published: Mapping[str, Mapping[str, float]],
    **setting: Any,
) -> list[Cell]:
    base: RunSettings = {"data": "cifar100", **_CIFAR[scale]}
    if tuned_on == "kvasir":
        base = {"data": "kvasir-seg", "weight_decay": 1e-4, **_KVASIR[scale]}
    *rates, pooled_rate = _PAPER_LR[base["data"]] if scale == "paper" else _SMALL_LR[tuned_on]
    per_client = base["batch_size"] // setting.get("clients", 8)
    shared = {**base, **setting, "batch_size": per_client, "equal_sizes": tuned_on != "kvasir"}
    runs = {
        method: shared | {"method": method, "lr": lr}
        for method, lr in zip(_METHODS, rates, strict=True)
    }
    if "graph" not in setting:  # On a ring, push-sum's weights stay 1.
        runs["SGP"] = runs["GossipSGD"]
    cells = [Cell(label, method, run, published.get(method, {})) for method, run in runs.items()]
    pooled = {**base, "method": _CENTRALIZED, "lr": pooled_rate}
    if "jpeg_clients" in setting:
        pooled |= setting
    return [*cells, Cell(label, _CENTRALIZED, pooled, published.get(_CENTRALIZED, {}))]


def _accuracies(values: Sequence[float | None] = ()) -> dict[str, dict[str, float]]:
    pairs = [*zip(_PAPERS_METHODS, values, strict=False), (_CENTRALIZED, 64.57)]
    return {method: {"accuracy": value} for method, value in pairs if value is not None}


def label_skew(scale: str) -> Experiment:
    rows = (
        (1.0, "IID", (21.23, 14.79, 40.08, 54.32, 53.72, 60.10)),
        (0.1, "imbalanced", (16.98, 12.05, 27.73, 49.10, 46.72, 57.55)),
        (0.01, "8-ring", _AT_ALPHA_001),
    )
    cells = [
        cell
        for alpha, tuned_on, published in rows
        for cell in _row(f"α = {alpha:g}", scale, tuned_on, _accuracies(published), alpha=alpha)
    ]
    return Experiment("Label skew, on a ring of 8", cells, _SEEDS[scale])


def label_skew_at_medium() -> Experiment:
    row, published = "α = 0.01", _accuracies(_AT_ALPHA_001)
    pooled = {"method": "CentralizedAdam", "lr": _MEDIUM_CENTRALIZED_LR}
    cells = [Cell(row, "CentralizedAdam", {**_MEDIUM, **pooled, "batch_size": _MEDIUM_BATCH})]
    skewed = {**_MEDIUM, "batch_size": _MEDIUM_BATCH // 8}
    cells += [
        Cell(row, method, {**skewed, "method": method, "lr": lr}, published.get(method, {}))
        for method, lr in _MEDIUM_LR.items()
    ]
    return Experiment("Label skew with a ResNet-18, on a ring of 8", cells, 1)


def imbalance(scale: str) -> Experiment:
    rows = (
        (0.5, (13.31, 12.06, 29.60, 43.53, 47.25, 53.84)),
        (0.02, (13.53, 10.93, 24.93, 42.85, 44.87, 52.82)),
    )
    cells = [
        cell
        for share, published in rows
        for cell in _row(
            f"δ = {share}", scale, "imbalanced", _accuracies(published), imbalance=share
        )
    ]
    return Experiment("One small client, at α = 0.1", cells, _SEEDS[scale])


def sixteen_clients(scale: str) -> Experiment:
    published = _accuracies((None, None, None, 34.73, None, 42.09))
    if scale != "paper":
        cells = _row("16 clients", scale, "16-ring", published, alpha=0.01, clients=16)
        return Experiment("A ring of 16, at α = 0.01", cells, _SEEDS[scale])
    rows: dict[str, RunSettings] = {
        **{f"α = {alpha:g}": {"alpha": alpha} for alpha in (1.0, 0.1, 0.01)},
        **{f"α = 0.1, δ = {share}": {"alpha": 0.1, "imbalance": share} for share in (0.5, 0.02)},
    }
    cells = []
    for row, setting in rows.items():
        figures = published if setting["alpha"] == 0.01 else _accuracies()
        cells += _row(row, scale, "16-ring", figures, clients=16, **setting)
    return Experiment("Label skew and one small client, on a ring of 16", cells, _SEEDS[scale])


def graphs(scale: str) -> Experiment:
    cells = [
        cell
        for name in ("two rings", "tree")
        for cell in _row(name, scale, name, _accuracies(), alpha=0.01, graph=name.replace(" ", "_"))
    ]
    return Experiment("Other graphs, at α = 0.01", cells, _SEEDS[scale])


def kvasir(scale: str) -> Experiment:
    published = {
        "KLAdam": {"dice": 0.767},
        "QGM": {"dice": 0.720},
        _CENTRALIZED: {"dice": 0.796, "iou": 0.699},
    }
    cells = _row("α = 0.1", scale, "kvasir", published)
    return Experiment("Segmentation, split by marked area", cells, _SEEDS[scale])


def noisy_clients(scale: str) -> Experiment:
    cells = _row("3 degraded", scale, "kvasir", {"KLAdam": {"dice": 0.750}}, jpeg_clients=3)
    return Experiment("Segmentation with three clients' images JPEG-degraded", cells, _SEEDS[scale])


def costs(scale: str) -> Experiment:
    table_6 = {"SGP": (0, 1), "GradientTracking": (1, 2), "QGM": (1, 1), "KLAdam": (2, 1)}
    metrics = "state_vectors", "vectors_sent", "step_ms"
    published = {name: dict(zip(metrics, row, strict=False)) for name, row in table_6.items()}
    # Runs of its own, so that no time comes from one that had other jobs beside it.
    own = {"evaluations": 1} | ({"epochs": 1} if scale == "paper" else {})
    cells = _row("α = 0.01", scale, "8-ring", published, alpha=0.01, **own)[:-1]
    # SGP gets its own too: its results on a ring are GossipSGD's, but its costs need not be.
    cells = [cell._replace(settings=cell.settings | {"method": cell.column}) for cell in cells]
    return Experiment("The cost of a round, per client", cells, 1, metrics)


EXPERIMENTS: dict[str, Callable[[str], Experiment]] = {
    "label-skew": label_skew,
    "imbalance": imbalance,
    "16-clients": sixteen_clients,
    "kvasir": kvasir,
    "noisy-clients": noisy_clients,
    "graphs": graphs,
    "costs": costs,
}
AT_MEDIUM: dict[str, Callable[[], Experiment]] = {"label-skew": label_skew_at_medium}
