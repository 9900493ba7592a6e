"""Each refusal names its cause, and the run goes on for everyone else."""

import collections
import contextlib
import datetime
import json
import pickle
import random
import shutil

import grpc
import pytest
import torch

from fastkl.network import (
    Refused,
    add_site,
    certificates,
    frames,
    load_member,
    renew_certificate,
    revoke_site,
    rpc,
)
from fastkl.network.channel import NetworkChannel
from fastkl.network.errors import ProtocolError
from fastkl.network.frames import FrameKind, RawFrame
from fastkl.network.hub import Received
from fastkl.network.messages import Incoming, Outgoing
from fastkl.network.uplink import Uplink
from tests.network.support import PATIENCE, make_network, until

LARGEST = 2**24


@pytest.fixture
def network(gossip, tmp_path):
    """Site 1 is connected throughout, and must still be heard after the test."""
    (study := tmp_path / "study.toml").write_text("rounds = 3\n[method]\nlr = 1.0\nname = 'a'\n")
    network = gossip(2, study=study, largest_message=LARGEST)
    bystander = network.join(1)
    yield network
    bystander.send("still here")
    while (event := network.event()).site != 1:
        assert not isinstance(event, Received)
    assert event == Received(1, "still here")
    assert bystander.receive(0) is None


@contextlib.contextmanager
def days_from_now(days):
    then = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=days)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(certificates, "_now", lambda: then)
        yield


def copy_credentials(source, target):
    for name in ("key.pem", "certificate.pem"):
        shutil.copy(source / name, target / name)


def spoil(network, fault, tmp_path):
    """Gives site 0 a certificate that TLS does not accept."""
    folder = network.net / "site0"
    if fault == "no certificate":
        (folder / "certificate.pem").unlink()
    elif fault == "foreign":
        copy_credentials(make_network(tmp_path / "other") / "site0", folder)
    elif fault == "expired":
        with days_from_now(-3):
            renew_certificate(network.net, "site0", days=1)
    else:
        copy_credentials(network.net / "coordinator", folder)
    return folder


