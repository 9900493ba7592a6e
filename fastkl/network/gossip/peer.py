"""A site that gossips through a coordinator, among members that come and go."""

import atexit
import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from fastkl import checks, topology
from fastkl.checks import abridged
from fastkl.comm import averaging
from fastkl.comm.delivery import Received
from fastkl.comm.elastic import ElasticPeer, Replica, RoundFailed
from fastkl.comm.envelope import Envelope, Exchange
from fastkl.comm.errors import DivergenceError, PeerError, restated
from fastkl.comm.peer import Batch, RunConfig, checked_graph, require_same_config
from fastkl.comm.reduction import Digests, Reduction, checksum, require_same_digests
from fastkl.copying import Model, copy_model
from fastkl.graph import Graph
from fastkl.network.gossip import packing, transfers
from fastkl.network.gossip.attendee import Attendee, Unreachable
from fastkl.network.gossip.meetings import Candidacy, Formation, Occasion, RunFinished, Verdict
from fastkl.network.gossip.transfers import Envelopes, Mailbox, RelayedTransfer
from fastkl.network.member import Source
from fastkl.network.sent_log import LogFile
from fastkl.network.uplink import Uplink
from fastkl.reparametrisations import refresh_derived_weights, settle_spectral_norms
from fastkl.tensors import assign, named_tensors, require_initialised

logger = logging.getLogger(__name__)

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
            again whenever the members change, and must be the same at every site.
        initial_weights: "check" requires all sites to start from equal weights. "rank0" copies
            the first site's to the others.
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
        return JoinedPeer(uplink, samples, graph, initial_weights == "rank0", patience)
    except BaseException as error:
        uplink.close(None if isinstance(error, RunFinished) else error)
        raise


