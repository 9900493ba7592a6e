"""The papers' lemmas and theorems, tried on problems whose answers are known."""

from fastkl.experiments.theory import fedalign, kl
from fastkl.experiments.theory.claims import Finding


def findings() -> dict[str, list[Finding]]:
    """By paper."""
    return {"KL": kl.findings(), "FedAlign": fedalign.findings()}
