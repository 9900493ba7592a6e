"""All that is particular to gRPC: one method, which carries bytes both ways under mutual TLS."""

import concurrent.futures
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fastkl.extras import require
from fastkl.network import certificates, frames, proxy
from fastkl.network.errors import Disconnected, Refused
from fastkl.network.member import Member, checked_credentials

_SERVICE, _METHOD = "fastkl.Network", "Connect"
_LARGEST_FRAME = frames.LARGEST_HEAD + frames.PREFIX.size
_LONGEST_MS = 2**31 - 2
"""gRPC's longest time that does not mean never."""
_PROXY_STATUS = re.compile("HTTP proxy returned response code ([0-9]+)")

Handler = Callable[[bytes, Iterator[bytes], Callable[[], Any]], Iterator[bytes]]
"""Takes the caller's certificate, its frames, and what cancels the call. Gives the frames back."""


def _grpc() -> Any:
    # A DataLoader's workers are forked but never use gRPC, whose handlers would pause its threads.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    return require("grpc", "network")


def _patience_ms(member: Member) -> int:
    """Longer than the heartbeat allows, so that the heartbeat alone decides what is dead."""
    return int(min(2000 * member.timeout + 10_000, _LONGEST_MS))


def _options(member: Member) -> list[tuple[str, Any]]:
    return [
        ("grpc.max_receive_message_length", _LARGEST_FRAME),
        # A fixed window fills a long link at once, where gRPC's own starts small and has no bound.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 2**23),
        ("grpc.http2.max_frame_size", 2**20),
        # Together these set TCP_USER_TIMEOUT. Without them a stalled link is dropped after 20 s by
        # a gRPC server, and after about 15 minutes by a client's kernel.
        ("grpc.keepalive_time_ms", _LONGEST_MS),
        ("grpc.keepalive_timeout_ms", _patience_ms(member)),
        ("grpc.http2.ping_timeout_ms", _patience_ms(member)),
    ]


def _route(member: Member) -> tuple[str, list[tuple[str, Any]]]:
    """The address to open a connection to, and the options that lead on from there."""
    if member.proxy is None:
        return member.address, []
    # What grpc.http_proxy comes down to. That option itself gives way to the variable no_proxy.
    options = [("grpc.http_connect_server", member.address)]
    if authorization := member.proxy.authorization:
        options.append(("grpc.http_connect_headers", f"Proxy-Authorization:{authorization}"))
    return member.proxy.address, options


class _DaemonThreads(concurrent.futures.Executor):
    """A thread for each call. A pool's threads would keep Python from ever exiting."""

    def submit(self, work: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(work(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="fastkl-send", daemon=True).start()
        return future


class Listener:
    """The coordinator's port, open to those who hold a certificate from its authority."""

    def __init__(self, member: Member, handle: Handler) -> None:
        grpc = _grpc()

        def connect(requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
            (certificate,) = context.auth_context()["x509_pem_cert"]
            return handle(certificate, _until_broken(requests), context.cancel)

        def _until_broken(requests: Iterator[bytes]) -> Iterator[bytes]:
            try:
                yield from requests
            except grpc.RpcError:
                return

        own, authority = checked_credentials(member.folder, member.name)
        methods = {_METHOD: grpc.stream_stream_rpc_method_handler(connect)}
        options = [
            *_options(member),
            # Otherwise a second coordinator would share the port, and take some of the sites.
            ("grpc.so_reuseport", 0),
            # Frees the socket of a call that was cancelled because its site is gone.
            ("grpc.max_connection_idle_ms", _patience_ms(member)),
            ("grpc.max_concurrent_streams", 1),
        ]
        self._server = grpc.server(
            _DaemonThreads(),
            [grpc.method_handlers_generic_handler(_SERVICE, methods)],
            options=options,
        )
        credentials = grpc.ssl_server_credentials([own], authority, require_client_auth=True)
        try:
            self.port: int = self._server.add_secure_port(member.address, credentials)
        except RuntimeError as error:
            raise OSError(
                f"can't listen on {member.address}: another program, such as another coordinator, "
                "has the port, or the address is not one that this user may take on this host"
            ) from error
        self._server.start()

    def close(self) -> None:
        self._server.stop(None)


class Call:
    """One attempt of a site's to reach the coordinator, on a connection of its own."""

    def __init__(self, member: Member, outgoing: Iterator[bytes]) -> None:
        # A site says itself why a connection ended. The coordinator keeps gRPC's own lines, which
        # alone record the certificates that TLS has refused.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        grpc, self._address = _grpc(), member.address
        self._through = f" through the proxy {member.proxy.address}" if member.proxy else ""
        own, authority = checked_credentials(member.folder, member.name)
        target, onward = _route(member)
        options = [
            *_options(member),
            *onward,
            # gRPC sends the name that it verifies as the SNI, or no SNI if it is an IP address.
            ("grpc.default_authority", certificates.coordinator_host(authority)),
            # The member alone says where a site dials: no proxy variable or DNS record does.
            ("grpc.enable_http_proxy", 0),
            ("grpc.address_http_proxy_enabled_addresses", ""),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
        ]
        credentials = grpc.ssl_channel_credentials(authority, own.key, own.certificate)
        self._channel = grpc.secure_channel(f"dns:///{target}", credentials, options)
        self._call = self._channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(outgoing)

    def frames(self) -> Iterator[bytes]:
        """What the coordinator sends. If the call fails, it raises Refused or Disconnected."""
        grpc = _grpc()
        try:
            yield from self._call
        except grpc.RpcError as error:
            code, details = error.code(), frames.printable(error.details() or "")
            route = self._address + self._through
            if (status := _PROXY_STATUS.search(details)) and (why := proxy.refusal(int(status[1]))):
                raise Refused(f"can't reach {route}, which answers {status[1]}: {why}") from None
            if "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details:
                raise Refused(
                    f"the certificate of {self._address} is foreign or has expired, so this folder "
                    "is of another network, or that is not its coordinator but, say, a firewall "
                    f"that decrypts TLS: {details}"
                ) from None
            if code == grpc.StatusCode.UNIMPLEMENTED:
                raise Refused(f"{self._address} speaks another protocol: {details}") from None
            if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
                raise Refused(f"a frame was past the largest size: {details}") from None
            raise Disconnected(f"no connection to {route}: {details}") from None

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self._channel.close()
