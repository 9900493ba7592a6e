"""Measures a coordinator's memory with few and many sites, and with a small and a larger model.

Usage: python -m benchmarks.network_sites fedavg|messages. It needs about 8 GB.

With `fedavg`, each site is a process that trains one linear layer. With `messages`, the sites are
threads that send back what they get, which leaves room on one host for larger models.
"""

import contextlib
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import network_parties as parties
from fastkl.network import create_network
from fastkl.network.channel import NetworkChannel

SITES, ROUNDS, CLASSES = (20, 100), 3, 100


def fedavg(sites, megabytes):
    features = megabytes * 10**6 // (4 * CLASSES)
    parties.run_fedavg(torch.nn.Linear(features, CLASSES), sites, ROUNDS, [features], CLASSES)


def messages(sites, megabytes):
    def echo(name):
        with contextlib.closing(NetworkChannel(net / name)) as channel:
            channel.serve(lambda site, request, arguments: arguments["model"])

    def all_sites(_):
        with ThreadPoolExecutor(sites) as threads:
            list(threads.map(echo, names))

    with tempfile.TemporaryDirectory() as scratch:
        net, names = Path(scratch), [f"site{site}" for site in range(sites)]
        create_network(net, names, parties.free_address(), timeout=120)
        with parties.forked(all_sites, 1):
            server, model = NetworkChannel(net / "coordinator"), torch.ones(megabytes * 250_000)
            while server.lost:
                server.admit(1)
            total, arguments = torch.zeros_like(model), {"model": model}
            for _, upload in server.call("echo", dict.fromkeys(range(sites), arguments), None):
                total += upload
            server.close()
    assert (total == sites).all()


CASES = {"fedavg": (fedavg, (1, 5)), "messages": (messages, (5, 25))}


def main(case):
    print(f"| Model, MB | {' | '.join(f'Peak MB, {sites} sites' for sites in SITES)} | MB a site |")
    print("| --- | --- | --- | --- |")
    for megabytes in CASES[case][1]:
        few, many = (
            float(subprocess.check_output([sys.executable, "-m", __spec__.name, case, *numbers]))
            for numbers in ([str(sites), str(megabytes)] for sites in SITES)
        )
        each = (many - few) / (SITES[1] - SITES[0])
        print(f"| {megabytes} | {few:.0f} | {many:.0f} | {each:.1f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        torch.set_num_threads(1)
        CASES[sys.argv[1]][0](*map(int, sys.argv[2:]))
        print(parties.peak_megabytes())
    else:
        main(sys.argv[1])
