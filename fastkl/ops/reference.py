"""The reference back end: one parameter at a time in plain torch, on any device."""

import torch
from torch import Tensor

from fastkl.ops import reference_rules
from fastkl.ops.reference_rules import Client, Neighbour
from fastkl.ops.work import Pass


def obstacle(device: torch.device) -> None:
    return None


@torch.no_grad()
def run(work: Pass) -> None:
    rule = getattr(reference_rules, work.phase.name)
    layout = work.tensors.layout
    for index, param in enumerate(work.tensors.params):
        client = _load(work, index)
        state = [layout.view(vector, index) for vector in work.state]
        results = rule(client, *state)
        if not work.tensors.frozen[index]:
            for vector, result in zip(state, results, strict=True):
                vector.copy_(result)
            _store(work, index, param, client.x)
            work.steps[index] += work.phase.gradient and client.active
        if work.outbox:
            _publish(work, index, client)


def _load(work: Pass, index: int) -> Client:
    tensors, dtype = work.tensors, work.steps.dtype
    param, grad = tensors.params[index], work.grads[index]
    settings = work.settings[tensors.groups[index]]
    active = grad is not None and not (work.overflow is not None and bool(work.overflow))
    x = param.to(dtype, copy=True)
    if work.residual is not None and param.itemsize == 2:
        exact = (x + tensors.layout.view(work.residual, index)).float()
        # A residual that would round to another weight belongs to one since overwritten.
        x = torch.where(exact.to(param.dtype) == param, exact.to(dtype), x)
    client = Client(x, settings, float(settings.lr), int(work.steps[index]), active)
    if grad is not None and active and work.phase.gradient:
        scale = 1.0 if work.loss_scale is None else float(work.loss_scale)
        client.g = grad.to(dtype) * (settings.gain / scale)

    def part(vector: Tensor | None) -> Tensor | None:
        return None if vector is None else tensors.layout.view(vector, index).to(dtype)

    if work.inbox and not tensors.frozen[index]:
        client.wire = work.inbox.own.main.dtype
        client.own_moment = part(work.inbox.own.moment)
        for message, weight in zip(work.inbox.neighbours, work.inbox.weights, strict=True):
            if not message.not_finite:
                main = tensors.layout.view(message.vector, index).to(dtype)
                client.neighbours.append(Neighbour(weight, main, part(message.moment)))
    return client


def _store(work: Pass, index: int, param: Tensor, x: Tensor) -> None:
    if work.residual is not None and param.itemsize == 2:
        param.copy_(x.float())
        work.tensors.layout.view(work.residual, index).copy_(x.float() - param.float())
    else:
        param.copy_(x)


def _publish(work: Pass, index: int, client: Client) -> None:
    assert work.outbox
    main = client.x if client.message is None else client.message
    for vector, value in ((work.outbox.vector, main), (work.outbox.moment, client.moment)):
        if vector is not None and value is not None:
            stored = work.tensors.layout.view(vector, index).copy_(value)
            if not stored.isfinite().all():
                work.outbox.not_finite.fill_(1)
