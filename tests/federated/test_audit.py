"""Attacks that look for planted data must stay under the claimed ε, and pass it with less noise.

Each planted unit, or *canary*, pushes a weight of its own as hard as clipping allows. Sampling and
noise are independent between weights, so one run is thousands of trials of the attack: the weights
with a canary are the trials with it, and the others are the trials without.
"""

import itertools
import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

from fastkl.federated import FedAvg, Federation, FedSGD, Privacy
from fastkl.privacy import mechanisms

EPSILON, DELTA = 1, 1e-5
CANARIES, BLANKS = 1000, 3000
CUT = 4
"""The factor of missing noise that the audit must notice."""


def site(canaries, samples_each):
    indices = torch.tensor(canaries).repeat_interleave(samples_each)
    dataset = TensorDataset(indices, torch.zeros(len(indices)))
    dataset.patients = indices.tolist()
    return dataset


def final_weights(datasets, method, unit, **options):
    model = nn.Embedding.from_pretrained(torch.zeros(CANARIES + 2 * BLANKS, 1), freeze=False)
    protection = Privacy(unit, EPSILON, DELTA, seed=0)
    run = Federation(
        model, lambda y, _: -1000 * y.mean(), datasets, method, lr=1.0, momentum=0,
        privacy=protection, **options,
    )  # fmt: skip
    list(run.run())
    assert 0.98 * EPSILON < run.guarantee.epsilon <= EPSILON
    return model.weight.detach().flatten()


def audited_epsilon(weights):
    """A lower bound with 99% confidence. The threshold comes from weights that are not tested."""
    planted, blank, spare = weights.split([CANARIES, BLANKS, BLANKS])
    threshold = spare.quantile(0.98)
    true, false = (
        stats.binomtest(int((each > threshold).sum()), len(each)).proportion_ci(0.99)
        for each in (planted, blank)
    )
    return math.log(max(true.low - DELTA, 1e-9) / false.high)


def scale_noise(monkeypatch, factors):
    """The sites draw their noise in turn, and each gets its factor."""
    monkeypatch.undo()
    whole, factor = mechanisms._noise, itertools.cycle(factors)
    monkeypatch.setattr(
        mechanisms, "_noise", lambda deviation, *rest: whole(deviation * next(factor), *rest)
    )


SAMPLED = {"method": FedSGD(sampling_rate=0.5), "rounds": 3}
MODES = {
    # A site's upload must be safe by itself, so no other site's noise may help to hide it.
    "FedAvg": ([1], {"method": FedAvg(), "rounds": 2, "batch_size": CANARIES // 2}),
    "FedSGD": ([1], SAMPLED),
    # The attacker runs one of the sites, and takes that site's noise out of the sum.
    "FedSGD, shared": ([1, 1, 1, 1e-9], {**SAMPLED, "secure": True}),
}


def sites_for(count, samples_each):
    return [site(range(first, CANARIES, count), samples_each) for first in range(count)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("unit", "samples_each"), [("record", 1), ("patient", 4)])
def test_an_audit_stays_under_the_claim_until_the_noise_is_cut(
    mode, unit, samples_each, monkeypatch
):
    factors, options = MODES[mode]
    datasets = sites_for(len(factors), samples_each)
    scale_noise(monkeypatch, factors)
    assert audited_epsilon(final_weights(datasets, unit=unit, **options)) < EPSILON
    scale_noise(monkeypatch, [factor / CUT for factor in factors])
    assert audited_epsilon(final_weights(datasets, unit=unit, **options)) > EPSILON


def test_the_audit_finds_a_patient_whose_records_are_protected_one_by_one():
    weights = final_weights(sites_for(1, samples_each=4), unit="record", **SAMPLED)
    assert audited_epsilon(weights) > EPSILON


def test_the_audit_finds_a_record_under_one_sites_share_of_the_noise(monkeypatch):
    """This is what a server that hands out false keys could see."""
    scale_noise(monkeypatch, [1, *[1e-9] * 19])
    weights = final_weights(sites_for(20, 1), unit="record", secure=True, **SAMPLED)
    assert audited_epsilon(weights) > EPSILON
