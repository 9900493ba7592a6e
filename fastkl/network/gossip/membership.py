"""Decides who is a member: when a meeting is over, who is dropped, and who is let in."""

import collections
import functools
import logging
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fastkl.checks import abridged
from fastkl.comm.errors import PeerError
from fastkl.comm.peer import require_same_config
from fastkl.network.gossip.meetings import Attendance, Candidacy, Formation, Occasion, Verdict
from fastkl.network.gossip.sums import Adder
from fastkl.network.roster import Roster

logger = logging.getLogger(__name__)

_LONGEST_GRACE = 10.0
"""After a meeting's deadline, the seconds that those who waited for the culprit get to come."""


class Membership:
    """A state machine without threads or a clock. Tell it what happened, then call `advance`.

    It keeps nothing on disk. After a restart it adopts the newest verdict that a site holds, and
    repeats that to the members who missed it. None can be two behind, since a meeting needs all.

    Args:
        roster: The sites.
        timeout: The seconds for which a meeting waits for a member.
        send: Sends a message to some sites.
        conclude: Is given a meeting of the members before its verdict goes out, and returns
            whether it has succeeded.
    """

    def __init__(
        self,
        roster: Roster,
        timeout: float,
        send: Callable[[Iterable[int], dict[str, Any]], None],
        conclude: Callable[[Mapping[int, Attendance]], bool],
    ) -> None:
        self._roster, self._timeout, self._send, self._conclude = roster, timeout, send, conclude
        self.last = Verdict("none", "none", 0, [])
        self.steps = 0
        self._add_for([])
        self.connected: set[int] = set()
        self.excused: set[int] = set()
        """Sites that a network formed from nothing does not wait for, unless they are connected."""
        self._waiting: dict[int, Attendance] = {}
        self._cut: set[int] = set()
        """Members whose connection has ended. They may yet return to the same meeting."""
        self._gone: set[int] = set()
        """Members whose process has ended, or has forgotten this network."""
        self._done: set[int] = set()
        """Sites that have finished before the others."""
        self._decided = self._broken = self._in_grace = self._called = False
        self._deadline: float | None = None

    @property
    def present(self) -> list[int]:
        return [site for site in self.last.members if site in self.connected - self._gone]

    # What happens.

    def greet(self, site: int, last: Verdict | None) -> None:
        self.connected.add(site)
        self._cut.discard(site)
        self._done.discard(site)
        if last is None:
            self._gone.add(site)
        elif not self._decided and last.number > self.last.number:
            self.last, self._deadline, self._in_grace = last, None, False
        if site in self.last.members:
            self._interrupt()

    def part(self, site: int) -> None:
        self.connected.discard(site)
        self._waiting.pop(site, None)
        self._cut.add(site)
        if site in self.last.members and not self._broken:
            self._interrupt()

    def attend(self, site: int, attendance: Attendance) -> None:
        self._waiting[site] = attendance
        if not self._is_member(site, attendance) or self._broken:
            return
        if not attendance.ok or attendance.occasion == Occasion.FINISH:
            self._interrupt()
        elif attendance.occasion in (Occasion.CALL, Occasion.REPORT) and not self._called:
            # A member that has gone on to another step would wait for this one's message.
            self._called = True
            self._send(self.last.members, {"kind": "called", "steps": attendance.steps})

    def _interrupt(self) -> None:
        """Nobody should go on waiting for a message that may never come."""
        self._broken = True
        self._send(self.last.members, {"kind": "interrupt"})

    # What follows from it.

    def advance(self, now: float) -> None:
        """Raises PeerError if the members are out of step, and the run can't go on."""
        self._answer_those_behind()
        here = {s: a for s, a in sorted(self._waiting.items()) if self._is_member(s, a)}
        candidates = self._with(Occasion.REGROUP)
        awaited = self._roster.eligible.intersection(self.last.members)
        awaited -= self._gone | self._waiting.keys()
        if len((awaited - self._cut) | here.keys() | candidates.keys()) >= self._roster.quorum:
            awaited -= self._cut
        deserted = not (here or awaited - self._cut) and bool(self.last.number or candidates)
        # A call by a site that was dropped is answered once it is known not to be the run's last.
        self._dismiss(
            site
            for site, own in self._waiting.items()
            if site not in here and site not in candidates
            if deserted or any(_trains_on(other, own.steps) for other in here.values())
        )
        if not here:
            if len(candidates) < self._roster.quorum:
                self._deadline, self._in_grace = None, False
                return
            # Any of the absent may hold a later state than these.
            awaited |= (self._roster.eligible - self.excused | self.connected) - candidates.keys()
        if awaited and not self._overdue(now, any(a.late for a in here.values())):
            return
        here = self._in_step(here)
        if here and next(iter(here.values())).occasion != Occasion.REGROUP:
            self._close(here)
        else:
            self._regroup()

    def _is_member(self, site: int, attendance: Attendance) -> bool:
        member = site in self.last.members and site not in self._gone
        return member and attendance.after == self.last.id

    def _with(self, occasion: Occasion) -> dict[int, Attendance]:
        return {s: a for s, a in sorted(self._waiting.items()) if a.occasion == occasion}

    def _answer_those_behind(self) -> None:
        for site, attendance in list(self._waiting.items()):
            if site in self.last.members and attendance.after == self.last.parent:
                del self._waiting[site]
                self._send([site], self.last.packed())
                self._interrupt()
            elif attendance.occasion == Occasion.STEP and not self._is_member(site, attendance):
                self._dismiss([site])

    def _dismiss(self, sites: Iterable[int]) -> None:
        """Tells them that the run goes on without them, so they apply again at their next step."""
        for site in list(sites):
            del self._waiting[site]
            self._gone.add(site)
            self._send([site], {"kind": "dismiss"})

    def _overdue(self, now: float, late: bool) -> bool:
        if self._deadline is None:
            self._deadline = now + self._timeout
        if (late or now >= self._deadline) and not self._in_grace:
            self._deadline, self._in_grace = now + min(self._timeout / 2, _LONGEST_GRACE), True
            self._interrupt()
        return now >= self._deadline

    def _in_step(self, here: dict[int, Attendance]) -> dict[int, Attendance]:
        """Sends away those that have come to another meeting than most."""
        if len(set(map(_place, here.values()))) < 2:
            return here
        finishing = [site for site, a in here.items() if a.occasion == Occasion.FINISH]
        done = {site for site in finishing if here[site].value is True}
        if 2 * len(done) > len(here) and len(self._roster.eligible - done) < self._roster.quorum:
            finishing = []  # The run is over, and it is the rest that are out of step.
        else:
            self._done |= done
        places = {site: _place(a) for site, a in here.items()}
        counts = collections.Counter(p for s, p in places.items() if s not in finishing)
        ranked = counts.most_common(2)
        tied = len(ranked) == 2 and ranked[0][1] == ranked[1][1]
        first = max(here, key=lambda site: (counts[places[site]], here[site].steps))
        for site in [site for site in here if places[site] != places[first]]:
            names = self._roster.names
            reason = (
                f"{names[site]} is out of step: it is in {places[site][1]}, and {names[first]} "
                f"in {places[first][1]}. All must make the same calls after the same steps"
            )
            if tied or len(self._roster.eligible - self._done) < self._roster.quorum:
                raise PeerError(reason, site)
            if site in finishing:
                logger.warning("%s has left after %d steps", names[site], here[site].steps)
                self._dismiss([site])
            else:
                self._refuse(site, reason)
        self._broken = True
        return {site: a for site, a in here.items() if places[site] == places[first]}

    def _refuse(self, site: int, reason: str) -> None:
        logger.warning("%s is refused: %s", self._roster.names[site], reason)
        del self._waiting[site]
        self._gone.add(site)
        self._send([site], {"kind": "refuse", "reason": reason})

    def _close(self, here: dict[int, Attendance]) -> None:
        ok = all(a.ok for a in here.values()) and self._conclude(here)
        broken = self._broken or self.last.broken or not ok or list(here) != self.last.members
        first, total = next(iter(here.values())), None
        if chunks := max(a.chunks for a in here.values()):
            # After any break, a member may lack a chunk of the total that has gone ahead.
            total = self.adder.take(chunks)
            ok = ok and not broken and total is not None
            broken = not ok
        shared = first.occasion in (Occasion.STEP, Occasion.CALL)
        values = [a.value for a in here.values()] if shared else None
        change = broken or bool(self._with(Occasion.REGROUP))
        self._announce(list(here), first.steps, ok=ok, broken=broken, change=change, values=values)
        self.last.total = total if ok else None  # For a member that misses the verdict.

    def _regroup(self) -> None:
        found = {s: (a.steps, a.value) for s, a in self._with(Occasion.REGROUP).items()}
        if len(found) < self._roster.quorum:
            return
        steps = {site: steps for site, (steps, _) in found.items()}
        offers: dict[int, Candidacy] = {site: offer for site, (_, offer) in found.items()}
        donor = self._donor(steps, offers)
        for site, offer in list(offers.items()):
            try:
                names = self._roster.names
                theirs = offers[donor].run_config
                require_same_config(names[site], offer.run_config, names[donor], theirs)
            except (TypeError, ValueError) as error:
                self._refuse(site, str(error))
                del offers[site]
        counts = [offer.samples for offer in offers.values()]
        if len(offers) < self._roster.quorum or set(counts) == {0}:
            return
        state = steps[donor], offers[donor].lineage
        copiers = [
            site
            for site, offer in offers.items()
            if steps[site] or steps[donor] or offer.copies_first
            if (steps[site], offer.lineage) != state or (state == (0, None) and site != donor)
        ]
        in_step = any(offer.in_step for offer in offers.values())
        provisional = not offers[donor].in_step and any(offers[site].in_step for site in copiers)
        present = [names[site] for site in offers]
        keys = [offer.key for offer in offers.values()]
        given = [offer.given_to for site, offer in offers.items() if steps[site] == steps[donor]]
        drops = any(sites not in (None, list(offers)) for sites in given)
        formation = Formation(
            present, counts, steps[donor], donor, copiers, in_step, keys, drops,
            self._waiting[donor].tally or {}, provisional,
        )  # fmt: skip
        logger.info("%s train from step %d", abridged(formation.names), steps[donor])
        self.excused.clear()
        self._announce(list(offers), steps[donor], values=formation.packed())
        self._add_for(list(offers))

    def _add_for(self, members: list[int]) -> None:
        self.adder = Adder(self.last.id, members, functools.partial(self._send, members))

    def _donor(self, steps: Mapping[int, int], offers: Mapping[int, Candidacy]) -> int:
        """The site with the latest state. One that has only a checkpoint can't outvote a member."""
        members = {s for s in offers if self._is_member(s, self._waiting[s]) and offers[s].lineage}
        configs = {site: repr(offer.run_config) for site, offer in offers.items()}
        votes = collections.Counter(configs.values())

        def claim(site: int) -> tuple[int, bool, bool, int]:
            live = offers[site].lineage is not None
            ahead = steps[site] if live or not members else -1
            return ahead, site in members, live, votes[configs[site]]

        return max(offers, key=claim)

    def _announce(self, members: list[int], steps: int, **outcome: Any) -> None:
        for site in sorted(set(self.last.members) - set(members)):
            logger.warning("the run goes on without %s", self._roster.names[site])
        name, number = secrets.token_hex(8), self.last.number + 1
        late = list(self._roster.named(self.connected - self._done - set(members)))
        self.last = Verdict(name, self.last.id, number, members, **outcome, latecomers=late)
        self.steps = steps
        for site in members:
            del self._waiting[site]
        self._cut.clear()
        self._gone.clear()
        self._decided, self._deadline = True, None
        self._broken = self._in_grace = self._called = False
        self._send(members, self.last.packed())


def _place(attendance: Attendance) -> tuple[str, str]:
    if attendance.occasion == Occasion.REGROUP:
        # Without the steps, of which a site whose copying failed has fewer than the rest.
        return attendance.occasion, "step()"
    return attendance.occasion, f"{attendance.topic} after {attendance.steps} steps"


def _trains_on(attendance: Attendance, steps: int) -> bool:
    return attendance.occasion == Occasion.REGROUP or attendance.steps > steps
