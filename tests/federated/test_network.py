"""Federations over mutual TLS, whose parties are threads that come and go."""

import copy
import shutil
import threading
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from fastkl import PeerError
from fastkl.federated import Balanced, FedAlign, FedSGD, Privacy
from fastkl.federated.client import Client
from fastkl.network import Refused, add_site
from tests.federated import federations
from tests.federated.federations import SIZES, dataset, federation, network, weights
from tests.network.support import PATIENCE, in_thread, make_network, until

pytestmark = pytest.mark.filterwarnings("ignore")

PRIVATE = {"privacy": Privacy("record", 2, 1e-5, seed=0), "batch_size": 99}
ALONE = {"secure": False}
"""One site has nobody to mask with."""
trained = partial(federations.trained, secure=True)


class Party:
    """Runs a member to the end, or until it is killed after round `last`."""

    def __init__(self, net, site, method="FedAvg", *, last=None, each=None, data=None, **options):
        self.rounds, self.run = [], None
        # Threads share torch's random numbers, so the model is built here and has no dropout.
        options = {"model": network(), "timeout": PATIENCE, **options}
        if site is not None:
            options["datasets"] = [data or dataset(site, (*SIZES, 9)[site])]
        folder = net / ("coordinator" if site is None else f"site{site}")

        def work():
            with federation(method, network=folder, **options) as self.run:
                for round in self.run.run():
                    self.rounds.append(round)
                    if each:
                        each(self, round.number)
                    if round.number == last:
                        return None
                return self.run.evaluate(lambda site, _: site)

        self.job = in_thread(work)

    def result(self):
        return self.job.result(PATIENCE)


def assert_all_end_with(expected, *parties):
    for party in parties:
        party.result()
        assert torch.equal(weights(party.run), expected)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("SCAFFOLD", {"participation": 0.7}),
        (FedAlign(order=2), PRIVATE),
        (FedSGD(1), {**PRIVATE, "class_weights": Balanced(3)}),
        ("FedProx", {"secure": False}),
        (FedAlign(order=2), {"secure": False}),
    ],
)
def test_it_equals_the_simulation(method, options, tmp_path):
    simulated = trained(method, model=network(), folder=tmp_path / "simulated", **options)
    net = make_network(tmp_path)
    parties = [Party(net, site, method, **options) for site in (2, 0, None, 1)]
    assert_all_end_with(weights(simulated), *parties)
    assert [party.result() for party in parties] == [{2: 2}, {0: 0}, {0: 0, 1: 1, 2: 2}, {1: 1}]
    assert parties[0].run.class_shares == simulated.class_shares
    if (found := parties[2].run.guarantee) or simulated.guarantee:
        assert found._replace(trusted="") == simulated.guarantee._replace(trusted="")
        assert found.trusted.startswith("the network's authority") == isinstance(method, FedSGD)


def test_sites_whose_inputs_are_token_ids_are_admitted_under_fedalign(tmp_path):
    ids = torch.utils.data.TensorDataset(torch.randint(9, (12, 4)), torch.randint(3, (12,)))
    models = [copy.deepcopy(model) for model in [nn.EmbeddingBag(9, 3)] * 3]
    expected = weights(trained(FedAlign(), model=models.pop(), datasets=[ids], **ALONE))
    net = make_network(tmp_path, 1)
    parties = [
        Party(net, site, FedAlign(), data=ids, model=models.pop(), **ALONE) for site in (0, None)
    ]
    assert_all_end_with(expected, *parties)


class Dying(torch.utils.data.TensorDataset):
    """Its site is killed in the third round, when the others have paid for it."""

    party = None

    def __getitem__(self, index):
        if self.party and len(self.party.rounds) == 2:
            raise KeyboardInterrupt
        return super().__getitem__(index)


@pytest.mark.parametrize("secure", [False, True])
def test_a_killed_site_is_waited_for_and_costs_no_budget(secure, tmp_path):
    options = {**PRIVATE, "secure": secure}
    expected = weights(trained("FedAvg", model=network(), **options))
    net, data = make_network(tmp_path), Dying(*dataset(2, SIZES[2]).tensors)
    data.party = Party(net, 2, data=data, **options)
    parties = [Party(net, site, **options) for site in (None, 0, 1)]
    assert isinstance(data.party.job.exception(PATIENCE), KeyboardInterrupt)
    until(lambda: "waiting for sites: 2 of the 3" in parties[0].run.network.status().note)
    parties.append(Party(net, 2, **options))
    assert_all_end_with(expected, *parties)
    assert [round.number for round in parties[-1].rounds] == [3, 4]
    assert [party.run.guarantee.epsilon for party in parties] == pytest.approx([2] * 4)


