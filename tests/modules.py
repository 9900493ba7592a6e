"""Modules from 6 features to 2 logits, each of which is unusual in one way."""

import functools
import threading
import types
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset


class Net(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.a, self.middle, self.b = nn.Linear(6, 6), nn.Sequential(*middle), nn.Linear(6, 2)

    def stem(self, x):
        return self.middle(self.a(x)).tanh()

    def forward(self, x):
        return self.b(self.stem(x))


def closure(model):
    model.stem = lambda x: model.a(x).tanh()


def closure_over_a_weight(model):
    weight, bias = model.a.weight, model.a.bias
    model.stem = lambda x, bias=bias: F.linear(x, weight, bias).tanh()


def script_global(model):
    exec("model.stem = lambda x: model.a(x).tanh()", {"model": model})


def wrapped_method(model):
    original = model.forward
    model.forward = types.MethodType(lambda self, x: 2 * original(x), model)


def partial(model):
    model.stem = functools.partial(lambda scale, x: scale * model.a(x), 0.5)


def hook(model):
    model.b.register_forward_hook(lambda _, inputs, output: output + model.a.bias[:2])


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


def old_weight_norm(model):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(model.a)


def old_spectral_norm(model):
    nn.utils.spectral_norm(model.a)
    model(torch.ones(1, 6))


def pruned(model):
    prune.custom_from_mask(model.a, "weight", torch.ones(6, 6).tril())


def parametrized(model):
    parametrizations.weight_norm(model.b)
    parametrizations.spectral_norm(model.a)


def tied(model):
    model.middle.append(nn.Linear(6, 6))[0].weight = model.a.weight


def locked(model):
    model.lock = threading.Lock()


def checkpointed(model):
    model.stem = lambda x: checkpoint(model.a, x.detach().requires_grad_(), use_reentrant=True)


def odd_buffers(model):
    model.register_buffer("nothing", None)
    model.register_buffer("mask", torch.tensor([-torch.inf, torch.nan, 1]))
    model.register_buffer("flags", torch.tensor([True, False]))
    model.register_buffer("ids", torch.tensor([2**60 + 1]))
    model.register_buffer("phase", torch.tensor([1 + 2j]))
    model.register_buffer("wide", torch.ones(1).expand(3), persistent=False)


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.filter)


class Cast(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(3, 6, batch_first=True)

    def forward(self, x):
        return self.layer(x.unflatten(1, (2, 3)))[0][:, -1]


class Lookup(nn.Embedding):
    def forward(self, x):
        return x + super().forward((x[:, 0] > 0).long())


class Tracking(nn.Module):
    """It reassigns its buffers, where BatchNorm writes into them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("least", torch.tensor(torch.inf))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
            self.least, self.steps = self.least.minimum(x.detach().min()), self.steps + 1
        return x - self.mean


def _changed(change):
    change(model := Net())
    return model


MODELS = {
    change.__name__: functools.partial(_changed, change)
    for change in (
        closure, closure_over_a_weight, script_global, wrapped_method, partial, hook,
        compiled_forward, old_weight_norm, old_spectral_norm, pruned, parametrized, tied, locked,
        checkpointed, odd_buffers,
    )
} | {
    "compiled": lambda: torch.compile(Net(), backend="eager"),
    "complex": lambda: Net(Fourier()),
    "mixed_dtypes": lambda: Net(Cast(6, 6).double(), Cast(6, 6).bfloat16(), Cast(6, 6).half()),
    "gru": lambda: Net(Recurrent(nn.GRU)),
    "lstm": lambda: Net(Recurrent(nn.LSTM)),
    "sparse_embedding": lambda: Net(Lookup(2, 6, sparse=True)),
    "padded_embedding": lambda: Net(Lookup(2, 6, padding_idx=1)),
    "reassigned_buffers": lambda: Net(Tracking()),
}  # fmt: skip


def build(name, seed=0):
    torch.manual_seed(seed)
    return MODELS[name]()


def site(count, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def state(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
