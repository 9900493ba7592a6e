"""One client's part in one relayed sum: adding to it, and stepping on the total."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkl.comm import DivergenceError
from fastkl.comm.peer import different_starts
from fastkl.comm.reduction import Digests, within_rounding
from fastkl.ops import KernelArgs, PreparedStep, SumArgs
from fastkl.ops.graphs import COLLECTING
from fastkl.ops.step.table import STEP
from fastkl.ops.sums import NORM, Chunk, Sum
from fastkl.optim.engine.relay import Relay

_ROUNDING = 1e-2
"""Weights that differ from client 0's by more than this share of their norm did not just drift."""


class RelayRound:
    """A `Reduction`. With `overlap` it begins in the backward pass, before `step()` is called."""

    def __init__(
        self, relay: Relay, prepared: PreparedStep, state_is_current: Callable[[PreparedStep], bool]
    ) -> None:
        assert relay.buffers is not None
        self._relay, self._buffers, self._state_is_current = relay, relay.buffers, state_is_current
        self.format, self.round = relay.buffers.format, relay.round
        self.compares, self.secure = relay.comparison_is_due, relay.secure
        self.digests = Digests(relay.model_digest)
        self._prepared, self._held = prepared, False
        self._weights: Sequence[float] = ()
        self._reach: Tensor | None = None
        self._args: KernelArgs | None = None
        self._max_norm: float | None = None
        self._then: Callable[[Sum], None] | None = None
        self._before: list[tuple[Tensor, Tensor]] = []
        if relay.elastic and relay.next_step_communicates:
            written = [relay.buffers.header, prepared.state.vectors["unsent"]]
            backups = relay.buffers.backups
            if [each.shape for each in backups] != [each.shape for each in written]:
                backups[:] = map(torch.empty_like, written)
            self._before = [(v, b.copy_(v)) for v, b in zip(written, backups, strict=True)]

    def read_gradients(
        self, prepared: PreparedStep, weights: Sequence[float], max_norm: float | None
    ) -> None:
        """Is called before each use, once the guard has found the gradients."""
        if self._relay.buffers is not self._buffers:
            raise RuntimeError(
                "parameters were frozen, moved or added after the backward pass began"
            )
        self._prepared, self._max_norm = prepared, max_norm
        self._weights = () if self._relay.leaves_out_gradient else weights

    def fix_step(
        self,
        args: KernelArgs,
        settings: dict[str, list[Any]],
        then: Callable[[Sum], None] | None = None,
    ) -> None:
        """Takes the step's hyperparameters now, since a scheduler may run before it is applied.

        `then` is given the total, after the kernel has stepped on it.
        """
        scalars, relay = [each._replace(grad_scale=1.0) for each in args.scalars], self._relay
        self._args, self._then = args._replace(scalars=scalars), then
        touched = not self.compares and relay.versions != [p._version for p in relay.ends]
        self.digests = Digests(relay.model_digest, settings, touched)

    def accumulate(self) -> None:
        """Adds the gradients to what is unsent, and counts the step."""
        self._prepared.add_up(self._sum_args(self.format.whole))
        self._relay.progress.steps += 1
        self._held, self._weights = True, ()

    # What the peer calls.

    def hold(self) -> None:
        self._relay.awaiting_peers = True
        if (queue := COLLECTING.get()) is None:
            self.accumulate()
        else:
            # No gradient changes until all have stepped, and by then the round is usually over.
            queue.at_end.append(self._hold_if_waiting)

    def _hold_if_waiting(self) -> None:
        if self._relay.awaiting_peers and self._relay.round == self.round:
            self.accumulate()

    def buffer_for(self, sender: int) -> Sum:
        return self._buffers.message(self.format, sender)

    def require_unchanged(self) -> None:
        if not (self._state_is_current(self._prepared) and self._prepared.follow_params()):
            raise RuntimeError(
                "a client's parameters were moved, converted or added to in the middle of a "
                "round: do that once every client has stepped"
            )

    def add(self, chunk: Chunk, received: Sequence[Sum]) -> Sum:
        relay, buffers = self._relay, self._buffers
        clips = self._max_norm is not None and relay.tree.parents[relay.peer.rank] is None
        out = buffers.message(self.format)
        if buffers.marked:
            # Not before, when a link may still have been sending it.
            out.header.zero_()
            buffers.marked = False
        last = chunk.elements.start == 0
        args = self._sum_args(
            chunk,
            received=received,
            out=out,
            skips_unsent=not (self._held or self.format.bits or relay.every > 1),
            squares=buffers.squares if clips else None,
            last=last,
        )
        self._prepared.add_up(args)
        if clips and last:
            out.header[NORM] = self._norm()
        return out

    def settles(self, total: Sum) -> bool:
        return True

    def apply(self, total: Sum) -> None:
        relay, args = self._relay, self._args
        assert args is not None
        self._prepared.run(
            KernelArgs(
                args.phase, args.scalars, args.groups,
                total=total, max_norm=self._max_norm, alarm=self._buffers.alarm, reach=self._reach,
            )
        )  # fmt: skip
        if self._max_norm is not None and self.format.bits == 4:
            self._forget_spike(total.header[NORM])
        if self._then is not None:
            self._then(total)
        relay.versions = [param._version for param in relay.ends]
        relay.clipped = None if self._max_norm is None else total
        relay.progress.steps += not self._held
        relay.progress.bytes_sent += self.format.nbytes * relay.copies_sent
        relay.awaiting_peers, relay.compared, relay.leaves_out_gradient = False, True, False

    def mark_heard(self) -> int:
        return self._buffers.alarm.read()

    def conclude(self, mark: int, late: bool = False) -> None:
        if not mark:
            return
        self._forget_gradients()
        origin = self._relay.tree.order[mark - 1]
        when = f"round {self.round}{' or shortly before' * late}"
        raise DivergenceError(
            f"client {origin} has a gradient that is not finite in {when}, "
            f"so no client {'has stepped since' if late else 'took that step'}",
            origin,
        )

    def abandon(self) -> None:
        self._forget_gradients()
        self._relay.awaiting_peers = self._relay.resumable = False

    def rewind(self) -> None:
        for vector, before in self._before:
            vector.copy_(before)
        self._buffers.marked = True

    def replicated(self) -> list[Tensor]:
        prepared = self._prepared
        layout, steps, vectors, residual = prepared.state
        shared = [
            vectors["exp_avg"],
            vectors["exp_avg_sq"],
            *([] if residual is None else [residual]),
        ]
        tensors = [prepared.params.params[index].detach() for index in prepared.table.indices]
        tensors += [layout.view(vector, i) for vector in shared for i in prepared.table.indices]
        return tensors + [steps[position] for position in prepared.table.rows[:, STEP].tolist()]

    def adopt(self, tensors: Sequence[Tensor]) -> None:
        own, count = self.replicated(), len(self._prepared.table.indices)
        if self._relay.elastic and not self.round and not within_rounding(own, tensors):
            raise different_starts("this site and the first")
        pairs = [
            (a.cpu().double(), b.cpu().double()) for a, b in zip(own[:count], tensors, strict=False)
        ]
        if any((a - b).norm() > _ROUNDING * b.norm() for a, b in pairs):
            warnings.warn(
                f"client {self._relay.peer.rank}'s weights differed from client 0's in round "
                f"{self.round}, and were replaced: RelayAdam needs the same at every client",
                stacklevel=2,
            )
        for target, source in zip(own, tensors, strict=True):
            target.copy_(source)

    def _sum_args(self, chunk: Chunk, **options: Any) -> SumArgs:
        if self._weights and self._args is not None:
            options.update(loss_scale=self._args.loss_scale, overflow=self._args.overflow)
        header, mark = self._buffers.header, self._relay.mark
        return SumArgs(self.format, chunk.elements, header, mark, self._weights, **options)

    def _norm(self) -> Tensor:
        squares, shards = self._buffers.squares.sum(dtype=torch.float64), self._relay.shards
        return (squares if shards is None else shards.total(squares)).sqrt()

    def _forget_spike(self, norm: Tensor) -> None:
        """Its rounding error is as large as many ordinary gradients, and would bring it back."""
        before, self._relay.last_norm = self._relay.last_norm, norm.clone()
        if before is not None:
            limit = 2 * torch.as_tensor(before).clamp_min(self._max_norm or 0)
            self._prepared.state.vectors["unsent"].mul_((limit / norm).clamp_max(1))

    def _forget_gradients(self) -> None:
        buffers = self._buffers
        self._prepared.state.vectors["unsent"].zero_()
        # Reading it waits for the kernels that would sound the alarm again.
        buffers.header.zero_().cpu()
        buffers.alarm.set(0)
        buffers.marked = True
