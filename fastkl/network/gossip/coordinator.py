"""The coordinator of a gossip network. It relays, adds, and keeps the membership."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastkl import checks
from fastkl.checks import abridged
from fastkl.comm.errors import DivergenceError, PeerError
from fastkl.network.events import Event, Left, Received
from fastkl.network.gossip import parts
from fastkl.network.gossip.meetings import Attendance, Candidacy, Hello, Occasion, Verdict, within
from fastkl.network.gossip.membership import Membership
from fastkl.network.gossip.tally import Tally, missed, require_training
from fastkl.network.hub import Hub
from fastkl.network.member import Source
from fastkl.network.roster import POLL, Roster
from fastkl.network.sent_log import LogFile
from fastkl.network.status import Status
from fastkl.storage import files

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
DEFAULT_TIMEOUT = 300.0
_FILE = "gossip.pt"


@dataclasses.dataclass(frozen=True)
class GossipReport:
    """What the sites have sent to the coordinator with `peer.report`.

    Attributes:
        steps: The number of steps that they had taken.
        values: Each site's value, by name.
        model: The `state_dict` that came with it, or None.
        unfinished: In a run's result, the sites that have not heard of its end.
        participation: For each site, in how many of the steps it "counted", and in how many it was
            "absent", was "late", had a gradient that was "not_finite" under a GradScaler, or had
            one that was "discarded" with its round. Steps before a state that `Checkpoints` did
            not save are "unrecorded". Reasons that never applied are left out.
    """

    steps: int
    values: dict[str, Any]
    model: dict[str, Tensor] | None = dataclasses.field(default=None, repr=False)
    unfinished: tuple[str, ...] = ()
    participation: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class GossipStatus:
    """A gossip network at one moment.

    Attributes:
        steps: The number of steps that have been taken.
        members: The sites that are training.
        connected: The sites that are connected, with those that wait to be let in.
        paused: Whether there are fewer members than the quorum.
        traffic: Each site's bytes and delay.
    """

    steps: int
    members: tuple[str, ...]
    connected: tuple[str, ...]
    paused: bool
    traffic: Status


OnReport = Callable[[GossipReport], object] | None
OnStatus = Callable[[GossipStatus], object] | None
Folder = str | os.PathLike[str] | None


def coordinate(
    folder: Source,
    out: Folder = None,
    *,
    quorum: int | None = None,
    timeout: float | None = None,
    linger: float | None = None,
    on_report: OnReport = None,
    on_status: OnStatus = None,
    log: LogFile = None,
) -> GossipReport:
    """Coordinates the sites that call `fastkl.join`, until they have finished.

    If it is stopped and called again, the run goes on.

    Args:
        folder: The coordinator's folder, from `create_network` or `fastkl network init`.
        out: A folder in which to keep the last report, and the fact that the run has finished.
            Without it, a coordinator that is restarted after the end waits for a new run.
        quorum: How many sites must be present for training to go on. The default is the
            network's, which is all of them unless `create_network` was told otherwise.
        timeout: The seconds for which the others wait for a site before they drop it, 300 by
            default. It must outlast a site's slowest round, evaluation or save.
        linger: The seconds for which to wait after the end for sites that are away, to tell them
            of it. The default is `timeout`.
        on_report: Is given each of the sites' reports. After a restart it may get one again.
        on_status: Is given the state of the network whenever that changes.
        log: The file that records what is sent. The default is `sent.jsonl` in `folder`.

    Returns:
        The run's number of steps, who counted in them, and what the sites reported after the last.

    Raises:
        ValueError: An argument is invalid, or `out` holds another network's run.
        PeerError: A site has stopped the run, because the sites disagree on what they train or
            are out of step, or no site has counted in any step. It is a `DivergenceError` if
            training has diverged.
    """
    hub, stopped = Hub(folder, "gossip", log), None
    try:
        return GossipCoordinator(
            hub, out, quorum=quorum, timeout=timeout, linger=linger,
            on_report=on_report, on_status=on_status,
        ).run()  # fmt: skip
    except PeerError as error:
        stopped = error
        raise
    finally:
        # After any other error the sites wait for the coordinator's return.
        hub.close(stopped, str(stopped))


class GossipCoordinator:
    """What `coordinate` runs, on a hub that it leaves open."""

    def __init__(
        self,
        hub: Hub,
        out: Folder = None,
        *,
        quorum: int | None = None,
        timeout: float | None = None,
        linger: float | None = None,
        on_report: OnReport = None,
        on_status: OnStatus = None,
    ) -> None:
        self._hub, self._on_report, self._on_status = hub, on_report, on_status
        quorum = None if quorum is None else checks.integer("quorum", quorum)
        self._timeout = DEFAULT_TIMEOUT if timeout is None else checks.positive("timeout", timeout)
        linger = self._timeout if linger is None else checks.non_negative("linger", linger)
        roster = self._roster = Roster(lambda: hub.member, linger, quorum=quorum)
        if roster.quorum > (sites := len(roster.eligible)):
            raise ValueError(f"quorum is {roster.quorum}, but there are {sites} sites")
        self._membership = Membership(roster, self._timeout, self._send, self._conclude)
        self._file = None if out is None else Path(out) / _FILE
        self._opening: list[Any] | None = None
        self._samples: dict[int, int | None] = {}
        self._opens_at = math.inf
        self._report, self._finished = GossipReport(0, {}), False
        self._tally = Tally({})
        self._joiner = parts.Joiner()
        self._shown: object = None
        if self._file is not None and self._file.exists():
            self._load(self._file)

    def run(self) -> GossipReport:
        roster, membership = self._roster, self._membership
        tick = min(POLL, self._timeout / 20)
        while not self._finished:
            # All that has arrived counts before any deadline does.
            event = self._hub.next_event(tick)
            while event is not None:
                self._handle(event)
                event = self._hub.next_event(0)
            self._open_if_due()
            membership.advance(time.monotonic())
            self._show()
        self._tell_of_the_end(membership.connected - set(membership.last.members))

        def overtime() -> float:
            """However short the lingering, those who are connected are heard out."""
            return self._timeout if membership.connected else 0

        for wait in roster.lingering(lambda: roster.untold, overtime):
            if (event := self._hub.next_event(min(wait, tick))) is not None:
                self._handle(event)
        if unfinished := roster.named(roster.untold):
            logger.warning("%s have not heard that the run has finished", abridged(unfinished))
        participation = self._tally.participation(roster.names)
        if clauses := missed(participation):
            logger.warning("not every site took part in every step: %s", "; ".join(clauses))
        return dataclasses.replace(self._report, unfinished=unfinished, participation=participation)

    # The sites' messages.

    def _handle(self, event: Event) -> None:
        if isinstance(event, Left):
            heard = self._finished and event.error is None and event.site in self._samples
            self._part(event.site)
            if heard:
                self._roster.told.add(event.site)
                self._save()
        elif isinstance(event, Received):
            try:
                self._receive(event.site, event.value)
            except ValueError as error:
                reason = f"{self._roster.names[event.site]} sent a malformed message: {error}"
                self._hub.drop(event.site, reason, final=True)
                self._part(event.site)

    def _part(self, site: int) -> None:
        self._samples.pop(site, None)
        self._membership.part(site)

    def _receive(self, site: int, message: Any) -> None:
        match message:
            case {"kind": "Hello"}:
                self._greet(site, Hello.unpacked(message))
            case {"kind": "Attendance"} if site in self._samples:
                self._membership.attend(site, _checked_attendance(message))
            case {"kind": "part", "piece": str() | Tensor(), "of": str(), "count": int()}:
                if (whole := self._joiner.whole(site, message)) is not None:
                    self._receive(site, whole)
            case {"kind": "chunk", "network": str(network), "stream": int(stream), "words": words}:
                if not isinstance(words, Tensor) or words.dtype != torch.int32:
                    raise ValueError("a chunk that is not integers")
                self._membership.adder.add(site, network, stream, words)
            case {"kind": "stop", "reason": str(reason), "diverged": bool(diverged)}:
                if site in self._membership.last.members and not self._finished:
                    kind = DivergenceError if diverged else PeerError
                    raise kind(f"{self._roster.names[site]} has stopped the run: {reason}", site)
            case _:
                raise ValueError("one that has no place in gossip")

    def _greet(self, site: int, hello: Hello) -> None:
        last = None if hello.last is None else Verdict.unpacked(hello.last)
        if last is not None and not all(isinstance(each, Tensor) for each in last.total or ()):
            raise ValueError("a Hello whose total is invalid")
        pairs = hello.opening or []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise ValueError("a Hello whose opening is invalid")
        for other in (*(last.members if last else ()), *(other for other, _ in pairs)):
            if type(other) is not int or not 0 <= other < len(self._roster.names):
                raise ValueError("a Hello that names an unknown site")
        for count in (hello.samples, *(count for _, count in pairs)):
            _check_samples(count)
        self._samples[site] = hello.samples
        self._membership.greet(site, last)
        if self._finished:
            self._tell_of_the_end([site])
        elif self._opening is not None:
            self._welcome([site])
        elif hello.opening:
            self._open(hello.opening)

    def _send(self, sites: Iterable[int], message: dict[str, Any]) -> None:
        largest, sites = self._hub.member.largest_message, list(sites)
        for part in parts.cut(within(largest, message), largest) if sites else ():
            self._hub.send(sites, part, message["kind"].lower())

    # The start and the end.

    def _open_if_due(self) -> None:
        if self._opening is not None or len(self._samples) < self._roster.quorum:
            self._opens_at = math.inf
            return
        self._opens_at = min(self._opens_at, time.monotonic() + self._timeout)
        if self._roster.eligible <= self._samples.keys() or time.monotonic() >= self._opens_at:
            self._membership.excused = self._roster.eligible - self._samples.keys()
            self._open([list(pair) for pair in sorted(self._samples.items())])

    def _open(self, opening: list[Any]) -> None:
        self._opening = opening
        self._save()
        self._welcome(self._samples)

    def _welcome(self, sites: Iterable[int]) -> None:
        self._send(sites, {"kind": "open", "opening": self._opening, "timeout": self._timeout})

    def _conclude(self, here: Mapping[int, Attendance]) -> bool:
        first = next(iter(here.values()))
        if first.occasion not in (Occasion.REPORT, Occasion.FINISH):
            return True
        tally = Tally.unpacked(first.tally or {})
        participation = tally.participation(self._roster.names)
        if first.occasion == Occasion.REPORT:
            model = first.value["model"]
            if first.value["has_model"] and model is None:
                return False  # The site that was to bring it is lost.
            values = {self._roster.names[site]: each.value["value"] for site, each in here.items()}
            if self._on_report is not None:
                self._on_report(GossipReport(first.steps, values, model, (), participation))
            if model is None and self._report.steps == first.steps:
                model = self._report.model
            self._report = GossipReport(first.steps, values, model)
        else:
            require_training(participation)
            if self._report.steps != first.steps:
                self._report = GossipReport(first.steps, {})
            self._finished = True
        self._tally = tally
        self._save()
        return True

    def _tell_of_the_end(self, sites: Iterable[int]) -> None:
        end = {"steps": self._report.steps, "model": self._report.model}
        self._send(sites, {"kind": "finished", **end, "tally": self._tally.packed()})

    def _show(self) -> None:
        membership, quorum = self._membership, self._roster.quorum
        present, connected = membership.present, sorted(membership.connected)
        if (now := (membership.steps, present, connected)) == self._shown:
            return
        self._shown, paused = now, len(present) < quorum and not self._finished
        note = f"paused: {len(present)} sites train, and the quorum is {quorum}" if paused else ""
        self._hub.set_round(membership.steps, note)
        if self._on_status is not None:
            members, others = self._roster.named(present), self._roster.named(connected)
            status = GossipStatus(membership.steps, members, others, paused, self._hub.status())
            self._on_status(status)

    # What outlasts a restart.

    def _label(self) -> files.Label:
        return {"run": self._hub.member.network_id, "owner": "coordinator"}

    def _save(self) -> None:
        if self._file is None:
            return
        report, told = self._report, sorted(self._roster.told)
        tally = self._tally.packed()
        content = {"opening": self._opening, "finished": self._finished, "told": told}
        content["report"] = [report.steps, report.values, report.model]
        files.save(self._file, FORMAT_VERSION, {**content, "tally": tally}, self._label())

    def _load(self, file: Path) -> None:
        content, label = files.load(file, FORMAT_VERSION, "remove it: the sites hold the run")
        files.require_label(file, label or {}, self._label())
        self._opening, self._finished = content["opening"], content["finished"]
        self._roster.told, self._report = set(content["told"]), GossipReport(*content["report"])
        unknown = Tally({}, self._report.steps, unrecorded=self._report.steps)  # Release 0.2.0's.
        self._tally = Tally.unpacked(content.get("tally") or unknown.packed())


def _checked_attendance(message: dict[str, Any]) -> Attendance:
    attendance = Attendance.unpacked(message)
    if attendance.occasion in (Occasion.REGROUP, Occasion.REPORT, Occasion.FINISH):
        tally = Tally.unpacked(attendance.tally or {})
        if tally.steps > attendance.steps:
            raise ValueError("a Tally of steps that were not taken")
    match Occasion(attendance.occasion), attendance.value:
        case Occasion.REGROUP, dict(value):
            attendance.value = Candidacy.unpacked(value)
            _check_samples(attendance.value.samples)
        case Occasion.REPORT, {"value": _, "has_model": bool(), "model": dict() | None}:
            pass
        case Occasion.REGROUP | Occasion.REPORT, _:
            raise ValueError("an Attendance whose value is invalid")
    return attendance


def _check_samples(count: Any) -> None:
    if count is not None and (type(count) is not int or count < 0):
        raise ValueError("a number of samples that is not a count")
