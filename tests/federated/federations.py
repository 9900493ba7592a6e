"""Small federations, the same in every process."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from fastkl import federated

METHODS = {
    name: getattr(federated, name)()
    for name in ("FedAvg", "FedProx", "FedNova", "SCAFFOLD", "FedRDN", "FedAlign")
}
SIZES = 24, 37, 11


def dataset(client, size):
    generator = torch.Generator().manual_seed(client)
    labels = torch.randint(3, (size,), generator=generator)
    images = torch.rand(size, 2, 3, 3, generator=generator) * 0.6
    images[torch.arange(size), 0, labels] += 0.4
    return TensorDataset(images ** (0.6 + 0.5 * client), labels)


def network(*middle):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(18, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def federation(method="FedAlign", *, sizes=SIZES, model=None, datasets=None, **options):
    return federated.Federation(
        model or network(nn.Dropout(0.1)),
        F.cross_entropy,
        datasets or [dataset(client, size) for client, size in enumerate(sizes)],
        METHODS.get(method) if isinstance(method, str) else method,
        **{"rounds": 4, "batch_size": 8, **options},
    )


def weights(run):
    return torch.cat([tensor.flatten().double() for tensor in run.model.state_dict().values()])


def trained(*arguments, **options):
    run = federation(*arguments, **options)
    list(run.run())
    return run
