"""A server's requests to sites that come and go."""

from fastkl.comm.server_channel import ServerChannel
from fastkl.network.hub import Hub
from fastkl.network.member import Member, Source, as_member
from fastkl.network.requests import HubMailbox, UplinkMailbox
from fastkl.network.sent_log import LogFile
from fastkl.network.status import Status
from fastkl.network.uplink import Uplink


class NetworkChannel(ServerChannel):
    """Adds who is present to a server's channel. The coordinator is the server.

    All sites begin in `lost`, which changes only in `admit`, `call` and `drop`. If the coordinator
    closes, the sites wait for its return. They stop only after `end_run`, a PeerError or a
    FloatingPointError, which no restart would mend.

    Args:
        member: The coordinator or a site, or its folder.
        timeout: The seconds that a site has for its reply.
        log: The file that records what is sent.
    """

    def __init__(self, member: Source, timeout: float = 3600, *, log: LogFile = None) -> None:
        member = as_member(member)
        self._end: Hub | Uplink
        if member.index is None:
            self._end = Hub(member, "server", log)
            super().__init__(mailbox := HubMailbox(self._end, timeout), True, [])
            self.lost = mailbox.lost
        else:
            self._end = Uplink(member, "server", log)
            super().__init__(UplinkMailbox(self._end), False, [member.index])
        self._names = self.member.sites

    @property
    def member(self) -> Member:
        return self._end.member

    @property
    def _at_hub(self) -> HubMailbox:
        if not isinstance(self._mailbox, HubMailbox):
            raise RuntimeError(f"only the coordinator can do this, and this is {self.member.name}")
        return self._mailbox

    @property
    def hub(self) -> Hub:
        return self._at_hub.hub

    @property
    def uplink(self) -> Uplink:
        if not isinstance(self._end, Uplink):
            raise RuntimeError("only a site can do this, and this is the coordinator")
        return self._end

    @property
    def names(self) -> tuple[str, ...]:
        """The coordinator's sites when it started. A site knows them once it has connected."""
        return self._end.sites if isinstance(self._end, Uplink) else self._names

    @property
    def clients(self) -> int:
        return len(self.names)

    @property
    def revoked(self) -> set[int]:
        return {site for site in self.member.revoked if site < self.clients}

    def set_round(self, number: int, note: str = "") -> None:
        if self.is_server:
            self.hub.set_round(number, note)

    def status(self) -> Status:
        return self.hub.status()

    def admit(self, wait: float) -> list[int]:
        """Takes the sites that have connected since the last call out of `lost`, and returns them.

        It waits up to `wait` seconds if there are none.
        """
        return self._at_hub.admit(wait)

    def drop(self, client: int, reason: str, final: bool = False) -> None:
        """Closes a site's connection. It connects again by itself, unless this is `final`."""
        self._at_hub.drop(client, reason, final)

    def take_late(self) -> set[int]:
        """The sites that have been dropped for not replying in time, since the last call."""
        late, self._at_hub.late = self._at_hub.late, set()
        return late

    def end_run(self, error: Exception) -> None:
        """Closes, and has the sites stop with this error."""
        self.hub.close(error)

    def _label(self, client: int) -> str:
        return self.names[client]
