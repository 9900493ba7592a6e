"""Starts a network from a finished run's model. timm's keep the classes that the two share."""

import warnings
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from fastkl.checks import abridged
from fastkl.data.walking import folded
from fastkl.training import card
from fastkl.training.card import ModelCard
from fastkl.training.task import Task


class FinishedModel(NamedTuple):
    """A finished run's model."""

    file: Path
    card: ModelCard

    @classmethod
    def at(cls, file: Path, name: str, task: Task) -> "FinishedModel | None":
        """None for weights that fastkl did not train. It must suit that network and task."""
        try:
            with safetensors.safe_open(file, "pt") as opened:
                notes = opened.metadata() or {}
        except safetensors.SafetensorError:
            return None
        if card.KEY not in notes:
            return None
        found = ModelCard.from_notes(notes, file)
        # What follows a dot names the published weights.
        if found.model.partition(".")[0] != name.partition(".")[0]:
            raise ValueError(f"{file} holds the weights of {found.model}, and not of {name}")
        if found.task.has_masks and not task.has_masks:
            raise ValueError(f"{file} holds a segmentation model, which can't start a classifier")
        if found.diverged:
            raise ValueError(f"the training of {file} diverged, so its weights are of no use")
        return cls(file, found)

    def load_into(self, model: nn.Module, task: Task) -> None:
        """A classifier's body is there already: timm has loaded it, and resized what it had to."""
        before, saved = self.card.task, safetensors.torch.load_file(self.file)
        if before.has_masks != task.has_masks:
            return
        heads = model.segmentation_head if task.has_masks else model.get_classifier()  # type: ignore[operator]
        params = nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).parameters()  # type: ignore[list-item]
        ids = set(map(id, params))
        head = {name: param for name, param in model.named_parameters() if id(param) in ids}
        if task.has_masks:
            model.load_state_dict(saved | {name: param.detach() for name, param in head.items()})
        rows = _shared_rows(before, task)
        for name, param in head.items():
            _copy_rows(saved[name], param, rows)
        if new := [name for row, name in enumerate(_outputs(task)) if row not in rows]:
            warnings.warn(
                f"{self.file} has the classes {abridged(before.classes)}, so the head starts "
                f"afresh for {abridged(new)}",
                stacklevel=2,
            )


def weights_file(path: Path) -> Path:
    """The file itself, or a run's model."""
    file = path / "model.safetensors" if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"there is no file of weights {file}")
    return file


def load_whole(model: nn.Module, file: Path, task: Task, earlier: FinishedModel | None) -> None:
    """For a network whose head can't be told from its body."""
    before = earlier.card.task if earlier else task
    if (before.kind, *map(folded, before.classes)) != (task.kind, *map(folded, task.classes)):
        raise ValueError(
            f"{file} was trained on the {before.kind} {abridged(before.classes)}, and these are "
            f"the {task.kind} {abridged(task.classes)}. Only a timm model can change them"
        )
    try:
        model.load_state_dict(safetensors.torch.load_file(file))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{file} does not hold the weights of this network: {error}") from None


def _outputs(task: Task) -> tuple[str, ...]:
    """The class of each logit. Masks of one class have none for the background."""
    return task.classes[-task.outputs :]


def _shared_rows(before: Task, task: Task) -> dict[int, int]:
    """Each output that the earlier model has too, with its place there."""
    places = {folded(name): row for row, name in enumerate(_outputs(before))}
    names = enumerate(map(folded, _outputs(task)))
    return {row: places[name] for row, name in names if name in places}


@torch.no_grad()
def _copy_rows(source: Tensor, target: Tensor, rows: dict[int, int]) -> None:
    target[list(rows)] = source[list(rows.values())]
