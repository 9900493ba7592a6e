"""The measurements against their closed forms, and the verdicts that the manual gives."""

import numpy as np
import pytest
import torch
from PIL import Image

from fastkl import privacy
from fastkl.experiments import theory
from fastkl.experiments.theory import fedalign, kl
from fastkl.experiments.theory.claims import Claim
from tests.training.command import fails, succeeds

CLAIM = Claim("Lemma", "y", "x")


@pytest.mark.parametrize(
    ("relation", "verdicts"),
    [("≤", [True, True, False]), ("=", [False, True, False]), ("≥", [False, True, True])],
)
def test_a_slope_is_judged_on_the_side_that_is_claimed(relation, verdicts):
    x, powers = np.array([1.0, 2, 4]), [-2, -1.05, 0]
    found = [CLAIM.slope("", x, 3 * x**power, relation, -1) for power in powers]
    assert [each.measured for each in found] == pytest.approx(powers)
    assert [each.holds for each in found] == verdicts
    assert found[0].claimed == pytest.approx(3 / x)


def test_one_point_over_a_bound_or_not_a_number_fails_it():
    found = [CLAIM.bound("", [1, 2], [last, 1], [2, 2]) for last in (2, 2.01, np.nan)]
    assert [each.holds for each in found] == [True, False, False]


def test_kladam_is_made_to_follow_equation_15():
    graph, rates, x = kl.ring(0.1), [0.1, 0.05, 0.02, 0.1], torch.ones(4, 1).double()
    assert graph.spectral_gap == pytest.approx(0.1)
    path = kl.descend(lambda x: x**3 + kl.SKEW, rates, 0.1, start=1)
    for rate, found in zip(rates, path, strict=True):
        x = graph.matrix() @ x - rate * (x**3 + kl.SKEW)
        torch.testing.assert_close(found, x, rtol=1e-9, atol=0)


def test_skew_makes_disagreement_grow_as_the_gaps_inverse_square():
    *_, noise, skew, adam = found = list(kl.lemma_1())
    # The ring's eigenvalues are 1 − gap twice, and 1 − 2·gap. The skew's squares there are 8 and 4.
    assert skew.y == pytest.approx((8 + 4 / 2**2) * (0.005 / kl.GAPS) ** 2, rel=1e-3)
    stationary = sum(0.005**2 / (1 - (1 - k * kl.GAPS) ** 2) for k in (1, 1, 2))
    assert noise.y == pytest.approx(stationary, rel=0.1)
    assert adam.measured == pytest.approx(-2, abs=0.1)
    assert [each.holds for each in found] == [True, True, True, False, False]


def test_the_convex_rate_follows_the_sum_of_the_steps_and_not_their_number():
    by_sum, by_steps = kl.convex()
    assert by_sum.y == pytest.approx(1 / (4 * (1 + 2 * by_sum.x) ** 2), rel=0.2)
    assert (by_sum.holds, by_steps.holds) == (True, False)


def test_strongly_convex_rates_hold_for_equation_15_and_kladam_can_end_at_the_median(monkeypatch):
    monkeypatch.setattr(kl, "RATES", kl.RATES[:2])
    monkeypatch.setattr(kl, "GAPS", kl.GAPS[:2])
    linear, by_gap, by_rate, _, adam, _ = kl.strongly_convex()
    assert linear.measured == pytest.approx(-2, abs=0.02)
    assert [each.holds for each in (linear, by_gap, by_rate, adam)] == [True, True, True, False]
    # The clients' optima are −2, 1, 1 and 2.
    assert adam.y == pytest.approx(1 / 2, rel=0.1)


def test_the_propositions_against_their_closed_forms():
    linear, square = fedalign.proposition_1()
    assert linear.y == pytest.approx(linear.x**2)
    assert square.y == pytest.approx((square.x + 3 / 4) ** 2)
    one_class, two_classes = fedalign.proposition_2()
    assert two_classes.y == pytest.approx(one_class.y + 1 / 4, rel=1e-2)
    (skewness,) = fedalign.proposition_3()
    assert [each.holds for each in (linear, one_class, skewness)] == [True] * 3
    kurtosis = list(fedalign.proposition_4())
    assert [each.measured for each in kurtosis] == pytest.approx([0, 1 / 2], abs=0.01)
    assert not any(each.holds for each in (square, two_classes, *kurtosis))


def test_theorem_2_needs_gamma_outside_the_step_size_and_equal_labels():
    aligned, _, left, corrected, labels, _, noised = found = list(fedalign.theorem_2())
    assert [each.holds for each in found] == [True, True, False, True, False, False, False]
    t = np.arange(fedalign.ROUNDS)
    # Weighted by size and again by steps, the sites' optima average to −0.1 and −0.4, not 0.5.
    for run, end in (aligned, 0.5), (left, -0.1), (labels, -0.4):
        w = end * (1 - (1 - fedalign.STEP) ** t)
        assert run.y[-1] == pytest.approx(((w - 0.5) ** 2).mean(), rel=0.05)
    assert corrected.claimed - left.claimed == pytest.approx(5 * (1 - fedalign.STEP), rel=1e-4)
    # Two sites halve the noise's variance.
    variance = fedalign.WIDTH * (2 * privacy.paper_noise_multiplier(20, 1e-5)) ** 2 / 2
    growth = (1 - (1 - fedalign.STEP) ** (2 * t)).mean()
    assert noised.y[-1] == pytest.approx(fedalign.STEP * variance / 2 * growth, rel=0.25)


def test_the_command_writes_the_table_and_a_figure_for_each_paper(tmp_path, monkeypatch):
    found = {"KL": [CLAIM.slope("Cubic", [1, 2], [1, 8], "≤", 2)]}
    monkeypatch.setattr(theory, "findings", lambda: found)
    succeeds("reproduce", "theory", "--estimate", "--out", tmp_path)
    assert not any(tmp_path.iterdir())
    row = "| Lemma | y | x | Cubic | slope ≤ 2 | 3.00 | fails |"
    assert row in succeeds("reproduce", "theory", "--out", tmp_path)
    assert row in (tmp_path / "theory" / "table.md").read_text(encoding="utf-8")
    with Image.open(tmp_path / "theory" / "kl.png") as image:
        image.verify()
    assert "unheard" in fails("reproduce", "theory", "unheard", "--out", tmp_path)
