"""The runs that a joint run is judged against: each site alone, and all the data in one place."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from fastkl.training import methods
from fastkl.training.config import Config, parse
from fastkl.training.folder import RunFolder

FOLDER = "baselines"
_BETWEEN_CLIENTS = {
    *("graph", "gossip_every", "message_bits", "participation", "delay", "mu", "align", "rho"),
    *("label_aware", "paper_rho", "resplit", "privacy", "epsilon", "delta", "clip", "secure"),
}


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
    # A short run is scored less often, unless this is given.
    left_open = {"evaluations"} - config.model_fields_set
    settings = config.model_dump(exclude=_BETWEEN_CLIENTS | left_open)
    if config.method in methods.LOCAL_STEPS:
        settings["method"] = "FedAvg"
    for site, (name, size) in enumerate(sizes.items()):
        passes = 1 if config.federated else max(1, statistics.fmean(sizes.values()) / size)
        alone = parse(settings | {"only_site": name, "epochs": round(config.epochs * passes)})
        yield f"{name} alone", alone, RunFolder(alone_path(joint.path, site), joint.earlier)
    batch = config.batch * (1 if config.federated else len(sizes))
    pooled = parse(settings | {"pooled": True, "batch_size": batch})
    yield "pooled", pooled, RunFolder(pooled_path(joint.path), joint.earlier)
