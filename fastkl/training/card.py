"""What travels with a model's weights, so that their file alone can be used."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from fastkl.data import ImageReader
from fastkl.storage import files
from fastkl.training.normalisation import Normalisation
from fastkl.training.task import TASKS, Task

FORMAT_VERSION = 2
KEY = "fastkl"
NO_SITE = ""
"""In a coordinator's model, stands for an alignment that holds only the common target."""


class ModelCard(NamedTuple):
    """It names no image, no patient and no folder."""

    model: str
    task: Task
    reader: ImageReader
    aligned_sites: list[str]
    """The sites, in the order of their alignments. It is empty if the method has none."""
    method: str
    align: str | None
    guarantee: str | None
    diverged: bool

    def notes(self) -> dict[str, str]:
        """For the header of a safetensors file."""
        task, normalisation = self.task, self.task.normalisation
        content = self._asdict() | {"format": FORMAT_VERSION, "reader": self.reader.to_dict()}
        described = {"kind": task.kind, "classes": task.classes, "thresholds": task.thresholds}
        content["task"] = described | vars(normalisation)
        inputs = f"{normalisation}, as {list(normalisation.input_shape(self.reader.shape))}"
        return {"model": self.model, "inputs": inputs, KEY: json.dumps(content)}

    @classmethod
    def from_notes(cls, notes: Mapping[str, str], source: object) -> "ModelCard":
        content = json.loads(notes[KEY])
        files.require_format(source, content, FORMAT_VERSION)
        task = content["task"]
        normalisation = Normalisation(tuple(task["mean"]), tuple(task["std"]))
        content["task"] = TASKS[task["kind"]](
            tuple(task["classes"]), normalisation, thresholds=tuple(task.get("thresholds", ()))
        )
        content["reader"] = ImageReader.from_dict(content["reader"])
        return cls(*(content[name] for name in cls._fields))
