"""What the ranks of the distributed tests run."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fastkl
from fastkl import topology
from fastkl.optim import corrected_adam, kl_adam
from fastkl.optim.engine import relay
from tests.helpers import OPTIMIZERS, backward, flat, small_model, train


def shorten_warm_up():
    """So that a few steps include rounds with and without a second moment."""
    corrected_adam.WARM_UP_ROUNDS = kl_adam.WARM_UP_ROUNDS = 2


def client(name, peer, model=None, **options):
    model = small_model() if model is None else model
    return model, OPTIMIZERS[name](model.parameters(), lr=0.02, peer=peer, **options)


def advance(model, optimizer, steps):
    """The batches of `helpers.Network`."""
    train(model, optimizer, steps, 1000 * optimizer.peer.rank + optimizer.steps)


def every_optimizer(rank, connect, graph, cases, device="cpu"):
    peer, results = connect(graph), []
    for name, options in cases:
        model, optimizer = client(name, peer, small_model().to(device), **options)
        advance(model, optimizer, 5)
        averaged = peer.average(model)
        advance(model, optimizer, 6)
        results.append((flat(model).cpu(), flat(averaged).cpu(), optimizer.bytes_sent))
    return results


def on_gpus(rank, connect, backend, cases):
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group(backend)
    return every_optimizer(rank, connect, topology.ring(2), cases, device)


def with_own_group(rank, connect):
    dist.init_process_group("gloo")
    for _ in range(2):
        with connect(topology.ring(2)) as peer:
            advance(*client("qgm", peer), 2)
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def batch_norm(rank, connect):
    model = nn.BatchNorm1d(1, momentum=1.0)
    model((1 + 2 * rank) * torch.tensor([[0.0], [2.0]]))
    peer = connect(topology.ring(2))
    found = [peer.average(model).running_var.item(), model.running_var.item()]
    peer.average_buffers(model)
    return [*found, model.running_var.item()]


def overflow(rank, connect, name):
    model, optimizer = client(name, connect(topology.ring(3)))
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    for step in range(5):
        optimizer.zero_grad()
        loss = model(torch.full((5,), rank + 0.5)).square().sum()
        scaler.scale(loss * (torch.inf if (step, rank) == (2, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return flat(model), scaler.get_scale()


def fault(rank, connect, name, graph, kind, victim, on_failure):
    peer = connect(graph, on_failure=on_failure)
    model, optimizer = client(name, peer)
    advance(model, optimizer, 3)
    # Short only from here, since starting up may be slow on a busy machine.
    peer._links.timeout = 4 if kind == "stop" else 60
    peer.batches([0])  # A barrier, so that all have this timeout before the fault.
    if rank == victim and kind == "nan":
        model[0].weight.data[0, 0] = torch.nan
    elif rank == victim:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[kind])
    try:
        advance(model, optimizer, 10)
    except fastkl.PeerError:
        state = optimizer.state_dict()["state"].values()
        tensors = [flat(model), *(tensor for entries in state for tensor in entries.values())]
        assert rank == victim or all(tensor.isfinite().all() for tensor in tensors)
        raise
    optimizer.zero_grad()
    for _ in peer.batches([0] * 80):
        optimizer.step()
    return flat(model), flat(peer.average(model)), sorted(peer.lost)


def mismatch(rank, connect, kind):
    odd = rank == 2
    peer = connect(topology.star(4) if odd and kind == "graph" else topology.ring(4))
    model = small_model(seed=odd and kind == "weights")
    if odd and kind == "model":
        model[2] = nn.Linear(7, 4)
    model, optimizer = client("qgm" if odd and kind == "algorithm" else "natural", peer, model)
    before = flat(model)
    try:
        advance(model, optimizer, 1)
    finally:
        assert torch.equal(flat(model), before)


def wrong_size(rank, connect):
    connect(topology.ring(3))


def from_rank_0(rank, connect):
    peer = connect(topology.tree(4), initial_weights="rank0")
    model, optimizer = client("expectation", peer, small_model(seed=rank))
    advance(model, optimizer, 3)
    return flat(model)


def unequal_data(rank, connect, name, how):
    peer = connect(topology.ring(2))
    model, optimizer = client(name, peer)
    loader = range((3, 7)[rank])
    for _ in range(2 if how == "batches" else 1):
        for seed in peer.batches(loader) if how == "batches" else loader:
            # Rank 0 is done, and gone, while rank 1 still works on its last step.
            time.sleep(0.05 * rank)
            backward(model, seed)
            optimizer.step()
    if how == "average":
        peer.average(model)
    return optimizer.steps


def growing(rank, connect, name):
    model, optimizer = client(name, connect(topology.ring(3)))
    advance(model, optimizer, 3)
    optimizer.add_param_group({"params": [extra := nn.Parameter(torch.full((20,), float(rank)))]})
    advance(model, optimizer, 3)
    return flat(model), extra.detach()


def thaw(name, peers):
    """Trains these peers' clients, of which client 1 is channels-last. Returns their weights."""
    clients = []
    for peer in peers:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3))
        model.to(memory_format=torch.channels_last if peer.rank == 1 else torch.contiguous_format)
        clients.append(client(name, peer, model))
    for step in range(9):
        for model, optimizer in clients:
            model[0].requires_grad_(step in (2, 3, 8)).zero_grad()
            generator = torch.Generator().manual_seed(10 * step + optimizer.peer.rank)
            for param in (param for param in model.parameters() if param.requires_grad):
                param.grad = torch.randn(param.shape, generator=generator)
            optimizer.step()
    return [flat(model) for model, _ in clients]


