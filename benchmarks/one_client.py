"""One client among neighbours that stand still, so that a step can be timed alone."""

import itertools
from typing import NamedTuple
from unittest import mock

import torch

import fastkl
from benchmarks.shapes import MODELS
from benchmarks.timing import AfterSetup
from fastkl.comm import simulation
from fastkl.ops.flat import zeros
from fastkl.ops.messages import Message
from fastkl.ops.summable import SummableFormat

SAMPLES = 1000
RULES = {
    "KLAdam": (fastkl.KLAdam, {"precision_every": 1}),
    "KLAdam natural": (fastkl.KLAdam, {"geometry": "natural", "precision_every": 1}),
    "KLAdam means only": (fastkl.KLAdam, {"precision_every": 10**9}),
    "CorrectedAdam": (fastkl.CorrectedAdam, {}),
    "EuclideanAdam": (fastkl.EuclideanAdam, {}),
    "QGM": (fastkl.QGM, {}),
    "GossipSGD": (fastkl.GossipSGD, {}),
    "GradientTracking": (fastkl.GradientTracking, {}),
}
RELAYS = {
    f"RelayAdam, {bits} bits": (fastkl.RelayAdam, {"message_bits": bits}) for bits in (32, 8, 4)
} | {"RelayAdam, 32 bits, secure": (fastkl.RelayAdam, {"secure": True})}


class Case(NamedTuple):
    rule: str
    model: str = "ResNet-50"
    degree: int = 2
    """0 is without a peer."""
    form: str = "float32"
    """Or "bfloat16 messages", "bfloat16" for the parameters too, or "channels-last"."""


class StillPeer(simulation.SimulatedPeer):
    """Each neighbour's message is a copy of this client's first, in memory of its own."""

    def __init__(self, degree):
        graph = fastkl.topology.complete(degree + 1)
        super().__init__(graph, 0, (SAMPLES,) * graph.size, "raise", simulation._Network(1))
        self.messages = {}

    def _receive(self, exchange, senders):
        own = self._network.envelopes[0][exchange]
        envelopes = {}
        for sender in senders:
            if (sender, exchange.part) not in self.messages:
                copies = (
                    v if v is None else zeros(len(v), v.dtype, v.device).copy_(v)
                    for v in own.message
                )
                self.messages[sender, exchange.part] = Message(*copies)
            main, moment = self.messages[sender, exchange.part]
            received = Message(main, None if own.message.moment is None else moment)
            envelopes[sender] = own._replace(message=received)
        return envelopes, {}

    def relay(self, reduction):
        """As the root. Its children send zeros, since codes that stood still would feed the
        second moment back into itself. The kernels' time does not depend on values."""
        while True:
            sums = reduction.format
            for _ in self.graph.neighbours(0) if sums not in self.messages else ():
                self.messages.setdefault(sums, []).append(message := sums.allocate())
                message.data.zero_()  # So that its pages are its own.
                message.header[0] = isinstance(sums, SummableFormat)  # It counts its sender.
            if reduction.settles(total := reduction.add(sums.whole, self.messages[sums])):
                break
        reduction.apply(total)
        reduction.conclude(reduction.mark_heard())


def parameters(case, device):
    dtype = torch.bfloat16 if case.form == "bfloat16" else torch.float32
    params = []
    for shape in MODELS[case.model]:
        param = torch.empty(shape, dtype=dtype, device=device).uniform_(-0.1, 0.1)
        if case.form == "channels-last" and len(shape) == 4:
            param = param.contiguous(memory_format=torch.channels_last)
        param.grad = torch.empty_like(param).uniform_(-0.01, 0.01)
        params.append(param.requires_grad_())
    return params


def optimizer(case, params, backend="auto"):
    """Past its first rounds, in which every message holds the second moment."""
    rule, options = (RULES | RELAYS)[case.rule]
    if case.degree:
        options = {**options, "peer": StillPeer(case.degree)}
    if case.degree and "bfloat16" in case.form:
        options["message_dtype"] = torch.bfloat16
    ours = rule(params, lr=1e-6, backend=backend, capturable=True, **options)
    for _ in range(2):
        ours.step()
    if every := getattr(ours, "precision_every", None):
        ours._moment_is_due = lambda gossip: (gossip.round + 1) % every == 0
        ours.step()
    return ours


def as_in_training(optimizer, params):
    """Before each step, autograd makes new gradients at other addresses, and the lr changes."""
    values, counter, held = [param.grad.clone() for param in params], itertools.count(1), []

    def setup():
        held[:] = [param.grad for param in params]
        optimizer.zero_grad()
        torch.autograd.backward(params, values)
        optimizer.param_groups[0]["lr"] = 1e-6 / next(counter)

    return AfterSetup(setup, optimizer.step)


def relay_bytes_moved(ours):
    """The gradient and Adam's six. Codes add the second moment, and the error, read and written:
    twice if they are summable. Then each neighbour's message, and the total, which is written and
    read, and if it is summable also checked."""
    params, degree = ours.param_groups[0]["params"], ours.peer.graph.size - 1
    vector, sums = sum(param.nbytes for param in params), ours._rounds.buffers.format
    if isinstance(sums, SummableFormat):
        return 12 * vector + (degree + 3) * sums.nbytes
    return (10 if sums.bits else 7) * vector + (degree + 2) * sums.nbytes


def passes_of_steps(ours, steps):
    passes, run = [], ours._prepared.run

    def recording(args):
        passes.append(args)
        run(args)

    with mock.patch.object(ours._prepared, "run", recording):
        for _ in range(steps):
            ours.step()
    return passes


def bytes_moved(ours, args):
    """What a pass must read and write."""
    params, phase = ours._prepared.params.params, args.phase
    count, weights = sum(p.numel() for p in params), sum(p.nbytes for p in params)
    held = weights + (0 if ours._prepared.state.residual is None else 4 * count)
    total = 2 * held + weights * phase.gradient
    total += sum(4 * count * (1 if name in phase.read_only else 2) for name in phase.state)
    messages = [*(args.inbox.neighbours if args.inbox else ()), args.outbox or ()]
    vectors = [vector for message in messages for vector in message if vector is not None]
    if args.own_main is not None:
        vectors.append(args.own_main)
    if phase.kernel == "corrected_step" and args.inbox:
        vectors.append(args.inbox.own.moment)
    return total + sum(count * vector.itemsize for vector in vectors)
