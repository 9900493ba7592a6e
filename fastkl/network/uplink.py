"""A site's end of the network: its one connection, which it opens itself."""

import atexit
import logging
import math
import secrets
import threading
import time
from collections.abc import Iterable
from typing import Any

from fastkl.network import frames, settings
from fastkl.network.admission import Purpose
from fastkl.network.connection import Connection, Delivered
from fastkl.network.errors import Disconnected, Refused
from fastkl.network.frames import Ending
from fastkl.network.member import Source, as_member
from fastkl.network.messages import Outgoing
from fastkl.network.sent_log import LogFile, SentLog
from fastkl.network.stream import ending_of, ping_interval

__all__ = ["Delivered", "Uplink"]

logger = logging.getLogger(__name__)

_FIRST_PAUSE = 0.05


class Uplink:
    """Connects a site to the coordinator, again and again if need be.

    Args:
        member: The site, or its folder.
        purpose: How the run trains. The coordinator must say the same.
        log: The file that records what is sent.

    Attributes:
        member: The site.
        sites: The sites' names. Once it has connected they are the coordinator's, which may have
            more than the site's folder.
    """

    def __init__(self, member: Source, purpose: Purpose, log: LogFile = None) -> None:
        self.member = as_member(member)
        if self.member.is_coordinator:
            raise ValueError(f"{self.member.folder} is the coordinator's folder, not a site's")
        self.sites = self.member.sites
        self._log = SentLog(self.member, log)
        self._hello = {
            "protocol": frames.PROTOCOL,
            "name": self.member.name,
            "process": secrets.token_hex(16),
            "study": self.member.study_digests,
            "purpose": purpose,
        }
        self._connection: Connection | None = None
        self._closed = threading.Event()
        self._complaint = ""
        atexit.register(self.close)

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.error is None

    def connect(self, hello: Any = None, wait: float = math.inf) -> bool:
        """Opens a new connection, in place of any other. It tries until the coordinator answers.

        Args:
            hello: JSON values, which the coordinator gets with the news that the site has joined.
            wait: The seconds after which to start no further attempt.

        Returns:
            Whether it is connected.

        Raises:
            Refused: If the coordinator refuses this site, or this site the coordinator.
            PeerError: If the coordinator is closing the run with an error.
            RuntimeError: If the uplink is closed.
        """
        if (old := self._connection) is not None and old.welcomed and old.error is not None:
            logger.info("%s has lost its connection: %s", self.member.name, old.error)
        self.disconnect()
        deadline, pause = time.monotonic() + wait, _FIRST_PAUSE
        while not self._closed.is_set():
            connection = self._connection = Connection(self.member, {**self._hello, "hello": hello})
            try:
                self._accept(connection.wait_for_welcome(), hello, connection)
                return True
            except Disconnected as error:
                if self._complaint != str(error):
                    logger.info("%s is waiting for the coordinator: %s", self.member.name, error)
                self._complaint = str(error)
            if time.monotonic() + pause > deadline:
                return False
            self._closed.wait(pause)
            pause = min(2 * pause, ping_interval(self.member.timeout))
        raise RuntimeError(f"the connection of {self.member.name} is closed")

    def send(
        self, value: Any, to: Iterable[int] | None = None, what: str = "message", copy: bool = True
    ) -> None:
        """Queues a message. It is lost if either end is not connected, or soon will not be.

        Args:
            value: JSON values and tensors.
            to: The sites to relay it to. By default it is for the coordinator.
            what: Its name in the log.
            copy: If False, the tensors must stay as they are until `flush` has returned.
        """
        sites = None if to is None else sorted(set(map(int, to)))
        message = Outgoing(value, self.member.largest_message, sites, copy)
        if (connection := self._connection) is None or connection.error or sites == []:
            return
        names = [settings.COORDINATOR] if sites is None else [self._name(site) for site in sites]
        self._log.message(what, names, message)
        connection.stream.send(message, relayed=sites is not None)

    def flush(self) -> None:
        """Waits until all that is queued has been sent, or the connection has ended."""
        if (connection := self._connection) is not None:
            connection.stream.flush()

    def receive(self, timeout: float = math.inf) -> Delivered | None:
        """The oldest message, or None if none comes within `timeout`.

        Those that have arrived are handed over before the error that ended their connection.

        Raises:
            Disconnected: If there is no connection. `connect` opens another.
            Refused: If the coordinator has refused the site.
            PeerError: If the coordinator has closed the run with an error.
        """
        if (connection := self._connection) is None:
            raise Disconnected(f"{self.member.name} is not connected")
        return connection.receive(timeout)

    def disconnect(self) -> None:
        """Breaks the connection at once."""
        if (connection := self._connection) is not None:
            connection.abort(Disconnected(f"{self.member.name} has disconnected"))

    def close(self, error: BaseException | None = None) -> None:
        """Delivers what is queued, and leaves. Of an error only the type is sent."""
        atexit.unregister(self.close)
        self._closed.set()
        if (connection := self._connection) is None:
            return
        if error is None:
            connection.close(Ending.CLOSED, "")
        else:
            connection.close(ending_of(error), f"it raised {type(error).__name__}")

    def _accept(self, sites: tuple[str, ...], hello: Any, connection: Connection) -> None:
        name, own = self.member.name, self.member.sites
        size = connection.hello_bytes
        self._log.record("connect", [settings.COORDINATOR], size, content=hello)
        if sites[: len(own)] != own:
            self.disconnect()
            raise Refused(f"the coordinator's list of sites does not begin with {name}'s: {own}")
        self.sites, self._complaint = sites, ""
        logger.info("%s has connected to %s", name, self.member.address)

    def _name(self, site: int) -> str:
        """One that was added since this site connected has only its number."""
        return self.sites[site] if 0 <= site < len(self.sites) else f"site {site}"
