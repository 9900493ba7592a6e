"""torch.compile of the reference rules, at its best: on one flat vector, with constant scalars."""

import torch

from fastkl.ops import reference_rules


def compiled_step(passes):
    """One step, given its passes. It has its own weights, state and outboxes."""
    torch.compiler.reset()
    size, like = passes[0].tensors.layout.size, passes[0].steps
    x, g = like.new_empty(size).uniform_(-0.1, 0.1), like.new_empty(size).uniform_(-0.01, 0.01)
    state = {
        n: v.clone() for work in passes for n, v in zip(work.phase.state, work.state, strict=True)
    }
    calls = [
        _compiled_pass(work, x, g, [state[name] for name in work.phase.state]) for work in passes
    ]
    return lambda: [call() for call in calls]


def _compiled_pass(work, x, g, state):
    rule, settings = getattr(reference_rules, work.phase.name), work.settings[0]
    inbox, t = work.inbox, int(work.steps[0])
    heard = (
        [(w, m.vector, m.moment) for m, w in zip(inbox.neighbours, inbox.weights, strict=True)]
        if inbox
        else []
    )
    wire, own_moment = (inbox.own.main.dtype, inbox.own.moment) if inbox else (None, None)
    outbox = (
        [v.clone() for v in (work.outbox.vector, work.outbox.moment) if v is not None]
        if work.outbox
        else []
    )

    def widened(vector):
        return None if vector is None else vector.float()

    @torch.compile(fullgraph=True, dynamic=False)
    def run():
        client = reference_rules.Client(
            x, settings, settings.lr, t, True, g if work.phase.gradient else None,
            [reference_rules.Neighbour(w, widened(a), widened(b)) for w, a, b in heard],
            wire, widened(own_moment),
        )  # fmt: skip
        results = rule(client, *state)
        published = client.x if client.message is None else client.message, client.moment
        for vector, result in zip(
            [x, *state, *outbox], [client.x, *results, *published], strict=False
        ):
            if result is not vector:
                vector.copy_(result)

    return run