@pytest.mark.parametrize(
    ("method", "unit", "secure"),
    [(FedSGD(1), "record", True), ("FedAvg", "client", True), ("FedAvg", "client", False)],
)
def test_a_site_that_fails_again_and_again_spends_nobodys_budget(
    method, unit, secure, tmp_path, monkeypatch
):
    options = {**PRIVATE, "privacy": Privacy(unit, 2, 1e-5, seed=0), "secure": secure}
    expected = weights(trained(method, model=network(), **options))
    local_round, failures = Client._local_round, []

    def failing(client, context, planned):
        if (client._index, context.round) == (2, 1) and len(failures) < 3:
            failures.append(context.round)
            raise MemoryError
        return local_round(client, context, planned)

    monkeypatch.setattr(Client, "_local_round", failing)
    net = make_network(tmp_path)
    parties = [Party(net, site, method, **options) for site in (None, 0, 1)]
    for _ in range(3):
        assert isinstance(Party(net, 2, method, **options).job.exception(PATIENCE), MemoryError)
        until(lambda: "waiting for sites: 2 of the 3" in parties[0].run.network.status().note)
    assert_all_end_with(expected, *parties, Party(net, 2, method, **options))
    assert [party.run.guarantee.epsilon for party in parties] == pytest.approx([2] * 3)


def test_a_restarted_coordinator_resumes_while_its_sites_wait_to_be_scored(tmp_path):
    scores = []

    def score(party, number):
        if party.run.is_server and number == 2:
            return
        found = party.run.evaluate(lambda site, _: number)
        if party.run.is_server:
            scores.append(found)

    expected = weights(trained("SCAFFOLD", model=network()))
    net = make_network(tmp_path)
    sites = [Party(net, site, "SCAFFOLD", each=score) for site in range(3)]
    Party(net, None, "SCAFFOLD", each=score, last=2).result()
    assert_all_end_with(expected, Party(net, None, "SCAFFOLD", each=score), *sites)
    assert scores == [dict.fromkeys(range(3), number) for number in (1, 3, 4)]


