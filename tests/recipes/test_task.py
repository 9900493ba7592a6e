import pytest
import torch

from fastkl.recipes import scoring
from fastkl.recipes.task import Classification, Preprocessing, Segmentation


def test_scores_by_hand():
    masks = torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    logits = torch.tensor([[1.0, -1, 1, 1], [-1, -1, -1, -1], [1, -1, -1, -1]])
    scores = Segmentation().metrics(logits, masks)
    assert scores["dice"].tolist() == pytest.approx([0.4, 1, 0])
    assert scores["iou"].tolist() == [0.25, 1, 0]
    summary = scoring.summary([{"images": 3, "dice": 3}, {"images": 0}, {"images": 1, "dice": 0}])
    assert summary == {"dice": 0.75, "clients": [{"dice": 1}, {}, {"dice": 0}]}


def test_a_prediction_is_the_largest_logit():
    task, logits = Classification(("cat", "dog")), torch.tensor([[0.0, 1], [2, 1]])
    assert task.predict(logits).tolist() == [1, 0]
    assert task.metrics(logits, torch.tensor([1, 1]))["accuracy"].tolist() == [100, 0]


@pytest.mark.parametrize("scale", [1, 1 / 255])
def test_preprocessing_by_hand_and_back(scale):
    levels = torch.tensor([0, 51, 255], dtype=torch.uint8)
    pixels, preprocessing = levels * scale, Preprocessing()
    assert preprocessing(pixels).tolist() == pytest.approx([-2, -1.2, 2])
    assert torch.equal(pixels, levels * scale)
    assert torch.equal(preprocessing.to_pixels(preprocessing(pixels)), levels)
    assert str(preprocessing) == "(pixel - 0.5) / 0.25, with pixels in [0, 1]"
