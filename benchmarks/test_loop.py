"""The whole loop of `fastkl train`: eight simulated clients, beside one model on all the images."""

import pytest

from benchmarks import timing

CLIENTS, BATCH = 8, 32


def training_steps(folder, **settings):
    """Returns a function that takes a step, and the loop."""
    from fastkl.training.config import parse
    from fastkl.training.gossip_training import GossipTraining
    from fastkl.training.job import Job

    settings |= {"data": "classes", "root": str(folder / "images"), "epochs": 4000, "augment": True}
    training = GossipTraining(Job.of(parse(settings)), folder / settings["method"])
    steps = training.run()
    # CUDA graphs are recorded in these.
    for _ in range(4):
        next(steps)
    return lambda: next(steps), training.loop


@pytest.mark.parametrize("method", ["RelayAdam", "KLAdam"])
@pytest.mark.parametrize("model", ["cnn", "resnet18"])
def test_images_a_second(model, method, device, tmp_path, benchmark, report):
    pytest.importorskip("segmentation_models_pytorch", reason="needs the recipes extra")
    from tests.data.formats import write_classes

    write_classes(tmp_path / "images", [str(label) for label in range(10)], 100, 32)
    shared = {"model": model, "device": device.type, "compile": device.type == "cuda", "lr": 1e-4}
    pooled, _ = training_steps(
        tmp_path, method="CentralizedAdam", batch_size=CLIENTS * BATCH, **shared
    )
    own = {"precision_every": 1} if method == "KLAdam" else {}
    ours, loop = training_steps(
        tmp_path, method=method, clients=CLIENTS, batch_size=BATCH, **own, **shared
    )
    slow = (device.type, model) == ("cpu", "resnet18")
    rounds = 5 if slow else timing.ROUNDS
    seconds, ratios = timing.interleaved(benchmark, ours, {"pooled": pooled}, rounds)
    times = loop.times()
    row = {"Model": model, "Step": method, "Images a second": f"{CLIENTS * BATCH / seconds:,.0f}"}
    row["of one pooled model's"] = f"{1 / ratios['pooled']:.0%}"
    row["Time in the optimizers"] = f"{times.optimizers / sum(times):.0%}"
    report(f"{CLIENTS} simulated clients, with {BATCH} images of 32×32 each", row)
