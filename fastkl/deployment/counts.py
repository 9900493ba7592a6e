"""What a site's images hold, and what it tells the study's lead of that if it consents.

`told` is the only way that such a count leaves a site. No ε covers it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic
import torch
from pydantic import Field
from torch import Tensor

from fastkl.deployment import own_images
from fastkl.deployment.enrolment import Enrolment
from fastkl.deployment.study import Study
from fastkl.network import survey
from fastkl.training.sites import ClientDataset, Sites, patient_numbers

logger = logging.getLogger(__name__)

_Tally = Annotated[int, Field(ge=0, lt=2**53)]


class Holdings(NamedTuple):
    """One split of a site's images."""

    shows: Tensor
    """For each image and each of `classes_of`, whether it has that class."""
    patients: Tensor | None

    @classmethod
    def of(cls, part: ClientDataset) -> "Holdings":
        images, task = part.images, part.task
        if images.labels is None:
            shows = images.mask_counts()[:, 1:] > 0
        elif task.has_findings:
            shows = images.labels == 1
        else:
            shows = images.labels[:, None] == torch.arange(len(task.classes))
        patients = patient_numbers(images)
        return cls(shows[part.indices], None if patients is None else patients[part.indices])

    def people(self, rows: Tensor | slice = slice(None)) -> int:
        """Among those images, or all. Without patients' ids, each image counts as one."""
        numbers = torch.arange(len(self.shows)) if self.patients is None else self.patients
        return len(numbers[rows].unique())


class Counts(pydantic.BaseModel):
    """Of one site's training images. What it withholds, or does not know, is None."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    images: _Tally | None
    patients: _Tally | None
    classes: list[_Tally | None]


def classes_of(study: Study) -> Sequence[str]:
    """Those that are counted, which a mask's background is not."""
    task = study.task
    return task.classes[task.has_masks :]


def told(study: Study, sites: Sites) -> dict[str, Any]:
    """The number of training images, of their patients, and of the images with each class.

    A count is small if fewer than `smallest_count` patients, but some, have the class or lack it.
    So a zero is told. Every member learns the total, so the smallest of the other counts is
    withheld along with the small ones, and nothing tells which is which.

    The test images are left out, or their scores' counts could be subtracted from these.
    """
    own, smallest = Holdings.of(sites.train[0]), study.smallest_count
    counts = own.shows.sum(0)
    small = torch.tensor(
        [any(0 < own.people(rows) < smallest for rows in (has, ~has)) for has in own.shows.T]
    )
    withheld = small
    if small.any():
        others = counts[~small & (counts > 0)]
        withheld = small | (counts == others.min() if len(others) else True)
    is_large = own.people() >= smallest
    return Counts(
        images=len(own.shows) if is_large else None,
        patients=own.people() if is_large and own.patients is not None else None,
        classes=[None if hide else int(n) for n, hide in zip(counts, withheld, strict=True)],
    ).model_dump()


def send(enrolment: Enrolment, root: Path, **local: Any) -> dict[str, Any]:
    """Returns what it has sent, once the coordinator has it."""
    member, study = enrolment.member, enrolment.study
    config = study.config_with(root=str(root), **local)
    message = told(study, own_images.read(study, config, member.name))
    survey.tell(member, "counts", message)
    return message


def collect(enrolment: Enrolment) -> dict[str, dict[str, Any]]:
    """Each site's counts, which are empty if it has sent none."""
    member, study = enrolment.member, enrolment.study
    messages = dict(survey.collect(member, "counts", study.timeout))
    names = (name for site, name in enumerate(member.sites) if site not in member.revoked)
    return {name: heard(study, name, messages.get(name)) for name in names}


def heard(study: Study, name: str, message: Any) -> dict[str, Any]:
    """A site's counts, as `told` gave them. Malformed ones, or None, give an empty dict."""
    if message is None:
        return {}
    try:
        found = Counts.model_validate(message)
        classes = [count or 0 for count in found.classes]
        if len(classes) != len(classes_of(study)):
            raise ValueError(f"they are of {len(classes)} classes")
        least = sum(classes) if study.task.kind == "classes" else max(classes)
        if max(least, found.patients or 0) > (found.images or 0):
            raise ValueError("they do not add up")
    except ValueError as error:
        cause = str(error).partition("\n")[0]
        logger.warning("the counts of %s are malformed, and are left out: %s", name, cause)
        return {}
    return found.model_dump()
