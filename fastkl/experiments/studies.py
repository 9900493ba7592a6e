"""The manual's studies and the demo, as tables of runs. A row is a scenario, a column a method."""

import inspect
import math
from collections.abc import Collection, Sequence
from typing import Any

from fastkl import checks
from fastkl.experiments import study_training
from fastkl.experiments.all_reduce import ALL_REDUCED
from fastkl.experiments.averaging import LOCAL
from fastkl.experiments.table import Cell, Experiment, RunSettings
from fastkl.training.methods import CENTRALIZED, DECENTRALIZED

POOLED, MAIN_SCENARIO = "pooled", "8-ring"
SCENARIOS: dict[str, RunSettings] = {
    MAIN_SCENARIO: {"alpha": 0.01},
    "imbalanced": {"alpha": 0.1, "imbalance": 0.02},
    "16-ring": {"alpha": 0.01, "clients": 16},
    "tree": {"alpha": 0.01, "graph": "tree"},
    "two rings": {"alpha": 0.01, "graph": "two_rings"},
    "4 local steps": {"alpha": 0.01, "gossip_every": 4},
    "IID": {"alpha": 1e4},
    POOLED: {},
}
_MANY = "32-ring"
REFERENCE = "CentralizedAdam"
# These take the pooled step, up to the messages' rounding, so they take its rate too.
RELAYED = {"RelayAdam": 32, "RelayAdam-8bit": 8, "RelayAdam-4bit": 4}


def _settings(method: str, scenario: str, steps: int, **others: Any) -> RunSettings:
    own = {"alpha": 0.01, "clients": 32} if scenario == _MANY else SCENARIOS[scenario]
    settings = {"method": method, **own, "steps": steps, "batch_size": 128}
    if method in RELAYED:
        settings |= {"method": "RelayAdam", "message_bits": RELAYED[method]}
    elif method in LOCAL or method in ALL_REDUCED:
        settings |= {"method": "GossipSGD", "local_method": method}
    settings["evaluations"] = math.ceil(steps / study_training.STEPS_TO_A_CHECKPOINT)
    return settings | {"device": "cpu", "mixed_precision": False, **others}


def _study(title: str, cells: Sequence[Cell], seeds: int, rates: int = 3) -> Experiment:
    return Experiment(title, cells, seeds, rates=rates, schema=study_training.StudyConfig)


def _chosen(kind: str, names: Collection[str], known: Collection[str]) -> list[str]:
    return [checks.choice(kind, name, known) for name in dict.fromkeys(names or known)]


def demo(steps: int) -> Experiment:
    """A first run that needs no download: eight clients on a ring, on label-skewed digits."""
    # Each method's best of 0.003, 0.01, 0.03, 0.1 and 0.3, on the mean of seeds 1 to 3.
    rates = {"RelayAdam": 0.03, "KLAdam": 0.03, "EuclideanAdam": 0.03, "CorrectedAdam": 0.1}
    own = {"data": "digits", "model": "mlp", "evaluations": 40}
    cells = [
        Cell(MAIN_SCENARIO, method, _settings(method, MAIN_SCENARIO, steps, lr=lr, **own))
        for method, lr in (rates | {REFERENCE: rates["RelayAdam"]}).items()
    ]
    return _study("demo", cells, 1)


_SHALLOW_MODELS = {"cifar100": "cnn", "fashion-mnist": "mlp"}
_SHALLOW_FIRST_LR = {
    REFERENCE: 0.004, "CentralizedSGD": 0.05, "CorrectedAdam": 0.01, "QGM": 0.05,
    "GradientTracking": 0.02, "GossipSGD": 0.02, "SGP": 0.02, "KLAdam": 0.01,
    "KLAdam-natural": 0.01, "EuclideanAdam": 0.002,
}  # fmt: skip
# On a regular graph SGP is GossipSGD. The second geometry is compared on one scenario.
_SHALLOW_ONLY_ON = {
    **{method: [POOLED] for method in CENTRALIZED},
    "SGP": ["tree", "two rings"],
    "KLAdam-natural": [MAIN_SCENARIO],
}


def accuracy(steps: int, datasets: Collection[str], methods: Collection[str]) -> list[Experiment]:
    """Every optimizer on every scenario, with a shallow model. A table for each data set."""

    def cell(data: str, scenario: str, method: str) -> Cell:
        own = {"data": data, "model": _SHALLOW_MODELS[data], "measure": "worst"}
        settings = _settings(method, scenario, steps, lr=_SHALLOW_FIRST_LR[method], **own)
        return Cell(scenario, method, settings, tuned_on=settings)

    def table(data: str) -> Experiment:
        cells = [
            cell(data, scenario, method)
            for method in _chosen("method", methods, _SHALLOW_FIRST_LR)
            for scenario in _SHALLOW_ONLY_ON.get(method, [s for s in SCENARIOS if s != POOLED])
            if (data, scenario) != ("fashion-mnist", "16-ring")
        ]
        return _study(data, cells, 3, rates=4)

    return [table(data) for data in _chosen("dataset", datasets, _SHALLOW_MODELS)]


def calibration(steps: int) -> list[Experiment]:
    """KLAdam at its best rate, with and without skew."""
    tables = []
    for data, lr in {"digits": 0.03, "cifar100": 0.014, "fashion-mnist": 0.01}.items():
        model = _SHALLOW_MODELS.get(data, "mlp")
        for scenario in "IID", MAIN_SCENARIO:
            own = {"data": data, "model": model, "lr": lr, "measure": "calibration"}
            cell = Cell(scenario, "KLAdam", _settings("KLAdam", scenario, steps, **own))
            tables.append(_study(f"{data}, {scenario}", [cell], 3))
    return tables


