"""The training images that are set aside for choosing a model."""

import warnings

import numpy as np

from fastkl.checks import abridged
from fastkl.data import Images, listing
from fastkl.data.datalist import Datalist
from fastkl.data.loading import LAYOUTS, Source, locate
from fastkl.training.config import Config


def is_given(config: Config) -> bool:
    """Whether the data has a validation split, beside its train and test."""
    if config.data not in LAYOUTS:
        return False
    root = locate(config.data, config.root)[1]
    with warnings.catch_warnings(action="ignore"):  # Loading gives them.
        found = listing.samples(config.data, root, columns=config.table, select=True)[1]
    return any(sample.validation for sample in found)


def set_aside(
    source: Source, train: Images, parts: list[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """What is left of each client's part, and its validation samples.

    Those are the ones that were given. A site that gave none sets a fifth aside.
    """
    samples = source.splits["train"] if isinstance(source, Datalist) else []
    given = {sample.name for sample in samples if sample.validation}
    held = np.array([name in given for name in train.names])
    groups = np.array(train.groups or [""] * len(train))
    if both := sorted({*groups[held]} & {*groups[~held]} - {""}):
        raise ValueError(
            f"the patients or copies of {abridged(both, 3)} are in both train and validation"
        )
    sites = np.zeros(len(train)) if train.sites is None else train.sites.numpy()
    lacking, fifth = ~np.isin(sites, sites[held]), train.hold_out()[1].numpy()
    held[fifth] |= lacking[fifth]
    if not held.any():
        raise ValueError("there are too few training images to set any aside for select")
    return [part[~held[part]] for part in parts], [part[held[part]] for part in parts]
