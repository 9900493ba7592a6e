"""A folder of checkpoints from which a whole network resumes at one step."""

import os
import re
import secrets
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastkl import checks
from fastkl.checks import abridged
from fastkl.comm import shards
from fastkl.comm.elastic import ElasticPeer
from fastkl.comm.simulation import SimulatedPeer
from fastkl.optim import GossipOptimizer, RelayAdam, RelayOptimizer, lr_schedule
from fastkl.storage import files
from fastkl.storage.checkpoints import CheckpointStore

# A run's id is 13 hexadecimal digits. The first says how it was chosen: by all clients at the
# start, from format-1 files, or by one client alone.
_AGREED, _LEGACY, _ALONE = "a", "b", "c"
_RUN = re.compile("[abc][0-9a-f]{12}")
_ADVICE = "move it away to use an older one"

_simulated_runs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Checkpoints:
    """Saves one client's training, so that the whole network can resume at the same step.

    Every client must save after the same steps. Saving sends nothing to the others. Each file
    carries its run, its client, its step and a checksum.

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
        optimizer: GossipOptimizer | RelayOptimizer,
        *,
        keep: int = 2,
        **others: Any,
    ) -> None:
        if not isinstance(optimizer, GossipOptimizer | RelayOptimizer) or optimizer.peer is None:
            raise TypeError(
                "Checkpoints needs a fastkl optimizer with a peer; alone, use torch.save"
            )
        shards.require_none(model, "Checkpoints")
        self._folder, self._keep = Path(folder), checks.integer("keep", keep)
        self._optimizer, self._peer = optimizer, optimizer.peer
        # The optimizer comes first: it refuses a foreign checkpoint before anything has changed.
        self._objects = {"optimizer": optimizer, "model": model, **others}
        for name, value in others.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(f"{name} needs the methods state_dict and load_state_dict")
        self._device = next(model.parameters()).device
        peer = self._peer
        self._client = peer.site if isinstance(peer, ElasticPeer) else peer.rank
        self._run: str | None = None
        self._store = self._store_of(self._client)
        self._store.guard.refresh()
        self._schedule = {} if optimizer.steps else lr_schedule.describe(optimizer, others)

    def save(self) -> Path:
        """Writes the current step's checkpoint. A crash leaves it whole or absent.

        A step that an error left half mixed is saved under a name that `resume` passes over.

        Returns:
            The file that was written.

        Raises:
            FileExistsError: If the folder holds a later step, because `resume` was not called.
            RuntimeError: If another run has written to this client's folder meanwhile, or, in a
                simulation, other clients have yet to take this round's step.
            TypeError: If a state holds objects that could not be loaded safely.
        """
        step, rank = self._optimizer.steps, self._client
        if isinstance(self._peer, ElasticPeer) and self._run is not None:
            # This site may have had to go back to the others' step.
            self._store.abandon_after(step)
        if newer := [held for held in self._steps_of(rank) if held > step]:
            raise FileExistsError(
                f"{self._store.file(newer[-1])} is from a later step than {step}: "
                "call resume() first, or use another folder"
            )
        if self._run is None:
            self._run = next(iter(self._runs_of(rank).values()), None) or self._new_run(_ALONE)
        content: dict[str, Any] = {
            "objects": {name: value.state_dict() for name, value in self._objects.items()},
            "rng": torch.get_rng_state(),
            "schedule": self._schedule,
        }
        if isinstance(self._peer, ElasticPeer):
            content["participation"] = self._peer.scorekeeper.state_dict()
        if (device := self._device).type != "cpu":
            content[f"{device.type} rng"] = torch.get_device_module(device).get_rng_state(device)
        suffix = ".pt" if self._optimizer.resumable else ".unmixed"
        return self._store.save(self._run, step, content, self._obsolete, suffix)

    def resume(self) -> int:
        """Loads the newest checkpoint that every client has. Every client must call it.

        In a new folder it saves the state at the start instead. It warns if the learning rates or
        the schedulers were built otherwise than in the saved run.

        Under `fastkl.join` it loads this site's newest checkpoint, if it has any. Then it copies
        the model, the optimizer and all of `others` from any site that is further on.

        Returns:
            The number of steps that have been taken, which is 0 in a new folder.

        Raises:
            FileNotFoundError: If there are checkpoints, but none that every client has.
            ValueError: If the checkpoint is damaged or renamed, or is for another run, client,
                model, optimizer or graph.
            PeerError: If another client has failed.
        """
        self._store.guard.refresh()
        if isinstance(self._peer, ElasticPeer):
            return self._catch_up(self._peer)
        held = {rank: set(steps) for rank, steps in self._gather(self._steps_of).items()}
        shared = set.intersection(*held.values())
        if not shared and any(steps - {0} for steps in held.values()):
            newest = max(set.union(*held.values()))
            lacking = [rank for rank in held if newest not in held[rank]]
            raise FileNotFoundError(
                f"no checkpoint in {self._folder} is held by every client: "
                f"clients {abridged(lacking)} lack step {newest}"
            )
        step = max(shared, default=0)
        self._run = self._agree_on_run(step)
        if step:
            self._load(step)
        self._store.abandon_after(step)
        if not step and not ((first := self._store.file(0)).exists() and files.label_of(first)):
            self.save()
        return step

    def _catch_up(self, peer: ElasticPeer) -> int:
        self._run = f"{_AGREED}{zlib.crc32(peer.network_id.encode()):012x}"
        if held := self._steps_of(self._client):
            self._load(held[-1])
        shared = {name: value for name, value in self._objects.items() if name != "optimizer"}
        return peer.catch_up(**shared)

    def _agree_on_run(self, step: int) -> str:
        """The run of all the clients' files, or a new one."""
        own = self._runs_of(self._client)
        found = self._gather(lambda rank: self._runs_of(rank, around=step).values())
        votes = Counter(run for runs in found.values() for run in runs)
        alone = all(run.startswith(_ALONE) for run in votes)
        if votes:
            # Clients that saved without having called resume() could not agree on a name.
            among = Counter(own.values()) if alone and own else votes
            run = among.most_common(1)[0][0]
            for held in own:
                if own[held] != run:
                    self._store.load(run, held, legacy=run.startswith(_LEGACY))
            if not alone and (odd := [j for j in found if set(found[j]) - {run}]):
                raise ValueError(self._from_another_run(odd, run))
            return run
        if step:
            # Nothing is written now, so all must derive the same name from the files.
            sums = self._gather(lambda rank: [_legacy_run(self._store_of(rank).file(step))])
            return f"{_LEGACY}{zlib.crc32(repr(sums).encode()):012x}"
        return self._gather(lambda _: [self._new_run(_AGREED)])[0][0]

    def _gather(self, read: Callable[[int], Iterable[Any]]) -> dict[int, list[Any]]:
        return self._peer.ask("resume()", lambda peer: list(read(peer.rank)))

    def _from_another_run(self, clients: list[int], run: str) -> str:
        """Names the files too, where this process can see them."""
        names = [
            str(self._store_of(rank).file(step))
            for rank in clients
            for step, found in self._runs_of(rank).items()
            if found != run
        ]
        where = f": {abridged(names, 3)}" if names else ""
        return f"clients {abridged(clients)} hold checkpoints from another run than {run}{where}"

    def _new_run(self, kind: str) -> str:
        if not isinstance(self._peer, SimulatedPeer):
            return kind + secrets.token_hex(6)
        # Simulated clients come here one after another, and can't wait for each other.
        network = self._peer.ask("resume()", lambda peer: peer.user, [0])[0] or self._peer.user
        return _simulated_runs.setdefault(network, _AGREED + secrets.token_hex(6))

    def _runs_of(self, rank: int, around: int | None = None) -> dict[int, str]:
        """By step: all, or only that one with the first and the last. Format 1 names no run."""
        store = self._store_of(rank)
        runs, steps = {}, store.numbers()
        for step in steps:
            if around is not None and step not in (steps[0], around, steps[-1]):
                continue
            label = files.label_of(store.file(step)) or {}
            if label and {**label, "run": None} != store.label(None, step):
                # Under a wrong name it would make all clients go back to an earlier step.
                store.load(None, step, legacy=False)
            if _RUN.fullmatch(run := str(label.get("run"))):
                runs[step] = run
        return runs

    def _load(self, step: int) -> None:
        assert self._run is not None
        file = self._store.file(step)
        content = self._store.load(self._run, step, legacy=self._run.startswith(_LEGACY))
        if set(content["objects"]) != set(self._objects):
            raise ValueError(f"{file} holds {list(content['objects'])}, not {list(self._objects)}")
        own, saved = self._objects["model"].state_dict(), content["objects"]["model"]
        if differing := sorted(set(own) ^ set(saved)):
            raise ValueError(f"{file} is for another model: {abridged(differing)} differ")
        for name, value in self._objects.items():
            value.load_state_dict(content["objects"][name])
        if isinstance(self._peer, ElasticPeer) and "participation" in content:
            self._peer.scorekeeper.load_state_dict(content["participation"])
        torch.set_rng_state(content["rng"])
        if (state := content.get(f"{self._device.type} rng")) is not None:
            torch.get_device_module(self._device).set_rng_state(state, self._device)
        saved = content.get("schedule") or self._schedule
        for change in lr_schedule.changes(saved, self._schedule, self._objects):
            warnings.warn(f"{file} has another learning-rate schedule: {change}", stacklevel=3)
        self._schedule = saved

    def _obsolete(self, steps: list[int]) -> Iterable[int]:
        """A client lags by less than a period of rounds a hop, so all have saved what is older."""
        if isinstance(self._peer, ElasticPeer):  # There any one site's newest will do.
            return steps[: -self._keep]
        if self._peer.lost_edges:
            return ()
        graph = self._peer.graph
        # A relayed sum needs every client's step, so there none is more than a round behind.
        relays = isinstance(self._optimizer, RelayAdam | RelayOptimizer)
        rounds = 1 if relays else graph.size * graph.period
        lag = (rounds + 1) * self._optimizer.gossip_every
        settled = [step for step in steps if step <= self._optimizer.steps - lag]
        return set(settled[:-1]) - set(steps[-self._keep :])

    def _store_of(self, rank: int) -> CheckpointStore:
        return CheckpointStore(self._folder, f"client-{rank}", "step", _ADVICE)

    def _steps_of(self, rank: int) -> list[int]:
        return self._store_of(rank).numbers()


def _legacy_run(file: Path) -> str:
    """An archive's end lists the CRCs of its records."""
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - (1 << 16)))
        return f"{_LEGACY}{zlib.crc32(stream.read()):012x}"
