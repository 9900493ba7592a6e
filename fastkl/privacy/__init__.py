"""Differential privacy: clipping, noise, accounting and secure aggregation."""

from fastkl.privacy.accountant import calibrate, epsilon, paper_noise_multiplier
from fastkl.privacy.ledger import BudgetSpent, Ledger
from fastkl.privacy.mechanisms import add_noise, clip, noisy_aggregate, weighted_sum
from fastkl.privacy.secure import Masker, unmask

__all__ = [
    "BudgetSpent",
    "Ledger",
    "Masker",
    "add_noise",
    "calibrate",
    "clip",
    "epsilon",
    "noisy_aggregate",
    "paper_noise_multiplier",
    "unmask",
    "weighted_sum",
]
