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


def scalar_run(method, sites, *, rounds=1, **options):
    """One weight, from 0. A site (n, a, b) has n samples with the loss (a·w − b)²/2."""
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    datasets = [
        TensorDataset(torch.full((n, 1), float(a)).double(), torch.full((n, 1), float(b)).double())
        for n, a, b in sites
    ]
    options = {"lr": 0.1, "momentum": 0, "batch_size": 1, **options}
    list(
        federated.Federation(
            model, lambda y, t: F.mse_loss(y, t) / 2, datasets, method, rounds=rounds, **options
        ).run()
    )
    return model.weight.item()


WHOLE = {"batch_size": 1000}
"""Without sampling, the accountant is instant."""


def linear_run(values, protection, *, width=20_000, method=None, **options):
    """A sample's gradient is its value in every coordinate, so the noise can be read off."""
    model = nn.Linear(1, width, bias=False)
    nn.init.zeros_(model.weight)
    datasets = [
        TensorDataset(torch.tensor(v).view(-1, 1).float(), torch.zeros(len(v))) for v in values
    ]
    options = {"rounds": 1, "lr": 1.0, "momentum": 0, **WHOLE, **options}
    run = federated.Federation(
        model,
        lambda y, _: -y.sum(1).mean(),
        datasets,
        method or federated.FedAvg(),
        privacy=protection,
        **options,
    )
    list(run.run())
    return model.weight.detach().flatten(), run.guarantee


ZEROS = [[0] * 2, [0] * 3, [0] * 5]
HEAVIEST = (10 / 3) / (2 + 3 + 10 / 3)
"""The largest weight among those at client level, where none counts for more than the mean."""


class Failing(TensorDataset):
    error = None

    def __getitem__(self, index):
        if self.error:
            raise self.error
        return super().__getitem__(index)
