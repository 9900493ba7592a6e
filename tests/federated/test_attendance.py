"""The record of who counted, and the accidents that must not stop or spoil a run."""

import errno
import math
import threading
import time
import types

import pytest
import torch
from torch import nn

from fastkl import PeerError
from fastkl.comm import DivergenceError
from fastkl.federated import FedSGD, Privacy
from fastkl.federated.checkpoints import RoundCheckpoints
from fastkl.federated.client import Client
from fastkl.federated.modes.accounting import AccountedMode
from fastkl.federated.screening import Screen
from fastkl.federated.trainer import Trainer
from fastkl.network import Refused, requests
from fastkl.network.sent_log import SentLog
from fastkl.storage import files
from tests.federated.federations import (
    SIZES,
    WHOLE,
    Failing,
    dataset,
    federation,
    network,
    trained,
    weights,
)
from tests.federated.test_network import ALONE, PRIVATE, Party, assert_all_end_with
from tests.network.support import PATIENCE, make_network, until

pytestmark = pytest.mark.filterwarnings("ignore")
FULL = OSError(errno.ENOSPC, "No space left on device")


def not_finite(site):
    data = dataset(site, SIZES[site])
    data.tensors[0].fill_(math.nan)
    return data


def test_every_round_has_its_reason_also_after_a_resume(tmp_path):
    datasets = [dataset(0, SIZES[0]), not_finite(1), Failing(*dataset(2, SIZES[2]).tensors)]
    options = {"datasets": datasets, "folder": tmp_path, "local_epochs": 2}
    next(rounds := federation("FedAvg", **options).run())
    datasets[2].error = PeerError("it is gone")
    next(rounds)
    datasets[2].error = None
    run = trained("FedAvg", **options)
    assert run.attendance == {
        0: {"counted": 4},
        1: {"counted": 0, "not_finite": 4},
        2: {"counted": 3, "absent": 1},
    }
    assert run.epochs_done == pytest.approx(2 * (4 * 24 + 3 * 11) / 72)


def test_a_client_that_is_not_called_or_out_of_budget_is_not_absent(monkeypatch):
    run = federation("FedAvg", participation=0.7, rounds=6)
    turns = sum(0 in round.clients for round in run.run())
    assert run.attendance[0] == {"counted": turns, "not_called": 6 - turns}
    run = federation("FedAvg", **PRIVATE)
    monkeypatch.setattr(run._mode, "can_afford", lambda client, _: client or not run.rounds_done)
    list(run.run())
    assert run.attendance[0] == {"counted": 1, "out_of_budget": 3}


@pytest.mark.parametrize("unit", ["record", "client"])
def test_under_privacy_no_reply_tells_of_a_fault(unit, monkeypatch):
    train, replies = Client._train, []
    monkeypatch.setattr(
        Client, "_train", lambda *a, **k: replies.append(train(*a, **k)) or replies[-1]
    )
    monkeypatch.setattr(Trainer, "step", lambda trainer, *_: trainer.params[0].data.mul_(math.nan))
    with pytest.warns(RuntimeWarning, match="update is not finite"):
        run = trained("FedAvg", privacy=Privacy(unit, 1, 1e-5), **WHOLE)
    assert {tuple(reply) for reply in replies} == {("upload", "spent")}
    assert run.attendance == {key: {"counted": 4} for key in range(3)}


def test_a_secret_cohort_is_neither_shown_nor_saved(tmp_path):
    options = {"privacy": Privacy("client", 1, 1e-5), "participation": 0.5, "rounds": 2}
    run = trained("FedAvg", folder=tmp_path, **options)
    assert (run.attendance, run.epochs_done) == (None, None)
    assert torch.load(tmp_path / "server" / "round-2.pt")["attendance"] == [{}] * 3


