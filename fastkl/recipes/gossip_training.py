"""A run without a server: gossip, or one client with all the data."""

import copy
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fastkl
from fastkl.comm import launched_with_peers
from fastkl.recipes import methods, networks, schedule, scoring
from fastkl.recipes.job import Job, Outcome, rank
from fastkl.recipes.sites import model_inputs

_TIMED = range(3, 303)
"""After the warm-up, and not for long, since timing makes the host wait for a GPU."""


class GossipTraining:
    def __init__(self, job: Job, folder: Path) -> None:
        config, self._job = job.config, job
        parts = [share.indices.numpy() for share in job.sites.train]
        if config.method in methods.CENTRALIZED:
            parts = [np.concatenate(parts)]
        self._graph, sizes = methods.GRAPHS[config.graph](len(parts)), [len(p) for p in parts]
        self._epoch = sum(sizes) / (len(parts) * config.batch)
        self.steps = math.ceil(config.epochs * self._epoch)
        self._distributed = launched_with_peers()
        if self._distributed:
            self._peers: list[Any] = [fastkl.connect(self._graph, _own(sizes), timeout=3600)]
        else:
            self._peers = list(fastkl.simulate(self._graph, sizes))
        rule = {**methods.DECENTRALIZED, **methods.CENTRALIZED}[config.method]
        self._lr = config.lr or rule.lr
        options = {"weight_decay": config.weight_decay, "gossip_every": config.gossip_every}
        self._models = [copy.deepcopy(job.model) for _ in self._peers]
        self._optimizers = [
            rule.optimizer(model.parameters(), lr=self._lr, peer=peer, **options)
            for model, peer in zip(self._models, self._peers, strict=True)
        ]
        self._clients = fastkl.Clients(
            self._models,
            scoring.loss_for(job.sites.classes),
            batched=job.model_name in networks.BATCHED and len(self._models) > 1,
            autocast=job.autocast,
        )
        indices = schedule.batch_indices(parts, self.steps, config.batch, config.seed)
        self._indices = indices[:, [peer.rank for peer in self._peers]]
        torch.manual_seed(config.seed + self._peers[0].rank)
        self._checkpoints = [
            fastkl.Checkpoints(folder, model, optimizer)
            for model, optimizer in zip(self._models, self._optimizers, strict=True)
        ]
        self.done = min([checkpoints.resume() for checkpoints in self._checkpoints])
        self._losses: list[Tensor] = []
        self._diverged = False
        self.seconds = {"model": 0.0, "optimizer": 0.0, "all": 0.0}
        """Of the steps in _TIMED."""
        self._timed = 0

    def run(self) -> Iterator[None]:
        while self.done < self.steps:
            try:
                self._step()
            except fastkl.PeerError as error:
                if "not finite" not in str(error):
                    raise
                if self._distributed:
                    raise ValueError(f"training diverged, so lower lr: {error}") from error
                self._diverged = True
                return
            self.done += 1
            yield

    def _step(self) -> None:
        start = self._clock()
        batch = model_inputs(self._job.sites.train[0].images, self._indices[self.done])
        inputs, targets = (each.to(self._job.device).unbind() for each in batch)
        fetched = self._clock()
        self._losses.append(self._clients.backward(list(zip(inputs, targets, strict=True))))
        differentiated = self._clock()
        lr = self._lr * schedule.cosine(self.done, self.steps)
        for optimizer in self._optimizers:
            (group,) = optimizer.param_groups
            group["lr"] = lr
            optimizer.step()
            for param in group["params"]:  # zero_grad() costs a tenth of a small model's step.
                param.grad = None
        end = self._clock()
        if self.done not in _TIMED:
            return
        self.seconds["model"] += differentiated - fetched
        self.seconds["optimizer"] += end - differentiated
        self.seconds["all"] += end - start
        self._timed += 1

    def _clock(self) -> float:
        if self.done in _TIMED and self._job.device.type == "cuda":
            torch.cuda.synchronize(self._job.device)
        return time.perf_counter()

    def measure(self) -> dict[str, Any]:
        averaged = self._averaged()
        loss = float(torch.stack(self._losses).mean()) if self._losses else math.nan
        self._losses.clear()
        if self._distributed:
            # Half of a pair's distance is each one's from their mean.
            own = 4 * fastkl.consensus_error([self._models[0], averaged])
            loss, error = self._network_mean(loss, own)
        else:
            error = fastkl.consensus_error(self._models)
        line = {"epoch": self.done / self._epoch, "loss": loss, "consensus_error": error}
        if self._peers[0].rank == 0:
            line |= scoring.summary([scoring.sums(averaged, s) for s in self._job.sites.test])
        return line

    def save(self) -> None:
        for checkpoints in self._checkpoints:
            checkpoints.save()

    def finish(self) -> Outcome:
        model, first = self._averaged(), self._optimizers[0]
        size = sum(param.numel() for param in model.parameters() if param.requires_grad)
        links = len(self._graph.targets(0, 0)) * (first.steps // first.gossip_every)
        facts = {
            "diverged": self._diverged or not all(p.isfinite().all() for p in model.parameters()),
            "parameters": size,
            "state_vectors": first.state_bytes / (4 * size),
            "vectors_sent": first.bytes_sent / (4 * size * links) if links else 0,
        }
        if self._timed:
            facts["step_ms"] = 1000 * self.seconds["optimizer"] / self._timed / len(self._models)
        for peer in self._peers:
            peer.close()
        return Outcome(model, facts, {})

    def _averaged(self) -> nn.Module:
        if self._distributed:
            return self._peers[0].average(self._models[0])
        return fastkl.average(self._models)

    def _network_mean(self, *values: float) -> list[float]:
        holder = nn.ParameterList([torch.tensor(values, dtype=torch.float64)])
        return self._peers[0].average(holder)[0].tolist()


def _own(sizes: list[int]) -> int:
    """With more ranks than clients, connect() says so."""
    return sizes[min(rank(), len(sizes) - 1)]
