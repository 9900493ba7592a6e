"""Scores, and their bootstrap intervals, from the outcomes of test images."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastkl.data.samples import UNKNOWN
from fastkl.training.task import Outcomes

RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 1 << 22
_PERCENTILES = 2.5, 97.5


class Metric(NamedTuple):
    """How a metric is shown."""

    label: str
    digits: int


METRICS = {
    "balanced_accuracy": Metric("Balanced accuracy (%)", 1),
    "accuracy": Metric("Accuracy (%)", 1),
    "auc": Metric("AUC", 3),
    "dice": Metric("Dice", 3),
    "iou": Metric("IoU", 3),
    "sensitivity": Metric("Sensitivity (%)", 1),
    "specificity": Metric("Specificity (%)", 1),
    "precision": Metric("Precision (%)", 1),
}


class Estimate(NamedTuple):
    """A score with its 95% interval. A score that the images do not define is NaN."""

    value: float
    low: float
    high: float

    def text(self, metric: str, sign: str = "") -> str:
        if math.isnan(self.value):
            return "–"
        value, low, high = (f"{each:{sign}.{METRICS[metric].digits}f}" for each in self)
        return f"{value} ({low} to {high})"


class Scores(NamedTuple):
    """All that is measured on one set of images."""

    images: int
    overall: dict[str, Estimate]
    by_class: dict[str, list[Estimate]]
    class_images: list[int]
    """How many of the images have each class."""
    confusion: list[list[int]] | None
    """A row for each true class. Masks and findings have none."""

    def missed(self, classes: Sequence[str]) -> list[str]:
        """The classes that are there, and are never found."""
        rows = zip(classes, self.by_class["sensitivity"], strict=True)
        return [name for name, sensitivity in rows if sensitivity.value == 0]

    def as_json(self, classes: Sequence[str]) -> dict[str, Any]:
        by_class = {
            name: {"images": self.class_images[number]}
            | {metric: each[number]._asdict() for metric, each in self.by_class.items()}
            for number, name in enumerate(classes)
        }
        overall = {metric: estimate._asdict() for metric, estimate in self.overall.items()}
        return {"images": self.images, **overall, "classes": by_class, "confusion": self.confusion}


def headline(outcomes: Outcomes) -> str:
    """The one score to look at. Accuracy would flatter a model that misses a rare class."""
    if has_findings(outcomes):
        return "auc"
    return "balanced_accuracy" if "logits" in outcomes else "dice"


def has_findings(outcomes: Outcomes) -> bool:
    return "targets" in outcomes and outcomes["targets"].dim() == 2


def count(outcomes: Outcomes) -> int:
    return len(next(iter(outcomes.values()), ()))


def joined(parts: Sequence[Outcomes]) -> Outcomes:
    parts = [part for part in parts if part]
    return {key: torch.cat([part[key] for part in parts]) for key in (parts[0] if parts else ())}


def select(outcomes: Outcomes, rows: Tensor) -> Outcomes:
    return {key: values[rows] for key, values in outcomes.items()}


def summary(outcomes: Outcomes) -> dict[str, float]:
    """The scores that are quick enough for every evaluation of a run."""
    if not count(outcomes):
        return {}
    found = _overall(outcomes, _once(outcomes))
    return {metric: float(values) for metric, values in found.items()}


def scores(outcomes: Outcomes) -> Scores:
    """The intervals come from resampling the patients, or the images if there are no patients."""
    ones = _once(outcomes)
    overall, by_class, confusion = _overall(outcomes, ones), _by_class(outcomes, ones), None
    resampled = [
        (_overall(outcomes, weights), _by_class(outcomes, weights), _auc(outcomes, weights))
        for weights in _resamples(outcomes)
    ]
    if "logits" in outcomes:
        confusion, auc = _confusion(outcomes), _auc(outcomes, ones)
        overall["auc"], by_class["auc"] = auc.nanmean(1), auc
        for its_overall, its_by_class, its_auc in resampled:
            its_overall["auc"], its_by_class["auc"] = its_auc.nanmean(1), its_auc
    return Scores(
        count(outcomes),
        {m: _estimates(found, [r[0][m] for r in resampled])[0] for m, found in overall.items()},
        {m: _estimates(found, [r[1][m] for r in resampled]) for m, found in by_class.items()},
        _counts(outcomes)[1].count_nonzero(0).tolist(),
        confusion,
    )


def headline_score(outcomes: Outcomes, minus: Outcomes | None = None) -> Estimate:
    """`minus` is a baseline on the same images, which then shares each resample."""
    metric = headline(outcomes)

    def score(weights: Tensor) -> Tensor:
        found = _overall(outcomes, weights)[metric]
        return found if minus is None else found - _overall(minus, weights)[metric]

    return _estimates(score(_once(outcomes)), list(map(score, _resamples(outcomes))))[0]


def mean_auc(outcomes: Outcomes) -> float:
    """Over the classes, each against the rest."""
    return float(_auc(outcomes, _once(outcomes)).nanmean())


def probabilities(outcomes: Outcomes) -> Tensor:
    """In float64, where confident predictions do not round to a tie. NaN ranks last."""
    logits = outcomes["logits"].double()
    return (logits.sigmoid() if has_findings(outcomes) else logits.softmax(1)).nan_to_num()


def truth(outcomes: Outcomes) -> Tensor:
    """For each image and class: 1, 0, or UNKNOWN."""
    return _by_column(outcomes["targets"], outcomes)


def _by_column(classes: Tensor, outcomes: Outcomes) -> Tensor:
    if has_findings(outcomes):
        return classes.long()
    return (classes[:, None] == torch.arange(outcomes["logits"].shape[1])).long()


def _decisions(outcomes: Outcomes) -> Tensor:
    """They are kept only where thresholds were chosen."""
    logits = outcomes["logits"]
    return outcomes.get("decisions", logits > 0 if has_findings(outcomes) else logits.argmax(1))


def _confusion(outcomes: Outcomes) -> list[list[int]] | None:
    if has_findings(outcomes):
        return None
    _, true, predicted = _counts(outcomes)
    return (true.T @ predicted).long().tolist()


# A call to scikit-learn for each resample, site and class would take minutes. So these take a row
# of `weights` for each resample, which says how often each image was drawn.


def _overall(outcomes: Outcomes, weights: Tensor) -> dict[str, Tensor]:
    if has_findings(outcomes):
        return {"auc": _auc(outcomes, weights).nanmean(1)}
    hits, true, predicted = _counts(outcomes)
    shares = weights / weights.sum(1, keepdim=True)
    if "logits" in outcomes:
        return {
            "balanced_accuracy": 100 * ((weights @ hits) / (weights @ true)).nanmean(1),
            "accuracy": 100 * (weights @ hits.sum(1)) / weights.sum(1),
        }
    both, total = hits[:, 1:], (true + predicted)[:, 1:]
    # An image is scored on the classes in either of its masks, and gets 1 if both are empty.
    return {
        "dice": shares @ (2 * both / total).nanmean(1).nan_to_num(1),
        "iou": shares @ (both / (total - both)).nanmean(1).nan_to_num(1),
    }


def _by_class(outcomes: Outcomes, weights: Tensor) -> dict[str, Tensor]:
    hits, true, predicted = (weights @ each for each in _counts(outcomes))
    others = true.sum(1, keepdim=True) - true
    if has_findings(outcomes):
        others = weights @ (truth(outcomes) == 0).double()
    found = {
        "sensitivity": 100 * hits / true,
        "specificity": 100 * (others - predicted + hits) / others,
        "precision": 100 * hits / predicted,
    }
    return found if "logits" in outcomes else {"dice": 2 * hits / (true + predicted), **found}


def _auc(outcomes: Outcomes, weights: Tensor) -> Tensor:
    """The chance that an image of the class outranks one of another, where a tie counts half."""
    if "logits" not in outcomes:
        return weights.new_empty(0)
    by_image, columns = weights.T.contiguous(), []
    for found, state in zip(probabilities(outcomes).T.contiguous(), truth(outcomes).T, strict=True):
        own = state == 1
        levels, places = found[own].unique(return_inverse=True)
        # Bin 2i + 1 holds the images that tie with level i, and bin 2i those just below it.
        bins = torch.searchsorted(levels, found) + torch.searchsorted(levels, found, right=True)
        # A last bin, which is dropped, takes all but the images that lack the class.
        bins[state != 0] = 2 * len(levels) + 1
        others = by_image.new_zeros(2 * len(levels) + 2, len(weights))
        others = others.index_add_(0, bins, by_image)[:-1]
        below = (others.cumsum(0) - others / 2)[2 * places + 1]
        columns.append((by_image[own] * below).sum(0) / (by_image[own].sum(0) * others.sum(0)))
    return torch.stack(columns, 1)


def _counts(outcomes: Outcomes) -> tuple[Tensor, Tensor, Tensor]:
    """For each image and class: the hits, what is true, and what is predicted."""
    if "logits" not in outcomes:
        return outcomes["hits"].double(), outcomes["true"].double(), outcomes["predicted"].double()
    state = truth(outcomes)
    true = (state == 1).double()
    predicted = (_by_column(_decisions(outcomes), outcomes) * (state != UNKNOWN)).double()
    return true * predicted, true, predicted


def _once(outcomes: Outcomes) -> Tensor:
    return torch.ones(1, count(outcomes), dtype=torch.float64)


def _resamples(outcomes: Outcomes) -> Iterator[Tensor]:
    """Within each class, since a resample that lacked a rare one would measure something else."""
    units = outcomes.get("patients", torch.arange(count(outcomes))).numpy()
    _, firsts, owners = np.unique(units, return_index=True, return_inverse=True)
    classes = 0 * firsts
    if "targets" in outcomes and not has_findings(outcomes):
        classes = outcomes["targets"].numpy()[firsts]
    strata = [np.flatnonzero(classes == number) for number in np.unique(classes)]
    rng, at_once = np.random.default_rng(0), max(1, _WEIGHTS_AT_ONCE // len(owners))
    for first in range(0, RESAMPLES, at_once):
        drawn = np.empty((min(at_once, RESAMPLES - first), len(firsts)))
        for members in strata:
            size = len(members)
            drawn[:, members] = rng.multinomial(size, np.full(size, 1 / size), len(drawn))
        yield torch.from_numpy(drawn[:, owners])


def _estimates(found: Tensor, resampled: Sequence[Tensor]) -> list[Estimate]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        low, high = np.nanpercentile(torch.cat(list(resampled)).numpy(), _PERCENTILES, axis=0)
    return list(map(Estimate, *(np.ravel(each).tolist() for each in (found.numpy(), low, high))))
