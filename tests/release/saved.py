"""What is kept in format-1/, from release 0.1.0, and in the later releases' folders.

A release gets a new folder, from `python -m tests.release.saved FOLDER`, and the old ones are never
rewritten.
"""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import fastkl
from fastkl.federated import Balanced, FedAlign, FedSGD, Privacy
from fastkl.training.config import parse
from fastkl.training.folder import RunFolder
from fastkl.training.train import train
from tests.data.formats import write_classes
from tests.federated.federations import SIZES, dataset, federation, weights
from tests.release import saved_since_0_3, saved_studies

OPTIMIZERS = (
    "KLAdam",
    "CorrectedAdam",
    "EuclideanAdam",
    "GossipSGD",
    "SGP",
    "GradientTracking",
    "QGM",
)
FEDERATIONS = {
    "FedAlign": {"privacy": Privacy("record", 50, 1e-5, seed=0), "secure": True, "batch_size": 99},
    "SCAFFOLD": {},
}
NEW_OPTIMIZERS = ("RelayAdam",)
NEW_FEDERATIONS = {
    "FedSGD": {
        "method": FedSGD(1),
        "privacy": Privacy("patient", 50, 1e-5, seed=0),
        "secure": True,
        "server_optimizer": functools.partial(torch.optim.Adam, lr=0.01),
    },
    "label-aware": {"method": FedAlign(label_aware=True), "lr": lambda round: 0.05 / (1 + round)},
    "client-level": {"method": "FedAvg", "privacy": Privacy("client", 50, 1e-5, seed=0)},
}
OPTIMIZERS_0_3 = {
    "RelayAdam-8bit": functools.partial(fastkl.RelayAdam, message_bits=8, secure=True),
    "RelayOptimizer": lambda params, lr, peer: fastkl.RelayOptimizer(
        torch.optim.SGD(params, lr, momentum=0.9), peer=peer
    ),
}
FEDERATIONS_0_3 = {"balanced": NEW_FEDERATIONS["FedSGD"] | {"class_weights": Balanced(3)}}
ALL_FEDERATIONS = FEDERATIONS | NEW_FEDERATIONS | FEDERATIONS_0_3
RUN = {
    "data": "classes",
    "root": "images",
    "size": 2,
    "model": "tests.release.saved:tiny",
    "clients": 2,
    "batch_size": 4,
    "epochs": 2,
    "evaluations": 2,
}


def tiny(shape, classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, classes))


def network(name, folder):
    models = [torch.nn.Linear(2, 2) for _ in range(2)]
    for model in models:
        torch.nn.utils.vector_to_parameters(torch.arange(6.0), model.parameters())
    peers = fastkl.simulate(fastkl.topology.ring(2), [10, 30])
    rule = OPTIMIZERS_0_3.get(name) or getattr(fastkl, name)
    optimizers = [rule(m.parameters(), lr=0.01, peer=p) for m, p in zip(models, peers, strict=True)]
    stores = [fastkl.Checkpoints(folder, *pair) for pair in zip(models, optimizers, strict=True)]
    return models, optimizers, stores


def gossip(name, folder, until):
    """Returns the step that it resumed from, and the weights at the end."""
    models, optimizers, stores = network(name, folder)
    start = min([store.resume() for store in stores])
    for step in range(start, until):
        for site, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            optimizer.zero_grad()
            model(torch.tensor([site - 0.3, step / 4])).square().sum().backward()
            optimizer.step()
    for store in stores:
        store.save()
    return start, torch.cat([p.detach().flatten() for model in models for p in model.parameters()])


def federated(name, folder, until):
    datasets = [dataset(client, size) for client, size in enumerate(SIZES)]
    for each in datasets:
        each.patients = [index // 2 for index in range(len(each))]
    options = {"method": name, **ALL_FEDERATIONS[name]}
    run = federation(folder=folder, datasets=datasets, **options)
    start = run.rounds_done
    for round in run.run():
        if round.number == until:
            break
    return start, weights(run)


def resume(name, folder, until):
    return (federated if name in ALL_FEDERATIONS else gossip)(name, folder, until)


def own_ledger(folder):
    return fastkl.privacy.Ledger(5, 1e-5, file=folder / "ledger" / "ledger.pt")


def write_all(root):
    """Into the current folder, `root`."""
    os.environ["XDG_STATE_HOME"] = str(root.parent / "state")
    expected = saved_since_0_3.write_all(root)
    for name in (*OPTIMIZERS, *NEW_OPTIMIZERS, *OPTIMIZERS_0_3, *ALL_FEDERATIONS):
        resume(name, root / name, 2)
        expected[name] = resume(name, root.parent / "unbroken" / name, 4)[1]
    torch.save(expected, root / "after-4-steps.pt")

    def interrupt(done, *_):
        if done == 6:
            raise KeyboardInterrupt

    write_classes(Path("images"))
    train(parse(RUN), RunFolder(root / "finished-run"))
    with contextlib.suppress(KeyboardInterrupt):
        train(parse(RUN), RunFolder(root / "interrupted-run"), interrupt)
    shutil.rmtree("images")
    for name in saved_studies.STUDIES:
        saved_studies.write(name, root / name)

    # A ledger from a backup, whose second copy is two releases ahead.
    os.environ["XDG_STATE_HOME"] = str(root / "ledger" / "state")
    own_ledger(root).charge(4)
    backup = (root / "ledger" / "ledger.pt").read_bytes()
    own_ledger(root).charge(2, 2, sampling_rate=0.5)
    (root / "ledger" / "ledger.pt").write_bytes(backup)


def main(out):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "kept").resolve()).mkdir()
        with contextlib.chdir(root):
            write_all(root)
        for file in (*root.rglob("*.json"), *root.rglob("config.toml")):
            file.write_bytes(file.read_bytes().replace(bytes(root.parent), b"/elsewhere"))
        shutil.copytree(root, out)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
