"""All that is particular to gRPC: one method, which carries bytes both ways under mutual TLS."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fastkl.extras import require
from fastkl.network import frames
from fastkl.network.certificates import COORDINATOR_HOST
from fastkl.network.errors import Disconnected, Refused
from fastkl.network.member import Member, checked_credentials

_SERVICE, _METHOD = "fastkl.Network", "Connect"
_LARGEST_FRAME = frames.LARGEST_HEAD + frames.PREFIX.size
_OPTIONS = [
    ("grpc.max_receive_message_length", _LARGEST_FRAME),
    # A fixed window that fills a long link at once, where gRPC's own starts small and has no bound.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**23),
    ("grpc.http2.max_frame_size", 2**20),
]

Handler = Callable[[bytes, Iterator[bytes], Callable[[], Any]], Iterator[bytes]]
"""Takes the caller's certificate, its frames, and what cancels the call. Gives the frames back."""


def _grpc() -> Any:
    # A DataLoader's workers are forked but never use gRPC, whose handlers would pause its threads.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    return require("grpc", "network")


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
            *_OPTIONS,
            # Otherwise a second coordinator would share the port, and take some of the sites.
            ("grpc.so_reuseport", 0),
            # Frees the socket of a call that was cancelled because its site is gone.
            ("grpc.max_connection_idle_ms", int(2000 * member.timeout) + 10_000),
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
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        grpc, self._address = _grpc(), member.address
        own, authority = checked_credentials(member.folder, member.name)
        options = [
            *_OPTIONS,
            ("grpc.default_authority", COORDINATOR_HOST),
            # The folder alone says where a site dials: no proxy variable or DNS record does.
            ("grpc.enable_http_proxy", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
        ]
        credentials = grpc.ssl_channel_credentials(authority, own.key, own.certificate)
        self._channel = grpc.secure_channel(f"dns:///{member.address}", credentials, options)
        self._call = self._channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(outgoing)

    def frames(self) -> Iterator[bytes]:
        """What the coordinator sends. If the call fails, it raises Refused or Disconnected."""
        grpc = _grpc()
        try:
            yield from self._call
        except grpc.RpcError as error:
            code, details = error.code(), frames.printable(error.details() or "")
            if "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details:
                raise Refused(
                    f"the certificate of {self._address} is foreign or has expired, so this folder "
                    f"is of another network, or that is not its coordinator: {details}"
                ) from None
            if code == grpc.StatusCode.UNIMPLEMENTED:
                raise Refused(f"{self._address} speaks another protocol: {details}") from None
            if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
                raise Refused(f"a frame was past the largest size: {details}") from None
            raise Disconnected(f"no connection to {self._address}: {details}") from None

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self._channel.close()
