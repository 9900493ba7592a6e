"""Times a round of FedAvg with ResNet-18 and eight sites over TLS, in fastkl and in Flower.

Usage: python -m benchmarks.network_round [PYTHON_WITH_FLOWER]. One runs after the other, each in
new processes, and their first rounds must give the same weights. Later ones can't be compared,
since training magnifies the rounding of a sum that is made in another order.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import network_parties as parties
from fastkl import models

SITES, ROUNDS, SHAPE, CLASSES = 8, 6, (3, 64, 64), 1000


def with_fastkl(model, scratch, after_first):
    return parties.run_fedavg(model, SITES, ROUNDS, SHAPE, CLASSES, after_first)


def with_flower(model, scratch, after_first):
    """By start_server and start_client, which keep a stream open, where a SuperNode polls."""
    os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    os.environ |= {
        "FLWR_LOG_LEVEL": "ERROR",
        "FLWR_HOME": str(scratch),
        "no_grpc_proxy": "127.0.0.1",
    }
    import flwr

    address, times = parties.free_address(), []
    key, certificate = scratch / "key.pem", scratch / "certificate.pem"
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=flower"
    )
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    pem = certificate.read_bytes()

    def arrays():
        return [tensor.numpy() for tensor in model.state_dict().values()]

    def load(values):
        model.load_state_dict(
            dict(zip(model.state_dict(), map(torch.from_numpy, values), strict=True))
        )

    class Site(flwr.client.NumPyClient):
        def __init__(self, index):
            self.inputs, self.targets = parties.batch(index, SHAPE, CLASSES)

        def fit(self, parameters, config):
            load(parameters)
            optimizer = torch.optim.SGD(model.parameters(), parties.LR)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(self.inputs), self.targets).backward()
            optimizer.step()
            return arrays(), parties.BATCH, {}

    class Timed(flwr.server.strategy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            assert len(results) == SITES
            mean, metrics = super().aggregate_fit(server_round, results, failures)
            if server_round == 1:
                load(flwr.common.parameters_to_ndarrays(mean))
                after_first()
            times.append(time.perf_counter())
            return mean, metrics

    def site(index):
        client = Site(index).to_client()
        time.sleep(3)  # The server must be there first.
        flwr.client.start_client(server_address=address, client=client, root_certificates=pem)

    with parties.forked(site, SITES):
        strategy = Timed(
            fraction_evaluate=0,
            min_fit_clients=SITES,
            min_available_clients=SITES,
            initial_parameters=flwr.common.ndarrays_to_parameters(arrays()),
        )
        flwr.server.start_server(
            server_address=address,
            config=flwr.server.ServerConfig(ROUNDS),
            strategy=strategy,
            certificates=(pem, pem, key.read_bytes()),
        )
    return parties.gaps(times)


RUNNERS = {"fastkl": with_fastkl, "Flower": with_flower}


def one_turn(name, scratch):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = models.resnet((3, 224, 224), CLASSES, depth=18)
    weights = []

    def keep():
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach())

    keep()
    seconds = RUNNERS[name](model, scratch, keep)
    peak, change = parties.peak_megabytes(), weights[1] - weights[0]
    torch.save([seconds, peak, change], scratch / "result.pt")


def main(flower_python):
    medians, changes = [], []
    print("| Library | Seconds a round, median | Fastest | Slowest | Server's peak MB |")
    print("| --- | --- | --- | --- | --- |")
    for name, python in zip(RUNNERS, (sys.executable, flower_python), strict=True):
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([python, "-m", __spec__.name, name, scratch], check=True)
            seconds, peak, change = torch.load(Path(scratch, "result.pt"))
        medians.append(statistics.median(seconds))
        changes.append(change)
        figures = (f"{figure:.2f}" for figure in (medians[-1], min(seconds), max(seconds)))
        print(f"| {name} | {' | '.join(figures)} | {peak:.0f} |", flush=True)
    (ours, theirs), (our_change, their_change) = medians, changes
    apart = (our_change - their_change).norm() / their_change.norm()
    print(f"\nfastkl takes {ours / theirs:.2f} of Flower's time.")
    print(f"The first rounds' changes of the weights differ by {apart:.1e} of their length.")
    assert apart < 1e-3


if __name__ == "__main__":
    if len(sys.argv) == 3:
        one_turn(sys.argv[1], Path(sys.argv[2]))
    else:
        main(sys.argv[1] if sys.argv[1:] else sys.executable)
