"""Networks on the loopback interface, whose members are threads of one process."""

import contextlib
import socket
import threading
import time
from concurrent.futures import Future

from fastkl.network import create_network, load_member
from fastkl.network.hub import Hub, Joined
from fastkl.network.uplink import Uplink

PATIENCE = 60
"""The seconds after which a test gives up on something that must happen."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def make_network(tmp_path, sites=3, **settings):
    """Returns the folder of a new network. A number of sites gives site0, site1 and so on."""
    names = [f"site{i}" for i in range(sites)] if isinstance(sites, int) else sites
    create_network(tmp_path / "net", names, f"127.0.0.1:{free_port()}", **settings)
    return tmp_path / "net"


def in_thread(work, *arguments):
    """Returns a Future. The thread is a daemon, so a test that fails does not hang."""
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
    return result


class Gossip:
    """A hub that relays, and the uplinks and proxies that have been made for it."""

    def __init__(self, net):
        self.net, self.hub, self._made = net, Hub(net / "coordinator", "gossip"), []

    def uplink(self, site, address=None):
        self._made.append(Uplink(load_member(self.net / f"site{site}", address), "gossip"))
        return self._made[-1]

    def join(self, site, address=None):
        uplink = self.uplink(site, address)
        assert uplink.connect(wait=PATIENCE)
        assert self.event() == Joined(site, None)
        return uplink

    def proxy(self):
        self._made.insert(0, Proxy(self.hub.member.address))
        return self._made[0]

    def event(self):
        return self.hub.next_event(PATIENCE)

    def close(self):
        for made in (*self._made, self.hub):
            made.close()


class Proxy:
    """A TCP proxy to a loopback address, whose connections can be cut or frozen.

    Give a site `load_member(folder, proxy.address)`.
    """

    def __init__(self, target):
        self._target = "127.0.0.1", int(target.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._open, self._frozen = [], set()
        self.seen = None
        """Set it to a bytearray to collect all that passes."""
        in_thread(self._accept)

    def cut(self):
        """Ends the connections that are open, so that both ends notice."""
        for end in list(self._open):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def freeze(self):
        """The connections that are open pass nothing more, not even their end. New ones work."""
        self._frozen.update(self._open)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for end in (self._listener, *self._open):
            end.close()

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            try:
                far = socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            self._open += near, far
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_thread(self._pass, source, sink)

    def _pass(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**18)) and source not in self._frozen:
                if self.seen is not None:
                    self.seen += data
                sink.sendall(data)
        if source not in self._frozen:
            sink.shutdown(socket.SHUT_WR)