FAULTS = ["no certificate", "foreign", "expired", "can't pose as coordinator"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_site_learns_what_is_wrong_with_its_certificate(network, fault, tmp_path):
    running = network.uplink(0)
    with pytest.raises(Refused, match=fault):
        load_member(spoil(network, fault, tmp_path))
    with pytest.raises(Refused, match=fault):
        running.connect()


@pytest.mark.parametrize("fault", FAULTS)
def test_the_port_refuses_it_too_if_the_site_skips_its_own_check(network, fault, tmp_path):
    folder = spoil(network, fault, tmp_path)
    files = ["authority.pem"] + ["key.pem", "certificate.pem"] * (fault != "no certificate")
    credentials = grpc.ssl_channel_credentials(*[(folder / file).read_bytes() for file in files])
    options = [
        ("grpc.default_authority", "127.0.0.1"),
        ("grpc.enable_http_proxy", 0),
    ]
    with grpc.secure_channel(network.hub.member.address, credentials, options) as channel:
        call = channel.stream_stream("/fastkl.Network/Connect")(iter([]), timeout=PATIENCE)
        with pytest.raises(grpc.RpcError) as caught:
            next(call)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_site_refuses_a_foreign_coordinator(network, tmp_path):
    stranger = load_member(make_network(tmp_path / "other") / "site0", network.hub.member.address)
    with pytest.raises(Refused, match="another network"):
        Uplink(stranger, "gossip").connect(wait=0)


def test_a_site_cannot_pose_as_the_coordinator(gossip):
    network = gossip(2)
    network.hub.close()
    impostor = rpc.Listener(load_member(network.net / "site1"), lambda *_: iter([]))
    with contextlib.closing(impostor), pytest.raises(Refused, match="not its coordinator"):
        network.uplink(0).connect(wait=0)


def refused(uplink, words, caplog):
    with pytest.raises(Refused, match=words):
        uplink.connect(wait=0)
    until(lambda: words in caplog.text)


def test_a_revoked_site_is_thrown_out_and_kept_out(network, caplog):
    uplink = network.join(0)
    revoke_site(network.net, "site0")
    with pytest.raises(Refused, match="has been revoked"):
        uplink.receive(PATIENCE)
    refused(uplink, "has been revoked", caplog)
    assert network.hub.status().sites[0].revoked


def test_a_renewal_revokes_the_old_certificate(network, caplog, tmp_path):
    shutil.copytree(network.net / "site0", tmp_path / "stolen")
    renew_certificate(network.net, "site0")
    refused(Uplink(tmp_path / "stolen", "gossip"), "revoked by a renewal", caplog)


def test_a_certificate_that_expires_ends_its_connection(network):
    renew_certificate(network.net, "site0", days=1)
    uplink = network.join(0)
    with days_from_now(2), pytest.raises(Refused, match="expired on"):
        uplink.receive(PATIENCE)


def test_a_site_that_the_coordinator_has_not_heard_of(network, caplog, tmp_path):
    shutil.copytree(network.net, tmp_path / "elsewhere")
    uplink = Uplink(add_site(tmp_path / "elsewhere", "west"), "gossip")
    refused(uplink, "needs the new network.json", caplog)


@pytest.mark.parametrize(
    ("hello", "words"),
    [
        ({"name": "site1"}, "site0 can't pose as site1"),
        ({"protocol": 1, "study": None}, "version 1 of the protocol"),
        ({"purpose": "server"}, "runs a server method"),
        ({"process": 7}, "malformed message"),
    ],
)
def test_a_wrong_hello(network, caplog, hello, words):
    uplink = network.uplink(0)
    uplink._hello |= hello
    refused(uplink, words, caplog)


def test_a_second_process_with_the_same_folder(network, caplog):
    refused(network.uplink(1), "site1 is connected twice", caplog)


def test_another_study_is_refused_but_another_spelling_is_not(network, caplog):
    study = network.net / "site0/study.toml"
    study.write_text("rounds = 3\nextra = 1\n[method]\nlr = 2.0\nname = 'a'\n")
    refused(network.uplink(0), "another study", caplog)
    assert "[extra, method.lr]" in caplog.text
    study.write_bytes('\ufeff# Ours\r\nmethod = {name = "a", lr = 1}\r\nrounds=3\r\n'.encode())
    network.join(0)


def head(value, kind=FrameKind.HEAD, sender=0, to=None):
    return frames.pack(kind, sender, json.dumps({"to": to, "value": value}).encode())


def tensor(*shape, dtype="uint8"):
    return {"\0tensor": [dtype, shape]}


def chunk(size, kind=FrameKind.CHUNK):
    return frames.pack(kind, 0, bytes(size))


MALFORMED = {
    "no known kind": [b"\xff\0\0"],
    "a frame of no known": [b""],
    "not JSON": [frames.pack(FrameKind.HEAD, 0, pickle.dumps(torch.Size([1])))],
    "text that is not": [frames.pack(FrameKind.HEAD, 0, b"[" * 100_000)],
    "without a valid 'to'": [frames.pack(FrameKind.HEAD, 0, b"[]")],
    "valid dtype": [head(tensor(1, dtype="load"))],
    "dtype and shape": [head(tensor(-1))],
    f"largest_message is {LARGEST}": [head(tensor(2**50))],
    "where the network's largest": [head(tensor(LARGEST), FrameKind.RELAYED_HEAD, to=[1])],
    "not asked for": [chunk(1)],
    "does not fit": [head(tensor(4)), chunk(5)],
    "inside another": [head(tensor(4)), head(1)],
    "chunk that does not": [
        head(tensor(4), FrameKind.RELAYED_HEAD, to=[1]),
        chunk(5, FrameKind.RELAYED_CHUNK),
    ],
    "a tensor without": [head(tensor(1.5), FrameKind.RELAYED_HEAD, to=[1])],
    "does not have": [head(1, FrameKind.RELAYED_HEAD, to=[2])],
    "can't pose as member 1": [head(1, FrameKind.RELAYED_HEAD, sender=1, to=[1])],
    "can't pose as member 65535": [head(1, sender=frames.COORDINATOR)],
    "out of place": [frames.pack(FrameKind.GO, 0)],
    "not a number": [frames.pack(FrameKind.PING, 0)],
    "past the largest size": [chunk(frames.LARGEST_HEAD + 1)],
}


def inject(uplink, raws):
    stream = uplink._connection.stream
    stream._signals += raws
    stream.ping()


def test_a_malformed_message_or_one_past_the_size(network, caplog):
    uplink = network.uplink(0)
    for words, raws in MALFORMED.items():
        assert uplink.connect(wait=PATIENCE)
        inject(uplink, raws)
        with pytest.raises(Refused, match=words):
            uplink.receive(PATIENCE)
    assert caplog.text.count("site0 is refused") == len(MALFORMED) - 1


def test_with_a_server_a_site_may_not_relay_or_speak_unasked(tmp_path):
    net = make_network(tmp_path, 2)
    server, uplink = NetworkChannel(net / "coordinator"), Uplink(net / "site0", "server")
    with contextlib.closing(server), contextlib.closing(uplink):
        uplink.connect()
        uplink.send(1, to=[1])
        with pytest.raises(Refused, match="out of place"):
            uplink.receive(PATIENCE)
        for value in (1, torch.zeros(frames.UNASKED_BYTES)):
            uplink.connect()
            uplink.send(value)
            until(lambda: (server.admit(0), not uplink.connected)[1])
            with pytest.raises(Refused, match="not asked for"):
                uplink.receive(PATIENCE)


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (head(tensor(2**40), sender=frames.COORDINATOR), "largest_message"),
        (head("train", sender=frames.COORDINATOR), "not a request"),
        (head(["train", {}], FrameKind.RELAYED_HEAD, sender=1), "out of place"),
        (b"\xff", "no known kind"),
    ],
    ids=range(4),
)
def test_a_site_refuses_a_coordinators_malformed_message(tmp_path, raw, words):
    net = make_network(tmp_path, 2)

    def handle(certificate, incoming, cancel):
        yield frames.pack(FrameKind.WELCOME, frames.COORDINATOR, b'{"sites": ["site0", "site1"]}')
        yield raw
        collections.deque(incoming, 0)

    mock, site = (
        rpc.Listener(load_member(net / "coordinator"), handle),
        NetworkChannel(net / "site0"),
    )
    with contextlib.closing(mock), contextlib.closing(site), pytest.raises(Refused, match=words):
        site.serve(None)


def test_a_damaged_head_is_refused_or_read_but_never_crashes():
    good = Outgoing({"a": [torch.ones(2, 3), 1.5], "b": torch.ones(0, 7).bool()}, 1024, [1]).head
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        text = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 2)] = rng.choice(
                [b"", b"9" * 19, b"-", b".5", b"[]", b"{}", b"null", b"true", b'"', b"\xff", b",0"]
            )
        try:
            Incoming(RawFrame.parse(frames.pack(FrameKind.HEAD, 0, text)), 1024).allocate()
            outcomes.add("read")
        except ProtocolError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
