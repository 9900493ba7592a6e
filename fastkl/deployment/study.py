"""study.toml: a run's settings, with all that the sites must share and can't see."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from fastkl import checks
from fastkl.data import ImageReader
from fastkl.data.options import LoadOptions
from fastkl.data.volumes.reader import VolumeReader
from fastkl.network.settings import FORMAT
from fastkl.storage.settings import read_toml
from fastkl.training import methods, networks
from fastkl.training.card import KEY, ModelCard
from fastkl.training.config import (
    EARLIER_DEFAULTS,
    PARTITION_SETTINGS,
    Config,
    for_private_runs,
    for_real_sites,
    parse,
)
from fastkl.training.folder import read_tensors
from fastkl.training.task import TASKS, Findings, Task
from fastkl.training.warm_start import weights_file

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
_NEEDED_FOR_VOLUMES = {
    "spacing": "so that all sites resample alike, in millimetres, as in spacing = [1.0, 1.0, 2.5]",
    "patch": "since it decides the network, as in patch = [96, 96, 64]",
    "modalities": 'with a name for each channel, as in modalities = ["CT"] or ["T1", "FLAIR"]',
}
_FORMAT_1_DEFAULTS: dict[str, Any] = {**EARLIER_DEFAULTS, "privacy": "none", "smallest_count": 1}
_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}")
_LONGEST_WAIT = 1e6
"""In seconds. gRPC counts milliseconds in 32 bits."""


@dataclass(frozen=True)
class Study:
    """Nothing in it depends on any site's images, so the coordinator can build the model."""

    config: Config
    name: str = "study"
    """By default its file's."""
    evaluate: str | None = None
    """A finished run, whose model the sites only score."""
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
    source: Path | None = None
    """Where this member keeps what `weights` or `evaluate` names."""
    card: ModelCard | None = None
    """Of the model that is evaluated. It says how the images are read."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and _NAME.fullmatch(self.name)):
            raise ValueError("name must be a line of 1 to 200 characters, with no control codes")
        if self.quorum is not None:
            checks.integer("quorum", self.quorum)
        for setting, seconds in (("timeout", self.timeout), ("silence", self.silence)):
            if seconds is not None and checks.positive(setting, seconds) > _LONGEST_WAIT:
                raise ValueError(f"{setting} must be at most {_LONGEST_WAIT:.0f} s, not {seconds}")
        checks.choice("share_scores", self.share_scores, ("none", "totals", "images"))
        checks.integer("smallest_count", self.smallest_count)
        if self.card is not None:
            if self.share_scores == "none":
                raise ValueError("an evaluation that shares no score is for fastkl evaluate")
            return
        reading = self._reading()
        if self.config.labels and self.config.data != "classes":
            raise ValueError(f"labels names findings, and is not for {self.config.data}")
        self.config.suited_to(self.config.data == "volumes")
        if self.config.data == "volumes":
            _ = self.reader  # It checks the rest.
        elif not self.task.has_masks:
            reading.require_no_masks()
        elif not reading.mask_values and (self.task.outputs > 2 or reading.ignore is not None):
            raise ValueError("mask_values is needed, so that all sites read their masks alike")

    @property
    def model_file(self) -> Path:
        assert self.source is not None
        return weights_file(self.source)

    @property
    def task(self) -> Task:
        if self.card is not None:
            return self.card.task
        config = self.config
        kind = Findings if config.labels else TASKS[config.data]
        names = config.labels or config.classes or ()
        return kind(tuple(names), networks.normalisation(config.model))

    @property
    def reader(self) -> ImageReader:
        if self.card is not None:
            return self.card.reader
        config = self.config
        if not (config.patch and config.spacing and config.modalities):
            return self._reading().reader_for((1, 1), 3)
        values = config.mask_values or range(self.task.outputs)
        return VolumeReader.of(
            config.patch, config.spacing, config.modalities, config.window, values, config.ignore
        )

    def config_with(self, **local: Any) -> Config:
        """A member's settings. `local` holds its own root, device and the like."""
        return parse(self.config.model_dump(exclude_unset=True) | local, "these options")

    def _reading(self) -> LoadOptions:
        names = {"size", "channels", "classes", "window", "mask_values", "ignore"}
        return LoadOptions(**self.config.model_dump(include=names), version=self.reader_version)


