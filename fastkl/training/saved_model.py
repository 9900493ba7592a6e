"""Reads a finished run's model back, with no download and no import that the user did not name."""

from pathlib import Path

import torch
from torch import nn

from fastkl.data import ImageReader
from fastkl.federated import Alignment, Moments
from fastkl.federated.alignment import inputs
from fastkl.training import card, methods, networks
from fastkl.training.card import ModelCard
from fastkl.training.folder import ALIGNMENTS, MODEL, RunFolder, read_tensors
from fastkl.training.sites import RELEASED_WINDOW
from fastkl.training.task import BinarySegmentation, Classification, Task


def read(
    path: Path, own: str | networks.Factory | None
) -> tuple[ModelCard, nn.Module, dict[str, Alignment]]:
    """The card, the network, and each site's alignment."""
    file = path / MODEL if path.is_dir() else path
    if (run := RunFolder(path)).exists:
        run.require_format()
        if not file.is_file():
            raise FileNotFoundError(
                f"the run in {path} has no {MODEL}: it only scored a model, or the file is gone"
                if run.finished
                else f"the run in {path} is not finished: repeat its training command to go on"
            )
    elif not file.is_file():
        raise FileNotFoundError(f"{path} is neither a run's folder nor its {MODEL}")
    weights, notes = read_tensors(file)
    found = ModelCard.from_notes(notes, file) if card.KEY in notes else _earlier(file, notes)
    if found.diverged:
        raise ValueError(f"the training of {path} diverged, so its model is of no use: lower lr")
    network = _network(found, own)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"the weights in {file} are not those of this network: {error}") from None
    return found, network.eval(), _alignments(found, file.with_name(ALIGNMENTS))


def _earlier(file: Path, notes: dict[str, str]) -> ModelCard:
    """Before format 3, the folder's other files describe the model."""
    folder = RunFolder(file.parent)
    if not folder.exists or "model" not in notes:
        raise ValueError(f"{file} does not describe itself, and lies in no run's folder")
    config, partition = folder.config(), folder.read("partition.json")
    result, (channels, height, width) = folder.read("result.json"), partition["shape"]
    task: Task = Classification(tuple(partition["labels"]))
    if "accuracy" not in result:
        task = BinarySegmentation()
    aligned = partition["clients"] if config.method in methods.ALIGNING else []
    return ModelCard(
        notes["model"],
        task,
        ImageReader(width, height, channels, window=RELEASED_WINDOW, version=1),
        [client["name"] for client in aligned],
        config.method,
        config.align,
        result.get("guarantee"),
        bool(result.get("diverged")),
    )


def _network(found: ModelCard, own: str | networks.Factory | None) -> nn.Module:
    if own is None and networks.is_users(found.model):
        raise ValueError(
            f"this run's network is made by {found.model}, and importing that runs its code. If "
            f"you trust it, name it: --model {found.model}, or model={found.model!r} in Python"
        )
    return networks.build(own or found.model, found.reader.shape, found.task, seed=0)


def _alignments(found: ModelCard, file: Path) -> dict[str, Alignment]:
    if not found.aligned_sites:
        return {}
    if not file.exists():
        raise FileNotFoundError(f"a {found.method} model needs {file} beside it")
    saved, alignments = read_tensors(file)[0], {}
    for client, site in enumerate(found.aligned_sites):
        prefix = f"{client}."
        if own := {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}:
            alignments[site] = Alignment(len(own["start"]))
            alignments[site].load_state_dict(own)
    return alignments


def fit_alignment(found: ModelCard, images: inputs.Images, target: Moments) -> Alignment:
    """A new site's map, as the run's method would have fitted it to these inputs."""
    if found.method == "FedAlign":
        return Alignment.fit(images, target, methods.ORDERS[found.align or "four"])
    # FedRDN's deviation is the mean of each image's own, and not that of all the pixels.
    pairs = [torch.stack(torch.std_mean(p, 2, correction=0), 1) for p in inputs.pieces(images)]
    deviation, mean = torch.cat(pairs).mean(0)
    points = torch.stack([mean - deviation, mean + deviation], 1)
    return Alignment.fit_distribution(points, torch.full_like(points, 0.5), target, 2)