@pytest.mark.parametrize(
    ("method", "wild", "record"),
    [
        ("FedAvg", 1, {"counted": 4}),
        ("SCAFFOLD", 99, {"counted": 3, "too_large": 1}),
        (FedSGD(1), 1, {"counted": 3, "too_large": 1}),
    ],
)
def test_wild_gradients_are_left_out_and_a_clean_run_keeps_its_bits(
    method, wild, record, monkeypatch
):
    options = {"batch_size": 3, "sizes": (6, 37)}
    clean = weights(trained(method, **options))
    assert torch.equal(weights(trained(method, max_grad_ratio=10, **options)), clean)
    local_round, gradients, left = Client._local_round, Trainer.gradients, [0]

    def turn(client, context, planned):
        left[0] = wild if (client._index, context.round) == (1, 1) else 0
        return local_round(client, context, planned)

    def scaled(*arguments):
        found, loss = gradients(*arguments)
        left[0] -= 1
        scale = 1e5 if left[0] >= 0 else 1
        return [each * scale for each in found], loss * scale

    monkeypatch.setattr(Client, "_local_round", turn)
    monkeypatch.setattr(Trainer, "gradients", scaled)
    assert (weights(trained(method, **options)) - clean).norm() > clean.norm()
    run = federation(method, max_grad_ratio=10, **options)
    assert max(round.loss for round in run.run()) < 2
    assert (weights(run) - clean).norm() < 0.2 * clean.norm()
    assert run.attendance[1] == record


def test_a_jump_is_wild_whatever_the_weights_until_it_has_lasted():
    model, screen = nn.Linear(1, 1), Screen(10)
    nn.init.constant_(model.weight, 1000)

    def fault(norm):
        screen.begin_round(model)
        screen.zero_if_wild([gradient := torch.tensor([norm])])
        return screen.end_round(gradient, None)

    assert [fault(norm) for norm in (1e5, 1e-6, 5.0)] == ["too_large", None, None]
    assert [fault(150.0) for _ in range(3)] == ["too_large", "too_large", None]


def test_a_jump_is_wild_in_the_first_round_too_until_it_has_lasted():
    nn.init.constant_((model := nn.Linear(1, 1)).weight, 1000)

    def judged(screen, norms):
        screen.begin_round(model)
        kept = [int(screen.zero_if_wild([torch.tensor([norm])])) for norm in norms]
        return kept, screen.end_round(torch.zeros(1), None)

    assert judged(Screen(10), [1e-6, *[20.0] * 8, 300.0, 100.0]) == ([1] * 9 + [0, 1], None)
    screen, rising = Screen(10), [2.0] * 5 + [30.0] * 5
    assert [judged(screen, rising)[1] for _ in range(2)] == ["too_large", None]


def test_privacy_refuses_a_second_bound():
    with pytest.raises(ValueError, match="leave max_grad_ratio out"):
        federation(max_grad_ratio=10, **PRIVATE)


def test_a_slow_site_is_late_in_one_round_and_then_absent(tmp_path, monkeypatch):
    local_round, over = Client._local_round, threading.Event()

    def slow(client, context, planned):
        if client._index == 1:
            over.wait(PATIENCE)
        return local_round(client, context, planned)

    def each(party, number):
        if number == 1:
            until(lambda: party.run.network.status().sites[1].connected)
            party.run.network._at_hub._timeout = 2
        if number == 2:
            party.run.network._at_hub._timeout = PATIENCE
        if number == 4:
            over.set()

    monkeypatch.setattr(Client, "_local_round", slow)
    net = make_network(tmp_path, 2, quorum=1)
    coordinator, first = Party(net, None, each=each, **ALONE), Party(net, 0, **ALONE)
    until(lambda: coordinator.rounds)
    second = Party(net, 1, **ALONE)
    coordinator.result(), first.result(), second.result()
    missed = {"counted": 0, "absent": 3, "late": 1}
    assert coordinator.run.attendance == {0: {"counted": 4}, 1: missed}
    assert (second.run.attendance, first.run.attendance) == ({1: missed}, {0: {"counted": 4}})
    assert first.run.epochs_done == coordinator.run.epochs_done == pytest.approx(4 * 24 / 61)


def test_a_coordinator_that_was_stopped_for_long_blames_no_site(tmp_path, monkeypatch):
    local_round, lost = Client._local_round, [0]

    def stopping(*arguments):
        time.sleep(requests._LONGEST_NAP)
        lost[0] += 10 * PATIENCE
        time.sleep(2 * requests._LONGEST_NAP)
        return local_round(*arguments)

    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + lost[0])
    monkeypatch.setattr(requests, "time", clock)
    monkeypatch.setattr(Client, "_local_round", stopping)
    net = make_network(tmp_path, 1)
    for party in [Party(net, site, rounds=1, **ALONE) for site in (None, 0)]:
        party.result()
    assert lost == [10 * PATIENCE]


