"""Real processes on loopback."""

import re

import pytest
import torch
from torch import nn

import fastkl
from fastkl import topology
from tests.comm import scripts
from tests.comm.ranks import forked_torchrun, results, run_ranks
from tests.helpers import OPTIMIZERS, Network, assert_identical, flat, shorten_warm_up

RARE = {"precision_every": 3}
CASES = [
    *((name, {}) for name in OPTIMIZERS),
    ("natural", {**RARE, "message_dtype": torch.bfloat16}),
    ("corrected", {**RARE, "gossip_every": 2}),
    ("tracking", {"gossip_every": 2}),
    ("relay", {"message_bits": 4, "max_grad_norm": 0.5, "overlap": True}),
    ("relay", {"message_bits": 8, "gossip_every": 2}),
    ("relay", {"secure": True, "max_grad_norm": 0.5}),
]
LOPSIDED = topology.from_edges(4, [(0, 1), (0, 2), (1, 2), (2, 3), (3, 0)], directed=True)


@pytest.fixture(autouse=True)
def _short_warm_up(monkeypatch):
    shorten_warm_up(monkeypatch, 2)


def check_against_simulation(found, graph, cases, device="cpu"):
    for index, (name, options) in enumerate(cases):
        network = Network(name, graph, device=device, **options).run(5)
        averaged = flat(fastkl.average(network.models)).cpu()
        network.run(6)
        for rank, optimizer in enumerate(network.optimizers):
            weights, mean, sent = found[rank][index]
            assert_identical(weights, network.weights()[rank].cpu())
            torch.testing.assert_close(mean, averaged)
            assert sent == optimizer.bytes_sent


@pytest.mark.parametrize(
    ("graph", "cases"),
    [
        (topology.tree(4), CASES),
        (topology.ring(1), CASES),
        (
            topology.exponential(4),
            [case for case in CASES if case[0] not in ("corrected", "relay")],
        ),
        (LOPSIDED, [("sgp", {})]),
    ],
    ids=["tree", "alone", "time-varying", "directed"],
)
def test_each_optimizer_equals_its_simulation(graph, cases, tmp_path):
    found = results(run_ranks(scripts.every_optimizer, graph.size, tmp_path, graph, cases))
    check_against_simulation(found, graph, cases)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_and_on_gpus(backend, tmp_path):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    found = results(run_ranks(scripts.on_gpus, 2, tmp_path, backend, CASES))
    check_against_simulation(found, topology.ring(2), CASES, "cuda")


def test_an_existing_process_group_is_used_and_left_working(tmp_path):
    assert results(run_ranks(scripts.with_own_group, 2, tmp_path)) == [2, 2]


def test_batch_norm_statistics_stay_local_unless_asked(tmp_path):
    assert results(run_ranks(scripts.batch_norm, 2, tmp_path)) == [[10, 2, 10], [10, 18, 10]]


@pytest.mark.parametrize("name", ["expectation", "corrected", "relay"])
def test_an_overflow_on_one_rank_skips_its_update_alone(name, tmp_path):
    weights, scales = zip(*results(run_ranks(scripts.overflow, 3, tmp_path, name)), strict=True)
    network = Network(name, topology.ring(3))
    for step in range(5):
        for rank, optimizer in enumerate(network.optimizers):
            optimizer.zero_grad()
            if (step, rank) != (2, 1):
                network.models[rank](torch.full((5,), rank + 0.5)).square().sum().backward()
            optimizer.step()
    assert_identical(torch.stack(weights), network.weights())
    assert scales == (256, 128, 256)


FAULTS = {"kill": "is dead", "stop": "has been silent for 4 s", "nan": "not finite"}


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("name", ["expectation", "tracking", "relay"])
def test_every_rank_raises_and_names_the_one_that_failed(name, kind, tmp_path):
    arguments = name, topology.ring(5), kind, 2, "raise"
    for outcome in run_ranks(scripts.fault, 5, tmp_path, *arguments, absent=[2]).values():
        raised = "DivergenceError" if kind == "nan" else "PeerError"
        assert re.match(f"{raised}: client 2 .*{FAULTS[kind]}", outcome["error"])
        assert outcome["blamed"] == 2


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("name", ["natural", "sgp"])
def test_survivors_go_on_even_without_rank_0(name, kind, tmp_path):
    arguments = name, topology.ring(4), kind, 0, "continue"
    outcomes = run_ranks(scripts.fault, 4, tmp_path, *arguments, absent=[0])
    weights, means, lost = zip(*results(outcomes), strict=True)
    assert lost == ([0], [], [0])
    assert "client 1 goes on without 0" in outcomes[1]["warnings"][0]
    torch.testing.assert_close(weights, means, rtol=0, atol=1e-4)


def test_parts_that_are_cut_off_go_on_apart_with_a_warning(tmp_path):
    path = topology.from_edges(5, [(0, 1), (1, 2), (2, 3), (3, 4)])
    arguments = "expectation", path, "kill", 2, "continue"
    outcomes = run_ranks(scripts.fault, 5, tmp_path, *arguments, absent=[2])
    means = [mean for _, mean, _ in results(outcomes)]
    assert [torch.equal(means[0], mean) for mean in means] == [True, True, False, False]
    for rank, outcome in outcomes.items():
        part = [0, 1] if rank < 2 else [3, 4]
        assert f"clients {part} go on apart" in outcome["warnings"][-1]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("model", r"different models: parameter 2 has shape \([34], 7\) against"),
        ("graph", r"disagree on the graph: (ring|star)\(4\) against"),
        ("algorithm", "disagree on the algorithm"),
        ("weights", "start from different weights"),
    ],
)
def test_every_rank_is_told_of_a_mismatch_at_the_start(kind, message, tmp_path):
    for outcome in run_ranks(scripts.mismatch, 4, tmp_path, kind).values():
        assert re.match(f"ValueError: clients . and . .*{message}", outcome["error"])


