"""Where a simulated step of `fastkl train` spends its time, on the small CNN."""

import itertools

import pytest


@pytest.mark.parametrize("batch", [32, 128])
@pytest.mark.parametrize("method", ["CorrectedAdam", "KLAdam"])
def test_share_outside_the_model(method, batch, device, tmp_path, benchmark, report):
    pytest.importorskip("segmentation_models_pytorch", reason="needs the recipes extra")
    from fastkl.recipes.config import parse
    from fastkl.recipes.gossip_training import GossipTraining
    from fastkl.recipes.job import Job
    from tests.data.formats import write_classes

    write_classes(tmp_path / "images", [str(label) for label in range(10)], 100, 32)
    settings = {
        "data": "classes",
        "root": str(tmp_path / "images"),
        "epochs": 400,
        "batch_size": batch,
    }
    job = Job.of(parse({**settings, "method": method, "device": device.type}))
    training = GossipTraining(job, tmp_path / "checkpoints")
    benchmark.pedantic(lambda: list(itertools.islice(training.run(), 303)))
    seconds = training.seconds
    row = {"Step": method, "Batch": str(batch), "ms": f"{seconds['all'] / 0.3:.1f}"}
    row["Outside forward and backward"] = f"{1 - seconds['model'] / seconds['all']:.1%}"
    report("A simulated step of 8 clients, on images of 32×32", row)
