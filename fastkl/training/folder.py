"""A run's folder."""

import contextlib
import json
import math
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import tomli_w
from torch import Tensor

from fastkl.data.loading import locate
from fastkl.network.settings import SENT
from fastkl.storage import files, locks
from fastkl.storage.settings import read_toml
from fastkl.training import methods
from fastkl.training.config import (
    EARLIER_DEFAULTS,
    EXECUTION_SETTINGS,
    Config,
    for_private_runs,
    for_real_sites,
    parse,
)
from fastkl.training.task import Outcomes

FORMAT_VERSION = 4
MODEL, ALIGNMENTS = "model.safetensors", "alignments.safetensors"
_OUTCOMES = "outcomes.safetensors"
_RUNS = Path("runs")
_AT_THE_START = {
    *("lock", "partial", "run.json", "run.json.partial", "config.toml.partial", SENT, "study.json")
}
"""What a run may leave if it is killed before its settings are saved."""
_PACKAGES = (
    *("fastkl", "torch", "triton", "numpy", "scipy", "cryptography"),
    *("torchvision", "pillow", "segmentation-models-pytorch", "timm", "pydicom", "scikit-learn"),
    *("monai", "nibabel"),
    "imagecodecs",
)


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found


class Earlier(NamedTuple):
    """How a run goes on reading its data, if release 0.2.0 or an earlier one began it."""

    split: bool = False
    pixels: bool = False
    shape: tuple[int, ...] = ()
    """Of its images, if it began before format 3."""


TODAY = Earlier()


