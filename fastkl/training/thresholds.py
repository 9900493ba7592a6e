"""Chooses each class's threshold on validation images."""

import numpy as np

from fastkl.training import metrics
from fastkl.training.task import Outcomes, decided

_FEWEST = 5
"""Images with a class, and without it, from which its threshold is chosen."""
_MARGIN = 1e-9


def chosen(outcomes: Outcomes) -> tuple[float, ...]:
    """Each gives the highest sum of sensitivity and specificity, which is Youden's index."""
    scores, truth = metrics.probabilities(outcomes), metrics.truth(outcomes)
    usual = 0.5 if metrics.has_findings(outcomes) else 1 / scores.shape[1]
    # Where none has a class, any threshold taken from their scores would only raise false alarms.
    found = [
        _youden(own, state) if {0, 1} <= {*state} else usual
        for own, state in zip(scores.T.numpy(), truth.T.numpy(), strict=True)
    ]
    thresholds = tuple(np.clip(found, _MARGIN, 1 - _MARGIN).tolist())
    if metrics.has_findings(outcomes):
        return thresholds
    if len(thresholds) == 2:
        return 1 - thresholds[1], thresholds[1]

    def balanced_accuracy(candidate: tuple[float, ...]) -> float:
        decisions = decided(scores, candidate, exclusive=True)
        return metrics.summary(outcomes | {"decisions": decisions})["balanced_accuracy"]

    # They were chosen one at a time, and together may do worse than none.
    return max((usual,) * len(found), thresholds, key=balanced_accuracy)


def _youden(scores: np.ndarray, truth: np.ndarray) -> float:
    from sklearn.metrics import roc_curve

    if min((truth == 0).sum(), (truth == 1).sum()) < _FEWEST or np.ptp(scores[truth >= 0]) == 0:
        # A calibrated model's best threshold is the class's prevalence, which this estimates.
        return float(scores.mean())
    false, true, levels = roc_curve(truth[truth >= 0], scores[truth >= 0], drop_intermediate=False)
    index = (true - false)[1:-1]
    best = np.flatnonzero(np.isclose(index, index.max())) + 1
    middle = best[len(best) // 2]
    return float(levels[middle : middle + 2].mean())