def test_a_graph_of_another_size_than_the_job(tmp_path):
    for outcome in run_ranks(scripts.wrong_size, 2, tmp_path).values():
        assert "ring(3) has 3 clients, but 2 ranks are running" in outcome["error"]


def test_connect_outside_torchrun_says_what_to_do(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="launch with torchrun"):
        fastkl.connect(topology.ring(2), samples=5)


def test_rank_0s_weights_can_be_taken(tmp_path):
    found = torch.stack(results(run_ranks(scripts.from_rank_0, 4, tmp_path)))
    assert_identical(found, Network("expectation", topology.tree(4)).run(3).weights())


@pytest.mark.parametrize("name", ["expectation", "qgm", "relay"])
def test_unequal_data_finishes_together_through_batches(name, tmp_path):
    assert results(run_ranks(scripts.unequal_data, 2, tmp_path, name, "batches")) == [10, 10]


@pytest.mark.parametrize("how", ["exit", "average"])
@pytest.mark.parametrize("name", ["expectation", "qgm", "relay"])
def test_without_batches_the_error_says_why(name, how, tmp_path):
    outcome = run_ranks(scripts.unequal_data, 2, tmp_path, name, how)[1]
    assert re.match(r"PeerError: client 0 .*peer\.batches\(loader\)", outcome["error"])


@pytest.mark.parametrize("name", ["expectation", "corrected"])
def test_a_group_added_on_every_rank(name, tmp_path):
    found = results(run_ranks(scripts.growing, 3, tmp_path, name))
    network = Network(name, topology.ring(3)).run(3)
    extras = [nn.Parameter(torch.full((20,), float(rank))) for rank in range(3)]
    for optimizer, extra in zip(network.optimizers, extras, strict=True):
        optimizer.add_param_group({"params": [extra]})
    expected = list(zip(network.run(3).weights(), extras, strict=True))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["expectation", "corrected", "relay"])
def test_freezing_unfreezing_and_mixed_memory_formats(name, tmp_path):
    found = results(run_ranks(scripts.thawing, 3, tmp_path, name))
    peers = fastkl.simulate(topology.ring(3), [10, 20, 30])
    assert_identical(found, scripts.thaw(name, peers))


@pytest.mark.parametrize("bits", [32, 8, 4])
def test_chunks_leave_during_the_backward_pass_and_change_no_bit(bits, tmp_path):
    graph = topology.ring(5)
    found = results(run_ranks(scripts.wide, 5, tmp_path, graph, bits))
    expected = scripts.train_wide(fastkl.simulate(graph, [10, 20, 30, 40, 50]), bits)
    assert_identical([weights for weights, _ in found], expected)
    # Client 2 is a leaf, so it waits for no one.
    assert found[2][1] > 0


@pytest.mark.parametrize(
    ("kind", "message"),
    [("lr", "disagree on a hyperparameter"), ("frozen", "train different parameters")],
)
def test_relaying_ranks_that_would_part_stop_before_any_steps(kind, message, tmp_path):
    for outcome in run_ranks(scripts.parting, 4, tmp_path, kind).values():
        assert re.match(f"(Peer|Value)Error: .*{message}", outcome["error"])


def test_a_relaying_rank_that_has_drifted_gets_rank_0s_weights(tmp_path):
    outcomes = run_ranks(scripts.drifting, 3, tmp_path)
    first, *others = results(outcomes)
    assert_identical(others, [first, first])
    assert [len(outcome["warnings"]) for outcome in outcomes.values()] == [0, 0, 1]


def simulated(name, folder, until):
    network = Network(name, topology.ring(3))
    pairs = zip(network.models, network.optimizers, strict=True)
    folders = [fastkl.Checkpoints(folder, *pair) for pair in pairs]
    (start,) = {checkpoints.resume() for checkpoints in folders}
    network.run(until - start)
    for checkpoints in folders:
        checkpoints.save()
    return start, network.weights()


@pytest.mark.parametrize("name", ["expectation", "corrected", "sgp", "relay"])
def test_from_simulation_through_a_kill_in_a_save_and_back(name, tmp_path):
    folder = tmp_path / "checkpoints"
    simulated(name, folder, 4)
    run_ranks(scripts.checkpointed, 3, tmp_path, name, folder, 20, 9, absent=[1])
    assert (folder / "client-0" / "step-9.pt").exists()
    assert (folder / "client-1" / "partial").exists()
    found = results(run_ranks(scripts.checkpointed, 3, tmp_path, name, folder, 13))
    assert [start for start, _ in found] == [6] * 3
    start, weights = simulated(name, folder, 18)
    assert start == 12
    assert_identical(weights, Network(name, topology.ring(3)).run(18).weights())


def test_torchrun_restarts_resume_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINTS", str(tmp_path))
    forked_torchrun(tmp_path, 3, scripts.__file__, restarts=1)
    starts, weights = zip(*(torch.load(tmp_path / f"outcome-{r}") for r in range(3)), strict=True)
    assert starts == (6, 6, 6)
    assert_identical(
        torch.stack(weights), Network("expectation", topology.ring(3)).run(14).weights()
    )
