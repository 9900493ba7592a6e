"""What a run shows to a log and to the profiler."""

import logging
from collections import Counter

import pytest
from torch.profiler import ProfilerActivity, profile

from fastkl.federated import Privacy
from tests.federated.federations import trained


def test_rare_events_are_info_and_rounds_are_debug(caplog, tmp_path):
    trained(folder=tmp_path, rounds=1)
    with caplog.at_level(logging.DEBUG, "fastkl.federated"):
        trained(folder=tmp_path, rounds=3)
    assert [r.message for r in caplog.records if r.levelno == logging.INFO] == [
        "FedAlign resumes with 3 clients after round 1 of 3, in the privacy mode NoPrivacy",
        "the run has finished after 3 rounds",
    ]
    assert "round 2 of 3 is complete" in caplog.messages
    assert "client 1 takes 5 steps in round 3" in caplog.messages


@pytest.mark.filterwarnings("ignore:with .* clients")
def test_no_log_reveals_a_secret_cohort(caplog):
    def log(seed):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "fastkl"):
            trained("FedAvg", privacy=Privacy("client", 3, 1e-5, seed=seed), participation=0.5)
        return caplog.messages

    assert log(0) == log(1) != []


@pytest.mark.parametrize("secure", [False, True])
def test_the_profiler_keeps_training_and_aggregation_apart(secure):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        trained("FedAvg", rounds=2, secure=secure)
    ranges = [event for event in profiler.events() if event.name.startswith("fastkl.")]
    assert Counter(event.name for event in ranges if event.cpu_parent is None) == {
        "fastkl.local_training": 6,
        "fastkl.aggregate": 8,
        "fastkl.server_update": 2,
    }