def test_frozen_weights_travel_only_when_they_change(tmp_path):
    body = network(nn.Linear(8, 5000), nn.Linear(5000, 8))
    model = partial(copy.deepcopy, nn.Sequential(body[:-1].requires_grad_(False), body[-1]))

    def change(run, number):
        if number == 2:
            run.model[0][2].weight.mul_(2)

    simulated = federation("FedAvg", model=model(), sizes=SIZES[:1], rounds=6)
    for round in simulated.run():
        change(simulated, round.number)
    sent = []

    def each(party, number):
        change(party.run, number)
        if party.run.is_server:
            sent.append(party.run.network.status().sites[0].bytes_to)

    net = make_network(tmp_path, 1)
    parties = [Party(net, site, model=model(), each=each, rounds=6, **ALONE) for site in (None, 0)]
    assert_all_end_with(weights(simulated), *parties)
    layer = 4 * 8 * 5000
    layers_sent = [(after - before) // layer for before, after in pairwise([0, *sent])]
    assert layers_sent == [2, 0, 1, 0, 0, 0]


def test_a_late_site_catches_up_and_is_aligned(tmp_path):
    net, late = make_network(tmp_path, quorum=2), []
    method, options = FedAlign(order=2), {**PRIVATE, "model": network()}

    def bring_in(party, number):
        if number == 2:
            late.append(Party(net, 2, method, **options))
            until(lambda: party.run.network.status().sites[2].connected)

    coordinator = Party(net, None, method, each=bring_in, **PRIVATE)
    sites = [Party(net, site, method, **PRIVATE) for site in (0, 1)]
    coordinator.result()
    assert_all_end_with(weights(coordinator.run), *sites, *late)
    assert [round.clients for round in coordinator.rounds] == [[0, 1]] * 2 + [[0, 1, 2]] * 2
    assert isinstance(late[0].run.model_for(2), nn.Sequential)
    assert 0 < late[0].run.guarantee.epsilon < sites[0].run.guarantee.epsilon


def test_a_site_that_missed_the_end_gets_the_final_model(tmp_path):
    net, gone = make_network(tmp_path, quorum=2), threading.Event()

    def wait_for_all(party, number):
        if number == 1:
            until(lambda: all(site.connected for site in party.run.network.status().sites))
        if number == 2:
            gone.wait(PATIENCE)

    early = Party(net, 2, last=2)
    parties = [Party(net, None, each=wait_for_all), Party(net, 0), Party(net, 1)]
    early.result()
    gone.set()
    until(lambda: "final model" in parties[0].run.network.status().note)
    back = Party(net, 2)
    assert parties[0].result() == {0: 0, 1: 1, 2: 2}
    assert_all_end_with(weights(parties[0].run), *parties, back)
    assert (back.rounds, back.run.rounds_done) == ([], 4)


def test_a_site_on_a_new_machine_with_no_files_has_not_got_its_budget_back(
    tmp_path, another_machine
):
    net, options = make_network(tmp_path, 1), PRIVATE | ALONE
    coordinator, first = Party(net, None, **options), Party(net, 0, last=2, **options)
    first.result()
    shutil.rmtree(net / "site0" / "checkpoints")
    another_machine()
    second = Party(net, 0, **options)
    second.result(), coordinator.result()
    assert second.run.guarantee.epsilon == pytest.approx(2)


def test_a_site_that_is_added_joins_once_the_coordinator_restarts(tmp_path):
    net = make_network(tmp_path, 2)
    sites = [Party(net, site) for site in range(2)]
    Party(net, None, last=2).result()
    add_site(net, "site2")
    parties = [Party(net, None), Party(net, 2), *sites]
    parties[0].result()
    assert_all_end_with(weights(parties[0].run), *parties)
    assert [round.clients for round in parties[0].rounds] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.5}, "the coordinator and site1 disagree on the lr"),
        ({"data": dataset(1, 5)}, "site1's size is 5, but it began the run with 37"),
    ],
)
def test_a_site_that_returns_changed_is_refused_and_the_run_goes_on(options, message, tmp_path):
    expected, net = (
        weights(trained("FedAvg", model=network(), sizes=SIZES[:2])),
        make_network(tmp_path, 2),
    )
    parties = [Party(net, None), Party(net, 0)]
    Party(net, 1, last=1).result()
    with pytest.raises(Refused, match=message):
        Party(net, 1, **options).result()
    assert_all_end_with(expected, Party(net, 1), *parties)


@pytest.mark.parametrize(
    ("request_name", "reply"),
    [
        ("train", None),
        ("train", {"upload": torch.zeros(3), "spent": None}),
        ("train", {"upload": torch.full((181,), torch.nan), "spent": None}),
        ("train", {"upload": torch.zeros(181), "spent": [[-1, 1, 1]]}),
        ("join", {"joins": True, "key": "00" * 32}),
        ("hello", {"size": -1}),
    ],
)
def test_a_malformed_reply_is_refused_and_the_run_goes_on(
    request_name, reply, tmp_path, monkeypatch
):
    honest, faults = Client.answer, [reply]

    def answer(client, request, arguments):
        spoilt = client._index == 0 and request == request_name and faults
        return faults.pop() if spoilt else honest(client, request, arguments)

    options = {"rounds": 1, "secure": request_name == "join"}
    expected = weights(trained("FedAvg", model=network(), sizes=SIZES[:2], **options))
    monkeypatch.setattr(Client, "answer", answer)
    net = make_network(tmp_path, 2)
    parties = [Party(net, None, **options), Party(net, 1, **options)]
    with pytest.raises(PeerError, match=f"site0's reply to '{request_name}' is malformed"):
        Party(net, 0, **options).result()
    assert_all_end_with(expected, Party(net, 0, **options), *parties)


def test_what_can_not_work_is_refused_before_connecting(tmp_path):
    site = make_network(tmp_path) / "site0"
    with pytest.raises(ValueError, match="datasets has 2 entries"):
        federation(sizes=[5, 5], network=site)
    with pytest.raises(ValueError, match="lazy"):
        federation(model=nn.LazyLinear(3), network=site)
