"""Whom the coordinator lets in."""

import logging
import threading
from typing import Any, Literal

from fastkl.checks import abridged
from fastkl.network import settings, study
from fastkl.network.certificates import Identity
from fastkl.network.errors import Disconnected, Refused
from fastkl.network.frames import PROTOCOL, RawFrame, printable
from fastkl.network.member import Member, with_current_roster

logger = logging.getLogger(__name__)

Purpose = Literal["server", "gossip", "evaluation", "counts"]
"""How a run trains. Only gossip has messages between sites, and takes new sites as it runs."""
_PURPOSES = {
    "server": "a server method",
    "gossip": "a gossip optimizer",
    "evaluation": "an evaluation",
    "counts": "a count of the images",
}


class Admission:
    """Checks a site's certificate and hello against the coordinator's folder as it is now.

    Attributes:
        member: The coordinator, as of the last `refresh`.
    """

    def __init__(self, member: Member, purpose: Purpose) -> None:
        self.member, self._purpose = with_current_roster(member), purpose
        self._first_sites = len(self.member.sites)
        self._lock = threading.Lock()
        self._complaint = ""

    def refresh(self) -> None:
        """Takes up the sites that have been added, renewed or revoked."""
        with self._lock:
            try:
                self.member, self._complaint = with_current_roster(self.member), ""
            except (OSError, ValueError) as error:
                if self._complaint != str(error):
                    logger.warning("the coordinator keeps its list of sites as it was: %s", error)
                self._complaint = str(error)

    def site_of(self, holder: Identity) -> int:
        """The site's number, if its certificate is still good."""
        member, name = self.member, holder.name
        if name not in member.sites:
            raise Refused(
                f"{name} is not among the coordinator's sites. If it was added, the coordinator "
                f"needs the new {settings.SETTINGS}"
            )
        site = member.sites.index(name)
        if holder.serial != member.serials[site]:
            raise Refused(
                f"the certificate of {name} is not the one that the coordinator lists. Either it "
                f"was revoked by a renewal, or the coordinator needs the new {settings.SETTINGS}"
            )
        if site in member.revoked:
            raise Refused(f"the certificate of {name} has been revoked")
        if lapse := holder.lapse():
            raise Refused(f"the certificate of {name} {lapse}")
        return site

    def check(self, holder: Identity, first: RawFrame) -> tuple[int, dict[str, Any]]:
        """The site's number and its hello."""
        self.refresh()
        member, name, site = self.member, holder.name, self.site_of(holder)
        if (version := first.fields(protocol=int)["protocol"]) != PROTOCOL:
            raise Refused(
                f"{name} speaks version {version} of the protocol, and the coordinator version "
                f"{PROTOCOL}: install the same release of fastkl on both"
            )
        hello = first.fields(name=str, process=str, study=dict, purpose=str, hello=object)
        if hello["name"] != name:
            raise Refused(f"{name} can't pose as {printable(hello['name'], 64)}")
        if first.sender != site:
            raise Refused(f"{name} has place {first.sender} in its list of sites, not {site}")
        # Members start in any order, so one may have gone on to the next study already.
        if keys := study.differences(member.study_digests, hello["study"]):
            raise (Disconnected if "name" in keys else Refused)(
                f"{name} has another study than the coordinator: they differ in "
                f"{printable(abridged(keys))}"
            )
        if hello["purpose"] != self._purpose:
            theirs = _PURPOSES.get(hello["purpose"], "something else")
            error = Disconnected if "counts" in (hello["purpose"], self._purpose) else Refused
            raise error(f"{name} runs {theirs}, but the coordinator {_PURPOSES[self._purpose]}")
        if self._purpose == "server" and site >= self._first_sites:
            raise Refused(f"{name} was added after the coordinator started, which must start again")
        return site, hello
