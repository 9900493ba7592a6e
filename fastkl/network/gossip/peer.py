"""`fastkl.join`, and the calls that a training script makes on its peer."""

import atexit
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from torch import nn

from fastkl import checks, topology
from fastkl.comm import codec
from fastkl.comm.peer import Batch
from fastkl.network.gossip.attendee import Unreachable
from fastkl.network.gossip.meeting_peer import MeetingPeer
from fastkl.network.gossip.meetings import Occasion, RunFinished
from fastkl.network.member import Source
from fastkl.network.sent_log import LogFile
from fastkl.network.uplink import Uplink
from fastkl.topology.graph import Graph

_LOOP = "Loop over peer.batches_until(loader, steps), or while optimizer.steps < steps"


def join(
    folder: Source,
    samples: int | None = None,
    *,
    graph: Callable[[int], Graph] = topology.ring,
    initial_weights: Literal["check", "rank0"] = "check",
    patience: float = 86_400,
    log: LogFile = None,
) -> "JoinedPeer":
    """Connects this site to a network's coordinator, and waits until the run opens.

    It opens once all sites have connected, or the coordinator's `timeout` after a quorum has.
    A site that comes later, or comes back, makes the same call.

    Args:
        folder: This site's folder, from `fastkl network init` or `fastkl.network.create_network`.
        samples: This site's number of training samples. Without it the sites count equally, and
            KLAdam, whose precision grows with the samples, is refused.
        graph: Makes the graph for a number of sites, as `fastkl.topology.ring` does. It is called
            again whenever the members change, and must be the same at every site. RelayAdam sums
            at the coordinator, whatever the graph.
        initial_weights: "check" requires all sites to start from weights that are equal but for
            rounding. "rank0" copies the first site's to the others, whatever they are.
        patience: The seconds for which to keep trying whenever the coordinator can't be reached.
        log: The file that records what is sent. The default is `sent.jsonl` in `folder`.

    Returns:
        This site's peer, to pass to an optimizer as `peer=`.

    Raises:
        ValueError: An argument is invalid, or the folder is damaged.
        TypeError: `graph` is not a function that makes graphs.
        PeerError: The coordinator could not be reached. It is a `fastkl.network.Refused` if the
            site may not take part, and a `fastkl.network.RunFinished` if the run is over.

    Examples:
        >>> model = torch.nn.Linear(3, 1)
        >>> peer = fastkl.join("net/north", samples=500)  # doctest: +SKIP
        >>> optimizer = fastkl.RelayAdam(model.parameters(), peer=peer)  # doctest: +SKIP
    """
    if samples is not None:
        samples = checks.integer("samples (this site's own count)", samples, 0)
    if not callable(graph):
        raise TypeError(
            "graph must be a function of the number of sites present, such as "
            f"fastkl.topology.ring, and not {graph!r}"
        )
    checks.choice("initial_weights", initial_weights, ("check", "rank0"))
    patience, uplink = checks.positive("patience", patience), Uplink(folder, "gossip", log)
    try:
        peer = JoinedPeer(uplink, samples, graph, initial_weights == "rank0", patience)
    except BaseException as error:
        uplink.close(None if isinstance(error, RunFinished) else error)
        raise
    atexit.register(peer._close_at_exit)
    return peer


