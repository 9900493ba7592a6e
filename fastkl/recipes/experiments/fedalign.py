"""FedAlign's experiments. Published figures are from summaries of the paper.

It gives no round count, network, ε, clip or ρ, so those are this project's. So are the rows with a
different gamma and contrast at each site, and the experiment on privacy.
"""

from collections.abc import Callable

from fastkl.recipes import methods
from fastkl.recipes.experiments.table import Cell, Experiment, RunSettings

_SCALES: dict[str, RunSettings] = {
    "smoke": {"size": 8, "samples": 100, "rounds": 2, "evaluations": 2},
    "small": {"size": 16, "samples": 4000, "rounds": 10, "evaluations": 5},
    "paper": {"rounds": 100, "evaluations": 20},
}
_DATA = {"cifar10": "CIFAR-10", "mnist": "MNIST"}
_SHIFTS: dict[str, RunSettings] = {
    "β = 0.05": {"noise": 0.05},
    "β = 0.1": {"noise": 0.1},
    "site shift": {"site_shift": 1.0},
}
_METHODS = "FedAvg", "FedProx", "FedNova", "FedRDN", "FedAlign", "SCAFFOLD"
_PUBLISHED = {
    ("cifar10", "β = 0.05"): (49.1, 51.1, 52.4, 52.8, 54.9),
    ("cifar10", "β = 0.1"): (50.7, 50.5, None, 49.8, 54.3),
    ("mnist", "β = 0.05"): (99.13, 99.08, 99.04, 98.92, 99.26),
    ("mnist", "β = 0.1"): (99.02, 99.05, None, 98.94, 99.12),
}
# The best of 0.001, 0.01, 0.1 and 1, on validation images of both data sets at the small scale.
_MU = 0.01
_ABLATED = ("cifar10", "β = 0.05"), ("cifar10", "site shift")


def _cell(scale: str, data: str, shift: str, column: str, **setting: object) -> Cell:
    base = {"data": data, "alpha": 0.5, "delay": 0.1, **_SCALES[scale], **_SHIFTS[shift]}
    return Cell(f"{_DATA[data]}, {shift}", column, {**base, "method": "FedAlign", **setting})


def _five(title: str, cells: list[Cell], scale: str) -> Experiment:
    return Experiment(title, cells, 1 if scale == "smoke" else 5, trimmed=True)


def fedalign(scale: str) -> Experiment:
    cells = []
    for data in _DATA:
        for shift in _SHIFTS:
            published = dict(zip(_METHODS, _PUBLISHED.get((data, shift), ()), strict=False))
            for method in _METHODS:
                tuned = {"mu": _MU} if method == "FedProx" else {}
                cell, figure = (
                    _cell(scale, data, shift, method, method=method, **tuned),
                    published.get(method),
                )
                cells.append(
                    cell._replace(published={} if figure is None else {"accuracy": figure})
                )
    return _five("FedAlign and its baselines, with 10 clients at α = 0.5", cells, scale)


def moments(scale: str) -> Experiment:
    cells = []
    for data, shift in _ABLATED:
        cells.append(_cell(scale, data, shift, "none", method="FedAvg"))
        cells += [_cell(scale, data, shift, name, align=name) for name in methods.ORDERS]
    return _five("Which moments are aligned", cells, scale)


def rho(scale: str) -> Experiment:
    cells = [
        _cell(scale, data, shift, f"ρ = {share}" if share else "no split", rho=share)
        for data, shift in _ABLATED
        for share in (None, 0.05, 0.2, 0.5)
    ]
    return _five("The share of samples set aside for statistics", cells, scale)


def privacy(scale: str) -> Experiment:
    # Larger sites and batches than the paper's, as DP-SGD needs. Rates and clips were tuned for
    # FedAvg on validation images, at ε = 3 for a record and ε = 50 for a client.
    common: RunSettings = {"batch_size": 100, "evaluations": 2}
    if scale == "small":
        common["samples"] = 10_000
    uploads = {"lr": 0.05, "clip": 1.0, "secure": True}
    levels: dict[str, RunSettings] = {
        "no privacy": {"lr": 0.1},
        **{
            f"record, ε = {e:g}": {"privacy": "record", "epsilon": e, "lr": 0.4}
            for e in (1.0, 3.0, 8.0)
        },
        "client, ε = 8": {"privacy": "client", "epsilon": 8.0, **uploads},
        "client, ε = 50": {"privacy": "client", "epsilon": 50.0, **uploads},
        "eq. 44, 1 a release": {"privacy": "paper", "epsilon": 1.0, **uploads},
    }
    cells = [
        _cell(scale, "mnist", shift, "", method=method, **common, **level)._replace(
            row=row, column=f"{method}, {shift}"
        )
        for row, level in levels.items()
        for shift in ("β = 0.05", "site shift")
        for method in ("FedAvg", "FedAlign")
    ]
    seeds = 1 if scale == "smoke" else 3
    return Experiment("Accuracy against ε, on MNIST", cells, seeds, ("accuracy", "epsilon"))


EXPERIMENTS: dict[str, Callable[[str], Experiment]] = {
    "fedalign": fedalign,
    "moments": moments,
    "rho": rho,
    "privacy": privacy,
}
