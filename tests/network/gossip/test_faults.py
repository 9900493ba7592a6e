"""Faults at each message of a short run. `-m slow` tries every one, and the default a sample."""

import random
from collections import Counter

import pytest
import torch

import fastkl
from fastkl import topology
from tests.helpers import OPTIMIZERS, assert_identical, backward, flat, small_model
from tests.network.gossip.wires import COORDINATOR, Fault, Run, simulation

pytestmark = pytest.mark.filterwarnings("ignore:site.* has (missed|left)")


def sampled(count):
    return pytest.mark.parametrize("count", [count, pytest.param(None, marks=pytest.mark.slow)])


def faults(kinds, count, *arguments, **options):
    """A seeded choice among all the messages of a run without faults."""
    run = Run(*arguments, **options)
    run.play()
    found = [
        Fault(kind, party, at)
        for party in (COORDINATOR, *range(run.size))
        for kind in kinds
        for at in range(1, run.counts[party] + 1)
        if party is not COORDINATOR or kind == "kill"
    ]
    return found if count is None else random.Random(0).sample(found, count)


def assert_all_have(run, found, expected):
    assert run.result.steps == run.total, run.struck
    for weights in found:
        assert isinstance(weights, torch.Tensor), (run.struck, weights)
        assert torch.equal(weights, expected), run.struck
    totals = [sum(own.values()) for own in run.result.participation.values()]
    assert totals == [run.total] * run.size, run.struck


def final_of(run):
    assert not isinstance(run.result, BaseException), (run.struck, run.result)
    return torch.cat([tensor.reshape(-1) for tensor in run.result.model.values()])


@pytest.mark.parametrize(
    ("name", "graph", "options"),
    [
        *((name, topology.ring, {}) for name in OPTIMIZERS),
        ("sgp", topology.exponential, {}),
        ("expectation", topology.exponential, {"message_dtype": torch.bfloat16}),
        ("corrected", topology.star, {"gossip_every": 2}),
        ("relay", topology.tree, {"message_bits": 8, "gossip_every": 2, "max_grad_norm": 0.1}),
        ("relay", topology.ring, {"overlap": True}),
    ],
)
def test_without_faults_a_run_equals_its_simulation(name, graph, options):
    run = Run(name, 5, 6, graph=graph, **options)
    found, network = run.play(), simulation(name, graph(5), **options).run(6)
    assert_identical(torch.stack([run.history[6][site][0] for site in range(5)]), network.weights())
    assert_all_have(run, found, flat(fastkl.average(network.models)))
    assert run.result.values == {f"site{site}": site for site in range(5)}
    assert run.result.unfinished == ()
    assert list(run.result.participation.values()) == [{"counted": 6}] * 5


@sampled(12)
def test_no_fault_changes_a_bit_of_relayadam_while_all_are_needed(count, tmp_path):
    expected = flat(fastkl.average(simulation("relay", topology.ring(3)).run(4).models))
    for number, fault in enumerate(faults(["kill", "cut"], count)):
        run = Run(faults=[fault], out=tmp_path / str(number))
        assert_all_have(run, run.play(), expected)
        assert list(run.result.participation.values()) == [{"counted": 4}] * 3, fault


@sampled(6)
def test_a_round_that_is_done_again_keeps_rounding_errors_and_earlier_gradients(count):
    options = {"message_bits": 8, "gossip_every": 2, "overlap": True}
    expected = flat(fastkl.average(simulation("relay", topology.ring(3), **options).run(4).models))
    for fault in faults(["cut"], count, **options):
        run = Run(faults=[fault], **options)
        assert_all_have(run, run.play(), expected)


def assert_steps_are_pooled_adamw(run):
    """In each step all members hold the same weights: AdamW's, on the members' gradients. Or the
    members have just changed, and their gradients are dropped. The record says whose were used."""
    model, counted = small_model(), Counter()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0)
    before, members_before = flat(model), tuple(f"site{site}" for site in range(run.size))
    for steps in range(1, run.total + 1):
        (weights, members), *others = run.history[steps].values()
        assert all(torch.equal(weights, w) and members == m for w, m in others), run.struck
        if torch.equal(weights, before):
            returned = run.struck[0].kind == "stall" or len(run.struck) > 1
            assert members != members_before or returned, run.struck
            continue
        before, members_before = weights, members
        sites = [int(name.removeprefix("site")) for name in members]
        pooled = [torch.zeros_like(param) for param in model.parameters()]
        for site in sites:
            if site in run.gradients[steps] or site not in run.history[steps]:
                counted[f"site{site}"] += 1
                optimizer.zero_grad()
                backward(model, 1000 * site + steps - 1)
                for total, param in zip(pooled, model.parameters(), strict=True):
                    total += (site + 1) / sum(other + 1 for other in sites) * param.grad
        for total, param in zip(pooled, model.parameters(), strict=True):
            param.grad = total
        optimizer.step()
        torch.testing.assert_close(weights, flat(model), msg=f"step {steps} after {run.struck}")
    recorded = Counter({name: own["counted"] for name, own in run.result.participation.items()})
    assert recorded == counted, run.struck


@sampled(12)
def test_all_survivors_apply_a_sum_or_none_does(count):
    for fault in faults(["lose"], count, sites=4):
        if fault.at <= 3:
            continue  # The run would wait for it to open.
        run = Run(sites=4, faults=[fault], quorum=3, linger=0)
        found = run.play()
        del found[fault.party]
        assert_all_have(run, found, final_of(run))
        assert_steps_are_pooled_adamw(run)


@pytest.mark.parametrize("seeds", [range(9), pytest.param(range(9, 270), marks=pytest.mark.slow)])
def test_every_rule_finishes_whatever_fails(seeds, tmp_path):
    for seed in seeds:
        draw, name = random.Random(seed), list(OPTIMIZERS)[seed % len(OPTIMIZERS)]
        plan = [
            Fault(draw.choice(["kill", "cut"]), draw.randrange(4), draw.randint(1, 70))
            for _ in range(3)
        ]
        plan.append(Fault("kill", COORDINATOR, draw.randint(1, 150)))
        options = {"quorum": draw.choice([3, 4]), "gossip_every": draw.choice([1, 1, 2])}
        run = Run(name, 4, 8, plan, out=tmp_path / str(seed), **options)
        assert_all_have(run, run.play(), final := final_of(run))
        assert final.isfinite().all()


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 80), marks=pytest.mark.slow)])
def test_the_record_is_exact_whatever_fails(seeds, tmp_path):
    for seed in seeds:
        draw = random.Random(seed)
        plan = [Fault(draw.choice(["kill", "cut"]), k, draw.randint(8, 60)) for k in range(3)]
        plan.append(Fault("kill", COORDINATOR, draw.randint(40, 250)))
        run = Run("relay", 4, 8, plan, quorum=3, out=tmp_path / str(seed))
        assert_all_have(run, run.play(), final_of(run))
        assert_steps_are_pooled_adamw(run)


@sampled(2)
@pytest.mark.parametrize("name", ["relay", "corrected", "qgm"])
def test_a_stalled_site_is_dropped_and_returns_by_itself(name, count):
    for fault in faults(["stall"], count, name):
        run = Run(name, faults=[fault], timeout=0.2)
        found = run.play()
        assert run.result.steps == run.total
        assert all(isinstance(weights, torch.Tensor) for weights in found), (fault, found)
        if name == "relay":
            assert_all_have(run, found, final_of(run))
            assert_steps_are_pooled_adamw(run)
