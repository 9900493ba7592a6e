"""Random passes for the kernels, and their float64 twins."""

import random
from dataclasses import replace

import torch

import fastkl
from fastkl.flat import Layout, state_dtype
from fastkl.messages import HEADER, Message
from fastkl.ops import Inbox, Pass, Settings, Tensors
from fastkl.optim import corrected_adam


def _phases():
    euclidean = fastkl.EuclideanAdam.phases[0]
    step = fastkl.CorrectedAdam.phases[0]
    rules = fastkl.GossipSGD, fastkl.QGM, fastkl.GradientTracking, fastkl.CorrectedAdam
    phases = [
        *(replace(euclidean, name=name) for name in ("euclidean", "expectation", "natural")),
        *(phase for rule in rules for phase in rule.phases),
        corrected_adam._LOCAL_STEP,
        corrected_adam._MIX_MOMENT,
        replace(step, state=(*step.state, "bank")),
    ]
    return {f"{phase.name}-{len(phase.state)}": phase for phase in phases}


PHASES = _phases()
SHAPES = [(), (0,), (1,), (7,), (16,), (3, 0, 2), (5, 13), (2, 3, 4, 5), (1025,), (3, 683)]


def laid_out(values, rng):
    """The same values: contiguous, transposed, with gaps, or off alignment."""
    kind = rng.choice(["plain", "plain", "reversed", "gaps", "offset"])
    if kind == "reversed":
        order = list(reversed(range(values.ndim)))
        return values.permute(order).contiguous().permute(order)
    if kind == "gaps":
        return torch.stack([values, values], -1)[..., 1]
    if kind == "offset":
        return torch.cat([values.new_zeros(1), values.reshape(-1)])[1:].view(values.shape)
    return values


def random_pass(phase, seed, dtypes, degree, device="cpu", shapes=None, moments=None, wire=None):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def noise(*shape, dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def positive(length, dtype):
        return (0.2 + torch.rand(length, generator=generator)).to(device, dtype)

    shapes = shapes or rng.sample(SHAPES, 3)
    params = [laid_out(noise(*shape, dtype=rng.choice(dtypes)), rng) for shape in shapes]
    kinds = [rng.choice(["active"] * 4 + ["idle", "frozen"]) for _ in params[1:]]
    grads = [
        laid_out(noise(*param.shape, dtype=param.dtype), rng) if kind == "active" else None
        for param, kind in zip(params, ["active", *kinds], strict=True)
    ]
    layout, dtype = Layout(shapes), state_dtype(params)
    groups = [rng.randrange(2) for _ in params]
    tensors = Tensors(layout, params, groups, [False] + [k == "frozen" for k in kinds])
    if wire is None:
        wire = torch.bfloat16 if dtype == torch.float32 and rng.random() < 0.4 else dtype
    if moments is None:
        moments = rng.random() < 0.7
    has_moment = phase.name in ("expectation", "natural", "corrected_step", "corrected_mix")

    def message(with_moment):
        main = noise(HEADER + layout.size, dtype=wire)
        main[:HEADER] = 0
        return Message(main, positive(layout.size, wire) if with_moment and has_moment else None)

    inbox = None
    if phase.mixes:
        hears = moments or phase.name == "corrected_mix"
        weights = [rng.uniform(0.3, 1) / (degree + 1) for _ in range(degree)]
        inbox = Inbox(message(hears), [message(hears) for _ in range(degree)], weights)
    steps = torch.tensor([rng.choice([0, 1, 2, 30, 5000]) for _ in params], dtype=dtype)
    settings = [
        Settings(
            rng.choice([0.0, 0.01, 0.1]), rng.choice([0.0, 0.9]), rng.choice([0.9, 0.999]), 1e-3,
            rng.choice([0.0, 0.1]), rng.choice([1.0, -0.7]), 0.5, 3.0,
            0.3, 0.45, 0.999, 1.1, 0.6, 0.2, rng.choice([1.0, 0.25]),
        )
        for _ in range(2)
    ]  # fmt: skip
    state = [
        positive(layout.size, dtype) if name == "exp_avg_sq" else noise(layout.size, dtype=dtype)
        for name in phase.state
    ]
    for index, group in enumerate(groups):
        for name, vector in zip(phase.state, state, strict=True):
            # Adam's moments have the size that their number of updates would have given them.
            beta = {"exp_avg": settings[group].beta1, "exp_avg_sq": settings[group].beta2}.get(name)
            if beta is not None:
                layout.view(vector, index).mul_(1 - beta ** steps[index].item())
    rounded = any(param.itemsize == 2 for param in params)
    return Pass(
        phase, tensors, grads, settings, state, steps.to(device),
        torch.zeros(layout.size, dtype=dtype, device=device) if rounded else None,
        inbox,
        message(moments) if phase.publishes else None,
        rng.choice([None, torch.tensor(4.0, device=device)]),
        rng.choice([None] * 4 + [torch.tensor(found, device=device) for found in (0.0, 1.0)]),
    )  # fmt: skip


def in_float64(work):
    def widened(tensor):
        return None if tensor is None else tensor.to(torch.float64, copy=True)

    def copied(message):
        return Message(*(None if vector is None else vector.clone() for vector in message))

    old = work.tensors
    params, grads = list(map(widened, old.params)), list(map(widened, work.grads))
    return work._replace(
        tensors=Tensors(old.layout, params, old.groups, old.frozen),
        grads=grads,
        state=list(map(widened, work.state)),
        steps=widened(work.steps),
        residual=None,
        outbox=work.outbox and copied(work.outbox),
    )
