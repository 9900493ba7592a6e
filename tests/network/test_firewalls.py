"""Proxies, the name that TLS sends, and how long a stalled link is kept."""

import base64
import contextlib
import logging
import os
import socket
import ssl

import pytest
from cryptography import x509

from fastkl.network import Refused, create_network, load_member, renew_certificate, rpc
from fastkl.network.hub import Hub, Received
from fastkl.network.proxy import Proxy
from fastkl.network.uplink import Uplink
from tests.network import support
from tests.network.support import PATIENCE, free_port, in_thread
from tests.training.command import fails

HOST = "study.fastkl.test"
"""No resolver knows it, and no test asks one: only `Tunnel` is given it."""


class Tunnel(support.Proxy):
    """An HTTP proxy that leads every CONNECT to one loopback address, if its `status` is 200."""

    def __init__(self, target):
        self.requests, self.status = [], 200
        super().__init__(target)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            with near.makefile("rb", 0) as lines:
                self.requests.append(
                    [line.decode().strip() for line in iter(lines.readline, b"\r\n")]
                )
            near.sendall(b"HTTP/1.1 %d So\r\n\r\n" % self.status)
            self._open.append(near)
            if self.status == 200:
                self._open.append(far := socket.create_connection(self._target))
                in_thread(self._pass, near, far)
                in_thread(self._pass, far, near)


@pytest.fixture
def keep():
    with contextlib.ExitStack() as stack:
        yield lambda made: stack.enter_context(contextlib.closing(made))


@pytest.fixture
def net(tmp_path):
    return tmp_path / "net"


@pytest.fixture
def start(net, keep):
    """Makes a network for that host, whose coordinator is behind NAT on the loopback interface."""

    def make(host=HOST, **settings):
        create_network(net, ["north", "east"], f"{host}:7443", **settings)
        return serve(net, keep)

    return make


def serve(net, keep):
    return keep(Hub(load_member(net / "coordinator", f"127.0.0.1:{free_port()}"), "gossip"))


def assert_heard(member, hub):
    with contextlib.closing(Uplink(member, "gossip")) as uplink:
        assert uplink.connect(wait=0)
        uplink.send("here")
        assert [hub.next_event(PATIENCE) for _ in range(2)][1] == Received(0, "here")


def name_in_client_hello(seen):
    """As OpenSSL reads it."""
    names, context, incoming = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = lambda _, name, __: names.append(name)
    incoming.write(bytes(seen))
    with pytest.raises(ssl.SSLError):
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    (name,) = names
    return name


@pytest.mark.parametrize(
    ("host", "sent"),
    [
        (HOST, HOST),
        ("Study_1.Fastkl.TEST.", "study_1.fastkl.test"),
        ("192.0.2.1", None),
        ("[2001:DB8:0::1]", None),
        ("[::ffff:192.0.2.1]", None),
    ],
)
def test_tls_names_the_networks_host_also_through_a_forwarder(start, net, keep, host, sent):
    hub = start(host)
    forwarder = keep(support.Proxy(hub.member.address))
    forwarder.seen = bytearray()
    assert_heard(load_member(net / "north", forwarder.address), hub)
    assert name_in_client_hello(forwarder.seen) == sent
    assert b"fastkl.invalid" not in forwarder.seen


@pytest.mark.parametrize("released", [False, True])
def test_a_renewed_coordinator_keeps_its_name(net, keep, monkeypatch, released):
    with monkeypatch.context() as patch:
        if released:  # The authority of release 0.2.0 has no alternative name.
            add = x509.CertificateBuilder.add_extension

            def add_unless_the_host(builder, extension, critical):
                skip = extension == x509.SubjectAlternativeName([x509.DNSName(HOST)])
                return builder if skip else add(builder, extension, critical)

            patch.setattr(x509.CertificateBuilder, "add_extension", add_unless_the_host)
        create_network(net, ["north"], f"{HOST}:7443")
    renew_certificate(net, "coordinator")
    hub = serve(net, keep)
    forwarder = keep(support.Proxy(hub.member.address))
    forwarder.seen = bytearray()
    assert_heard(load_member(net / "north", forwarder.address), hub)
    expected = "coordinator.fastkl.invalid" if released else HOST
    assert name_in_client_hello(forwarder.seen) == expected


def test_a_site_that_is_named_after_the_host_cannot_pose_as_the_coordinator(net, keep):
    create_network(net, ["north", HOST], f"{HOST}:7443")
    address = f"127.0.0.1:{free_port()}"
    keep(rpc.Listener(load_member(net / HOST, address), lambda *_: iter([])))
    with pytest.raises(Refused, match="not its coordinator"):
        keep(Uplink(load_member(net / "north", address), "gossip")).connect(wait=0)


