"""The NCCL path's batching, in real processes, against a stand-in. NCCL itself does not run."""

import os
import re
import signal

import pytest
import torch
from torch._C._distributed_c10d import ErrorType

import fastkl
from fastkl import topology
from tests.comm import scripts
from tests.comm.fake_nccl import FakeNccl
from tests.comm.ranks import results, run_ranks
from tests.comm.scripts import advance, client
from tests.comm.test_channels import changing_envelopes
from tests.comm.test_distributed import CASES, LOPSIDED, check_against_simulation
from tests.helpers import Network, assert_identical, flat, saved, shorten_warm_up

WITH_IDLE_ROUNDS = topology.from_rounds(3, [[(0, 1)], [(1, 2)], []])


@pytest.fixture(autouse=True)
def _short_warm_up(monkeypatch):
    shorten_warm_up(monkeypatch, 2)


def every_optimizer(rank, connect, graph, cases):
    fake = FakeNccl(f"gpu {rank}")
    found = scripts.every_optimizer(rank, connect, graph, cases)
    assert (len(fake.groups), fake.timeouts, fake.aborts) == (1, [4 * 60], 0)
    return found


@pytest.mark.parametrize(
    ("graph", "cases"),
    [
        (topology.ring(4), CASES),
        (topology.exponential(4), [("expectation", {}), ("tracking", {})]),
        (WITH_IDLE_ROUNDS, [("natural", {"precision_every": 3}), ("qgm", {})]),
        (LOPSIDED, [("sgp", {})]),
    ],
    ids=["ring", "time-varying", "idle rounds", "directed"],
)
def test_each_optimizer_in_turn_equals_its_simulation(graph, cases, tmp_path):
    found = results(run_ranks(every_optimizer, graph.size, tmp_path, graph, cases))
    check_against_simulation(found, graph, cases)


def counting_batches(rank, connect, gpus, on_failure):
    fake = FakeNccl(gpus[rank])
    with connect(topology.ring(3), on_failure=on_failure) as peer:
        advance(*client("expectation", peer), 5)
    return fake.batches, fake.aborts


@pytest.mark.parametrize(
    ("gpus", "on_failure", "batches"),
    [
        ("abc", "raise", 1 + 5),
        ("abb", "raise", 0),
        (["a", "b", None], "raise", 0),
        ("abc", "continue", 0),
    ],
)
def test_one_batch_a_round_after_the_warm_up_or_none_at_all(gpus, on_failure, batches, tmp_path):
    assert results(run_ranks(counting_batches, 3, tmp_path, gpus, on_failure)) == [(batches, 0)] * 3


def with_changing_envelopes(rank, connect, graph):
    fake = FakeNccl(f"gpu {rank}")
    changing_envelopes(connect(graph))
    return fake.batches


@pytest.mark.parametrize("graph", [topology.ring(3), topology.exponential(3)], ids=str)
def test_lengths_may_differ_by_client_and_round(graph, tmp_path):
    assert results(run_ranks(with_changing_envelopes, 3, tmp_path, graph)) == [1 + 10] * 3


def going_back(rank, connect):
    FakeNccl(f"gpu {rank}")
    model, optimizer = client("expectation", connect(topology.exponential(3)))
    advance(model, optimizer, 3)
    weights, state = saved((model.state_dict(), optimizer.state_dict()))
    for steps in (1, 2, 4):
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        advance(model, optimizer, steps)
    return flat(model)


def test_checkpoints_are_loaded_while_a_batch_is_in_flight(tmp_path):
    found = torch.stack(results(run_ranks(going_back, 3, tmp_path)))
    assert_identical(found, Network("expectation", topology.exponential(3)).run(7).weights())


def fault(rank, connect, name, kind):
    """Rank 2 fails after its headers have gone out, so its neighbours' batches have started."""
    fake = FakeNccl(f"gpu {rank}")
    peer = connect(topology.ring(4))
    model, optimizer = client(name, peer)
    advance(model, optimizer, 3)
    peer._links.timeout = 4 if kind == "stop" else 60
    peer.batches([0])  # A barrier, so that all have this timeout before the fault.

    def fail():
        if kind == "error":
            raise RuntimeError("unhandled system error")
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[kind])

    if rank == 2 and kind == "nan":
        model[0].weight.data[0, 0] = torch.nan
    elif rank == 2 and kind == "watchdog":
        fake.watchdog = ErrorType.TIMEOUT
    elif rank == 2:
        fake.before_batch = fail
    with pytest.raises(fastkl.PeerError) as caught:
        advance(model, optimizer, 10)
    peer.close()
    return f"{caught.typename}: {caught.value}", fake.aborts, flat(model)


FAULTS = {
    "kill": "PeerError: (client 2 is dead|NCCL failed)",
    "stop": "PeerError: client 2 has been silent for 4 s",
    "nan": "DivergenceError: client 2 .*not finite",
    "error": "PeerError: NCCL failed at client 2: .*unhandled system error",
    "watchdog": "PeerError: NCCL failed at client 2: .*watchdog reports TIMEOUT",
}


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("name", ["expectation", "tracking"])
def test_after_a_fault_every_rank_raises_and_aborts_once(name, kind, tmp_path):
    outcomes = run_ranks(fault, 4, tmp_path, name, kind, absent=[2])
    for error, aborts, weights in results(outcomes):
        assert re.match(FAULTS[kind], error)
        assert aborts == 1
        assert weights.isfinite().all()


def unequal_steps(rank, connect, name, how):
    FakeNccl(f"gpu {rank}")
    return scripts.unequal_data(rank, connect, name, how)


@pytest.mark.parametrize("how", ["exit", "average"])
@pytest.mark.parametrize("name", ["expectation", "qgm"])
def test_a_rank_with_steps_left_over_is_told_why_it_stops(name, how, tmp_path):
    outcome = run_ranks(unequal_steps, 2, tmp_path, name, how)[1]
    assert re.match(r"PeerError: client 0 .*peer\.batches\(loader\)", outcome["error"])
