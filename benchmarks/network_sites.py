"""Measures a coordinator's memory with few and many sites, and with a small and a larger model.

Usage: python -m benchmarks.network_sites. Each site is a process that trains one linear layer by
FedAvg. With 100 of them it needs about 10 GB.
"""

import subprocess
import sys

import torch

from benchmarks import network_parties as parties

SITES, MEGABYTES, ROUNDS, CLASSES = (20, 100), (1, 5), 3, 100


def measure(sites, megabytes):
    torch.set_num_threads(1)
    features = megabytes * 10**6 // (4 * CLASSES)
    parties.run_fedavg(torch.nn.Linear(features, CLASSES), sites, ROUNDS, [features], CLASSES)
    print(parties.peak_megabytes())


def main():
    print("| Sites | Model, MB | Sites × model, MB | Coordinator's peak, MB |")
    print("| --- | --- | --- | --- |")
    for megabytes in MEGABYTES:
        for sites in SITES:
            command = [sys.executable, "-m", __spec__.name, str(sites), str(megabytes)]
            peak = float(subprocess.check_output(command))
            print(f"| {sites} | {megabytes} | {sites * megabytes} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(int, sys.argv[1:]))
    else:
        main()
