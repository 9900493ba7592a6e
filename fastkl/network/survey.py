"""An exchange with no training, in which each site sends the coordinator one message."""

import math
import time
from collections.abc import Collection, Iterator
from typing import Any

from fastkl.network.admission import Purpose
from fastkl.network.errors import Disconnected
from fastkl.network.events import Offered, Received
from fastkl.network.hub import Hub
from fastkl.network.member import Member
from fastkl.network.roster import POLL, Roster
from fastkl.network.uplink import Uplink

_PATIENCE = 300.0


def tell(site: Member, purpose: Purpose, value: Any) -> None:
    """Returns once the coordinator has confirmed that it has the value."""
    uplink = Uplink(site, purpose)
    try:
        while True:
            uplink.connect()
            uplink.send(value, what=purpose)
            try:
                uplink.receive()
                return
            except Disconnected:
                continue
    finally:
        uplink.close()


def collect(
    coordinator: Member, purpose: Purpose, timeout: float | None, heard: Collection[str] = ()
) -> Iterator[tuple[str, Any]]:
    """Yields each site's name and message, and confirms it once the caller asks for the next.

    It ends when all have been heard, or `timeout` after a quorum has. A site may be heard twice.
    """
    hub = Hub(coordinator, purpose)
    roster, deadline = Roster(lambda: hub.member, 0), math.inf
    roster.told.update(site for site, name in enumerate(roster.names) if name in heard)
    try:
        while roster.untold and (now := time.monotonic()) < deadline:
            if len(roster.told) >= roster.quorum:
                deadline = min(deadline, now + (timeout or _PATIENCE))
            match hub.next_event(POLL):
                case Offered(site):
                    hub.grant(site)
                case Received(site, value):
                    yield roster.names[site], value
                    roster.told.add(site)
                    hub.send([site], True, "receipt")
    finally:
        hub.close()
