"""The server's channel over a network."""

import json
import threading
import weakref

import pytest
import torch

from fastkl.comm import DivergenceError, PeerError
from fastkl.network import Refused, add_site, load_member, requests, revoke_site
from fastkl.network.channel import NetworkChannel
from fastkl.network.hub import Offered
from fastkl.network.messages import Incoming
from tests.network.support import PATIENCE, Proxy, in_thread, make_network, until

LARGE = 40_000
"""So many float32 values wait for the coordinator's GO."""


class Run:
    """A coordinator, and a thread for each site that serves until it is told to finish."""

    def __init__(self, net, timeout=PATIENCE):
        self.net, self.server = net, NetworkChannel(net / "coordinator", timeout)
        self.sites, self.ends, self.gate, self.asked = {}, {}, threading.Event(), []

    def answer(self, client, request, arguments):
        self.asked.append(request)
        if request == "fail" and client == 1:
            raise ValueError("patient 17 has no label")
        if request == "wait" and client == arguments["who"]:
            self.gate.wait(PATIENCE)
        if "size" in arguments:
            return torch.full([arguments["size"]], float(client))
        return [client, request, arguments]

    def start(self, site, address=None):
        channel = self.sites[site] = NetworkChannel(load_member(self.net / f"site{site}", address))

        def serve():
            try:
                while channel.serve(self.answer)[0] != "finish":
                    pass
            except Exception as error:
                channel.close(error)
                raise
            channel.close()

        self.ends[site] = in_thread(serve)

    def admit(self, *sites):
        admitted = set()
        until(lambda: admitted.update(self.server.admit(0.1)) or admitted >= set(sites))
        assert admitted == set(sites)

    def call(self, request, sites, **arguments):
        return self.server.call(request, dict.fromkeys(sites, arguments), None)

    def close(self):
        self.gate.set()
        for channel in (*self.sites.values(), self.server):
            channel.close()


@pytest.fixture
def started(tmp_path):
    runs = []

    def start(sites=3, reply_timeout=PATIENCE, **settings):
        runs.append(run := Run(make_network(tmp_path, sites, **settings), reply_timeout))
        assert run.server.lost == set(range(sites))
        for site in range(sites):
            run.start(site)
        run.admit(*range(sites))
        return run

    yield start
    for run in runs:
        run.close()


def test_replies_come_in_the_order_of_the_call_and_the_last_is_delivered(started):
    run = started()
    assert (run.server.is_server, run.server.local_clients, run.server.lost) == (True, [], set())
    assert (run.sites[2].is_server, run.sites[2].local_clients) == (False, [2])
    weights = torch.randn(300, 1000)
    replies = list(run.call("train", [2, 0], weights=weights))
    assert [(client, reply[:2]) for client, reply in replies] == [(c, [c, "train"]) for c in (2, 0)]
    assert all(torch.equal(reply[2]["weights"], weights) for _, reply in replies)
    assert [client for client, _ in run.call("finish", [0, 1, 2])] == [0, 1, 2]
    assert [end.result(PATIENCE) for end in run.ends.values()] == [None] * 3


def test_the_coordinator_holds_few_uploads_while_the_first_site_is_slow(started, monkeypatch):
    monkeypatch.setattr(requests, "UPLOADS_IN_FLIGHT", 3)
    run, uploads, most, events = started(8), [], [], []
    allocate, next_event = Incoming.allocate, run.server.hub.next_event

    def watching(timeout):
        # When the next is asked for, the channel has acted on all before it.
        if events.count(Offered) == 7 and not run.gate.is_set():
            held.append(len(uploads))
            run.gate.set()
        events.append(type(event := next_event(timeout)))
        return event

    def counting(message):
        allocate(message)
        if isinstance(message.value, torch.Tensor):
            uploads.append(weakref.ref(message.value))
            most.append(sum(upload() is not None for upload in uploads))

    monkeypatch.setattr(Incoming, "allocate", counting)
    monkeypatch.setattr(run.server.hub, "next_event", watching)
    firsts, held = [], []
    for _, upload in run.call("wait", range(8), who=0, size=LARGE):
        firsts.append(int(upload[0]))
        del upload
    assert firsts == list(range(8))
    assert held == [2]
    assert max(most) <= 4  # A reading thread may not yet have let go of the last one.


def test_a_broadcast_is_one_copy_even_inside_different_arguments(started):
    run, weights, made = started(), torch.ones(5), []

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            made.append(function(*arguments, **options or {}))
            return made[-1]

    with Recording():
        list(run.server.call("start", {c: {"own": c, "all": weights} for c in range(3)}, None))
    addresses = {each.data_ptr() for each in made if isinstance(each, torch.Tensor)}
    assert len(addresses - {weights.data_ptr()}) == 1


def test_a_late_site_is_dropped_and_returns_without_its_old_reply(started, monkeypatch):
    run = started(reply_timeout=PATIENCE)
    calling = run.call("wait", [0, 2, 1], who=1)
    assert [next(calling)[0], next(calling)[0]] == [0, 2]
    waits = []
    monkeypatch.setattr(run.server.hub, "next_event", waits.append)  # As if the time had passed.
    with pytest.warns(UserWarning, match="site1"), pytest.raises(PeerError, match="not reply") as e:
        next(calling)
    monkeypatch.undo()
    assert 0 < waits[0] < PATIENCE
    assert (e.value.rank, run.server.lost) == (1, {1})
    assert (run.server.take_late(), run.server.take_late()) == ({1}, set())
    run.gate.set()
    until(lambda: run.server.status().sites[1].connected)
    with pytest.warns(UserWarning, match="site1"), pytest.raises(PeerError, match="not connected"):
        list(run.call("before it is admitted", [1]))
    run.admit(1)
    assert list(run.call("again", [1])) == [(1, [1, "again", {}])]


