import math

import numpy as np
import pytest
import torch
from scipy import stats

from fastkl.privacy import Masker, unmask


def masked(vectors):
    maskers = [Masker() for _ in vectors]
    keys = [masker.public_key for masker in maskers]
    return [masker.mask(vector, keys) for masker, vector in zip(maskers, vectors, strict=True)]


@pytest.mark.parametrize("clients", [2, 3, 10])
def test_masks_cancel_exactly(clients):
    vectors = torch.randn(clients, 1000, dtype=torch.float64) * 100
    expected = (vectors * 2**32).round().sum(0) / 2**32
    assert torch.equal(unmask(iter(masked(vectors)), clients), expected)


def test_an_upload_and_a_partial_sum_look_uniform():
    uploads = masked(torch.zeros(3, 50_000))
    for seen in (
        uploads[0],
        uploads[0] + uploads[1],
        uploads[0] - masked(torch.zeros(3, 50_000))[0],
    ):
        # The keys are fresh, so the threshold is one that chance passes once in 10⁹ times.
        for byte in seen.numpy().view(np.uint8).reshape(-1, 8).T:
            assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-11


def test_misuse_is_refused():
    first, second = Masker(), Masker()
    keys = [first.public_key, second.public_key]
    for vector, given, message in [
        (torch.ones(2), keys[:1], "at least two"),
        (torch.ones(2), keys[1:], "this one's included"),
        (torch.ones(2), keys * 2, "once"),
        (torch.tensor([math.nan]), keys, "must be finite"),
        (torch.tensor([2.0**30]), keys, "within"),
    ]:
        with pytest.raises(ValueError, match=message):
            first.mask(vector, given)
    upload = first.mask(torch.ones(2), keys)
    with pytest.raises(RuntimeError, match="used up"):
        first.mask(torch.ones(2), keys)
    with pytest.raises(ValueError, match="masks don't cancel"):
        unmask([upload], 2)