_DEEP = {"data": "cifar100", "model": "fastkl.models:resnet20", "warmup": 0.03, "augment": True}
_DEEP_FIRST_LR = {
    **dict.fromkeys((REFERENCE, *RELAYED), 0.002), "PowerSGD-rank4": 0.008,
    "PowerSGD-rank16": 0.004, "Accumulating": 0.002, "CorrectedAdam": 0.001, "KLAdam": 0.004,
    "QGM": 0.05, "EuclideanAdam": 0.001, "DiLoCo": 0.001, "LocalAdam": 0.001, "SCAFFOLD": 0.025,
}  # fmt: skip
# Each scenario's fewest seeds. Those with three differ by too little for one seed to tell.
_DEEP_SCENARIOS = {
    REFERENCE: {POOLED: 3},
    "RelayAdam": {MAIN_SCENARIO: 3, "16-ring": 3, _MANY: 3},
    "RelayAdam-8bit": {MAIN_SCENARIO: 3, _MANY: 3},
    "RelayAdam-4bit": {MAIN_SCENARIO: 3, "16-ring": 3},
}


def deep(steps: int, seeds: int, methods: Collection[str]) -> Experiment:
    """A ResNet-20 on skewed CIFAR-100: our rules and other ways to send less, tuned alike."""

    def settings(method: str, scenario: str) -> RunSettings:
        return _settings(method, scenario, steps, lr=_DEEP_FIRST_LR[method], **_DEEP)

    cells = []
    for method in _chosen("method", methods, _DEEP_FIRST_LR):
        for scenario, least in _DEEP_SCENARIOS.get(method, {MAIN_SCENARIO: 1}).items():
            own = settings(method, scenario)
            tuned_on = settings(REFERENCE, POOLED) if method in RELAYED else own
            cells.append(Cell(scenario, method, own, tuned_on=tuned_on, least_seeds=least))
    return _study("deep", cells, seeds)


PAPER_STEPS = 98_000
"""250 epochs of CIFAR-100 in batches of 128."""
TUNING_STEPS = PAPER_STEPS // 32
_LONG_FIRST_LR = {
    REFERENCE: 0.002, "CorrectedAdam": 0.001, "KLAdam": 0.004, "EuclideanAdam": 0.004, "QGM": 0.025,
}  # fmt: skip


def long(lengths: Collection[int], methods: Collection[str]) -> Experiment:
    """The deep study's gossip at several lengths, each a row. Rates are tuned on the shortest."""

    def settings(method: str, steps: int) -> RunSettings:
        scenario = POOLED if method == REFERENCE else MAIN_SCENARIO
        return _settings(method, scenario, steps, lr=_LONG_FIRST_LR[method], **_DEEP)

    cells = [
        Cell(f"{steps:,}", method, settings(method, steps), tuned_on=settings(method, min(lengths)))
        for steps in sorted(set(lengths))
        for method in _chosen("method", methods, _LONG_FIRST_LR)
    ]
    return _study("long", cells, 1)


_MODELS = "fastkl.experiments.study_models"
_TASKS: dict[str, RunSettings] = {
    "fine-tuning": {
        "data": "cifar10", "model": "timm:resnet18.a1_in1k", "clients": 4, "alpha": 0.1,
        "steps": 150, "batch_size": 32, "warmup": 0.1, "batchnorm": "frozen",
    },
    "lora": {
        "data": "texts", "model": f"{_MODELS}:LoRA", "clients": 4, "steps": 40, "batch_size": 8,
        "constant_lr": True, "measure": "before",
    },
    "batchnorm": {
        "data": "cifar100", "model": f"{_MODELS}:batchnorm_cnn", "steps": 1500, "warmup": 0.03,
        "batchnorm": "live",
    },
}  # fmt: skip
_RELAYED = "RelayAdam-4bit"
# Where each search starts. LoRA has none, and takes each optimizer's default.
_TASK_FIRST_LR: dict[str, dict[str, float]] = {
    "fine-tuning": {REFERENCE: 5e-4, _RELAYED: 5e-4, "CorrectedAdam": 5e-4, "KLAdam": 2.5e-4},
    "batchnorm": {REFERENCE: 0.004, _RELAYED: 0.004},
}
_ADAMW_DECAY = 0.01
"""torch's default, which a user's pooled training would have."""


def real(steps: int | None, seeds: int, tasks: Collection[str]) -> list[Experiment]:
    """Fine-tuning, LoRA, and BatchNorm from scratch: the Adam rules beside pooled AdamW."""
    return [_task(name, steps, seeds) for name in _chosen("task", tasks, _TASKS)]


def _task(name: str, steps: int | None, seeds: int) -> Experiment:
    task = _TASKS[name] | {"steps": steps or _TASKS[name]["steps"], "proportional_batches": True}
    searched = _TASK_FIRST_LR.get(name)

    def settings(method: str) -> RunSettings:
        own = _settings(method, MAIN_SCENARIO, **task)
        optimizer = (DECENTRALIZED | CENTRALIZED)[own["method"]].optimizer
        default = inspect.signature(optimizer).parameters["lr"].default
        own["lr"] = searched[method] if searched else default
        return own | ({"weight_decay": _ADAMW_DECAY} if method == REFERENCE else {})

    def cell(method: str, batchnorm: str) -> Cell:
        tuned_on = settings(REFERENCE if method in RELAYED else method) if searched else None
        own = settings(method) | {"batchnorm": batchnorm}
        return Cell(batchnorm, method, own, tuned_on=tuned_on)

    usual = _TASKS[name].get("batchnorm", "live")
    cells = [cell(m, usual) for m in searched or (REFERENCE, _RELAYED, "CorrectedAdam", "KLAdam")]
    if name == "batchnorm":
        cells.insert(1, cell(_RELAYED, "frozen halfway"))
    return _study(name, cells, seeds)
