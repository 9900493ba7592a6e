"""The arguments of `load`, checked before any file is opened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from fastkl import checks
from fastkl.data.reader import ImageReader
from fastkl.data.walking import folded

_LARGEST_SIDE = 8192


@dataclass
class LoadOptions:
    """See `load`."""

    size: int | None = None
    channels: int | None = None
    classes: Sequence[str] | None = None
    window: tuple[float, float] | None = None
    mask_values: Sequence[int | str] | None = None
    ignore: int | str | None = None
    samples: int | None = None
    stream: bool | Literal["auto"] = False
    reader: ImageReader | None = None
    validation: bool = False
    """Whether "test" is a fifth of the training split, and "train" the rest."""
    strict: bool = False
    """Whether data that a model can't learn from is refused."""
    adapt: Callable[[ImageReader], ImageReader] = lambda reader: reader
    """Has the last word on the reader, before any pixels are kept."""
    version: int = 2
    """Of the reader that is made."""

    def __post_init__(self) -> None:
        if self.size is not None and checks.integer("size", self.size) > _LARGEST_SIDE:
            raise ValueError(f"size is {self.size}, over {_LARGEST_SIDE}: give a smaller size")
        if self.samples is not None:
            checks.integer("samples", self.samples)
        checks.choice("stream", self.stream, (False, True, "auto"))
        # A set of binary masks has no classes, and those may be handed back.
        given = self.classes
        self.classes = _class_names(given) if given is not None and len(given) else None
        for name in ("size", "channels", "window", "mask_values", "ignore"):
            if self.reader and getattr(self, name) is not None:
                raise ValueError(f"give {name} or a reader, not both")
        values = self.reader_for((1, 1), 1).mask_values
        if values and self.classes and len(values) != len(self.classes):
            raise ValueError(f"there are {len(self.classes)} classes and {len(values)} mask_values")

    def reader_for(self, size: tuple[int, int], channels: int) -> ImageReader:
        """With that size and those channels, unless others were given."""
        return self.reader or ImageReader(
            *((self.size, self.size) if self.size else size),
            channels if self.channels is None else self.channels,
            self.window,
            mask_values=() if self.mask_values is None else tuple(self.mask_values),
            ignore=self.ignore,
            version=self.version,
        )

    def require_no_masks(self) -> None:
        if self.mask_values is not None or self.ignore is not None:
            raise ValueError("mask_values and ignore are for masks, but these images have classes")


def _class_names(classes: Sequence[object]) -> tuple[str, ...]:
    if isinstance(classes, str | set | frozenset):
        raise TypeError(f"classes must be a list of names in order, not {classes!r}")
    names = tuple(map(str, classes))
    if len(names) < 2 or len({*map(folded, names)} - {""}) < len(names):
        raise ValueError(
            f"classes must be two or more different names, not {checks.abridged(names)}"
        )
    return names