class RunFolder:
    """Reads and writes one run's files. Each is replaced whole, so a crash never halves one."""

    def __init__(self, path: Path, earlier: Earlier = TODAY) -> None:
        """`earlier` is for a new baseline, which must read the data as its joint run did."""
        self.path, self.checkpoints, self._earlier = path, path / "checkpoints", earlier

    @property
    def exists(self) -> bool:
        return all((self.path / name).exists() for name in ("run.json", "config.toml"))

    @property
    def finished(self) -> bool:
        return (self.path / "result.json").exists()

    @property
    def earlier(self) -> Earlier:
        if not self.exists:
            return self._earlier
        record, shape = self.read("run.json"), ()
        if record["format"] < 3 and (self.path / "partition.json").exists():
            shape = tuple(self.read("partition.json")["shape"])
        released = record["format"] < 4 or record.get("released", False)
        return Earlier(released, released, shape)

    @property
    def has_earlier_defaults(self) -> bool:
        """Whether it began before format 4, which gave real sites defaults of their own."""
        return self.exists and self.read("run.json").get("format") in (1, 2, 3)

    @property
    def member(self) -> dict[str, str] | None:
        """In a study across institutions, the name of its owner and the id of the network."""
        return self.read("run.json").get("member") if self.exists else None

    @property
    def start(self) -> Path | None:
        """In a study, where its owner kept the weights that it started from."""
        start = self.read("study.json")["start"] if (self.path / "study.json").exists() else None
        return start and Path(start["weights"])

    @staticmethod
    def of_weights(path: Path) -> "RunFolder":
        """`path` is a run's folder, or a file in it."""
        return RunFolder(path if path.is_dir() else path.parent)

    def lineage(self) -> Iterator["RunFolder"]:
        """This run and those that it started from, as far as their folders are still there."""
        run, visited = self, set()
        while run.exists and run.path.resolve() not in visited:
            visited.add(run.path.resolve())
            yield run
            if start := run.start:
                run = RunFolder.of_weights(start)

    @property
    def scored_split(self) -> str:
        return "validation" if self.config().validation else "test"

    @property
    def site(self) -> str:
        """The one site whose images its scores are of, if it is that site's part in a study."""
        name = (self.member or {}).get("name", "")
        return "" if name == "coordinator" else name

    def scored(self, counts: Sequence[int]) -> str:
        """The images that its scores are of, given how many each site has among them."""
        whose = "all sites'" if all(counts) or not self.member else "only some sites'"
        whose = f"{self.site}'s own" if self.site else whose
        return f"{whose} {self.scored_split} images"

    def require_format(self) -> None:
        files.require_format(self.path, self.read("run.json"), FORMAT_VERSION)

    def config(self) -> Config:
        self.require_format()
        file = self.path / "config.toml"
        return parse({"label_aware": False} | read_toml(file), str(file))  # Format 1 lacks it.

    def require_free_for(self, config: Config, member: dict[str, str] | None = None) -> None:
        """It must be new, or hold this very run."""
        if self.exists:
            if (owner := self.member) != member:
                whose = f"the run of {owner['name']}" if owner else "a run of fastkl train"
                if owner and member and {**owner, "name": ""} != {**member, "name": ""}:
                    whose += " in another study"
                raise FileExistsError(f"{self.path} holds {whose}: give another --out")
            held, wanted = self.config().model_dump(), config.model_dump()
            if differing := [
                k for k in held if held[k] != wanted[k] and k not in EXECUTION_SETTINGS
            ]:
                changes = ", ".join(f"{k} = {held[k]!r}, not {wanted[k]!r}" for k in differing)
                raise FileExistsError(f"{self.path} holds another run, with {changes}")
        elif files.names_in(self.path) - _AT_THE_START:
            raise FileExistsError(f"{self.path} holds files that are not a run: use another folder")

    def require_data(
        self, root: str, partition: dict[str, Any] | None, fingerprint: str | None
    ) -> None:
        """It must be the data that the run began with. Before format 3, only names tell."""
        held = self.read("run.json").get("fingerprint", fingerprint)
        if held != fingerprint or (
            partition is not None and self.read("partition.json") != partition
        ):
            raise ValueError(
                f"the images in {root} are not those of {self.path}, or have changed since it "
                "began: give another --out"
            )

    @contextlib.contextmanager
    def claimed(
        self,
        config: Config,
        partition: dict[str, Any],
        fingerprint: str | None = None,
        member: dict[str, str] | None = None,
    ) -> Iterator[None]:
        """Locks the folder for this run, and saves or checks its settings and partition."""
        self.require_free_for(config, member)
        try:
            lock = locks.locked(self.path / "lock", patience=0)
        except TimeoutError:
            raise FileExistsError(f"another process is training in {self.path}") from None
        with lock:
            if not self.exists:
                data: dict[str, Any] = {"root": str(locate(config.data, config.root)[1].resolve())}
                data |= {"fingerprint": fingerprint} if fingerprint else {}
                data |= {"member": member} if member else {}
                data |= {"released": True} if self._earlier.split else {}
                self.write("run.json", {"format": FORMAT_VERSION, "versions": versions(), **data})
                self._replace("config.toml", tomli_w.dumps(config.model_dump(exclude_none=True)))
            if not (self.path / "partition.json").exists():
                self.write("partition.json", partition)
            self.require_data(config.root, partition, fingerprint)
            try:
                yield
            except Exception:
                # Settings that were refused before any training don't keep the folder.
                if not self.checkpoints.exists() and not self.finished:
                    for name in ("config.toml", "partition.json", "run.json"):
                        (self.path / name).unlink()
                raise

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"can't read {self.path / name}: {error}") from None

    def write(self, name: str, content: Any) -> None:
        self._replace(name, as_json(content) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        file = self.path / "metrics.jsonl"
        return (
            [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []
        )

    def clock(self, step: int | float = math.inf) -> Callable[[], float]:
        """Gives the seconds that the run has taken, with those before its resume at that step."""
        earlier = [line for line in self.metrics() if line["step"] <= step]
        start = time.monotonic() - (earlier[-1]["seconds"] if earlier else 0)
        return lambda: time.monotonic() - start

    def record(self, line: dict[str, Any]) -> None:
        """It takes the place of any lines from this step on, which a resume is repeating."""
        lines = [*(old for old in self.metrics() if old["step"] < line["step"]), line]
        self._replace("metrics.jsonl", "".join(f"{as_json(each)}\n" for each in lines))

    def write_tensors(self, name: str, tensors: Mapping[str, Tensor], **notes: str) -> None:
        copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
        files.write(self.path / name, safetensors.torch.save(copies, notes or None))

    def write_outcomes(
        self, outcomes: Outcomes, classes: Sequence[str], sites: Sequence[str]
    ) -> None:
        self.write_tensors(_OUTCOMES, outcomes, classes=as_json(classes), sites=as_json(sites))

    def outcomes(self) -> tuple[Outcomes, list[str], list[str]] | None:
        """What `write_outcomes` was given. A run before format 3 has none."""
        if not (self.path / _OUTCOMES).exists():
            return None
        outcomes, notes = read_tensors(self.path / _OUTCOMES)
        return outcomes, json.loads(notes["classes"]), json.loads(notes["sites"])

    def _replace(self, name: str, text: str) -> None:
        files.write(self.path / name, text.encode())


def read_tensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, and its notes."""
    try:
        with safetensors.safe_open(file, "pt") as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names}, opened.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"can't read {file}: {error}") from None


def find_run(
    settings: Mapping[str, Any], origin: str, out: Path | None
) -> tuple[Config, RunFolder]:
    """The run that a command means. An existing run keeps the defaults that it began with."""

    def parsed(defaults: Mapping[str, Any]) -> Config:
        given = {**defaults, **settings}
        given = for_real_sites(given) if given.get("data") == "sites" else given
        return parse(for_private_runs(given), origin)

    if out is not None:
        folder = RunFolder(out)
        held = {"method": folder.config().method} if folder.exists else {}
        return parsed(held | (EARLIER_DEFAULTS if folder.has_earlier_defaults else {})), folder
    config, earlier = parsed({}), parsed(EARLIER_DEFAULTS)
    if "method" not in settings:
        first = earlier.model_copy(update={"method": methods.FORMAT_1_DEFAULT})
        folder = RunFolder(_RUNS / first.folder_name)
        if folder.exists and folder.read("run.json").get("format") == 1:
            return first, folder
    if (folder := RunFolder(_RUNS / earlier.folder_name)).has_earlier_defaults:
        return earlier, folder
    return config, RunFolder(_RUNS / config.folder_name)


def as_json(value: Any) -> str:
    """JSON has no NaN, so it becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [finite(each) for each in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value))