class JoinedPeer(ElasticPeer):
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

    def __init__(
        self,
        uplink: Uplink,
        samples: int | None,
        graph: Callable[[int], Graph],
        copies_weights: bool,
        patience: float,
    ) -> None:
        assert uplink.member.index is not None
        self.uplink, self.name, self.site = uplink, uplink.member.name, uplink.member.index
        self.network_id = uplink.member.network_id
        self._samples, self._make_graph, self._copies_weights = samples, graph, copies_weights
        self._graphs: dict[int, Graph] = {}
        self._attendee = Attendee(uplink, samples, patience)
        self._attendee.open()
        opening = dict(self._attendee.opening or ())
        self.opening_counts = {uplink.sites[site]: count for site, count in opening.items()}
        # Until the first network is formed, so that an optimizer can be built.
        counts = dict(sorted({**opening, self.site: samples}.items()))
        super().__init__(self._graph_of(len(counts)), 0, None, "raise")
        self._take_places(list(counts), [uplink.sites[s] for s in counts], list(counts.values()))
        self._objects: dict[str, Any] = {}
        self._formed_for: Replica | None = None
        self._lineage: str | None = None
        self._restarted = True
        self._behind = False
        """Whether the others are inside a step that this site has yet to reach."""
        self._jumps = self._goal = 0
        self._sent = self._missed = False
        self._failure: BaseException | None = None
        self._closed = False
        atexit.register(self._close_at_exit)

    def __repr__(self) -> str:
        return f"JoinedPeer({self.name}, client {self.rank} of {self.graph})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave(error, on_purpose=True)

    @property
    def present(self) -> bool:
        """False from when this site learns that it has been dropped, until its next step."""
        return self._attendee.last is not None and not self._behind

    # What a training script calls.

    def catch_up(self, **objects: Any) -> int:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(f"{name} needs the methods state_dict and load_state_dict")
            packing.pack(value.state_dict())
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
            found = self._gather(Occasion.CALL, "gather()", value)
        self._warn_if_absent("gather()")
        return {self._name_of(site): each for site, each in found.items()}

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

    def average(self, model: Model) -> Model:
        require_initialised(model)
        averaged = copy_model(model)
        averaged.zero_grad()
        self._set_to_mean("average()", averaged, named_tensors(averaged))
        refresh_derived_weights(averaged)
        return averaged

    def average_buffers(self, model: nn.Module) -> None:
        require_initialised(model)
        self._set_to_mean("average_buffers()", model, dict(model.named_buffers()))

    def close(self) -> None:
        """Tells the coordinator that this site has finished, and waits for the others to.

        While an exception is being handled it only disconnects, and the site counts as away.
        """
        self._leave(sys.exception(), on_purpose=True)

    def _set_to_mean(self, topic: str, model: nn.Module, candidates: dict[str, Tensor]) -> None:
        def gather(value: Any) -> dict[int, Any]:
            return self._gather(Occasion.CALL, topic, value)

        with self._guard():
            tensors = averaging.tensors_to_average(self.site, model, candidates, gather)
            while self.present:
                found = None
                with contextlib.suppress(RoundFailed):
                    found = transfers.means(self._mailbox_now(), tensors)
                verdict = self._meet(Occasion.CALL, topic, ok=found is not None)
                if verdict is not None and verdict.ok:
                    for tensor, mean in zip(tensors, found or (), strict=True):
                        assign(tensor, mean)
                    settle_spectral_norms(model)
                    return
        self._warn_if_absent(topic)

    def _warn_if_absent(self, topic: str) -> None:
        if not self.present:
            warnings.warn(
                f"{self.name} has missed {topic}, so the result is its own alone. "
                "It takes part again from its next step",
                stacklevel=3,
            )

    def _mean_length(self, length: int) -> Callable[[], float]:
        with self._guard():
            lengths = self._gather(Occasion.CALL, "batches()", length)
        if not self.present:
            raise self._cannot_count_batches()
        return lambda: sum(lengths.values()) / len(lengths)

    def _cannot_count_batches(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name} has been away, so a count of batches would put it out of step. {_LOOP}"
        )

    # Meetings.

    @property
    def _steps(self) -> int:
        return 0 if self.replica is None else self.replica.steps

    def _meet(
        self, occasion: Occasion, topic: str, value: Any = None, ok: bool = True
    ) -> Verdict | None:
        """None if the others go on without this site."""
        if self._behind or (self._attendee.verdict() is None and occasion == Occasion.STEP):
            return None
        self._attendee.attend(occasion, topic, self._steps, value, ok)
        return self._attendee.verdict()

    def _gather(self, occasion: Occasion, topic: str, value: Any) -> dict[int, Any]:
        """By site. One that has been dropped gets only its own."""
        if occasion == Occasion.CALL:
            self._regroup_once()
        if (verdict := self._meet(occasion, topic, value)) is None:
            return {self.site: value}
        return dict(zip(verdict.members, verdict.values, strict=True))

    def _mailbox_now(self) -> Mailbox:
        last = self._attendee.last
        assert last is not None
        return Mailbox(self._attendee, last.id, last.members, self.site)

    def _name_of(self, site: int) -> str:
        return self.members[self._sites.index(site)]

    @property
    def _intact(self) -> bool:
        """Whether all the graph's clients are members, and no message is known to be lost."""
        last = self._attendee.last
        return last is not None and not last.broken and not self._restarted

    # Changes of members.

    def _regroup_once(self) -> None:
        if self.replica is None:
            raise RuntimeError(
                "build the optimizer before any collective call: "
                "a site that returns needs it to catch up"
            )
        if self._formed_for is not self.replica:
            self._regroup(in_step=False)

    def _regroup(self, in_step: bool) -> None:
        """Forms a network with those present, until one has brought all of them up to date."""
        attendee, replica, self._behind = self._attendee, self.replica, False
        assert replica is not None
        if self._formed_for is not replica:
            replica.check_objects(self._objects)
        while True:
            run_config = {
                **replica.run_config(),
                "graph": self._graph_of(len(self.opening_counts)).digest,
                "use of samples=": self._samples is not None,
                "initial_weights": self._copies_weights,
                "objects to copy": sorted(self._objects),
            }
            offer = Candidacy(
                self._samples, run_config, self._lineage, in_step, self._copies_weights
            )
            formed = self._meet(Occasion.REGROUP, "a change of members", offer.packed())
            assert formed is not None
            formation = Formation.unpacked(formed.values)
            copied = self._copy_state(replica, formed, formation)
            # Those that copy may have another step count than the rest until they have succeeded.
            attendee.attend(Occasion.STEP, "the copying of state", formation.steps, ok=copied)
            if (verdict := attendee.verdict()) is not None and not verdict.change:
                break
        self._take_places(formed.members, formation.names, formation.counts)
        self._behind = formation.in_step and not in_step
        replica.follow_members()
        self._formed_for = replica
        self._restarted = self._sent = self._missed = False
        logger.info(
            "%s trains with %s from step %d", self.name, abridged(self.members), self._steps
        )

    def _copy_state(self, replica: Replica, formed: Verdict, formation: Formation) -> bool:
        mailbox = self._mailbox_now()
        if self.site == formation.donor and formation.copiers:
            states = {name: value.state_dict() for name, value in self._objects.items()}
            ranks = [formed.members.index(site) for site in formation.copiers]
            transfers.send_state(mailbox, ranks, [replica.snapshot(), states])
        elif self.site in formation.copiers:
            try:
                donor = formed.members.index(formation.donor)
                snapshot, states = transfers.receive_state(mailbox, donor)
            except RoundFailed:
                return False
            self._jumps += snapshot["steps"] != self._steps
            try:
                replica.adopt(snapshot, self._objects)
                for name, value in self._objects.items():
                    value.load_state_dict(states[name])
            except ValueError:
                self._attendee.last = None  # The fault is this site's, so the others go on.
                raise
        self._lineage = formed.id
        return True

    def _take_places(self, sites: list[int], names: list[str], counts: list[Any]) -> None:
        self._sites, self.members, self.rank = sites, tuple(names), sites.index(self.site)
        self.graph = self._graph_of(len(sites))
        self.sample_counts = None if None in counts else checks.sample_counts(counts, len(sites))
        self._mailbox = Mailbox(self._attendee, self._attendee.network, sites, self.site)
        self._envelopes = Envelopes(self._mailbox)
        self._transfer: RelayedTransfer | None = None
        self._sums: dict[int, Tensor] = {}

    def _graph_of(self, size: int) -> Graph:
        if size not in self._graphs:
            graph = self._graphs[size] = checked_graph(self._make_graph(size))
            if graph.size != size:
                raise ValueError(f"graph({size}) must have {size} clients, but it is {graph}")
        return self._graphs[size]

    # What an optimizer calls.

    def begin_step(self) -> None:
        with self._guard():
            last, self._behind = self._attendee.verdict(), False
            if last is None or last.change or self._restarted:
                self._regroup(in_step=True)

    def end_step(self) -> None:
        if self._sent and self._attendee.last is not None:
            # Its verdict is awaited in the next step, so it travels beside the messages.
            with self._guard():
                self._attendee.attend(Occasion.STEP, "step()", self._steps, ok=not self._missed)
        self._sent = False

    def sync_initial_weights(self, params: Sequence[Tensor]) -> None:
        pass  # They are copied when the first network is formed.

    def steps_held(self, held_by: Callable[[int], Iterable[int]]) -> Mapping[int, Iterable[int]]:
        return {self.rank: held_by(self.rank)}  # Whoever is behind copies from the others.

    def restart(self) -> None:
        self._restarted = True

    def check_consistent(self, step: int, run_config: RunConfig, device: torch.device) -> None:
        with self._guard():
            found = self._gather(Occasion.STEP, "the first step's checks", run_config)
            for site, theirs in found.items():
                require_same_config(self.name, found[self.site], self._name_of(site), theirs)

    def ask_neighbours(self, read: Callable[[Any], Any]) -> dict[int, Any]:
        with self._guard():
            found = self._gather(Occasion.STEP, "the first step's checks", read(self.user))
        sites = {j: self._sites[j] for j in self.graph.neighbours(self.rank)}
        return {j: found[site] for j, site in sites.items() if site in found}

    def ask_first(self, read: Callable[[Any], Any]) -> Any:
        with self._guard():
            own = None if self.rank else read(self.user)
            return self._gather(Occasion.STEP, "the first step's checks", own).get(self._sites[0])

    def require_ready(self) -> None:
        if isinstance(self._failure, RunFinished):
            raise self._failure
        if self._failure is not None:
            rank = getattr(self._failure, "rank", None)
            raise restated(self._failure, f"this peer has stopped: {self._failure}", rank)
        if self._closed:
            raise RuntimeError("this peer is closed")

    def send(self, exchange: Exchange, envelope: Envelope) -> None:
        if self._restarted:
            return  # A checkpoint's last message belongs to a network that is no more.
        self._sent = True
        with self._guard():
            targets = list(self.graph.targets(self.rank, exchange.round))
            self._envelopes.send(exchange, envelope, targets if self._intact else [])

    def when_sent(self, exchange: Exchange, proceed: Callable[[], None]) -> None:
        proceed()

    def receive(
        self, exchange: Exchange, own: Envelope
    ) -> tuple[dict[int, Envelope], PeerError | None]:
        with self._guard():
            envelopes, error = super().receive(exchange, own)
        if error is not None:
            self._fail(error := self._named(error))
        return envelopes, error

    def _receive(self, exchange: Exchange, senders: Sequence[int]) -> Received:
        """A missing message is no error: the step does without it, and the members change."""
        envelopes = {}
        for sender in senders if self._intact else ():
            with contextlib.suppress(RoundFailed):
                envelopes[sender] = self._envelopes.receive(exchange, sender)
        self._missed |= len(envelopes) < len(senders)
        return envelopes, {}

    def relay(self, reduction: Reduction) -> None:
        with self._guard():
            total = None
            with contextlib.suppress(RoundFailed):
                if reduction.compares:
                    self._make_equal(reduction)
                if self._intact:
                    total = self._transfer_of(reduction).finish()
            self._transfer = None
            verdict = self._meet(Occasion.STEP, "step()", ok=total is not None)
            if verdict is not None and verdict.ok:
                assert total is not None
                try:
                    return reduction.apply(total)
                except DivergenceError as error:
                    raise self._named(error) from None
        reduction.rewind()
        raise RoundFailed

    def relay_early(
        self, reduction: Reduction, finished_from: int, before_adding: Callable[[], object]
    ) -> None:
        last = self._attendee.last
        if self._intact and last is not None and not last.change:
            with self._guard():
                self._attendee.poll()
                self._transfer_of(reduction).advance(finished_from, before_adding)

    def _transfer_of(self, reduction: Reduction) -> RelayedTransfer:
        if self._transfer is None:
            tree = self.graph.spanning_tree
            self._transfer = RelayedTransfer(self._mailbox, tree, reduction, self._sums)
        return self._transfer

    def _make_equal(self, reduction: Reduction) -> None:
        tensors = reduction.replicated()
        own = [checksum(tensors), *reduction.digests]
        found = list(self._gather(Occasion.STEP, "a comparison of weights", own).values())
        if not self._intact:
            return
        for other, (_, *digests) in enumerate(found):
            require_same_digests(self.rank, reduction.digests, other, Digests(*digests))
        differing = [rank for rank, entry in enumerate(found) if entry[0] != found[0][0]]
        if self.rank in differing:
            reduction.adopt(transfers.receive_state(self._mailbox_now(), 0))
        elif differing and not self.rank:
            transfers.send_state(self._mailbox_now(), differing, tensors)

    def _disconnect(self, neighbour: int) -> None:
        """Only the coordinator drops a site."""

    # Leaving.

    def _named(self, error: PeerError) -> PeerError:
        """A rank means little to people when it changes."""
        assert error.rank is not None
        text = str(error).replace(f"client {error.rank}", self.members[error.rank], 1)
        return type(error)(text, self._sites[error.rank])

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """After an error this site has lost its place in the meetings, so it disconnects."""
        self.require_ready()
        try:
            yield
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        if self._failure is not None:
            return
        self._failure, diverged = error, isinstance(error, DivergenceError)
        # Neither would be cured by this site's return.
        if (diverged or isinstance(error, ValueError)) and self._attendee.last is not None:
            self._attendee.stop(str(error), diverged)
        self.uplink.close(None if isinstance(error, RunFinished) else error)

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
