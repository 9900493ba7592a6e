"""KLAdam and CorrectedAdam as a careful user would write them in torch: the kernels' peers.

Neither way allocates. In place, they go tensor by tensor through scratch space that stays in cache.
With foreach, each operation covers all the tensors.
"""

import torch


class Each:
    """A list of tensors with a tensor's in-place methods."""

    def __init__(self, tensors):
        self.tensors = tensors

    def __getattr__(self, name):
        def call(*arguments, **options):
            operands = [a.tensors if isinstance(a, Each) else a for a in arguments]
            getattr(torch, f"_foreach_{name}")(self.tensors, *operands, **options)
            return self

        return call


def put(out, operation, first, *rest, **options):
    """out ← operation(first, *rest). foreach has no out=."""
    if isinstance(out, Each):
        name = {"minimum": "clamp_max", "maximum": "clamp_min"}.get(operation, operation)
        return getattr(out.copy_(first), f"{name}_")(*rest, **options)
    return getattr(torch, operation)(first, *rest, **options, out=out)


class TorchRule:
    def __init__(self, ours, foreach):
        """It reads what `ours` last received, and starts from a copy of its state."""
        params, (layout, steps, vectors, _) = ours.param_groups[0]["params"], ours._prepared.state
        self.scalars, self.t = ours._scalars(ours.param_groups[0]), int(steps[0])
        self.weight, self.geometry = 1 / ours.peer.graph.size, getattr(ours, "geometry", None)
        self.moments = getattr(ours, "precision_every", 1) < 1000

        def views(vector):
            return [layout.view(vector, index) for index in range(len(params))]

        own, received = ours._gossip.outbox.last, ours.peer.messages.values()
        columns = [
            params,
            [p.grad for p in params],
            views(own.vector.clone()),
            views(own.moment.clone()),
        ]
        if foreach:
            columns += [[torch.zeros_like(p) for p in params] for _ in range(3)]
        else:
            scratch = params[0].new_zeros(3, max(p.numel() for p in params))
            columns += [[row[: p.numel()].view_as(p) for p in params] for row in scratch]
        columns += [views(vector.clone()) for vector in vectors.values()]
        self.own = len(columns)
        columns += [views(vector) for m in received for vector in (m.vector, m.moment)]
        self.rows = (
            [[Each(column) for column in columns]] if foreach else list(zip(*columns, strict=True))
        )

    @torch.no_grad()
    def __call__(self):
        self.t += 1
        for row in self.rows:
            received = list(zip(row[self.own :: 2], row[self.own + 1 :: 2], strict=True))
            (self.kl_adam if self.geometry else self.corrected_adam)(*row[: self.own], received)

    def kl_adam(self, x, g, sent, moment, total, mixed, term, m, v, received):
        s, w, natural = self.scalars, self.weight, self.geometry == "natural"
        n, prior = s.samples, s.prior
        total.zero_()
        if self.moments:
            mixed.copy_(moment)
        for weights, other in received:
            put(term, "sub", weights, x)
            if self.moments:
                mixed.add_(other)
            if self.moments and natural:
                total.addcmul_(other, term)
            else:
                total.add_(term, alpha=w)
                if self.moments:
                    mixed.addcmul_(term, term)
        scale = (1 - s.beta2 ** (self.t - 1)) / n
        if self.moments and natural:
            x.addcdiv_(total, mixed)
            put(v, "sub", mixed, prior / w).mul_(w * scale)
        else:
            x.add_(total)
        if self.moments and not natural:
            mixed.addcmul_(total, total, value=-1 / w).reciprocal_().sub_(prior * w).mul_(scale / w)
            put(term, "mul", m, m).mul_(n * scale / (1 - s.beta1 ** (self.t - 1)) ** 2)
            put(v, "maximum", mixed, term)
        m.lerp_(put(term, "add", g, x, alpha=prior / n), 1 - s.beta1)
        v.mul_(s.beta2).addcmul_(g, g, value=1 - s.beta2)
        precision = put(moment if self.moments else mixed, "mul", v, n / (1 - s.beta2**self.t))
        put(term, "sqrt", precision.add_(prior)).add_(s.eps * n**0.5)
        x.addcdiv_(m, term, value=-s.lr * n**0.5 / (1 - s.beta1**self.t))
        sent.copy_(x)
        if self.moments and not natural:
            moment.reciprocal_()

    def corrected_adam(self, x, g, sent, root, step, scale, term, v, m, y, d, received):
        """A round that neither mixes nor sends a second moment, which is the cheaper kind."""
        s, w = self.scalars, self.weight
        y.mul_(s.retention)
        step.zero_()
        for weights, other in received:
            step.add_(put(term, "sub", weights, x), alpha=w)
            y.addcmul_(
                put(scale, "minimum", root, other).add_(s.eps), term, value=-s.correction * w
            )
        x.add_(step, alpha=s.mixing)
        m.sub_(step, alpha=s.rate * s.mixing)
        d.mul_(s.persistence).sub_(step, alpha=s.acceleration)
        v.mul_(s.beta2).addcmul_(g, g, value=1 - s.beta2)
        put(scale, "mul", v, 1 / (1 - s.beta2**self.t)).sqrt_().add_(s.eps)
        put(step, "add", y, g, alpha=(1 - s.beta1) * s.lr).div_(scale).add_(d)
        x.sub_(step.add_(m, alpha=s.beta1))
        m.lerp_(step, s.rate)
        sent.copy_(x)
