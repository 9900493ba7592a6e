"""What is kept in format-1/. A new format gets a new folder, from `python -m tests.release.saved`,
and the old ones are never rewritten."""

import contextlib
import sys
import tempfile
from pathlib import Path

import torch

import fastkl
from fastkl.federated import Privacy
from fastkl.recipes.config import parse
from fastkl.recipes.folder import RunFolder
from fastkl.recipes.train import train
from tests.data.formats import write_classes
from tests.federated.federations import federation, weights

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
    rule = getattr(fastkl, name)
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
    run = federation(name, folder=folder, **FEDERATIONS[name])
    start = run.rounds_done
    for round in run.run():
        if round.number == until:
            break
    return start, weights(run)


def main(root):
    expected = {}
    for names, resume in ((OPTIMIZERS, gossip), (FEDERATIONS, federated)):
        for name in names:
            resume(name, root / name, 2)
            with tempfile.TemporaryDirectory() as scratch:
                expected[name] = resume(name, scratch, 4)[1]
    torch.save(expected, root / "after-4-steps.pt")

    def interrupt(done, *_):
        if done == 6:
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_classes(Path("images"))
        train(parse(RUN), RunFolder(root / "finished-run"))
        with contextlib.suppress(KeyboardInterrupt):
            train(parse(RUN), RunFolder(root / "interrupted-run"), interrupt)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
