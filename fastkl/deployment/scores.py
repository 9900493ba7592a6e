"""What a site tells the coordinator of its results, and what the coordinator makes of it.

`told` is the only way that a score leaves a site.
"""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import pydantic
import torch
from pydantic import Field
from torch import Tensor

from fastkl.deployment.study import Study
from fastkl.training import metrics, scoring
from fastkl.training.task import Outcomes, Task

logger = logging.getLogger(__name__)

_Tally = Annotated[int, Field(ge=0, lt=2**53)]
_Share = Annotated[float, Field(ge=0, le=1 + 1e-9)]


class Totals(pydantic.BaseModel):
    """One site's results over all its test images. What it withholds is None."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    images: _Tally | None = None
    hits: _Tally | None = None
    """In place of the classes' counts."""
    class_images: list[_Tally] | None = None
    class_hits: list[_Tally] | None = None
    auc: _Share | None = None
    """The mean over a site's findings."""
    dice: _Share | None = None
    iou: _Share | None = None
    loss: float | None = None
    """This and the next are only for gossip, where no server measures the training."""
    consensus_error: float | None = None


def told(
    study: Study,
    outcomes: Outcomes,
    patients: Tensor | None,
    last: bool,
    figures: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """As much as the study's `share_scores` and `smallest_count` let out."""
    if study.share_scores == "none":
        return {}
    smallest = study.smallest_count if study.share_scores == "totals" else 1
    totals = {**_totals(outcomes, patients, smallest), **(figures or {})}
    if not (last and study.share_scores == "images" and outcomes):
        return {"totals": totals}
    rows = {name: values for name, values in outcomes.items() if name != "finite"}
    return {
        "totals": totals,
        "outcomes": rows | ({} if patients is None else {"patients": patients}),
    }


def _totals(outcomes: Outcomes, patients: Tensor | None, smallest: int) -> dict[str, Any]:
    """The finest that have no small count, be it of hits or of the misses that they imply.

    The classes go together or not at all. If only some were withheld, a subtraction from the
    total would give them, perhaps with the help of another evaluation's counts.
    """
    count = metrics.count(outcomes)
    people = torch.arange(count) if patients is None else patients.cpu()

    def are_large(groups: Tensor) -> bool:
        distinct = torch.stack([groups.cpu().long(), people.long()]).unique(dim=1)
        return bool((distinct[0].unique(return_counts=True)[1] >= smallest).all())

    if not count:
        return {"images": 0}
    if not are_large(torch.zeros(count)):
        return {}
    if "logits" not in outcomes:
        return {"images": count, **metrics.summary(outcomes)}
    if metrics.has_findings(outcomes):
        auc, large = metrics.mean_auc(outcomes), all(map(are_large, outcomes["targets"].T))
        return {"images": count} | ({"auc": auc} if large and not math.isnan(auc) else {})
    targets, classes = outcomes["targets"], outcomes["logits"].shape[1]
    right = outcomes["logits"].argmax(1) == targets
    if are_large(2 * targets + right):
        return {
            "images": count,
            "class_images": targets.bincount(minlength=classes).tolist(),
            "class_hits": targets[right].bincount(minlength=classes).tolist(),
        }
    return {"images": count} | ({"hits": int(right.sum())} if are_large(right) else {})


def heard(task: Task, site: str, message: Any) -> tuple[dict[str, Any], Outcomes]:
    """A site's totals and outcomes. What is malformed is left out, and the study goes on."""
    if not message:
        return {}, {}
    try:
        totals = Totals.model_validate(message["totals"])
        outcomes = message.get("outcomes", {})
        _check(task, totals, outcomes)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        logger.warning("the scores of %s are malformed, and are left out: %s", site, cause)
        return {}, {}
    found = totals.model_dump(exclude_none=True)
    return found | _scores([found]), outcomes


def _check(task: Task, totals: Totals, outcomes: Outcomes) -> None:
    count, classes = totals.images or 0, len(task.classes)
    given = set(totals.model_dump(exclude={"images", "loss", "consensus_error"}, exclude_none=True))
    forms = (
        [{"dice", "iou"}] if task.has_masks else [{"class_images", "class_hits"}, {"hits"}, set()]
    )
    if task.has_findings:
        forms = [{"auc"}, set()]
    if given not in (forms if count else [set()]):
        raise ValueError(f"the totals {sorted(given)} do not suit the study")
    if (totals.hits or 0) > count:
        raise ValueError("there are more hits than images")
    if totals.class_images is not None and totals.class_hits is not None:
        pairs = list(zip(totals.class_hits, totals.class_images, strict=True))
        if len(pairs) != classes or sum(totals.class_images) != count:
            raise ValueError("the classes' counts do not add up")
        if any(hits > images for hits, images in pairs):
            raise ValueError("a class has more hits than images")
    if not outcomes:
        return
    row, table = ((count,), torch.int64), ((count, classes), torch.int64)
    expected = {"logits": ((count, classes), torch.float32), "targets": row}
    if task.has_findings:
        expected["targets"] = table
    if task.has_masks:
        expected = dict.fromkeys(("true", "predicted", "hits"), table)
    if "patients" in outcomes:
        expected["patients"] = row
    if {name: (tuple(each.shape), each.dtype) for name, each in outcomes.items()} != expected:
        raise ValueError("the outcomes have the wrong form")
    allowed = {-1, 0, 1} if task.has_findings else set(range(classes))
    if "targets" in outcomes and not set(outcomes["targets"].flatten().tolist()) <= allowed:
        raise ValueError("a label is none of the study's classes")


def summary(sites: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """As `scoring.summary` gives it, from each site's totals, which are empty if it sent none."""
    found = _scores(sites)
    for name in ("loss", "consensus_error"):
        if values := [site[name] for site in sites if site.get(name) is not None]:
            found[name] = statistics.fmean(values)
    return {**found, "clients": list(sites)}


def _scores(sites: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Who withholds a count depends on how well it did, so the rest would give a biased score."""
    tested = [site for site in sites if site.get("images")]
    if not tested:
        return {}
    if "dice" in tested[0]:
        sizes = [site["images"] for site in tested]
        return {m: statistics.fmean([site[m] for site in tested], sizes) for m in ("dice", "iou")}
    found = {}
    if all("class_hits" in site for site in tested):
        hits, images = (
            torch.tensor([site[name] for site in tested], dtype=torch.float64).sum(0)
            for name in ("class_hits", "class_images")
        )
        found["balanced_accuracy"] = float(100 * (hits / images).nanmean())
    if all("class_hits" in site or "hits" in site for site in tested):
        right = sum(site["hits"] if "hits" in site else sum(site["class_hits"]) for site in tested)
        found["accuracy"] = 100 * right / sum(site["images"] for site in tested)
    return found


def labelled(sites: Sequence[Outcomes]) -> Outcomes:
    """As `scoring.labelled` gives them."""
    rows = [{k: v for k, v in each.items() if k not in ("patients", "sites")} for each in sites]
    return scoring.labelled(rows, _patients_across(sites))


def _patients_across(sites: Sequence[Outcomes]) -> Tensor | None:
    """Each site numbers its own patients. At one that has none, each image counts as a patient."""
    if not any("patients" in each for each in sites):
        return None
    numbers, first = [], 0
    for each in sites:
        own = each.get("patients", torch.arange(metrics.count(each)))
        distinct, places = own.unique(return_inverse=True)
        numbers.append(places + first)
        first += len(distinct)
    return torch.cat(numbers)