def test_a_request_from_an_old_connection_is_not_answered_on_the_new_one(started):
    run = started(2)
    calling = run.call("wait", [0, 1], who=1)
    next(calling)
    calling.close()
    until(lambda: len(run.asked) == 2)
    run.server.hub.send([1], ["stale", {"padding": " " * LARGE}])
    until(lambda: run.server.status().sites[1].bytes_to > LARGE)
    run.server.drop(1, "too slow")
    until(lambda: not run.sites[1].uplink.connected)
    run.gate.set()
    run.admit(1)
    assert list(run.call("hello", [1])) == [(1, [1, "hello", {}])]
    assert "stale" not in run.asked


def test_a_site_that_is_dropped_between_two_replies_gives_none(started):
    run = started()
    calling = run.call("train", [0, 1, 2], size=LARGE)
    next(calling)
    run.server.drop(1, "it makes no sense", final=True)
    with pytest.warns(UserWarning, match="site1"):
        assert next(calling)[0] == 2
    with pytest.raises(PeerError, match="no sense"):
        next(calling)
    assert isinstance(run.ends[1].exception(PATIENCE), Refused)


def test_replies_to_a_call_that_was_left_early_are_thrown_away(started):
    run = started()
    for size in (1, LARGE):
        calling = run.call("old", [0, 1, 2], size=size)
        next(calling)
        calling.close()
        assert [reply[1] for _, reply in run.call("new", [0, 1, 2])] == ["new"] * 3


def test_a_call_cannot_take_the_replies_to_a_later_one(started):
    run = started(2)
    old, new = run.call("old", [0, 1]), run.call("new", [0, 1])
    assert [next(old)[1][1], next(new)[1][1]] == ["old", "new"]
    with pytest.raises(RuntimeError, match="another call"):
        next(old)
    assert next(new) == (1, [1, "new", {}])


def test_of_a_sites_error_only_the_type_arrives(started):
    run = started()
    with pytest.warns(UserWarning, match="site1"), pytest.raises(PeerError) as caught:
        list(run.call("fail", [0, 1, 2]))
    assert "it raised ValueError" in str(caught.value)
    assert "patient" not in str(caught.value)
    assert run.server.lost == {1}


@pytest.mark.parametrize("error", [ValueError("no good"), DivergenceError("no good")])
def test_the_coordinators_error_stops_the_sites(started, error):
    run = started(2)
    (run.server.close if isinstance(error, PeerError) else run.server.end_run)(error)
    for end in run.ends.values():
        heard = end.exception(PATIENCE)
        assert type(heard) is (DivergenceError if isinstance(error, PeerError) else PeerError)
        assert "no good" in str(heard)


@pytest.mark.parametrize("error", [None, KeyboardInterrupt(), OSError(), MemoryError()])
def test_sites_wait_for_a_coordinator_that_stops(started, error):
    run = started(2, timeout=5)
    run.server.close(error)
    run.server = NetworkChannel(run.net / "coordinator")
    run.admit(0, 1)
    assert len(list(run.call("hello", [0, 1]))) == 2


def test_a_site_may_start_first_and_returns_after_a_cut(tmp_path):
    run = Run(make_network(tmp_path, 1, timeout=5))
    run.server.close()
    proxy = Proxy(run.server.member.address)
    run.start(0, proxy.address)
    run.server = NetworkChannel(run.net / "coordinator")
    run.admit(0)
    proxy.cut()
    run.admit(0)
    assert list(run.call("finish", [0])) == [(0, [0, "finish", {}])]
    run.close()
    proxy.close()


def test_revoking_lowers_the_default_quorum_and_adding_waits_for_a_restart(started):
    run = started(timeout=5)
    add_site(run.net, "site3")
    run.start(3)
    assert "must start again" in str(run.ends[3].exception(PATIENCE))
    assert run.server.clients == 3
    revoke_site(run.net, "site1")
    assert "revoked" in str(run.ends[1].exception(PATIENCE))
    assert run.server.admit(0) == []
    assert (run.server.lost, run.server.revoked) == ({1}, {1})
    run.server.close()
    run.server = NetworkChannel(run.net / "coordinator")
    run.start(3)
    run.admit(0, 2, 3)
    list(run.call("hello", [0]))
    assert (run.server.clients, run.sites[0].clients) == (4, 4)


def test_the_status_and_the_logs_say_what_was_sent(started):
    run = started(2)
    run.server.set_round(7, "training")
    list(run.call("train", [1], size=LARGE))
    until(lambda: all(site.delay is not None for site in run.server.status().sites))
    status = run.server.status()
    assert (status.round, status.note, status.quorum) == (7, "training", 2)
    assert [(site.name, site.connected) for site in status.sites] == [
        ("site0", True),
        ("site1", True),
    ]
    assert status.sites[1].bytes_to < status.sites[1].bytes_from - 3 * LARGE
    assert status.sites[0].bytes_from < LARGE < status.sites[1].bytes_from / 4

    def log(name):
        file = run.net / name / "sent.jsonl"
        assert file.stat().st_mode & 0o777 == 0o600
        return [json.loads(line) for line in file.read_text().splitlines()]

    (request,), (hello, reply) = log("coordinator"), log("site1")
    assert (request["to"], request["content"]) == (["site1"], ["train", {"size": LARGE}])
    assert [hello["what"], reply["what"]] == ["connect", "reply to train"]
    assert (reply["to"], reply["content"]) == (["coordinator"], {"tensor": ["float32", [LARGE]]})
    assert 0 < reply["bytes"] - 4 * LARGE < 100
