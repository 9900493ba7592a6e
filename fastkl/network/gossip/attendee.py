"""A site's side of the meetings, and its inbox. It connects again whenever it has to."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.profiler import record_function

from fastkl.comm.errors import PeerError
from fastkl.network.errors import Disconnected
from fastkl.network.gossip import parts
from fastkl.network.gossip.meetings import Attendance, Hello, Occasion, RunFinished, Verdict, within
from fastkl.network.gossip.tally import Tally
from fastkl.network.uplink import Uplink

logger = logging.getLogger(__name__)

_REMINDER_SECONDS = 60.0

Key = tuple[str, int, str]
"""A message from another site: the id of the verdict that it follows, its sender, and its name."""


class Unreachable(PeerError):
    """The site has run out of patience with the coordinator."""


class Attendee:
    """Only the training thread calls it.

    Attributes:
        last: The last verdict, or None while this site is not a member.
        network: The id of the verdict that formed the present network.
        inbox: What the other sites have sent.
        opening: Pairs of a site and its samples, for those present when the run opened.
        timeout: The coordinator's.
        patience: The seconds for which to try to reach the coordinator.
    """

    def __init__(
        self, uplink: Uplink, samples: int | None, patience: float, steps: Callable[[], int]
    ) -> None:
        self._uplink, self._samples, self.patience, self._steps = uplink, samples, patience, steps
        self.last: Verdict | None = None
        self.network = ""
        self.inbox: dict[Key, Any] = {}
        self.opening: list[Any] | None = None
        self.timeout = math.inf
        self._pending: Attendance | None = None
        self._then: Callable[[Verdict], None] | None = None
        self._total: list[Tensor] = []
        self._joiner = parts.Joiner()
        self._interrupted = self._late = False
        self._called_after = math.inf
        """The steps after which a member has come to the present meeting with a call."""

    def open(self) -> None:
        """Waits until the run opens."""
        self._connect()
        while self.opening is None:
            self._receive_or_connect()

    # Meetings.

    def attend(
        self,
        occasion: Occasion,
        topic: str,
        steps: int,
        value: Any = None,
        ok: bool = True,
        chunks: int = 0,
        tally: Tally | None = None,
        then: Callable[[Verdict], None] | None = None,
    ) -> None:
        """Comes to a meeting, without waiting for its end. The value must stay as it is.

        `then` is given the verdict, unless this site is dropped.
        """
        assert self._pending is None
        after = None if self.last is None else self.last.id
        counts = None if tally is None else tally.packed()
        self._pending = Attendance(
            after, occasion, topic, steps, ok, self._late, value, chunks, counts
        )
        self._late, self._then = False, then
        self._send(self._pending.packed(), topic)

    def verdict(self) -> Verdict | None:
        """Waits for the end of any meeting that it has come to. None if it has been dropped."""
        if self._pending is not None:
            with record_function("fastkl.wait_for_coordinator"):
                while self._pending is not None:
                    self._receive_or_connect()
        return self.last

    def stop(self, reason: str, diverged: bool) -> None:
        """Asks the coordinator to end the run."""
        self._uplink.send({"kind": "stop", "reason": reason, "diverged": diverged}, what="stop")
        self._uplink.flush()  # Closing with an error discards what is queued.

    # Messages between sites.

    def send(self, sites: Sequence[int], after: str, name: str, value: Any) -> None:
        """The value must stay as it is."""
        self._send([after, name, value], name, sites, copy=False)

    def upload(self, stream: int, words: Tensor) -> None:
        """A chunk of a sum. It is copied, since the next round writes there before it masks."""
        chunk = {"kind": "chunk", "network": self.network, "stream": stream, "words": words}
        self._send(chunk, "masked sum")

    def poll(self) -> None:
        while self._receive(0):
            pass

    def wait(self, what: str, ready: Callable[[], bool]) -> bool:
        """Waits for messages. Returns False once there is no point, or after a silent timeout."""
        with record_function(f"fastkl.wait_for_{what}"):
            while not ready():
                # A member that is in a call sends nothing for a later step.
                if self._interrupted or self._steps() > self._called_after:
                    self.poll()
                    return ready()
                if not self._receive(self.timeout) and not self._interrupted:
                    self._interrupted = self._late = True
        return True

    # The connection.

    def _send(
        self, value: Any, what: str, to: Sequence[int] | None = None, copy: bool = True
    ) -> None:
        for part in parts.cut(value, self._uplink.member.largest_message):
            self._uplink.send(part, to, what, copy and part is value)

    def _receive_or_connect(self) -> None:
        try:
            message = self._uplink.receive()
        except Disconnected as error:
            logger.warning("%s has lost the coordinator: %s", self._uplink.member.name, error)
            self._connect()
        else:
            assert message is not None
            self._handle(*message)

    def _receive(self, timeout: float) -> bool:
        try:
            message = self._uplink.receive(timeout)
        except Disconnected:
            self._interrupted = True
            return False
        if message is not None:
            self._handle(*message)
        return message is not None

    def _connect(self) -> None:
        deadline, member = time.monotonic() + self.patience, self._uplink.member
        trouble = (
            f"{member.name} can't reach the coordinator at {member.address}. If the run has "
            "finished, starting the coordinator again will tell this site so"
        )
        while True:
            left = deadline - time.monotonic()
            if self._uplink.connect(wait=min(left, _REMINDER_SECONDS)):
                break
            if left <= _REMINDER_SECONDS:
                raise Unreachable(trouble)
            logger.warning("%s", trouble)
        self._interrupted = True
        last = None if self.last is None else within(member.largest_message, self.last.packed())
        self._uplink.send(Hello(self._samples, self.opening, last).packed(), what="hello")
        if self._pending is not None:
            self._send(self._pending.packed(), self._pending.topic)

    def _handle(self, sender: int | None, message: Any) -> None:
        try:
            if (message := self._joiner.whole(sender, message)) is None:
                return
        except ValueError:
            message = None  # It is malformed.
        match sender, message:
            case int(site), [str(after), str(name), value]:
                self.inbox[after, site, name] = value
            case int(site), _:
                logger.warning("site %d sent a malformed message, which is ignored", site)
            case None, {"kind": "Verdict"}:
                self._accept(Verdict.unpacked(message))
            case None, {"kind": "total", "words": Tensor() as words}:
                self._total.append(words)
            case None, {"kind": "interrupt"}:
                self._interrupted = True
            case None, {"kind": "called", "steps": int(steps)}:
                self._called_after = steps
            case None, {"kind": "dismiss"}:
                self.last = self._pending = None
                self._interrupted = True
            case None, {"kind": "open", "opening": opening, "timeout": timeout}:
                self.opening, self.timeout = self.opening or opening, timeout
            case None, {"kind": "refuse", "reason": reason}:
                self.last = self._pending = None
                raise ValueError(reason)
            case None, {"kind": "finished", "steps": steps, "model": model, "tally": tally}:
                tally = Tally.unpacked(tally)
                participation = tally.participation(self._uplink.sites)
                raise RunFinished(steps, model, participation, tally.samples)
            case _:
                raise PeerError("the coordinator sent a message that has no place in gossip")

    def _accept(self, verdict: Verdict) -> None:
        assert self._pending is not None
        if self._pending.occasion == Occasion.REGROUP:
            self.network, self._total = verdict.id, []
        lacks_total = False
        if chunks := self._pending.chunks:
            verdict.total, self._total = (verdict.total or self._total) if verdict.ok else None, []
            lacks_total = verdict.ok and len(verdict.total or ()) != chunks
        # Without the total it can't step with the others, so it has to catch up.
        self.last, self._pending, self._interrupted = None if lacks_total else verdict, None, False
        self._called_after = math.inf
        if self._then is not None:
            self._then(verdict)
        current = self.network, verdict.id
        self.inbox = {key: value for key, value in self.inbox.items() if key[0] in current}
