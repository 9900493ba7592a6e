"""Scores a trained model on a folder that it was not trained on."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fastkl.data import Images
from fastkl.data.columns import Columns
from fastkl.data.datalist import Datalist
from fastkl.data.loading import Source, find
from fastkl.data.options import LoadOptions
from fastkl.data.volumes.reader import VolumeReader
from fastkl.storage import files
from fastkl.training import metrics, scoring, sites, streaming
from fastkl.training.evaluation import Evaluation
from fastkl.training.folder import RunFolder
from fastkl.training.predictor import Predictor
from fastkl.training.task import BinarySegmentation, Outcomes

_IN_ONE_SITE = "images", "imagestr", "masks", "train", "training", "test", "testing", "labels.csv"


def evaluate(
    predictor: Predictor,
    run: RunFolder,
    root: Path,
    layout: str | None,
    split: str,
    columns: Mapping[str, str] | None = None,
) -> Evaluation:
    """An aligning model is fitted to each site's images, unless it knows the site."""
    task, config = predictor.card.task, run.config() if run.exists else None
    if columns is None and config and run.read("run.json").get("root") == str(root.resolve()):
        columns = config.columns
    table = Columns.of(task.classes if task.has_findings else None, columns)
    layout = layout or _layout_of(root, predictor, table)
    # Today's test split may hold images that a model of release 0.2.0 trained on.
    released = run.earlier.split if run.exists else predictor.reader.version == 1
    site = run.site if released and layout != "sites" else ""
    source = find(
        layout, root, site, released, columns=table, select=bool(config and config.select)
    )
    classes = None if isinstance(task, BinarySegmentation) or table.labels else predictor.classes
    options = LoadOptions(classes=classes, stream=True, reader=predictor.reader)
    (images,) = source.read([split], options)
    if images.has_masks != task.has_masks:
        raise ValueError(
            f"{root} has {'masks' if images.has_masks else 'no masks'}, unlike the run"
        )
    if images.has_findings != task.has_findings:
        raise ValueError(f"{root} has lists of findings, but the run has one class for each image")
    images = _unseen(images, run, source, root)
    names = list(images.site_names) or [root.resolve().name]
    owners = torch.zeros(len(images), dtype=torch.int64) if images.sites is None else images.sites
    members = [(owners == site).nonzero().flatten() for site in range(len(names))]
    found = [
        _outcomes(predictor, images.take(indices), name if images.site_names else None)
        for name, indices in zip(names, members, strict=True)
    ]
    patients = sites.patient_numbers(images)
    in_order = None if patients is None else patients[torch.cat(members)]
    kind, scored = ("test", "test images") if split == "test" else ("scored", "images")
    outcomes = scoring.labelled(found, in_order)
    return Evaluation(outcomes, predictor.classes, names, kind, f"the {scored} in {root}")


def evaluate_again(predictor: Predictor, run: RunFolder) -> Evaluation:
    """On the run's own test images, whose outcomes a folder before format 3 does not hold."""
    if not run.exists:
        raise ValueError("a model's file has no test images with it: give --root")
    if run.member is not None:
        raise ValueError(f"{run.path} holds no results of single test images: give --root")
    config = run.config()
    prepared = sites.prepare(config, run.earlier)
    run.require_data(config.root, prepared.description(), prepared.fingerprint)
    found = []
    for name, test in zip(prepared.names, prepared.test, strict=True):
        alignment = predictor.at_site(name).alignment if predictor.sites else None
        found.append(
            scoring.outcomes(nn.Sequential(alignment or nn.Identity(), predictor.network), test)
        )
    outcomes = scoring.labelled(found, prepared.test_patients)
    return Evaluation(outcomes, predictor.classes, prepared.names, run.scored_split, run.scored(()))


def _layout_of(root: Path, predictor: Predictor, table: Columns) -> str:
    """A folder holds sites if none of its entries belongs in one site."""
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    known = {name.casefold() for name in (*_IN_ONE_SITE, *predictor.classes)}

    def is_site(folder: Path) -> bool:
        if folder.is_dir() and any(name.casefold() in known for name in os.listdir(folder)):
            return True
        return any(not table.header(file)[1] for file in folder.glob("*.csv"))

    if not is_site(root) and any(is_site(root / name) for name in files.names_in(root)):
        return "sites"
    if isinstance(predictor.reader, VolumeReader):
        return "volumes"
    return "masks" if predictor.card.task.has_masks else "classes"


def _unseen(images: Images, run: RunFolder, source: Source, root: Path) -> Images:
    """Leaves out the model's training images, their patients' other images and their copies."""
    if not run.exists:
        return images
    trained = {name for each in run.lineage() for name in _trained_on(each, source, root.resolve())}
    trained = source.akin(trained) if isinstance(source, Datalist) else trained
    unseen = np.flatnonzero([name not in trained for name in images.names])
    if not len(unseen):
        raise ValueError(f"{root} has no image to score that the model was not trained on")
    if left_out := len(images) - len(unseen):
        warnings.warn(
            f"{left_out} images are left out, since the model trained on them or their patients",
            stacklevel=2,
        )
    return images.take(torch.from_numpy(unseen))


def _trained_on(run: RunFolder, source: Source, here: Path) -> set[str]:
    """It knows the images in the run's own folder, and in a whole copy of it."""
    record, config = run.read("run.json"), run.config()
    trained_at = Path(record.get("root") or config.root).resolve()
    if record.get("fingerprint") == source.fingerprint(config.samples, config.validation):
        trained_at = here
    clients = run.read("partition.json")["clients"]
    used = (name for each in clients for name in (*each["train"], *each.get("validation", ())))
    files = (trained_at / name for name in used)
    return {file.relative_to(here).as_posix() for file in files if file.is_relative_to(here)}


@torch.no_grad()
def _outcomes(predictor: Predictor, images: Images, site: str | None) -> Outcomes:
    if len(images) and predictor.needs_alignment:
        known = site is not None and site in predictor.sites
        predictor = predictor.at_site(str(site)) if known else predictor.aligned_to(images)
    task = predictor.card.task
    batches = streaming.in_order(images)
    return metrics.joined([task.outcomes(predictor(x).cpu(), targets) for x, targets in batches])