class JoinedPeer(MeetingPeer):
    """The peer that `fastkl.join` returns. As a context manager, it closes itself at the end.

    Its `graph`, `rank` and `sample_counts` describe the sites that are present, and so change.

    Args:
        uplink: The connection to the coordinator, which is not open yet.
        samples: This site's number of training samples, if it was given.
        graph: Makes the graph for a number of sites.
        copies_weights: Whether all start from the first site's weights.
        patience: The seconds for which to try to reach the coordinator.

    Attributes:
        name: This site's name.
        site: Its number in the network's list of sites, which never changes.
        members: The names of the sites that train together now, in order of rank.
        opening_counts: The samples of each site that was present when the run opened, by name.
            It is the same at every site, also at one that comes later.
    """

    _goal = 0

    def __repr__(self) -> str:
        return f"JoinedPeer({self.name}, client {self.rank} of {self.graph})"

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave(error, on_purpose=True)

    @property
    def all_counts(self) -> dict[str, int | None]:
        """`opening_counts`, and then the samples of each later site, once it has taken a step."""
        return dict(self.scorekeeper.tally.samples)

    @property
    def participation(self) -> dict[str, dict[str, int]]:
        """Who has counted so far, as a [`GossipReport`][fastkl.network.GossipReport] has it."""
        tally = self._tally_so_far()
        return tally.participation(dict.fromkeys([*self.uplink.sites, *tally.samples]))

    def catch_up(self, **objects: Any) -> int:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(f"{name} needs the methods state_dict and load_state_dict")
            codec.outlined(value.state_dict())
        if objects and self._formed_for is not None and self._formed_for is self.replica:
            raise RuntimeError(
                "catch_up() or resume() must come before any step or collective call, "
                "or a site that returns could not make it"
            )
        self._objects |= objects
        with self._guard():
            self._regroup_once()
        return self._steps

    def batches(self, loader: Iterable[Batch], steps: int | None = None) -> Iterator[Batch]:
        batches, jumps = super().batches(loader, steps), self._jumps

        def checked() -> Iterator[Batch]:
            for batch in batches:
                yield batch
                if self._jumps != jumps:
                    raise self._cannot_count_batches()

        return checked()

    def batches_until(self, loader: Iterable[Batch], steps: int) -> Iterator[Batch]:
        batches, self._goal = super().batches_until(loader, steps), steps

        def caught_up() -> Iterator[Batch]:
            self.catch_up()
            yield from batches

        return caught_up()

    def gather(self, value: Any) -> dict[str, Any]:
        """Shares a value with all sites, and with the coordinator. Every site must call it.

        Args:
            value: Numbers, strings, and lists and dicts of them.

        Returns:
            The value of each site that is present, by name.

        Raises:
            PeerError: The run has ended, or the coordinator can't be reached.
        """
        with self._guard():
            found = self._gather("gather()", value, between_steps=True)
        if not self.present:
            self._report_missed("gather()")
        return {self.members[rank]: each for rank, each in found.items()}

    def report(self, value: Any = None, *, model: nn.Module | None = None) -> None:
        """Sends a value, such as this site's scores, to the coordinator. Every site must call it.

        Args:
            value: Numbers, strings, tensors, and lists and dicts of them.
            model: A model that is the same at every site, such as `average`'s. One site sends its
                `state_dict`. If no step follows, it goes to the sites that miss the run's end.

        Raises:
            PeerError: The run has ended, or the coordinator can't be reached.
        """
        with self._guard():
            self._regroup_once()
            while True:
                last = self._attendee.verdict()
                brings = model is not None and last is not None and last.members[0] == self.site
                state = model.state_dict() if model is not None and brings else None
                content = {"value": value, "has_model": model is not None, "model": state}
                verdict = self._meet(Occasion.REPORT, "report()", content)
                if verdict is None or verdict.ok:
                    return

    def close(self) -> None:
        """Tells the coordinator that this site has finished, and waits for the others to.

        While an exception is being handled it only disconnects, and the site counts as away.
        """
        self._leave(sys.exception(), on_purpose=True)

    def _mean_length(self, length: int) -> Callable[[], float]:
        mean = super()._mean_length(length)
        if not self.present:
            raise self._cannot_count_batches()
        return mean

    def _cannot_count_batches(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name} has been away, so a count of batches would put it out of step. {_LOOP}"
        )

    # Leaving.

    def _close_at_exit(self) -> None:
        unfinished = SystemExit() if self._steps < self._goal else None
        self._leave(getattr(sys, "last_value", None) or unfinished, on_purpose=False)

    def _leave(self, error: BaseException | None, on_purpose: bool) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        if self._failure is not None:
            return
        try:
            if error is None and self._attendee.network:
                self._finish(on_purpose)
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.uplink.close(error)

    def _finish(self, on_purpose: bool) -> None:
        attendee = self._attendee
        # The work is done, so a coordinator that has gone for good must not hold this site up.
        attendee.patience = min(attendee.patience, 2 * attendee.timeout)
        try:
            if self._meet(Occasion.FINISH, "close()", on_purpose) is None:
                message = f"{self.name} has left after {self._steps} steps, and the run goes on"
                warnings.warn(message, stacklevel=4)
        except RunFinished:
            pass
        except Unreachable as error:
            warnings.warn(f"while disconnecting: {error}", stacklevel=4)
