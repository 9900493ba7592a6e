"""study.toml: a run's settings, with all that the sites must share and can't see."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from fastkl import checks
from fastkl.data import ImageReader
from fastkl.data.options import LoadOptions
from fastkl.network.settings import FORMAT
from fastkl.storage.settings import read_toml
from fastkl.training import methods, networks
from fastkl.training.config import (
    EARLIER_DEFAULTS,
    PARTITION_SETTINGS,
    Config,
    for_private_runs,
    for_real_sites,
    parse,
)
from fastkl.training.task import Classification, Findings, Segmentation, Task

_REFUSED = {
    **dict.fromkeys(
        ("device", "stream", "workers"), "each site chooses its own, as an option of fastkl join"
    ),
    **dict.fromkeys(
        (*PARTITION_SETTINGS, "samples"),
        "it shares out one data set, and here each site brings its own",
    ),
    **dict.fromkeys(
        ("noise", "site_noise", "site_shift", "jpeg_clients", "jpeg_quality", "delay"),
        "it imitates differences between sites, and is for fastkl train",
    ),
    **dict.fromkeys(("pooled", "only_site", "compile"), "it is only for fastkl train"),
}
_NEEDED = {
    "classes": 'so that all sites number them alike, as in classes = ["benign", "malignant"]',
    "size": "so that all sites resize their images alike, as in size = 224",
    "privacy": "since every site learns the sum of all the updates, which only noise can protect\n"
    '    privacy = "patient" adds noise that hides each patient, and costs accuracy\n'
    '    privacy = "none" adds no noise, so the sums and the model may reveal images',
}
_FORMAT_1_DEFAULTS: dict[str, Any] = {**EARLIER_DEFAULTS, "privacy": "none", "smallest_count": 1}
_LONGEST_WAIT = 1e6
"""In seconds. gRPC counts milliseconds in 32 bits."""


@dataclass(frozen=True)
class Study:
    """Nothing in it depends on any site's images, so the coordinator can build the model."""

    config: Config
    quorum: int | None = None
    """The fewest sites that train. By default, all."""
    timeout: float | None = None
    """The seconds that a site has for a round."""
    silence: float = 30.0
    """The seconds without a sign of life after which a connection is given up."""
    share_scores: Literal["none", "totals", "images"] = "totals"
    """Which test results leave a site."""
    smallest_count: int = 5
    """Totals are withheld if they count fewer patients than this, but some."""
    reader_version: int = 2
    """It is no setting: all the sites of a network from release 0.2.0 go on reading alike."""

    def __post_init__(self) -> None:
        if self.quorum is not None:
            checks.integer("quorum", self.quorum)
        for name, seconds in (("timeout", self.timeout), ("silence", self.silence)):
            if seconds is not None and checks.positive(name, seconds) > _LONGEST_WAIT:
                raise ValueError(f"{name} must be at most {_LONGEST_WAIT:.0f} s, not {seconds}")
        checks.choice("share_scores", self.share_scores, ("none", "totals", "images"))
        checks.integer("smallest_count", self.smallest_count)
        reading = self._reading()
        if self.config.labels and self.config.data == "masks":
            raise ValueError("labels names findings, and is not for masks")
        if not self.task.has_masks:
            reading.require_no_masks()
        elif not reading.mask_values and (self.task.outputs > 2 or reading.ignore is not None):
            raise ValueError("mask_values is needed, so that all sites read their masks alike")

    @property
    def task(self) -> Task:
        kind = Segmentation if self.config.data == "masks" else Classification
        kind, names = (
            Findings if self.config.labels else kind,
            self.config.labels or self.config.classes,
        )
        return kind(tuple(names or ()), networks.normalisation(self.config.model))

    @property
    def reader(self) -> ImageReader:
        return self._reading().reader_for((1, 1), 3)

    def config_with(self, **local: Any) -> Config:
        """A member's settings. `local` holds its own root, device and the like."""
        return parse(self.config.model_dump(exclude_unset=True) | local, "these options")

    def _reading(self) -> LoadOptions:
        names = {"size", "channels", "classes", "window", "mask_values", "ignore"}
        return LoadOptions(**self.config.model_dump(include=names), version=self.reader_version)


_OWN = [field.name for field in fields(Study) if field.name not in ("config", "reader_version")]


def read(file: Path, network_format: int = FORMAT) -> Study:
    """A study keeps the defaults that it had when its network was made."""
    settings = read_toml(file)
    if network_format == 1:
        settings, unprotected = _FORMAT_1_DEFAULTS | settings, []
    else:
        settings = for_private_runs(for_real_sites(settings))
        unprotected = list(_false_protections(settings))
    if problems := _problems(settings) + unprotected:
        raise ValueError("\n  ".join([f"can't use {file}:", *problems]))
    own = {name: settings.pop(name) for name in _OWN if name in settings}
    if settings.get("data", "sites") == "sites":
        settings["data"] = "masks" if "mask_values" in settings else "classes"
    config = parse({"channels": 3, **settings}, str(file))
    # No ε covers a test score.
    sharing = own.get("share_scores", config.privacy == "none")
    if isinstance(sharing, bool):
        own["share_scores"] = "totals" if sharing else "none"
    try:
        return Study(config, **own, reader_version=1 if network_format == 1 else 2)
    except (TypeError, ValueError) as error:
        raise ValueError(f"can't use {file}: {error}") from None


def _false_protections(settings: Mapping[str, Any]) -> Iterator[str]:
    """Settings that would not do what they say."""
    if settings["method"] == "RelayAdam" and settings.get("secure") is False:
        yield "secure: between institutions RelayAdam always masks its sums, so leave this out"
    if "smallest_count" in settings and settings.get("share_scores") == "images":
        yield 'smallest_count: share_scores = "images" sends every label, and so every count'


def _problems(settings: Mapping[str, Any]) -> list[str]:
    found, names = [], [*Config.model_fields, *_OWN]
    for name, value in settings.items():
        if name not in names and isinstance(value, dict):
            found.append(f"[{name}]: settings go at the top of the file, in no table")
        elif name not in names:
            (nearest,) = difflib.get_close_matches(name.lower(), names, 1, 0)
            found.append(f"{name}: there is no such setting. The nearest is {nearest!r}.")
        # A setting at its default does nothing, so a run's config.toml can become a study.
        elif name in _REFUSED and value != Config.model_fields[name].default:
            found.append(f"{name}: {_REFUSED[name]}")
    if "root" in settings:
        found.append("root: each site gives its own, as --root of fastkl join")
    if settings.get("data", "sites") not in ("classes", "masks", "sites"):
        found.append(f'data: it must be "classes" or "masks", not {settings["data"]!r}')
    if settings.get("class_weights") in ("auto", "balanced") and settings.get("privacy") == "none":
        found.append("class_weights: balanced needs every site's class counts, so give numbers")
    if settings.get("method") in tuple(methods.CENTRALIZED):
        found.append(f"method: {settings['method']} needs all the images in one place")
    stated = {*settings, *(["classes"] if "labels" in settings else [])}
    return found + [f"{k}: it is needed, {why}" for k, why in _NEEDED.items() if k not in stated]
