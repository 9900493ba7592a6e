"""Over a network, sums are masked by default, and the coordinator can hand out no false key."""

import json

import pytest

from fastkl import PeerError
from fastkl.federated.client import Client
from fastkl.federated.coordinator import Coordinator
from fastkl.network import load_member
from fastkl.network.signatures import Signer
from fastkl.privacy import Masker
from tests.federated.federations import federation, network, trained, weights
from tests.federated.test_network import Party, assert_all_end_with
from tests.network.support import PATIENCE, make_network, until

pytestmark = pytest.mark.filterwarnings("ignore")


def own_key(signed, net, earlier):
    return {**signed, "key": Masker().public_key.hex() + signed["key"][64:]}


def signed_by(folder):
    def forge(signed, net, earlier):
        key = bytes.fromhex(own_key(signed, net, earlier)["key"])
        return Signer(load_member(net / folder)).signed(key)

    return forge


@pytest.mark.parametrize(
    ("forge", "cause"),
    [
        (own_key, "not the one that it signed"),
        (lambda *_: Masker().public_key.hex(), "without a signature"),
        (signed_by("coordinator"), "the certificate of coordinator"),
        (signed_by("site2"), "the certificate of site2"),
        (signed_by("../other/net/site1"), "no certificate from this network's authority"),
        (lambda signed, net, earlier: earlier, "for another round"),
    ],
)
def test_a_site_uploads_nothing_under_a_key_that_was_swapped(forge, cause, tmp_path, monkeypatch):
    net, honest, first = make_network(tmp_path), Coordinator._call_each, []
    make_network(tmp_path / "other")

    def swapping(server, request, arguments):
        if request == "train":
            keys = list(arguments[0]["keys"])
            first.append(keys[1])
            if len(first) == 2:
                keys[1] = forge(keys[1], net, first[0])
                arguments = {**arguments, 0: {**arguments[0], "keys": keys}}
        return honest(server, request, arguments)

    monkeypatch.setattr(Coordinator, "_call_each", swapping)
    assert uploads_until_refusal(net, cause, monkeypatch) == 1


def uploads_until_refusal(net, cause, monkeypatch):
    """Of site0. It then comes back, so that the others can finish."""
    expected = weights(trained("FedAvg", model=network(), rounds=2, secure=True))
    parties = [Party(net, site, rounds=2) for site in (None, 1, 2)]
    with pytest.raises(PeerError, match=f"client 0 refuses the request 'train': .*{cause}"):
        Party(net, 0, rounds=2).result()
    uploads = (net / "site0" / "sent.jsonl").read_text().count("reply to train")
    monkeypatch.undo()
    assert_all_end_with(expected, Party(net, 0, rounds=2), *parties)
    return uploads


def test_a_key_serves_once_in_a_round_that_is_repeated(tmp_path, monkeypatch):
    honest = Coordinator._collect

    def twice(server, request, keys, **arguments):
        honest(server, request, keys, **arguments)
        again = server._join([0], training=True)
        return honest(server, request, {0: again[0], 1: keys[1]}, **arguments)

    def only_site0(server, request, arguments, call=Coordinator._call_each):
        repeated = request == "train" and len(arguments) == 2
        return call(server, request, {0: arguments[0]} if repeated else arguments)

    monkeypatch.setattr(Coordinator, "_collect", twice)
    monkeypatch.setattr(Coordinator, "_call_each", only_site0)
    assert uploads_until_refusal(make_network(tmp_path), "repeats a key", monkeypatch) == 1


def test_sites_that_are_told_different_sizes_notice(tmp_path):
    net = make_network(tmp_path, 2)
    parties = [Party(net, site, rounds=1) for site in (0, 1, None)]
    assert all(party.result() for party in parties)
    first, second = (party.run._state.masking_keys for party in parties[:2])
    signed = second.published(key := Masker().public_key, (0, (24, 37)))
    assert first.key_of(1, signed, (0, (24, 37))) == key
    with pytest.raises(ValueError, match=r"site1 signed its key for .* other sizes"):
        first.key_of(1, signed, (0, (24, 1)))
    with pytest.raises(ValueError, match="client 2 is not a site"):
        first.key_of(2, signed, (0, (24, 37)))


def test_a_site_that_does_not_sign_is_shut_out_and_stops_no_other(tmp_path, monkeypatch):
    honest, faults = Client.answer, [{"joins": True, "key": Masker().public_key.hex()}]

    def answer(client, request, arguments):
        spoilt = client._index == 0 and request == "join" and faults
        return faults.pop() if spoilt else honest(client, request, arguments)

    monkeypatch.setattr(Client, "answer", answer)
    net = make_network(tmp_path, 2)
    parties = [Party(net, site, rounds=1) for site in (None, 1)]
    with pytest.raises(PeerError, match="site0's reply to 'join' is malformed"):
        Party(net, 0, rounds=1).result()
    parties.append(Party(net, 0, rounds=1))
    assert all(party.result() for party in parties)


def test_one_site_is_never_summed_alone(tmp_path):
    net = make_network(tmp_path, 2, quorum=1)
    parties = [Party(net, site, rounds=1) for site in (None, 0)]
    log = net / "site0" / "sent.jsonl"
    until(lambda: log.exists() and "reply to hello" in log.read_text())
    parties.append(Party(net, 1, rounds=1))
    assert all(party.result() for party in parties)
    assert [round.clients for round in parties[0].rounds] == [[0, 1]]

    alone = make_network(tmp_path / "alone", 1)
    for party in [Party(alone, site) for site in (None, 0)]:
        assert "With secure set to false" in str(party.job.exception(PATIENCE))
    assert "reply to train" not in (alone / "site0" / "sent.jsonl").read_text()


def test_a_run_on_a_network_of_format_1_resumes_unmasked_and_says_so(tmp_path):
    net = make_network(tmp_path, 2)
    for file in net.glob("*/network.json"):
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"format": 1}))
    for party in [Party(net, site, secure=False, last=2) for site in (None, 0, 1)]:
        party.result()
    expected = weights(trained("FedAvg", model=network(), sizes=(24, 37)))
    parties = [Party(net, site) for site in (None, 0, 1)]
    assert_all_end_with(expected, *parties)
    assert [round.number for round in parties[0].rounds] == [3, 4]
    warned = pytest.warns(UserWarning, match="can read each site's updates")
    with warned, pytest.raises(ValueError, match="datasets has 3"):
        federation(sizes=[5] * 3, network=net / "site0")


def test_an_update_that_is_too_large_to_mask_counts_as_zero():
    with pytest.warns(RuntimeWarning, match="update is too large"):
        run = trained("FedAvg", model=network(), lr=1e15, rounds=1, secure=True)
    assert weights(run).equal(weights(federation(model=network())))
