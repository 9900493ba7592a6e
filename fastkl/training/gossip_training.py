"""A run without a server: gossip, or one client with all the data."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fastkl
from fastkl.comm import DivergenceError, launched_with_peers
from fastkl.comm.simulation import SimulatedPeer
from fastkl.nn.copying import copy_model
from fastkl.training import augmentation, footprint, methods, networks, schedule, scoring
from fastkl.training.batches import Batch, Batches, BatchSource
from fastkl.training.clipping import HOPELESS_LOSS, GradientGuard
from fastkl.training.job import Job, TrainingResult, rank
from fastkl.training.loop import TrainingLoop
from fastkl.training.streaming import StepDataset, StreamedBatches, default_workers
from fastkl.training.task import Outcomes

logger = logging.getLogger(__name__)


class GossipTraining:
    """All the clients in this process, or under torchrun one of them.

    It resumes from `folder`. Without one it keeps no checkpoints. `released` says that the run
    began under release 0.2.0 or an earlier one.
    """

    def __init__(self, job: Job, folder: Path | None, released: bool = False) -> None:
        config, self._job = job.config, job
        parts, self._draws_alone = job.parts, config.data == "sites" and not released
        self._graph, sizes = methods.GRAPHS[config.graph](len(parts)), [len(p) for p in parts]
        self._distributed = launched_with_peers()
        # With more ranks than clients, connect() says so.
        own = [min(rank(), len(parts) - 1)] if self._distributed else list(range(len(parts)))
        self._prepare(sizes, parts, own)
        if self._distributed:
            self._peers: list[Any] = [fastkl.connect(self._graph, sizes[own[0]], timeout=3600)]
        else:
            self._peers = list(fastkl.simulate(self._graph, sizes))
        self._resume(folder, self._peers[0].rank)
        self._start_loop(self._resumed_lr() if self.done and config.lr is None else job.lr)

    def _prepare(self, sizes: Sequence[int], parts: list[np.ndarray], own: list[int]) -> None:
        """`sizes` fix the run's length. `own` are the positions in `parts` that train here."""
        self._steps_per_epoch = self._epoch_of(sizes)
        self.steps = self._length()
        self.models = [copy_model(self._job.model) for _ in own]
        self._source = self._batches(parts, own)
        self._passes = self._backward(self._source)

    def _epoch_of(self, sizes: Sequence[int]) -> float:
        """The steps in which clients of these sizes draw as many samples as they have."""
        return sum(sizes) / (len(sizes) * self._job.config.batch)

    def _length(self) -> int:
        return math.ceil(self._job.config.epochs * self._steps_per_epoch)

    def _resume(self, folder: Path | None, client: int) -> None:
        config = self._job.config
        self._optimizers = [
            self._optimizer(_trainable(model, config.head_only), peer)
            for model, peer in zip(self.models, self._peers, strict=True)
        ]
        torch.manual_seed(config.seed + client)
        self._checkpoints = [
            fastkl.Checkpoints(folder, model, optimizer)
            for model, optimizer in zip(self.models, self._optimizers, strict=True)
            if folder is not None
        ]
        self.done = min([checkpoints.resume() for checkpoints in self._checkpoints], default=0)

    def _optimizer(self, params: list[nn.Parameter], peer: Any, **options: Any) -> Any:
        config = self._job.config
        options |= {"weight_decay": config.weight_decay, "gossip_every": config.gossip_every}
        rule = {"precision_every", "prior_precision", "mixing", "geometry"}
        options |= config.model_dump(include=rule, exclude_defaults=True)
        if config.method == "RelayAdam":
            options |= config.model_dump(include={"message_bits", "max_grad_norm"})
            # A study that began under release 0.2.0 has it off, and `join` masks all the same.
            options["secure"] = config.secure or None
        options["capturable"] = isinstance(peer, SimulatedPeer)
        build = methods.SERVERLESS[config.method].optimizer
        return build(params, lr=self._job.lr, peer=peer, **options)

    def _start_loop(self, lr: float) -> None:
        job, self._guard = self._job, None
        if (bound := job.config.max_grad_norm) is not None:
            # RelayAdam clips the pooled gradient, which does not favour any client.
            own_bound = None if job.config.method == "RelayAdam" else bound
            self._guard = GradientGuard(self._passes, self._optimizers, own_bound)
        # A user's Python may do something else in each pass, which a replay would miss.
        captured = job.config.compile and job.model_name in networks.BUILT_IN
        self.loop = TrainingLoop(
            self._source, self._guard or self._passes, self._optimizers,
            lambda step: lr * self._lr_factor(step), captured=captured,
        )  # fmt: skip
        self._losses: list[Tensor] = []
        self._diverged = False

    def _lr_factor(self, step: int) -> float:
        return schedule.lr_factor(step, self.steps, self._job.config.warmup)

    def _resumed_lr(self) -> float:
        """The run keeps the default that it began with, which an upgrade may have changed."""
        factor = self._lr_factor(self.done - 1)
        return float(f"{self._optimizers[0].param_groups[0]['lr'] / factor:.6g}")

    def _batches(self, parts: list[np.ndarray], own: list[int]) -> BatchSource:
        job, config = self._job, self._job.config
        indices, crops = self._draws(parts, own)
        if not job.reads_on_host:
            return Batches(*job.sites.in_memory, indices, job.device, job.preprocess, crops)
        workers = config.workers
        if job.sites.has_volumes:
            workers = 0  # A patch needs no decoding.
        elif workers is None:
            workers = default_workers() if job.sites.streamed or job.device.type == "cuda" else 0
        steps = StepDataset(job.sites.read, job.transforms, indices, own, config.seed)
        return StreamedBatches(steps, job.device, job.preprocess, crops, workers)

    def _draws(self, parts: list[np.ndarray], own: list[int]) -> tuple[Tensor, Tensor | None]:
        """Those clients' samples and crops, which are the same in any process."""
        config, steps = self._job.config, self.steps
        batch, seed = config.batch, config.seed
        footprint.require_schedule(steps, len(own if self._draws_alone else parts), batch)

        def crops(clients: int, *site: int) -> Tensor:
            _, height, width = self._job.sites.shape
            return augmentation.draw((steps, clients, batch), height, width, seed, *site)

        if not self._draws_alone:  # One stream serves all the clients.
            indices = schedule.batch_indices(parts, steps, batch, seed)
            return indices[:, own], crops(len(parts))[:, own] if config.augment else None
        orders = [schedule.own_batch_indices(parts[k], steps, batch, seed, k) for k in own]
        shifts = torch.cat([crops(1, k) for k in own], 1) if config.augment else None
        return torch.cat(orders, 1), shifts

    def _backward(self, batches: BatchSource) -> Callable[[Sequence[Batch]], Tensor]:
        job = self._job
        if job.config.compile:
            # Importing torch's compiler takes a second or two.
            from fastkl.training.compiled import CompiledClients

            return CompiledClients(
                self.models, job.task.loss, batches[0], autocast=job.autocast
            ).backward
        # One pass rounds differently, and real sites must get the same bits over a network.
        batched = job.model_name in networks.BATCHED and len(self.models) > 1
        batched &= job.config.data != "sites"
        clients = fastkl.Clients(self.models, job.task.loss, batched=batched, autocast=job.autocast)
        return clients.backward

    def run(self) -> Iterator[None]:
        while self.done < self.steps:
            try:
                self._step()
            except DivergenceError as error:
                # The processes can no longer average their models, so there is no result to save.
                if self._distributed:
                    advice = f"training diverged, so lower lr: {error}"
                    raise DivergenceError(advice, error.rank) from error
                logger.info("training diverged in step %d: %s", self.done, error)
                self._diverged = True
                return
            yield

    def _step(self) -> None:
        self._losses.append(self.loop.step(self.done))
        # A site that was cut off catches up inside its step.
        self.done = self._optimizers[0].steps

    def evaluate(self) -> tuple[dict[str, Any], list[Outcomes]]:
        averaged, loss, lost = self._averaged(), self._recent_loss(), float(self._all_lost)
        if self._distributed:
            loss, error, lost = self._network_mean(loss, self._distance_from(averaged), lost)
        else:
            error = fastkl.consensus_error(self.models)
        self._diverged |= lost == 1
        line = {"epoch": self.done / self._steps_per_epoch, "loss": loss, "consensus_error": error}
        tests = self._job.sites.test if self._peers[0].rank == 0 else []
        return line, [scoring.outcomes(averaged, test) for test in tests]

    def save(self) -> None:
        for checkpoints in self._checkpoints:
            checkpoints.save()

    def current(self) -> TrainingResult:
        """The clients' average as it stands."""
        return TrainingResult(self._averaged(), {}, {})

    def finish(self) -> TrainingResult:
        model, first = self._averaged(), self._optimizers[0]
        size = sum(param.numel() for param in model.parameters() if param.requires_grad)
        relays = isinstance(first, fastkl.RelayAdam)
        links = self._graph.spanning_tree.neighbours(0) if relays else self._graph.targets(0, 0)
        messages = len(links) * (first.steps // first.gossip_every)
        summary = {
            "diverged": self._diverged or not all(p.isfinite().all() for p in model.parameters()),
            "parameters": size,
            "state_vectors": first.state_bytes / (4 * size),
            "vectors_sent": first.bytes_sent / (4 * size * messages) if messages else 0,
        }
        if times := self.loop.times():
            summary["step_ms"] = 1000 * times.optimizers / len(self.models)
        self._warn_of_left_out()
        for peer in self._peers:
            peer.close()
        return TrainingResult(model, summary, {})

    def _recent_loss(self) -> float:
        """The mean since the last call."""
        losses, self._losses = self._losses, []
        if not losses:
            return math.nan
        every = torch.stack(losses)
        if self._guard is not None:
            # A batch that the guard has dealt with must not make the run look diverged.
            usual = every[every < HOPELESS_LOSS]
            return float((usual if len(usual) else every).mean())
        mean = float(every.mean())
        # A GPU's alarm is heard some steps late, and so after the last steps never.
        self._diverged |= not math.isfinite(mean)
        return mean

    @property
    def _all_lost(self) -> bool:
        return self._guard is not None and self._guard.all_lost

    def _warn_of_left_out(self) -> None:
        counts = self._guard.left_out.tolist() if self._guard else [0] * len(self._peers)
        for peer, count in zip(self._peers, counts, strict=True):
            if count:
                names = self._job.sites.names
                whose = names[peer.rank] if len(names) == len(self._job.parts) else "the client"
                message = f"the gradient was not finite in {count:.0f} of the steps of {whose}"
                warnings.warn(f"{message}, and was left out", stacklevel=2)

    def _distance_from(self, averaged: nn.Module) -> float:
        """This client's term of the consensus error."""
        # Half of a pair's distance is each one's from their mean.
        return 4 * fastkl.consensus_error([self.models[0], averaged])

    def _averaged(self) -> nn.Module:
        if self._distributed:
            return self._peers[0].average(self.models[0])
        return fastkl.average(self.models)

    def _network_mean(self, *values: float) -> list[float]:
        holder = nn.ParameterList([torch.tensor(values, dtype=torch.float64)])
        return self._peers[0].average(holder)[0].tolist()


def _trainable(model: nn.Module, head_only: bool) -> list[nn.Parameter]:
    """A frozen body needs no optimizer state and no messages."""
    return [param for param in model.parameters() if param.requires_grad or not head_only]
