"""The kinds of file that release 0.3.0 added: the DDP hook's state, models, and later studies."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import tomli_w
import torch
from torch.nn.parallel import DistributedDataParallel

import fastkl
from fastkl.ddp import QuantizationState, quantization_hook
from fastkl.training.config import parse
from fastkl.training.folder import RunFolder
from fastkl.training.train import train
from tests.comm.ranks import results, run_ranks
from tests.deployment import members
from tests.release import saved_studies
from tests.training.command import succeeds
from tests.volumes import scans

MODELS = {
    "findings-model": {
        "data": "classes", "labels": "a,b", "select": True, "size": 2, "channels": 3,
        "model": "tests.release.saved:tiny",
    },
    "volumes-model": {"data": "volumes", "model": f"{__name__}:tiny_3d"},
}  # fmt: skip
LATER_STUDIES = {
    "second": {
        "privacy": "record",
        "epsilon": 2,
        "rounds": 2,
        "classes": ["cat", "dog"],
        "size": 2,
    },
    "scores": {"evaluate": "second", "smallest_count": 1},
}


def tiny_3d(shape, classes):
    return torch.nn.Conv3d(shape[0], classes, 1)


def hook(file, steps):
    """The weights after those steps. It saves the file if there is none, and else resumes it."""
    with tempfile.TemporaryDirectory() as scratch:
        return results(run_ranks(_hook, 2, Path(scratch), file, steps))[0]


def _hook(rank, _, file, steps):
    torch.distributed.init_process_group("gloo")
    model, state = torch.nn.Linear(2, 2), QuantizationState()
    torch.nn.utils.vector_to_parameters(torch.arange(6.0), model.parameters())
    if (file := file.with_stem(f"{file.stem}-{rank}")).exists():
        for name, saved in torch.load(file).items():
            {"model": model, "hook": state}[name].load_state_dict(saved)
    (wrapped := DistributedDataParallel(model)).register_comm_hook(state, quantization_hook)
    for step in steps:
        wrapped(torch.tensor([rank - 0.3, step / 4])).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
        model.zero_grad()
    if not file.exists():
        torch.save({"model": model.state_dict(), "hook": state.state_dict()}, file)
    torch.distributed.destroy_process_group()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def write_inputs(name, root):
    """The findings are in MR slices, each with a window of its own."""
    if name == "volumes-model":
        return scans.write_cases(root, 10)
    rng, rows = np.random.default_rng(0), ["file,a,b"]
    values = rng.integers(0, 400, (4, 4, 60)).astype(np.int16)
    for file in scans.write_series(root / "images", values, WindowCenter=200, WindowWidth=300):
        (found := pydicom.dcmread(file)).PatientID = file.name
        found.save_as(file)
        rows.append(f"{file.name},{rng.integers(2)},{rng.integers(2)}")
    (root / "labels.csv").write_text("\n".join(rows))
    return root


def predictions(name, run, images):
    found = list(fastkl.load_model(run, model=MODELS[name]["model"]).predict(images / "images"))
    tensors = [each.probabilities if each.mask is None else each.mask for each in found]
    return [each.label for each in found], torch.stack(tensors)


def write_all(root):
    """Returns what the files should give."""
    scratch, expected = root.parent, {}
    hook(root / "hook.pt", range(2))
    expected["hook"] = hook(scratch / "hook.pt", range(4))
    for name, settings in MODELS.items():
        images = write_inputs(name, scratch / name)
        config = parse(settings | {"root": str(images), "clients": 2, "epochs": 4, "lr": 0.1})
        train(config, RunFolder(root / name))
        expected[name] = predictions(name, root / name, images)
    _write_later_studies(root / "later-studies")
    return expected


def _write_later_studies(folder):
    sites = saved_studies.SITES
    members.write_sites(folder, sites)
    members.init(folder, sites)
    succeeds("network", "budget", folder / "net" / "north", "--cap=3", "--unit=record")
    for name in LATER_STUDIES:
        everyone = saved_studies.EVERYONE
        members.finish(
            [members.start(folder, each, *options(folder, each, name)) for each in everyone]
        )
    shutil.rmtree(folder / "hospitals")
    for file in (*folder.rglob("key.pem"), *folder.glob("*.log")):
        file.unlink()


def options(folder, member, name, **changes):
    settings = LATER_STUDIES[name] | {"name": name, "model": "tests.release.saved:tiny"} | changes
    (home := folder / member).mkdir(exist_ok=True)
    (file := home / f"{settings['name']}.toml").write_text(tomli_w.dumps(settings))
    return f"--study={file}", f"--out={home / settings['name']}"
