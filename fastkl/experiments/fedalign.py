"""FedAlign's experiments. Published figures are from summaries of the paper.

docs/papers.md lists what the supplement leaves open, and why we chose as we did.
"""

from collections.abc import Callable

from fastkl.experiments.table import Cell, Experiment, RunSettings
from fastkl.training import methods

# Its section A.2. A Federation's momentum is 0.9 too.
_SUPPLEMENT: RunSettings = {
    "clients": 10, "participation": 1.0, "local_epochs": 1, "batch_size": 10, "lr": 0.01,
    "delay": 0.1, "alpha": 0.5, "model": "dropout-cnn", "mixed_precision": False,
}  # fmt: skip
_SCALES: dict[str, RunSettings] = {
    "smoke": {"size": 8, "samples": 100, "clients": 2, "rounds": 2, "evaluations": 2},
    "small": {"size": 16, "samples": 4000, "rounds": 10, "evaluations": 5},
    "paper": {"rounds": 100, "evaluations": 20},
}
_DATA = {"cifar10": "CIFAR-10", "mnist": "MNIST"}
_BETAS = "β = 0.05", "β = 0.1"
_SHIFTS: dict[str, RunSettings] = {
    "β = 0.05": {"noise": 0.05},
    "β = 0.1": {"noise": 0.1},
    "site shift": {"site_shift": 1.0},
}
_PAPERS, _OURS = "FedAlign as published", "label-aware FedAlign"
_UNSPLIT: RunSettings = {"method": "FedAlign", "label_aware": False}
_METHODS: dict[str, RunSettings] = {
    **{name: {"method": name} for name in ("FedAvg", "FedProx", "FedNova", "FedRDN", "SCAFFOLD")},
    _PAPERS: {**_UNSPLIT, "rho": 0.1, "resplit": True},
    _OURS: {"method": "FedAlign"},
}
# In the order of _METHODS.
_PUBLISHED = {
    ("cifar10", "β = 0.05"): (49.1, 51.1, 52.4, 52.8, 49.6, 54.9),
    ("cifar10", "β = 0.1"): (50.7, 50.5, 49.0, 49.8, 48.1, 54.3),
    ("mnist", "β = 0.05"): (99.13, 99.08, 99.04, 98.92, 99.22, 99.26),
    ("mnist", "β = 0.1"): (99.02, 99.05, 99.08, 98.94, 99.12, 99.12),
}
_ABLATED = "β = 0.05", "site shift"


def _cell(scale: str, data: str, shift: str, column: str, setting: RunSettings) -> Cell:
    settings = {"data": data, **_SUPPLEMENT, **_SCALES[scale], **_SHIFTS[shift], **setting}
    return Cell(f"{_DATA[data]}, {shift}", column, settings)


def _five(title: str, cells: list[Cell], scale: str) -> Experiment:
    return Experiment(title, cells, 1 if scale == "smoke" else 5, trimmed=True)


def _published(data: str, beta: str, column: str) -> dict[str, float]:
    figures = dict(zip(_METHODS, _PUBLISHED[data, beta], strict=False))
    return {"accuracy": figures[column]} if column in figures else {}


def fedalign(scale: str) -> Experiment:
    cells = [
        _cell(scale, data, beta, column, method)._replace(published=_published(data, beta, column))
        for data in _DATA
        for beta in _BETAS
        for column, method in _METHODS.items()
    ]
    if scale == "paper":
        cells += [
            Cell(f"{cell.row}, ResNet-50", cell.column, cell.settings | {"model": "resnet50"})
            for cell in cells
        ]
    return _five("FedAlign and its baselines, with 10 clients at α = 0.5", cells, scale)


