"""One rank of the slow-link benchmark, which slow_link.sh starts.

Computing is a sleep, a third of it in the forward pass and the rest spread through the backward
pass. So eight ranks fit on two cores, and DDP can overlap its buckets as it would on a GPU.
"""

import gc
import importlib.util
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fastkl
from benchmarks import cost_model
from fastkl.optim.engine import gossip

LAYERS, WIDTH, COMPUTE, STEPS = 8, 256, 0.4, 8
VECTOR = 4 * LAYERS * WIDTH**2
FASTKL = [
    ("KLAdam", "ring"),
    ("EuclideanAdam", "ring"),
    ("EuclideanAdam", "exponential"),
    ("CorrectedAdam", "ring"),
]


class SlowLayer(nn.Linear):
    """A linear layer that sleeps for `seconds` over its forward and backward pass."""

    seconds = 0.0

    def forward(self, inputs):
        time.sleep(self.seconds / 3)
        outputs = super().forward(inputs)
        outputs.register_hook(lambda _: time.sleep(2 * self.seconds / 3))
        return outputs


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(*(SlowLayer(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def bytes_transmitted():
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def vectors_alive():
    tensors = (t for t in gc.get_objects() if type(t) is torch.Tensor)
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(size >= VECTOR for size in sizes.values())


def measure(model, optimizer):
    """The worst rank's seconds a step without and with computing, and vectors sent and held."""

    def run(steps):
        for _ in range(steps):
            model(torch.randn(1, WIDTH)).square().mean().backward()
            if optimizer is not None:
                optimizer.step()
                optimizer.zero_grad()

    found = []
    for compute in (0, COMPUTE):
        SlowLayer.seconds = compute / LAYERS
        dist.barrier()
        run(3)
        start, sent = time.perf_counter(), bytes_transmitted()
        run(STEPS)
        found.append((time.perf_counter() - start) / STEPS)
    found += [(bytes_transmitted() - sent) / STEPS / VECTOR, vectors_alive()]
    dist.all_reduce(worst := torch.tensor(found), dist.ReduceOp.MAX)
    return worst.tolist()


def main():
    torch.set_num_threads(1)
    gossip.WARM_UP_ROUNDS = 0
    dist.init_process_group("gloo")
    size = dist.get_world_size()
    idle, computing, *_ = measure(
        model := new_model(), torch.optim.Adam(model.parameters(), fused=True)
    )

    def report(name, found, graph=None, rule=None):
        bare, full, sent, held = found
        hidden = 1 - (full - computing) / (bare - idle)
        row = [
            size,
            name,
            f"{1000 * bare:.0f}",
            f"{1000 * full:.0f}",
            f"{hidden:z.0%}",
            f"{sent:.2f}",
            "",
        ]
        if graph is not None:
            row[-2] += f" ({cost_model.vectors_sent(graph, rule):g})"
            row[-1] = f"{held:.0f} ({cost_model.vectors_held(graph, rule)})"
        if dist.get_rank() == 0:
            print("|", " | ".join(map(str, row)), "|", flush=True)

    if dist.get_rank() == 0:
        print(f"| {size} | no network | {1000 * idle:.0f} | {1000 * computing:.0f} | | | |")
    model = nn.parallel.DistributedDataParallel(new_model(), bucket_cap_mb=0.25)
    report("DDP", measure(model, torch.optim.Adam(model.parameters(), fused=True)))
    for rule, shape in FASTKL:
        graph = getattr(fastkl.topology, shape)(size)
        with fastkl.connect(graph, samples=1000) as peer:
            model = new_model()
            gc.collect()
            found = measure(model, getattr(fastkl, rule)(model.parameters(), peer=peer))
        report(f"{rule}, {shape}", found, graph, rule)
    if importlib.util.find_spec("decent_dp"):
        from decent_dp.ddp import DecentralizedDataParallel

        model = DecentralizedDataParallel(
            new_model(), lambda named: torch.optim.Adam(named, fused=True), topology="ring"
        )
        report("Decent-DP, one-peer ring", measure(model, None))
        model.global_avg()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
