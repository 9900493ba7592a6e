"""The runs that a joint run is judged against: each site alone, and all the data in one place."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastkl.training import methods, networks
from fastkl.training.config import Config, parse
from fastkl.training.folder import RunFolder
from fastkl.training.sites import Sites

FOLDER = "baselines"
ALONE, FINE_TUNED = "alone", "fine-tuned"
"""The folders, in FOLDER, of the models that a study's site trains for itself."""
_BETWEEN_CLIENTS = {
    *("graph", "gossip_every", "message_bits", "participation", "delay", "mu", "align", "rho"),
    *("label_aware", "paper_rho", "resplit", "privacy", "epsilon", "delta", "clip", "secure"),
}
_FINE_TUNING_LR, _FINE_TUNING_LENGTH = 1 / 4, 1 / 2
"""Beside those of a site's training alone."""


def pooled_path(run: Path) -> Path:
    return run / FOLDER / "pooled"


def alone_path(run: Path, site: int) -> Path:
    """By number, since a site's name need not suit a folder."""
    return run / FOLDER / f"site-{site}"


def planned(joint: RunFolder, config: Config) -> Iterator[tuple[str, Config, RunFolder]]:
    """Each baseline's description, settings and folder.

    They keep the joint run's split, initial weights, optimizer and learning rate. Without a server,
    a pooled step has as many images as all the clients' steps together, and a small site makes
    more passes, so that it takes about as many steps alone as it did in the joint run.
    """
    clients = joint.read("partition.json")["clients"]
    sizes = {client["name"]: len(client["train"]) for client in clients}
    settings = _for_one_client(config)
    for site, (name, size) in enumerate(sizes.items()):
        passes = 1 if config.federated else max(1, statistics.fmean(sizes.values()) / size)
        alone = parse(settings | {"only_site": name, "epochs": round(config.epochs * passes)})
        yield f"{name} alone", alone, RunFolder(alone_path(joint.path, site), joint.earlier)
    has_volumes = networks.is_volume(joint.read("partition.json")["shape"])
    batch = config.suited_to(has_volumes).batch * (1 if config.federated else len(sizes))
    pooled = parse(settings | {"pooled": True, "batch_size": batch})
    yield "pooled", pooled, RunFolder(pooled_path(joint.path), joint.earlier)


def at_site(run: RunFolder, config: Config, prepared: Sites) -> dict[str, Config]:
    """By their folders, the settings of a site's own models, whose weights the caller loads.

    Alone it takes as many steps as it did in the study.
    """
    config = config.suited_to(prepared.has_volumes)
    settings = _for_one_client(config) | {"only_site": run.site, "weights": None}
    unit, length = "rounds", run.read("result.json")["step"]
    if not config.federated:
        unit, length = "epochs", max(1, round(length * config.batch / len(prepared.train[0])))
    alone = parse(settings | {unit: length})
    lr = alone.learning_rate(prepared.task.has_masks) * _FINE_TUNING_LR
    # Such an optimizer may have the only rate, which then stays.
    gently = {} if config.method == "FedSGD" and config.server_optimizer else {"lr": lr}
    tuned = parse(settings | gently | {unit: math.ceil(length * _FINE_TUNING_LENGTH)})
    return {ALONE: alone, FINE_TUNED: tuned}


def _for_one_client(config: Config) -> dict[str, Any]:
    # A short run is scored less often, unless this is given.
    left_open = {"evaluations"} - config.model_fields_set
    settings = config.model_dump(exclude=_BETWEEN_CLIENTS | left_open)
    return settings | ({"method": "FedAvg"} if config.method in methods.LOCAL_STEPS else {})