def paper_setup(scale: str) -> Experiment:
    """The first published row, on all the images even at the small scale."""
    data, beta = "cifar10", "β = 0.05"
    whole = {"size": None, "samples": None, "rounds": 20, "evaluations": 4}
    # DP-SGD needs larger batches, and a higher rate for its clipped gradients. Neither is tuned.
    rows: dict[str, RunSettings] = {
        "no privacy": {},
        "record, ε = 3": {"privacy": "record", "epsilon": 3.0, "batch_size": 250, "lr": 0.1},
        "eq. 44": {"privacy": "paper", "epsilon": 1.0},
    }
    cells = []
    for row, privacy in rows.items():
        for column in ("FedAvg", _PAPERS, _OURS):
            # At record level the statistics are paid for once, so there is no new split.
            unsplit = column == _PAPERS and privacy.get("privacy") == "record"
            setting = (_UNSPLIT if unsplit else _METHODS[column]) | privacy
            cell = _cell(scale, data, beta, column, setting | (whole if scale == "small" else {}))
            published = {} if privacy else _published(data, beta, column)
            cells.append(cell._replace(row=row, published=published))
    title = f"The supplement's set-up with and without privacy, on CIFAR-10 at {beta}"
    return Experiment(title, cells, {"smoke": 1, "small": 3, "paper": 5}[scale], trimmed=True)


def label_aware(scale: str) -> Experiment:
    # Nothing is tuned for any method. The batch is larger than the paper's to save time.
    small = {"samples": 20_000, "rounds": 30, "batch_size": 32, "evaluations": 6}
    base = {"data": "cifar10", "model": "dropout-cnn", "alpha": 0.5}
    base |= small if scale == "small" else _SCALES[scale]
    shifts = {"site shift": _SHIFTS["site shift"], "noise by site": {"site_noise": 0.1}}
    columns = {"FedAvg": _METHODS["FedAvg"], "plain FedAlign": _UNSPLIT, _OURS: _METHODS[_OURS]}
    cells = [
        Cell(row, column, {**base, **shift, **method})
        for row, shift in shifts.items()
        for column, method in columns.items()
    ]
    seeds = {"smoke": 1, "small": 2, "paper": 5}[scale]
    return Experiment("Label-aware FedAlign, on CIFAR-10 at α = 0.5", cells, seeds)


def _ablation(title: str, scale: str, columns: dict[str, RunSettings]) -> Experiment:
    cells = [
        _cell(scale, "cifar10", shift, column, setting)
        for shift in _ABLATED
        for column, setting in columns.items()
    ]
    return _five(title, cells, scale)


def moments(scale: str) -> Experiment:
    columns = {name: _METHODS[_PAPERS] | {"align": name} for name in methods.ORDERS}
    return _ablation("Which moments are aligned", scale, {"none": _METHODS["FedAvg"], **columns})


def rho(scale: str) -> Experiment:
    columns = {f"ρ = {each:g}": _METHODS[_PAPERS] | {"paper_rho": each} for each in (0.1, 0.5, 1.0)}
    return _ablation("The share of the samples for statistics that is measured", scale, columns)


def privacy(scale: str) -> Experiment:
    # Larger sites and batches than the paper's, as DP-SGD needs. Rates and clips were tuned for
    # FedAvg and this network on validation images, at ε = 3 for a record and ε = 50 for a client.
    common: RunSettings = {"model": "cnn", "batch_size": 100, "evaluations": 2}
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
        "eq. 44": {"privacy": "paper", "epsilon": 1.0, **uploads},
    }
    cells = [
        _cell(scale, "mnist", shift, f"{method}, {shift}", {"method": method, **common, **level})
        ._replace(row=row)
        for row, level in levels.items()
        for shift in _ABLATED
        for method in ("FedAvg", "FedAlign")
    ]  # fmt: skip
    seeds = 1 if scale == "smoke" else 3
    return Experiment("Accuracy against ε, on MNIST", cells, seeds, ("accuracy", "epsilon"))


EXPERIMENTS: dict[str, Callable[[str], Experiment]] = {
    "fedalign": fedalign,
    "paper-setup": paper_setup,
    "label-aware": label_aware,
    "moments": moments,
    "rho": rho,
    "privacy": privacy,
}
