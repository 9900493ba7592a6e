"""KLAdam in in-place torch, as a careful user would write it: the kernels' baseline.

It goes tensor by tensor through shared scratch space, which stays in cache, and allocates nothing.
"""

import torch


class InPlaceKLAdam:
    def __init__(self, params, geometry, samples, lr, prior=1.0):
        self.params, self.natural = params, geometry == "natural"
        self.samples, self.lr, self.prior, self.t = samples, lr, prior, 0
        self.neighbours = []
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in params]
        self.outboxes = [[(torch.zeros_like(p), torch.zeros_like(p)) for p in params] for _ in "ab"]
        scratch = params[0].new_zeros(3, max(p.numel() for p in params))
        self.scratch = [[row[: p.numel()].view_as(p) for row in scratch] for p in params]

    @torch.no_grad()
    def step(self):
        weight, old = 1 / (len(self.neighbours) + 1), self.t % 2
        before, self.t = self.t, self.t + 1
        n, prior = self.samples, self.prior
        for index, x in enumerate(self.params):
            (m, v), (total, mixed, term) = self.moments[index], self.scratch[index]
            if before:
                heard = [client.outboxes[old][index] for client in self.neighbours]
                mixed.copy_(self.outboxes[old][index][1])
                total.zero_()
                for weights, moment in heard:
                    torch.sub(weights, x, out=term)
                    mixed.add_(moment)
                    if self.natural:
                        total.addcmul_(moment, term)
                    else:
                        total.add_(term, alpha=weight)
                        mixed.addcmul_(term, term)
                scale = (1 - 0.999**before) / n
                if self.natural:
                    x.addcdiv_(total, mixed)
                    torch.sub(mixed, prior / weight, out=v).mul_(weight * scale)
                else:
                    x.add_(total)
                    mixed.addcmul_(total, total, value=-1 / weight).reciprocal_()
                    mixed.sub_(prior * weight).mul_(scale / weight)
                    torch.mul(m, m, out=term).mul_(n * scale / (1 - 0.9**before) ** 2)
                    torch.maximum(mixed, term, out=v)
            m.lerp_(torch.add(x.grad, x, alpha=prior / n, out=term), 0.1)
            v.mul_(0.999).addcmul_(x.grad, x.grad, value=0.001)
            weights, moment = self.outboxes[1 - old][index]
            torch.mul(v, n / (1 - 0.999**self.t), out=moment).add_(prior)
            torch.sqrt(moment, out=term).add_(1e-8 * n**0.5)
            x.addcdiv_(m, term, value=-self.lr * n**0.5 / (1 - 0.9**self.t))
            weights.copy_(x)
            if not self.natural:
                moment.reciprocal_()
