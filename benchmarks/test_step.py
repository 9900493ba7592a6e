"""A step at ResNet-50's shapes with two neighbours, beside fused Adam with no mixing at all."""

import statistics
import time

import pytest
import torch
from torchvision.models import resnet50

import fastkl
from benchmarks.in_place import InPlaceKLAdam
from fastkl.optim import gossip

CLIENTS, SAMPLES, ROUNDS = 3, 1000, 16
RULES = {
    "KLAdam": (fastkl.KLAdam, {}),
    "KLAdam natural": (fastkl.KLAdam, {"geometry": "natural"}),
    "KLAdam bfloat16 messages": (fastkl.KLAdam, {"message_dtype": torch.bfloat16}),
    "KLAdam means only": (fastkl.KLAdam, {"precision_every": 10**9}),
    "KLAdam alone": (fastkl.KLAdam, {"peer": None}),
    "CorrectedAdam": (fastkl.CorrectedAdam, {}),
    "QGM": (fastkl.QGM, {}),
    "GossipSGD": (fastkl.GossipSGD, {}),
    "GradientTracking": (fastkl.GradientTracking, {}),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gradients(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with torch.device("meta"):
        shapes = [param.shape for param in resnet50(num_classes=100).parameters()]
    torch.manual_seed(0)
    return [[torch.randn(s, device=request.param) for s in shapes] for _ in range(CLIENTS)]


def parameters(gradients):
    clients = [[torch.full_like(g, 0.1, requires_grad=True) for g in own] for own in gradients]
    for params, own in zip(clients, gradients, strict=True):
        for param, gradient in zip(params, own, strict=True):
            param.grad = gradient
    return clients


def seconds(optimizers):
    start = time.perf_counter()
    for optimizer in optimizers:
        optimizer.step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / CLIENTS


@pytest.mark.parametrize("name", RULES)
def test_step(name, gradients, benchmark, report, monkeypatch):
    monkeypatch.setattr(gossip, "WARM_UP_ROUNDS", 0)
    rule, options = RULES[name]
    peers = fastkl.simulate(fastkl.topology.ring(CLIENTS), [SAMPLES] * CLIENTS)
    ours = [
        rule(params, lr=1e-3, **{"peer": peer, **options})
        for params, peer in zip(parameters(gradients), peers, strict=True)
    ]
    rivals = {"fused Adam": [torch.optim.Adam(p, fused=True) for p in parameters(gradients)]}
    if name in ("KLAdam", "KLAdam natural"):
        twins = rivals["in-place torch"] = [
            InPlaceKLAdam(params, ours[0].geometry, SAMPLES * CLIENTS, 1e-3)
            for params in parameters(gradients)
        ]
        for twin in twins:
            twin.neighbours = [other for other in twins if other is not twin]
    times = {rival: [] for rival in rivals}
    own = []

    def time_rivals():
        for rival, optimizers in rivals.items():
            times[rival].append(seconds(optimizers))

    benchmark.pedantic(
        lambda: own.append(seconds(ours)), setup=time_rivals, rounds=ROUNDS, warmup_rounds=3
    )
    if "in-place torch" in rivals:
        torch.testing.assert_close(ours[0].param_groups[0]["params"], twins[0].params)
    line = f"{name:25} {ours[0].backend:7}{1000 * statistics.median(own[-ROUNDS:]):6.1f} ms"
    for rival, theirs in times.items():
        ratios = [a / b for a, b in zip(own, theirs, strict=True)][-ROUNDS:]
        benchmark.extra_info[rival] = ratio = statistics.median(ratios)
        line += f"  {ratio:.2f}× {rival} ({1000 * statistics.median(theirs[-ROUNDS:]):.1f} ms)"
    report(line)