_NO_SETTINGS = "config", "reader_version", "source", "card"
_OWN = [field.name for field in fields(Study) if field.name not in _NO_SETTINGS]


def read(file: Path, network_format: int = FORMAT) -> Study:
    """A study keeps the defaults that it had when its network was made."""
    settings = {"name": file.stem} | read_toml(file)
    if "evaluate" in settings:
        return _evaluation(file, settings)
    if network_format == 1:
        settings, unprotected = _FORMAT_1_DEFAULTS | settings, []
    else:
        settings = for_private_runs(for_real_sites(settings))
        unprotected = list(_false_protections(settings))
    if problems := _problems(settings) + unprotected:
        raise ValueError("\n  ".join([f"can't use {file}:", *problems]))
    own = {name: settings.pop(name) for name in _OWN if name in settings}
    if settings.get("data", "sites") == "sites":
        kind = "masks" if "mask_values" in settings else "classes"
        settings["data"] = "volumes" if _has_volumes(settings) else kind
    flat = {} if settings["data"] == "volumes" else {"channels": 3}
    config = parse(flat | settings, str(file))
    # No ε covers a test score.
    own.setdefault("share_scores", config.privacy == "none")
    source = None if config.weights is None else _located(file, config.weights)
    version = 1 if network_format == 1 else 2
    return _checked(file, config, **own, source=source, reader_version=version)


def _evaluation(file: Path, settings: dict[str, Any]) -> Study:
    if idle := sorted(settings.keys() - {*_OWN, "model"}):
        raise ValueError(
            f"can't use {file}: the model that evaluate names has its own settings, so leave out "
            f"{checks.abridged(idle)}"
        )
    source = _located(file, str(settings["evaluate"]))
    if KEY not in (notes := read_tensors(weights_file(source))[1]):
        raise ValueError(f"can't use {file}: {source} is not a model that fastkl has trained")
    card = ModelCard.from_notes(notes, source)
    # A model's file never decides what is imported.
    if settings.pop("model", None if networks.is_users(card.model) else card.model) != card.model:
        raise ValueError(
            f'can\'t use {file}: to build the network of {source}, it needs model = "{card.model}"'
        )
    data = "volumes" if isinstance(card.reader, VolumeReader) else "masks"
    config = parse({"data": data if card.task.has_masks else "classes", "model": card.model})
    return _checked(file, config, **settings, source=source, card=card)


def _located(file: Path, path: str) -> Path:
    """Beside the study's file, or else from where the command runs."""
    given = Path(path).expanduser()
    return (beside if (beside := file.parent / given).exists() else given).absolute()


def _checked(file: Path, config: Config, **own: Any) -> Study:
    if isinstance(sharing := own.get("share_scores"), bool):
        own["share_scores"] = "totals" if sharing else "none"
    try:
        return Study(config, **own)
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
    if settings.get("data", "sites") not in ("classes", "masks", "volumes", "sites"):
        found.append(f'data: it must be "classes", "masks" or "volumes", not {settings["data"]!r}')
    if settings.get("class_weights") in ("auto", "balanced") and settings.get("privacy") == "none":
        found.append("class_weights: balanced needs every site's class counts, so give numbers")
    if settings.get("method") in tuple(methods.CENTRALIZED):
        found.append(f"method: {settings['method']} needs all the images in one place")
    stated = {*settings, *(["classes"] if "labels" in settings else [])}
    needed = _NEEDED
    if _has_volumes(settings):
        needed = {name: why for name, why in needed.items() if name != "size"} | _NEEDED_FOR_VOLUMES
    return found + [f"{k}: it is needed, {why}" for k, why in needed.items() if k not in stated]


def _has_volumes(settings: Mapping[str, Any]) -> bool:
    return settings.get("data") == "volumes" or not settings.keys().isdisjoint(_NEEDED_FOR_VOLUMES)
