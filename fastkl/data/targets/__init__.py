"""What a model learns. Each module here is the layout of that name, and has a `TARGET`."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fastkl import extras
from fastkl.data import survey, walking
from fastkl.data.columns import USUAL, Columns
from fastkl.data.imageset import Images
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader
from fastkl.data.samples import Sample, Splits


@dataclass(frozen=True)
class Target(ABC):
    """A kind of target: how a folder holds it, and how it becomes a tensor."""

    columns: Columns = USUAL
    """How its tables are read."""

    def is_in(self, folder: Path) -> bool:
        """Whether a site's folder shows this kind. One that shows none has classes."""
        return False

    @abstractmethod
    def samples(self, root: Path, folder: Path, site: str) -> list[Sample]:
        """Those of one site, or of its train or test folder. There must be some."""

    def classes(self, listed: Splits, used: Splits, options: LoadOptions) -> list[str]:
        """In the order of their numbers. Without any, `names_of` gives them."""
        return list(options.classes or ())

    def names_of(self, root: Path, used: Splits, reader: ImageReader) -> list[str]:
        """The classes that the reader's mask values mark."""
        return list(map(str, reader.mask_values))

    def labels(self, samples: list[Sample], classes: Sequence[str]) -> Tensor | None:
        """A row for each sample, or None if the targets are read from the samples' masks."""
        return None

    def reader(self, root: Path, used: Splits, options: LoadOptions) -> ImageReader:
        return survey.reader(root, used, options)

    def check(self, train: Images, root: Path, samples: list[Sample]) -> None:  # noqa: B027
        """Refuses training targets that no model could learn from."""


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def named(layout: str) -> Target:
    return extras.require(f"{__name__}.{layout}", "recipes").TARGET


def found_in(folder: Path) -> str:
    """A class may be called masks, so a folder of that name alone shows nothing."""
    if walking.subfolder(folder, "masks") and not walking.subfolder(folder, "images"):
        return "classes"
    return next((layout for layout in names() if named(layout).is_in(folder)), "classes")