def thawing(rank, connect, name):
    return thaw(name, [connect(topology.ring(3))])[0]


def train_wide(peers, bits, after_backward=lambda: None):
    """A model whose sum takes several chunks, and with 32 bits more than gloo's slots hold."""
    clients = []
    for peer in peers:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 700), *(nn.Linear(700, 700) for _ in range(2)))
        options = {"message_bits": bits, "secure": bits == 8, "overlap": True}
        clients.append(client("relay", peer, model, **options))
    for step in range(3):
        for model, optimizer in clients:
            optimizer.zero_grad()
            backward(model, 1000 * optimizer.peer.rank + step)
            after_backward()
            optimizer.step()
    return [flat(model) for model, _ in clients]


def wide(rank, connect, graph, bits):
    """Also returns how many chunks had left at the end of the last backward pass."""
    peer, early = connect(graph), []
    (weights,) = train_wide(
        [peer], bits, lambda: early.append(getattr(peer._transfer, "_added", 0))
    )
    assert torch.equal(flat(peer.average(nn.ParameterList([weights]))), weights)
    return weights, early[-1]


def parting(rank, connect, kind):
    model, optimizer = client("relay", connect(topology.ring(4)))
    advance(model, optimizer, 2)
    if rank == 2 and kind == "lr":
        optimizer.param_groups[0]["lr"] /= 2
    model[0].requires_grad_(rank != 2 or kind != "frozen")
    before = flat(model)
    try:
        advance(model, optimizer, 1)
    finally:
        assert torch.equal(flat(model), before)


def drifting(rank, connect):
    relay.COMPARISON_ROUNDS = 3
    model, optimizer = client("relay", connect(topology.ring(3)), message_bits=4)
    advance(model, optimizer, 2)
    model[0].weight.data += rank == 2
    advance(model, optimizer, 2)
    return flat(model)


def die_once_there_is(file):
    while not file.exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def checkpointed(rank, connect, name, folder, until, crash_at=None):
    model, optimizer = client(name, connect(topology.ring(3)))
    checkpoints = fastkl.Checkpoints(folder, model, optimizer)
    start = checkpoints.resume()
    while optimizer.steps < until:
        advance(model, optimizer, 1)
        if optimizer.steps == crash_at and rank == 1:
            os.fsync = lambda _: die_once_there_is(Path(folder, "client-0", f"step-{crash_at}.pt"))
        if optimizer.steps % 3 == 0:
            checkpoints.save()
    return start, flat(model)


if __name__ == "__main__":
    # Under torchrun: rank 1 is killed in the middle of a save, in the first attempt only.
    def connect(graph):
        return fastkl.connect(graph, samples=10 * (rank + 1), timeout=120)

    shorten_warm_up()
    rank, folder = int(os.environ["RANK"]), os.environ["CHECKPOINTS"]
    crash_at = 9 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else None
    outcome = checkpointed(rank, connect, "expectation", folder, 14, crash_at)
    torch.save(outcome, f"{folder}/outcome-{rank}")
