"""The papers' experiments, as tables of runs."""

from fastkl.recipes.experiments import fedalign, gossip
from fastkl.recipes.experiments.table import SCALES, Cell, Experiment

BY_NAME = {**gossip.EXPERIMENTS, **fedalign.EXPERIMENTS}

__all__ = ["BY_NAME", "SCALES", "Cell", "Experiment"]
