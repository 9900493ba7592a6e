"""One rank of the slow-link benchmark, which slow_link.sh starts.

Computing is a sleep, a third of it in the forward pass and the rest spread through the backward
pass. So eight ranks fit on two cores, and DDP can overlap its buckets as it would on a GPU.
"""

import gc
import importlib.util
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import fastkl
from fastkl.ddp import hook as quantization
from fastkl.experiments.averaging import LOCAL
from fastkl.nn.tensors import flattened, unflattened
from fastkl.optim import corrected_adam, kl_adam

LAYERS, WIDTH, COMPUTE, STEPS = 8, 256, 0.4, 8
POWER_SGD_RANKS, PERIOD = (4, 16), 8
FINDING_THE_SCALE = 30
"""8-bit sums go twice in their first steps, which a long run does not notice."""
VECTOR = 4 * LAYERS * WIDTH**2
FASTKL = [
    ("RelayAdam", "ring", {}),
    ("RelayAdam", "ring", {"message_bits": 8}),
    ("RelayAdam", "ring", {"message_bits": 4}),
    ("RelayAdam", "ring", {"message_bits": 4, "overlap": True}),
    ("CorrectedAdam", "ring", {}),
    ("KLAdam", "ring", {"precision_every": 1}),
    ("EuclideanAdam", "exponential", {}),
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


def with_ddp(hook, buckets, rank=None):
    model = nn.parallel.DistributedDataParallel(new_model(), bucket_cap_mb=VECTOR / 2**20 / buckets)
    if hook == "bfloat16":
        # torch's own check admits this hook only with NCCL, and goes by the function's name.
        model.register_comm_hook(
            None, lambda state, bucket: default_hooks.bf16_compress_hook(state, bucket)
        )
    elif hook == "8 bits":
        model.register_comm_hook(quantization.QuantizationState(), quantization.quantization_hook)
    elif hook == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model, torch.optim.Adam(model.parameters(), fused=True)


def mean_of(tensors):
    dist.all_reduce(vector := flattened(tensors, torch.float32))
    return vector / dist.get_world_size()


class Accumulating:
    """Adam on the mean gradient of PERIOD batches. Any PERIOD steps hold one all-reduce."""

    def __init__(self, model):
        self.params, self.steps = list(model.parameters()), 0
        self.adam = torch.optim.Adam(self.params, fused=True)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        if self.steps % PERIOD == 0:
            self.exchange()

    def exchange(self):
        gradients = [param.grad for param in self.params]
        torch._foreach_copy_(gradients, unflattened(mean_of(gradients) / PERIOD, gradients))
        self.adam.step()
        self.adam.zero_grad()

    def zero_grad(self):
        pass


class DiLoCo(Accumulating):
    """Adam alone for PERIOD batches, and then an outer step on the mean change."""

    def __init__(self, model):
        super().__init__(model)
        self.start = flattened(self.params, torch.float32)
        self.outer = LOCAL["DiLoCo"].outer([self.start])

    def step(self):
        self.adam.step()
        self.adam.zero_grad()
        super().step()

    def exchange(self):
        self.start.grad = self.start - mean_of(self.params)
        self.outer.step()
        torch._foreach_copy_(self.params, unflattened(self.start, self.params))


def measure(model, optimizer, warm_up=0):
    """The worst rank's seconds a step without and with computing, and vectors sent."""

    def run(steps):
        for _ in range(steps):
            model(torch.randn(1, WIDTH)).square().mean().backward()
            if optimizer is not None:
                optimizer.step()
                optimizer.zero_grad()

    SlowLayer.seconds, found = 0, []
    run(warm_up)
    for compute, steps in ((0, 2 * STEPS), (COMPUTE, STEPS)):
        SlowLayer.seconds = compute / LAYERS
        dist.barrier()
        run(3)
        start, sent = time.perf_counter(), bytes_transmitted()
        run(steps)
        found.append((time.perf_counter() - start) / steps)
    found.append((bytes_transmitted() - sent) / STEPS / VECTOR)
    dist.all_reduce(worst := torch.tensor(found), dist.ReduceOp.MAX)
    return worst.tolist()


def main():
    torch.set_num_threads(1)
    corrected_adam.WARM_UP_ROUNDS = kl_adam.WARM_UP_ROUNDS = quantization._WARM_UP_STEPS = 0
    dist.init_process_group("gloo")
    size = dist.get_world_size()
    idle, computing, *_ = measure(
        model := new_model(), torch.optim.Adam(model.parameters(), fused=True)
    )

    def report(*cells):
        if dist.get_rank() == 0:
            row = size, os.environ["ROUND_TRIP"], *cells
            print("|", " | ".join(map(str, row)), "|", flush=True)

    def compare(name, model, optimizer):
        gc.collect()
        bare, full, sent = measure(
            model, optimizer, FINDING_THE_SCALE * ("8 bits" in name or "bits=8" in name)
        )
        hidden = 1 - (full - computing) / (bare - idle)
        report(name, f"{1000 * bare:.0f}", f"{1000 * full:.0f}", f"{hidden:z.0%}", f"{sent:.2f}")

    report("no network", f"{1000 * idle:.0f}", f"{1000 * computing:.0f}", "", "")
    # A bucket for each layer overlaps the backward pass, but each pays the delay.
    for hook in ("plain", "bfloat16", "8 bits"):
        for buckets in (1,) if int(os.environ["ROUND_TRIP"]) else (1, LAYERS):
            compare(f"DDP, {hook}, buckets={buckets}", *with_ddp(hook, buckets))
    for rank in POWER_SGD_RANKS:  # On gloo, PowerSGD can deadlock with several buckets.
        compare(f"DDP, PowerSGD, rank={rank}", *with_ddp("PowerSGD", 1, rank))
    for kind in (Accumulating, DiLoCo):
        compare(f"{kind.__name__}, {PERIOD} steps", model := new_model(), kind(model))
    for rule, shape, options in FASTKL:
        with fastkl.connect(getattr(fastkl.topology, shape)(size), samples=1000) as peer:
            model = new_model()
            name = ", ".join([rule, shape, *(f"{key}={value}" for key, value in options.items())])
            compare(name, model, getattr(fastkl, rule)(model.parameters(), peer=peer, **options))
    if importlib.util.find_spec("decent_dp"):
        from decent_dp.ddp import DecentralizedDataParallel

        model = DecentralizedDataParallel(
            new_model(), lambda named: torch.optim.Adam(named, fused=True), topology="ring"
        )
        compare("Decent-DP, one-peer ring", model, None)
        model.global_avg()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
