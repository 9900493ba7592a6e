"""A folder of checkpoints from which a whole network resumes at one step."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastkl import checks, files
from fastkl.checks import abridged
from fastkl.optim import GossipOptimizer, RelayAdam

FORMAT_VERSION = 1


class Checkpoints:
    """Saves one client's training, so that the whole network can resume at the same step.

    Every client must save after the same steps. Saving sends nothing to the others.

    Args:
        folder: Where the files go. The clients may share one folder, or each have their own.
        model: This client's model.
        optimizer: Its fastkl optimizer, which must have a peer.
        keep: The fewest checkpoints to keep. One that a slower client may still need is kept too.
        **others: Anything else with `state_dict` and `load_state_dict`, such as a scheduler.

    Raises:
        TypeError: If the optimizer has no peer, or one of `others` lacks those two methods.
        ValueError: If `keep` is less than 1.

    Examples:
        >>> model = torch.nn.Linear(4, 2)
        >>> peer = fastkl.simulate(fastkl.topology.ring(1), samples=[100])[0]
        >>> optimizer = fastkl.KLAdam(model.parameters(), peer=peer)
        >>> checkpoints = fastkl.Checkpoints("run", model, optimizer)
        >>> for step in range(checkpoints.resume(), 3):
        ...     model(torch.randn(8, 4)).square().mean().backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        >>> checkpoints.save().name
        'step-3.pt'
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: GossipOptimizer,
        *,
        keep: int = 2,
        **others: Any,
    ) -> None:
        if not isinstance(optimizer, GossipOptimizer) or optimizer.peer is None:
            raise TypeError(
                "Checkpoints needs a fastkl optimizer with a peer; alone, use torch.save"
            )
        self._folder, self._keep = Path(folder), checks.integer("keep", keep)
        self._optimizer, self._peer = optimizer, optimizer.peer
        # The optimizer comes first: it refuses a foreign checkpoint before anything has changed.
        self._objects = {"optimizer": optimizer, "model": model, **others}
        for name, value in others.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(f"{name} needs the methods state_dict and load_state_dict")
        self._device = next(model.parameters()).device

    def save(self) -> Path:
        """Writes the current step's checkpoint. A crash leaves it whole or absent.

        A step that an error left half mixed is saved under a name that `resume` passes over.

        Returns:
            The file that was written.

        Raises:
            FileExistsError: If the folder holds a later step, because `resume` was not called.
            RuntimeError: In a simulation, if other clients have yet to take this round's step.
            TypeError: If a state holds objects that could not be loaded safely.
        """
        step, rank = self._optimizer.steps, self._peer.rank
        if newer := [held for held in self._steps_of(rank) if held > step]:
            raise FileExistsError(
                f"{self._file(newer[-1])} is from a later step than {step}: "
                "call resume() first, or use another folder"
            )
        content: dict[str, Any] = {
            "objects": {name: value.state_dict() for name, value in self._objects.items()},
            "rng": torch.get_rng_state(),
        }
        if self._device.type == "cuda":
            content["cuda rng"] = torch.cuda.get_rng_state(self._device)
        file = self._file(step)
        if not self._optimizer.resumable:
            file = file.with_suffix(".unmixed")
        files.save(file, FORMAT_VERSION, content)
        self._prune()
        return file

    def resume(self) -> int:
        """Loads the newest checkpoint that every client has. Every client must call it.

        In a new folder it saves the state at the start instead.

        Returns:
            The number of steps that have been taken, which is 0 in a new folder.

        Raises:
            FileNotFoundError: If there are checkpoints, but none that every client has.
            ValueError: If the checkpoint is damaged, or is for another model, optimizer or graph.
            PeerError: If another client has failed.
        """
        held = {rank: set(steps) for rank, steps in self._peer.steps_held(self._steps_of).items()}
        shared = set.intersection(*held.values())
        if not shared and any(steps - {0} for steps in held.values()):
            newest = max(set.union(*held.values()))
            lacking = [rank for rank in held if newest not in held[rank]]
            raise FileNotFoundError(
                f"no checkpoint in {self._folder} is held by every client: "
                f"clients {abridged(lacking)} lack step {newest}"
            )
        step = max(shared, default=0)
        if step:
            self._load(self._file(step))
        # Training may now go another way, so these must never be paired with the others' new ones.
        for later in held[self._peer.rank]:
            if later > step:
                self._file(later).replace(self._file(later).with_suffix(".abandoned"))
        if not step:
            self.save()
        return step

    def _load(self, file: Path) -> None:
        content = files.load(file, FORMAT_VERSION, "move it away to use an older one")
        if set(content["objects"]) != set(self._objects):
            raise ValueError(f"{file} holds {list(content['objects'])}, not {list(self._objects)}")
        own, saved = self._objects["model"].state_dict(), content["objects"]["model"]
        if differing := sorted(set(own) ^ set(saved)):
            raise ValueError(f"{file} is for another model: {abridged(differing)} differ")
        for name, value in self._objects.items():
            value.load_state_dict(content["objects"][name])
        torch.set_rng_state(content["rng"])
        if self._device.type == "cuda" and "cuda rng" in content:
            torch.cuda.set_rng_state(content["cuda rng"], self._device)

    def _prune(self) -> None:
        """A client lags by less than a period of rounds a hop, so all have saved what is older."""
        if self._peer.lost_edges:
            return
        graph, steps = self._peer.graph, self._steps_of(self._peer.rank)
        # A relayed sum needs every client's step, so there none is more than a round behind.
        rounds = 1 if isinstance(self._optimizer, RelayAdam) else graph.size * graph.period
        lag = (rounds + 1) * self._optimizer.gossip_every
        settled = [step for step in steps if step <= self._optimizer.steps - lag]
        for step in set(settled[:-1]) - set(steps[-self._keep :]):
            self._file(step).unlink()

    def _folder_of(self, rank: int) -> Path:
        return self._folder / f"client-{rank}"

    def _file(self, step: int) -> Path:
        return self._folder_of(self._peer.rank) / f"step-{step}.pt"

    def _steps_of(self, rank: int) -> list[int]:
        numbers = (
            file.stem.removeprefix("step-") for file in self._folder_of(rank).glob("step-*.pt")
        )
        return sorted(int(number) for number in numbers if number.isdecimal())
