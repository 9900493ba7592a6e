"""Every optimizer on every scenario, each with its own learning rate and three seeds."""

import functools
import json
import multiprocessing
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import fastkl
from fastkl import checks, models, topology
from fastkl.recipes.studies import images, search
from fastkl.recipes.studies.training import CENTRALIZED, Run, Scenario, accuracy

FORMAT_VERSION = 1
SEEDS = 0, 1, 2
DATASETS = "cifar100", "fashion-mnist"
POOLED = "pooled"

SCENARIOS = {
    "8-ring": Scenario(topology.ring(8)),
    "imbalanced": Scenario(topology.ring(8), alpha=0.1, imbalance=0.02),
    "16-ring": Scenario(topology.ring(16)),
    "tree": Scenario(topology.tree(8)),
    "two rings": Scenario(topology.two_rings(8)),
    "4 local steps": Scenario(topology.ring(8), gossip_every=4),
    "IID": Scenario(topology.ring(8), alpha=1e4),
    POOLED: Scenario(topology.ring(1)),
}

FIRST_LR = {
    "CentralizedAdam": 0.004,
    "CentralizedSGD": 0.05,
    "CorrectedAdam": 0.01,
    "QGM": 0.05,
    "GradientTracking": 0.02,
    "GossipSGD": 0.02,
    "SGP": 0.02,
    "KLAdam": 0.01,
    "KLAdam-natural": 0.01,
    "EuclideanAdam": 0.002,
}

# On a regular graph SGP is GossipSGD. The second geometry is compared on one scenario.
_ONLY_ON = {
    **dict.fromkeys(CENTRALIZED, (POOLED,)),
    "SGP": ("tree", "two rings"),
    "KLAdam-natural": ("8-ring",),
}


class Cell(NamedTuple):
    dataset: str
    scenario: str
    method: str
    steps: int

    def file(self, folder: Path) -> Path:
        return folder / f"{'_'.join(map(str, self)).replace(' ', '-')}.json"


def cells(steps: int, datasets: Collection[str] = (), methods: Collection[str] = ()) -> list[Cell]:
    """The study, or the part of it for some data sets and methods."""
    checks.integer("steps", steps)
    datasets = [checks.choice("dataset", name, DATASETS) for name in datasets or DATASETS]
    methods = [checks.choice("method", name, FIRST_LR) for name in methods or FIRST_LR]
    return [
        Cell(dataset, scenario, method, steps)
        for dataset in datasets
        for method in methods
        for scenario in _ONLY_ON.get(method, [name for name in SCENARIOS if name != POOLED])
        if (dataset, scenario) != ("fashion-mnist", "16-ring")
    ]


def run_all(todo: Collection[Cell], data: Path, folder: Path, jobs: int) -> Iterator[Cell]:
    """Runs the cells that `folder` lacks, and yields each cell once it is there."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [cell for cell in todo if not cell.file(folder).exists()]
    yield from (cell for cell in todo if cell not in missing)
    # Loaded here once, so that workers don't race to download.
    splits = {name: images.halved(name, data) for name in {cell.dataset for cell in missing}}
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _use_one_thread)
    try:
        futures = {pool.submit(run_cell, cell, splits[cell.dataset]): cell for cell in missing}
        for future in as_completed(futures):
            file = futures[future].file(folder)
            partial = file.with_suffix(".partial")
            partial.write_text(json.dumps(future.result(), indent=1))
            partial.replace(file)
            yield futures[future]
    finally:
        pool.shutdown(cancel_futures=True)


def read(cell: Cell, folder: Path) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(cell.file(folder).read_text())
    if result.get("format") != FORMAT_VERSION:
        raise ValueError(f"{cell.file(folder)} has format {result.get('format')}: upgrade fastkl")
    return result


def model_for(dataset: str, splits: images.Splits) -> Callable[[], nn.Module]:
    network = models.SmallCNN if dataset == "cifar100" else models.mlp
    shape, classes = tuple(splits.train.pixels.shape[1:]), int(splits.train.labels.max()) + 1
    return functools.partial(network, shape, classes)


def run_cell(cell: Cell, splits: images.Splits) -> dict[str, Any]:
    @functools.cache
    def trained(lr: float, seed: int) -> tuple[Run, int]:
        make_model = model_for(cell.dataset, splits)
        run = Run(cell.method, SCENARIOS[cell.scenario], make_model, splits.train, lr, seed)
        return run, sum(1 for _ in run.train(cell.steps))

    def validate(lr: float) -> float:
        """A run that ends near chance has diverged, even if its weights are finite."""
        run, steps = trained(lr, SEEDS[0])
        score = accuracy(fastkl.average(run.models), splits.validation)
        chance = 100 / (int(splits.train.labels.max()) + 1)
        return score if steps == cell.steps and score > 1.5 * chance else 0

    scores = search.search(validate, FIRST_LR[cell.method])
    lr = search.best(scores)
    return {
        "format": FORMAT_VERSION,
        **cell._asdict(),
        "validation": sorted(scores.items()),
        "lr": lr,
        "seeds": [_measure(*trained(lr, seed), splits.test) for seed in SEEDS],
    }


def _measure(run: Run, steps: int, test: images.Images) -> dict[str, float]:
    sent = [getattr(optimizer, "bytes_sent", 0) for optimizer in run.optimizers]
    return {
        "steps": steps,
        "averaged": accuracy(fastkl.average(run.models), test),
        "worst": min(accuracy(model, test) for model in run.models),
        "bytes": sum(sent) / len(sent),
    }


def _use_one_thread() -> None:
    torch.set_num_threads(1)
    # Denormal second moments of dead units would slow a run severalfold.
    torch.set_flush_denormal(True)
