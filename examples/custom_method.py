"""A server method of your own, in one file: FedDyn, from Acar et al. (2021).

Run with: python examples/custom_method.py, or torchrun --nproc-per-node 2 examples/custom_method.py
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fastkl.federated import Federation, Method


@dataclass(frozen=True)
class FedDyn(Method):
    """Each client learns a linear term that moves its own optimum to the global one.

    That term is kept as `drift`, the sum of the client's past changes. The server keeps the mean
    of all clients' drifts. Unlike the paper, this weights clients by their sizes.
    """

    alpha: float = 0.1

    def correction(self, context):
        drift = context.memory.get("drift", 0)
        anchors = context.split(context.start - drift)

        def pull(gradients, params):
            for gradient, param, anchor in zip(gradients, params, anchors, strict=True):
                gradient.add_(param - anchor, alpha=self.alpha)

        return pull

    def upload(self, context, change):
        context.memory["drift"] = context.memory.get("drift", 0) + change
        return change

    def update_server_state(self, context, mean):
        context.memory["drift"] = context.memory.get("drift", 0) + context.cohort_share * mean
        return mean + context.memory["drift"]

    def releases(self, privacy):
        if privacy.unit == "client":
            raise ValueError("clipping would make the server's drift differ from the clients'")
        return ["upload"]  # The hooks see the data only through the gradients.


def site_data(classes, count=200):
    generator = torch.Generator().manual_seed(count + classes[0])
    labels = torch.tensor(classes).repeat(count // len(classes))
    inputs = 0.2 * torch.randn(count, 4, generator=generator) + nn.functional.one_hot(labels, 4)
    return TensorDataset(inputs, labels)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, loss = nn.Linear(4, 4), nn.functional.cross_entropy
    datasets = [site_data([0, 1]), site_data([2, 3])]  # Neither site has all the classes.
    federation = Federation(model, loss, datasets, FedDyn(), rounds=10)
    for _ in federation.run():
        pass

    if federation.is_server:
        inputs, labels = site_data([0, 1, 2, 3], 1000).tensors
        print(f"accuracy {(model(inputs).argmax(1) == labels).float().mean():.3f}")