def test_a_site_dials_through_a_proxy_which_resolves_the_name(start, net, keep, monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    hub = start()
    tunnel = keep(Tunnel(hub.member.address))
    tunnel.seen = bytearray()
    assert_heard(load_member(net / "north", proxy=f"http://{tunnel.address}"), hub)
    (request,) = tunnel.requests
    assert request[0].split()[:2] == ["CONNECT", f"{HOST}:7443"]
    assert not any("Authorization" in line for line in request)
    assert name_in_client_hello(tunnel.seen) == HOST


def test_the_environment_chooses_no_proxy(start, net, keep, monkeypatch):
    hub = start()
    tunnel = keep(Tunnel(hub.member.address))
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{tunnel.address}")
    monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY", tunnel.address)
    monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES", "127.0.0.0/8")
    assert_heard(load_member(net / "north", hub.member.address), hub)
    assert tunnel.requests == []


def test_a_proxys_answers_are_named_and_its_password_never_is(start, net, keep, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    hub = start()
    tunnel = keep(Tunnel(hub.member.address))
    member = load_member(net / "north", proxy=f"http://ann:s3cret%25@{tunnel.address}/")
    token = base64.b64encode(b"ann:s3cret%").decode()
    uplink, said = keep(Uplink(member, "gossip")), [repr(member)]
    for tunnel.status, words in (403, "does not allow this host"), (407, "user and password"):
        with pytest.raises(
            Refused, match=f"{tunnel.address}.* {tunnel.status}: .*{words}"
        ) as error:
            uplink.connect()
        said.append(str(error.value))
    tunnel.status = 503  # The coordinator is not up yet.
    assert not uplink.connect(wait=0)
    assert f"through the proxy {tunnel.address}" in caplog.text
    tunnel.status = 200
    assert_heard(member, hub)
    assert f"Proxy-Authorization: Basic {token}" in tunnel.requests[-1]
    said += caplog.text, *capfd.readouterr(), (net / "north" / "sent.jsonl").read_text()
    assert not any(secret in text for text in said for secret in ("s3cret", token))


@pytest.mark.parametrize(
    ("url", "address", "credentials"),
    [
        ("HTTP://proxy", "proxy:80", None),
        ("http://[::1]:3128/", "[::1]:3128", None),
        ("http://WARD\\ann:p@ss:/#é@proxy:8080", "proxy:8080", "WARD\\ann:p@ss:/#é"),
        ("http://ann%40ward:a%0Ab@proxy:8080", "proxy:8080", "ann@ward:a\nb"),
    ],
)
def test_a_proxys_url(url, address, credentials):
    token = f"Basic {base64.b64encode(credentials.encode()).decode()}" if credentials else ""
    assert Proxy.parse(url) == Proxy(address, token)


@pytest.mark.parametrize(
    "url",
    ["", "a:s3cret@proxy:1", "socks5://a:s3cret@proxy", "http://a:s3cret", "http://a:s3cret@p:0"],
)
def test_join_refuses_a_bad_proxy_without_repeating_it(net, url):
    create_network(net, ["north"], "127.0.0.1:7443")
    said = fails("join", net / "north", "--root=images", f"--proxy={url}")
    assert "the proxy must be http://HOST:PORT" in said
    assert "s3cret" not in said


def test_the_coordinator_takes_no_proxy(net):
    create_network(net, ["north"], "127.0.0.1:7443")
    with pytest.raises(ValueError, match="takes no proxy"):
        load_member(net / "coordinator", proxy="http://127.0.0.1:3128")


def user_timeouts(port):
    """TCP_USER_TIMEOUT in seconds, at both ends of this process's connections to the port."""
    found = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(number), socket.AF_INET6, 0) as end:
            if (port,) in (end.getpeername()[1:2], end.getsockname()[1:2]):
                found.append(end.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) / 1000)
    return found


@pytest.mark.parametrize(("silence", "expected"), [(30, 70), (3600, 7210), (1e9, 2147483.646)])
def test_tcp_outwaits_the_heartbeat_at_both_ends(start, net, keep, silence, expected):
    hub = start(timeout=silence)
    assert keep(Uplink(load_member(net / "north", hub.member.address), "gossip")).connect(wait=0)
    assert user_timeouts(hub.port) == [expected] * 2
