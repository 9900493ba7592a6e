"""What it costs when one of eight sites is away for a fifth of a run.

    python -m benchmarks.members data/mnist

The folder holds train/ and test/, each with a folder of images for every class. Each site is a
process, and talks to the coordinator over TLS on the loopback interface. The largest site is killed
with SIGKILL, and later started again with nothing but its keys.
"""

import argparse
import json
import math
import multiprocessing
import socket
import statistics
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import fastkl
from fastkl.data.imageset import as_floats

SITES, BATCH, ALPHA = 8, 16, 0.1
RATES = {"RelayAdam": 0.01, "CorrectedAdam": 0.01}
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "fastkl"])


def new_model(seed, shape):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(6), nn.Flatten(), nn.Linear(576, 10)),
    )


def step(model, optimizer, data, seed, steps):
    """Its batch and its rate depend only on the step, so they are right after any absence."""
    (images, labels), done = data, optimizer.steps
    generator = torch.Generator().manual_seed(seed * steps + done)
    batch = torch.randint(len(labels), (BATCH,), generator=generator)
    rate = RATES[type(optimizer).__name__]
    optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done / steps)) / 2
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(as_floats(images[batch])), labels[batch]).backward()
    optimizer.step()


def site(folder, file, name, seed, steps):
    torch.set_num_threads(1)
    data = torch.load(file)
    model = new_model(seed, data[0].shape[1:])
    with fastkl.join(folder, samples=len(data[1])) as peer:
        optimizer = getattr(fastkl, name)(model.parameters(), peer=peer)
        peer.catch_up()
        while optimizer.steps < steps:
            step(model, optimizer, data, seed * SITES + peer.site, steps)
        peer.report(model=peer.average(model))


def simulated(name, parts, seed, steps):
    peers = fastkl.simulate(fastkl.topology.ring(SITES), [len(labels) for _, labels in parts])
    models = [new_model(seed, parts[0][0].shape[1:]) for _ in peers]
    rule = getattr(fastkl, name)
    optimizers = [rule(m.parameters(), peer=peer) for m, peer in zip(models, peers, strict=True)]
    for _ in range(steps):
        for rank, data in enumerate(parts):
            step(models[rank], optimizers[rank], data, seed * SITES + rank, steps)
    return fastkl.average(models).state_dict()


def in_processes(name, parts, seed, steps, leaves_at):
    """The final model, and the steps at which the largest site left and came back."""
    names = [f"site{rank}" for rank in range(SITES)]
    largest = names[max(range(SITES), key=lambda rank: len(parts[rank][1]))]
    processes, absence = {}, []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        fastkl.network.create_network(folder / "net", names, address, quorum=SITES - 1)

        def start(member):
            arguments = folder / "net" / member, folder / f"{member}.pt", name, seed, steps
            processes[member] = CONTEXT.Process(target=site, args=arguments, daemon=True)
            processes[member].start()

        def watch(status):
            if leaves_at is None or status.steps < leaves_at * steps:
                return
            if not absence:
                processes.pop(largest).kill()
                absence.append(status.steps)
            elif largest not in processes and status.steps >= absence[0] + steps // 5:
                start(largest)
            elif len(absence) == 1 and largest in processes and largest in status.members:
                absence.append(status.steps)

        for member, data in zip(names, parts, strict=True):
            torch.save(data, folder / f"{member}.pt")
            start(member)
        result = fastkl.network.coordinate(folder / "net" / "coordinator", on_status=watch)
        for process in processes.values():
            process.join()
    return result.model, absence


@torch.no_grad()
def accuracy(state, test):
    model = new_model(0, test.pixels.shape[1:])
    model.load_state_dict(state)
    return 100 * (model(as_floats(test.pixels)).argmax(1) == test.targets).double().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--leaves-at", type=float, default=0.4, help="a share of the run")
    parser.add_argument(
        "--simulate-unbroken", action="store_true", help="start no processes for the unbroken runs"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    train, test = (fastkl.data.load("classes", options.root, split) for split in ("train", "test"))
    lines = []
    for seed in options.seeds:
        shares = fastkl.data.dirichlet_partition(train.targets, SITES, ALPHA, seed=seed)
        parts = [(train.pixels[share], train.targets[share]) for share in shares]
        for name in RATES:
            run = name, parts, seed, options.steps
            expected, line = simulated(*run), {"optimizer": name, "seed": seed}
            unbroken = expected if options.simulate_unbroken else in_processes(*run, None)[0]
            if not options.simulate_unbroken:
                line["equals simulation"] = all(
                    map(torch.equal, unbroken.values(), expected.values())
                )
            broken, absence = in_processes(*run, options.leaves_at)
            if len(absence) < 2:
                warnings.warn("the site did not return before the end", stacklevel=1)
            line |= {"unbroken": accuracy(unbroken, test), "broken": accuracy(broken, test)}
            line |= {"away": absence, "its share": max(map(len, shares)) / len(train.targets)}
            lines.append(line)
            print(json.dumps(line), flush=True)
    for name in RATES:
        own = [line for line in lines if line["optimizer"] == name]
        means = (statistics.mean(line[key] for line in own) for key in ("unbroken", "broken"))
        print("{}: {:.2f} unbroken, {:.2f} with the site away".format(name, *means))


if __name__ == "__main__":
    main()
