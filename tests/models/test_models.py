import pytest
import torch
from torch import nn

import fastkl
from fastkl import models
from fastkl.recipes import scoring


@pytest.mark.parametrize(
    ("build", "classes", "millions"), [(models.resnet, 100, 23.7), (models.unet, 0, 24.4)]
)
def test_one_real_step_of_the_papers_networks(build, classes, millions):
    model = build((3, 32, 32), classes or 1)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.05)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    peer = fastkl.simulate(fastkl.topology.ring(1), [2])[0]
    optimizer, images = (
        fastkl.KLAdam(model.parameters(), lr=1e-4, peer=peer),
        torch.randn(2, 3, 32, 32),
    )
    targets = torch.tensor([3, 7]) if classes else (images[:, :1] > 0).float()
    before = scoring.loss_for(classes)(model(images), targets)
    before.backward()
    optimizer.step()
    assert scoring.loss_for(classes)(model(images), targets) < before


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 9, 21)])
def test_the_small_networks_take_any_size(shape):
    images = torch.randn(2, *shape)
    assert models.SmallCNN(shape, 5)(images).shape == (2, 5)
    assert models.SmallUNet(shape, 1)(images).shape == (2, 1, *shape[1:])


def test_scores_by_hand():
    masks = torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    logits = torch.tensor([[1.0, -1, 1, 1], [-1, -1, -1, -1], [1, -1, -1, -1]])
    scores = scoring.per_image(logits, masks)
    assert scores["dice"].tolist() == pytest.approx([0.4, 1, 0])
    assert scores["iou"].tolist() == [0.25, 1, 0]
    summary = scoring.summary([{"images": 3, "dice": 3}, {"images": 0}, {"images": 1, "dice": 0}])
    assert summary == {"dice": 0.75, "clients": [{"dice": 1}, {}, {"dice": 0}]}