def test_a_run_in_which_no_update_counts_fails_at_every_member(tmp_path):
    net = make_network(tmp_path, 2)
    for party in [Party(net, None), *(Party(net, k, data=not_finite(k)) for k in range(2))]:
        with pytest.raises(DivergenceError, match="nothing was trained"):
            party.result()


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (RoundCheckpoints, "save", FULL),
        (SentLog, "message", FULL),
        (Trainer, "update_buffers", MemoryError()),
        (Trainer, "update_buffers", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        (RoundCheckpoints, "claim", ValueError("can't read a checkpoint")),
    ],
)
def test_the_sites_wait_out_an_accident_of_the_coordinator(
    owner, name, error, tmp_path, monkeypatch
):
    expected = weights(trained("FedAvg", model=network(), sizes=SIZES[:2], secure=True))
    method, doomed = getattr(owner, name), []

    def failing(*arguments, **options):
        if threading.current_thread() in doomed:
            raise error
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)
    net = make_network(tmp_path, 2)
    sites = [Party(net, site) for site in range(2)]
    first = Party(net, None, each=lambda *_: doomed.append(threading.current_thread()))
    assert first.job.exception(PATIENCE) is error
    assert_all_end_with(expected, *sites, second := Party(net, None))
    assert second.run.attendance == {key: {"counted": 4} for key in range(2)}


def test_what_no_restart_would_mend_stops_the_sites(tmp_path):
    net = make_network(tmp_path, 1)
    coordinator, site = Party(net, None), Party(net, 0)
    with pytest.raises(PeerError, match=r"has ended the run: .*a round needs 2 sites"):
        site.result()
    assert isinstance(coordinator.job.exception(PATIENCE), ValueError)


def test_a_full_disk_at_one_site_costs_the_others_no_budget(tmp_path, monkeypatch):
    replacing, doomed = files.replacing, []

    def failing(*arguments):
        if threading.current_thread() in doomed:
            raise FULL
        return replacing(*arguments)

    monkeypatch.setattr(files, "replacing", failing)
    net, method = make_network(tmp_path, 2), FedSGD(1)
    parties = [Party(net, site, method, **PRIVATE) for site in (None, 0)]
    full = Party(
        net, 1, method, each=lambda *_: doomed.append(threading.current_thread()), **PRIVATE
    )
    assert full.job.exception(PATIENCE) is FULL
    for party in [*parties, Party(net, 1, method, **PRIVATE)]:
        party.result()
        assert party.run.rounds_done == 4


def test_a_site_that_returns_with_a_smaller_ledger_is_refused(tmp_path, monkeypatch):
    net, options = make_network(tmp_path, 1), PRIVATE | ALONE
    coordinator = Party(net, None, **options)
    Party(net, 0, last=2, **options).result()
    with monkeypatch.context() as patch:
        patch.setattr(AccountedMode, "report_spent", lambda *_: [])
        with pytest.raises(Refused, match="ledger holds less"):
            Party(net, 0, **options).result()
    Party(net, 0, **options).result(), coordinator.result()


@pytest.mark.parametrize(
    ("method", "secure", "frozen", "message"),
    [
        ("FedAvg", False, False, None),
        ("FedAvg", True, True, None),
        ("FedAvg", True, False, "a site's masked update under FedAvg needs a message of 1,"),
        ("SCAFFOLD", False, False, "the model needs a message of 1,"),
    ],
)
def test_a_model_over_the_message_limit_is_refused_before_training(
    method, secure, frozen, message, tmp_path
):
    def model():
        """Of 680 kB."""
        middle = nn.Sequential(nn.Linear(8, 10_000), nn.Linear(10_000, 8))
        return network(middle.requires_grad_(not frozen))

    net = make_network(tmp_path, 2, largest_message=1_000_000)
    options = {"secure": secure, "rounds": 1, **WHOLE}
    for party in [Party(net, site, method, model=model(), **options) for site in (None, 0, 1)]:
        error = party.job.exception(PATIENCE)
        assert error is None if message is None else message in str(error)
