"""Clip, noise and sum of 10 updates of 11 M parameters, beside its peers."""

import importlib.util

import pytest
import torch

from benchmarks import timing
from fastkl import privacy

CLIENTS, LENGTH, CLIP, NOISE = 10, 11_000_000, 1.0, 0.1


def in_place(updates, per_client):
    total, noise = updates.new_zeros(2, LENGTH)

    def run():
        scales = (CLIP / torch.linalg.vector_norm(updates, dim=1)).clamp_(max=1) / CLIENTS
        total.normal_(0, NOISE / CLIENTS if per_client else NOISE).addmv_(updates.T, scales)
        for _ in range(CLIENTS - 1 if per_client else 0):
            total.add_(noise.normal_(), alpha=NOISE / CLIENTS)

    return run


def with_opacus(updates, per_client):
    """Its optimizer's clipping and noise: once over all the rows, or once for each."""
    from opacus.optimizers import DPOptimizer

    param = torch.nn.Parameter(updates.new_zeros(LENGTH))
    terms = {"noise_multiplier": NOISE, "max_grad_norm": CLIP, "expected_batch_size": CLIENTS}
    optimizer = DPOptimizer(torch.optim.SGD([param], lr=0), **terms)

    def run():
        total = None
        for rows in updates.split(1 if per_client else CLIENTS):
            param.grad_sample, param.summed_grad = rows, None
            optimizer.clip_and_accumulate()
            optimizer.add_noise()
            total = param.grad if total is None else total.add_(param.grad)

    return run


def with_flower(updates, per_client):
    from flwr.server.strategy.aggregate import aggregate
    from flwr.supercore import differential_privacy as flower

    clients = [[row] for row in updates.numpy().copy()]

    def run():
        for layers in clients:
            flower.clip_inputs_inplace(layers, CLIP)
            if per_client:
                flower.add_gaussian_noise_inplace(layers, NOISE)
        total = aggregate([(layers, 1) for layers in clients])
        if not per_client:
            flower.add_gaussian_noise_inplace(total, NOISE)

    return run


@pytest.mark.parametrize(
    "noise", ["one draw", "per client", "one draw, fresh memory", "one draw, hardened"]
)
def test_noisy_aggregate(noise, device, copy, benchmark, report):
    updates, per_client = torch.randn(CLIENTS, LENGTH, device=device), noise == "per client"
    peers = {"copy": copy, "in-place": in_place(updates, per_client)}
    if importlib.util.find_spec("opacus"):
        peers["Opacus"] = with_opacus(updates, per_client)
    if importlib.util.find_spec("flwr") and device.type == "cpu":
        peers["Flower"] = with_flower(updates, per_client)

    out = None if "fresh" in noise else torch.zeros_like(updates[0])

    def ours():
        return privacy.noisy_aggregate(
            updates, [1 / CLIENTS] * CLIENTS, clip=CLIP, noise_std=NOISE, per_client=per_client,
            hardened="hardened" in noise, out=out,
        )  # fmt: skip

    seconds, ratios = timing.interleaved(benchmark, ours, peers, rounds=7)
    assert ours().std().item() == pytest.approx(
        NOISE / CLIENTS**0.5 if per_client else NOISE, rel=0.01
    )
    row = {
        "Noise": noise,
        **timing.bandwidth(2 * updates.nbytes + updates[0].nbytes, seconds, ratios),
    }
    report("Clip, noise and sum", row | {name: f"{ratio:.2f}" for name, ratio in ratios.items()})
