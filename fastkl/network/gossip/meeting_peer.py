"""A site's part in each step, and in each change of members."""

import contextlib
import logging
import secrets
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkl import checks
from fastkl.checks import abridged
from fastkl.comm.delivery import Delivery
from fastkl.comm.elastic import ElasticPeer, Replica
from fastkl.comm.envelope import Envelope, Exchange
from fastkl.comm.errors import DivergenceError, PeerError, Undelivered
from fastkl.comm.peer import (
    FIRST_STEP,
    Received,
    RunConfig,
    checked_graph,
    different_starts,
    require_same_config,
)
from fastkl.comm.reduction import Digests, Reduction, require_agreement, within_rounding
from fastkl.network.gossip import tally, transfers
from fastkl.network.gossip.attendee import Attendee
from fastkl.network.gossip.meetings import Candidacy, Formation, Occasion, RunFinished, Verdict
from fastkl.network.gossip.seals import Seals
from fastkl.network.gossip.sums import Upload
from fastkl.network.gossip.transfers import RelayedMailbox
from fastkl.network.signatures import Signer
from fastkl.network.uplink import Uplink
from fastkl.ops.sums import Sum
from fastkl.privacy.keys import KeyPair
from fastkl.privacy.masks import Masks
from fastkl.topology.graph import Graph

logger = logging.getLogger(__name__)


class MeetingPeer(ElasticPeer):
    """What an optimizer needs of a `JoinedPeer`, which describes the arguments."""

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
        self._attendee = Attendee(uplink, samples, patience, lambda: self._steps)
        self._signer = Signer(uplink.member)
        self._attendee.open()
        opening = dict(self._attendee.opening or ())
        self.opening_counts = {uplink.sites[site]: count for site, count in opening.items()}
        self.scorekeeper: tally.Scorekeeper = tally.Scorekeeper(self.opening_counts)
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
        self._jumps = 0
        """How often the step count has been set to the others'."""
        self._sent = self._missed = self._rewound = False
        self._upload: Upload | None = None
        self._given_to: list[int] | None = None
        """The members of the first sum for which the present gradient has left this site."""
        self._stale = self._discards = False
        """Whether the present gradient was for old weights, and whether its round is given up."""
        self._summed: Verdict | None = None
        """That of the sum which the present step has applied."""

    @property
    def present(self) -> bool:
        """False from when this site learns that it has been dropped, until its next step."""
        return self._attendee.last is not None and not self._behind

    # Who has counted.

    def _outcome(self) -> str:
        """This site's, in the present step."""
        assert self.replica is not None
        if self._stale:
            return tally.LATE
        if self.replica.overflows:
            return tally.NOT_FINITE
        return tally.DISCARDED if self._discards else tally.COUNTED

    def _end_round(self, verdict: Verdict) -> None:
        names = (self.members[self._sites.index(site)] for site in verdict.members)
        outcomes = {name: own for name, (own, *_) in zip(names, verdict.values, strict=True)}
        self.scorekeeper.end_round(outcomes, verdict.latecomers)

    def _tally_so_far(self) -> tally.Tally:
        self.scorekeeper.fit(self._steps)
        unused = self.replica is not None and self.replica.relays
        return self.scorekeeper.so_far(self.members, tally.DISCARDED if unused else tally.COUNTED)

    # Meetings.

    @property
    def _steps(self) -> int:
        return 0 if self.replica is None else self.replica.steps

    def _meet(
        self, occasion: Occasion, topic: str, value: Any = None, ok: bool = True, chunks: int = 0
    ) -> Verdict | None:
        """None if the others go on without this site."""
        if self._behind or (self._attendee.verdict() is None and occasion == Occasion.STEP):
            return None
        counts = None
        if occasion == Occasion.REGROUP:
            self.scorekeeper.fit(self._steps)
            counts = self.scorekeeper.tally
        elif occasion in (Occasion.REPORT, Occasion.FINISH):
            counts = self._tally_so_far()
        self._attendee.attend(occasion, topic, self._steps, value, ok, chunks, counts)
        return self._attendee.verdict()

    def _gather(self, topic: str, value: Any, between_steps: bool = False) -> dict[int, Any]:
        """One that has been dropped gets only its own."""
        if between_steps:
            self._regroup_once()
        verdict = self._meet(Occasion.CALL if between_steps else Occasion.STEP, topic, value)
        if verdict is None:
            return {self.rank: value}
        return dict(zip(map(self._sites.index, verdict.members), verdict.values, strict=True))

    def _means(self, topic: str, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
        while self.present:
            found = None
            with contextlib.suppress(Undelivered):
                found = transfers.means(self._mailbox_now(), tensors)
            verdict = self._meet(Occasion.CALL, topic, ok=found is not None)
            if verdict is not None and verdict.ok:
                return found
        return None

    def _report_missed(self, topic: str) -> None:
        warnings.warn(
            f"{self.name} has missed {topic}, so the result is its own alone. "
            "It takes part again from its next step",
            stacklevel=3,
        )

    def _first_clients(self, topic: str, tensors: list[Tensor], ranks: list[int]) -> list[Tensor]:
        if not self._intact:
            raise Undelivered
        if not self.rank:
            self._mailbox_now().send_state(ranks, tensors)
        return self._mailbox_now().take_state(0) if self.rank in ranks else tensors

    def _mailbox_now(self) -> RelayedMailbox:
        last = self._attendee.last
        assert last is not None
        return RelayedMailbox(self._attendee, last.id, last.members, self.site, self._seals)

    @property
    def _intact(self) -> bool:
        """Whether all the graph's clients are members, and no message is known to be lost."""
        last = self._attendee.last
        return last is not None and not last.broken and not self._restarted

    # Changes of members.

    def _regroup_once(self) -> None:
        if self._formed_for is not self.replica:
            self._regroup(in_step=False)

    def _regroup(self, in_step: bool) -> None:
        """Forms a network with those present, until one has brought all of them up to date."""
        attendee, replica, self._behind = self._attendee, self.replica, False
        assert replica is not None
        if self._formed_for is None:
            replica.check_objects(self._objects)
            self._objects |= replica.own_objects()
        elif self._formed_for is not replica:
            raise ValueError(
                "a peer from join() serves one optimizer for the whole run, since a site that "
                "returns could not tell whose steps to go on from: use parameter groups"
            )
        if self._upload is not None:
            self._upload.reduction.rewind()  # It began in the backward pass.
            self._upload = None
        while True:
            run_config = {
                **replica.run_config(),
                "graph": self._graph_of(len(self.opening_counts)).digest,
                "use of samples=": self._samples is not None,
                "initial_weights": self._copies_weights,
                "objects to copy": sorted(self._objects),
            }
            own = KeyPair()
            offer = Candidacy(
                self._samples, run_config, self._lineage, in_step, self._copies_weights,
                self._signer.signed(own.public), self._given_to,
            )  # fmt: skip
            formed = self._meet(Occasion.REGROUP, "a change of members", offer.packed())
            assert formed is not None
            formation = Formation.unpacked(formed.values)
            copied = self._agree_on_keys(own, formed, formation)
            copied = copied and self._copy_state(replica, formed, formation, in_step)
            # Those that copy may have another step count than the rest until they have succeeded.
            attendee.attend(Occasion.STEP, "the copying of state", formation.steps, ok=copied)
            if (verdict := attendee.verdict()) is not None and not verdict.change:
                break
        self._take_places(formed.members, formation.names, formation.counts)
        self._behind = formation.in_step and not in_step
        self._mailbox = RelayedMailbox(attendee, formed.id, formed.members, self.site, self._seals)
        self._delivery = Delivery(self._mailbox)
        # Two totals that differed by one site's gradient would reveal it.
        drops = formation.drops_gradients or self._given_to not in (None, self._sites)
        replica.follow_members(drops)
        if drops:
            self.scorekeeper.discard()
        self._formed_for, self._discards, self._restarted = replica, drops, formation.provisional
        self._sent = self._missed = False
        if formation.provisional and in_step and self.site in formation.copiers:
            self._lineage = None
        logger.info(
            "%s trains with %s from step %d", self.name, abridged(self.members), self._steps
        )

    def _agree_on_keys(self, own: KeyPair, formed: Verdict, formation: Formation) -> bool:
        """Each set of members has its own, and so has each new try."""
        sites, names = formed.members, formation.names
        try:
            publics = [
                self._signer.key_of(*pair) for pair in zip(names, formation.keys, strict=True)
            ]
            by_site = dict(zip(sites, publics, strict=True))
            if len(set(names)) != len(by_site) or by_site.get(self.site) != own.public:
                raise ValueError("a site is listed twice, or this site's key is not the new one")
            self._seals = Seals(own, self.site, by_site)
        except ValueError as error:
            raise PeerError(f"the coordinator has passed on false keys: {error}") from None
        mailbox = self._mailbox_now()
        if mailbox.rank == 0:
            mailbox.send(range(1, mailbox.size), "group key", group_key := secrets.token_hex(32))
        else:
            try:
                group_key = mailbox.take(0, "group key")
            except Undelivered:
                return False
        self._masks = Masks(own, publics, bytes.fromhex(group_key))
        return True

    def _copy_state(
        self, replica: Replica, formed: Verdict, formation: Formation, in_step: bool
    ) -> bool:
        mailbox = self._mailbox_now()
        if self.site == formation.donor and formation.copiers:
            states = {name: value.state_dict() for name, value in self._objects.items()}
            ranks = [formed.members.index(site) for site in formation.copiers]
            mailbox.send_state(ranks, [replica.snapshot(), states])
        elif self.site in formation.copiers:
            try:
                donor = formed.members.index(formation.donor)
                snapshot, states = mailbox.take_state(donor)
            except Undelivered:
                return False
            if not (snapshot["steps"] or self._steps or self._copies_weights):
                raise PeerError("this site was sent starting weights in place of its own")
            self._jumps += snapshot["steps"] != self._steps
            try:
                self._stale |= replica.adopt(snapshot, self._objects) and in_step
                for name, value in self._objects.items():
                    value.load_state_dict(states[name])
            except ValueError:
                self._attendee.last = None  # The fault is this site's, so the others go on.
                raise
            self.scorekeeper.own = []
        self.scorekeeper.follow(tally.Tally.unpacked(formation.tally), formation.steps)
        self._lineage = formed.id
        return True

    def _take_places(self, sites: list[int], names: list[str], counts: list[Any]) -> None:
        self._sites, self.members, self.rank = sites, tuple(names), sites.index(self.site)
        self.graph = self._graph_of(len(sites))
        self.sample_counts = None if None in counts else checks.sample_counts(counts, len(sites))

    def _graph_of(self, size: int) -> Graph:
        if size not in self._graphs:
            graph = self._graphs[size] = checked_graph(self._make_graph(size))
            if graph.size != size:
                raise ValueError(f"graph({size}) must have {size} clients, but it is {graph}")
        return self._graphs[size]

    # What an optimizer calls.

    def start_step(self) -> None:
        with self._guard():
            last, self._behind = self._attendee.verdict(), False
            if last is None or last.change or self._restarted:
                self._regroup(in_step=True)
            while self._restarted:
                self._regroup(in_step=True)

    def check_consistent(self, step: int, run_config: RunConfig, device: torch.device) -> None:
        # One seed gives other last bits on another CPU, so all take the first site's.
        with self._guard():
            found, start = self._gather(FIRST_STEP, run_config), "initial weights"
            for rank, other in found.items():
                own = {**found[self.rank], start: other.get(start)}
                require_same_config(self.name, own, self.members[rank], other)
            first = min(found)
            if odd := [rank for rank in found if found[rank].get(start) != found[first].get(start)]:
                with contextlib.suppress(Undelivered):
                    self._take_initial_weights(odd)

    def _take_initial_weights(self, ranks: list[int]) -> None:
        own = [param.detach() for param in self.user.params]
        first = self._first_clients(FIRST_STEP, own, ranks)
        if self.rank in ranks:
            if not within_rounding(own, first):
                raise different_starts(f"{self.name} and {self.members[0]}")
            for param, value in zip(own, first, strict=True):
                param.copy_(value)

    def should_commit(self) -> bool:
        if self._rewound:
            self._rewound = False
            return False
        with self._guard():
            counts = self.sample_counts or [None] * len(self.members)
            self.scorekeeper.add_step(self._outcome(), dict(zip(self.members, counts, strict=True)))
            if self._summed is not None:
                self._end_round(self._summed)
                self._discards = False
            elif self._sent and self._attendee.last is not None:
                # Its verdict is awaited in the next step, so it travels beside the messages.
                self._attendee.attend(
                    Occasion.STEP, "step()", self._steps, [list(self.scorekeeper.own)],
                    ok=not self._missed, then=self._end_round,
                )  # fmt: skip
        self._sent, self._stale, self._summed = False, False, None
        return True

    def restart(self) -> None:
        self._restarted = True

    def require_ready(self) -> None:
        if isinstance(self._failure, RunFinished):
            raise self._failure
        super().require_ready()
        if self.replica is None:
            raise RuntimeError(
                "build the optimizer before any collective call: "
                "a site that returns needs it to catch up"
            )

    def send(self, exchange: Exchange, envelope: Envelope) -> None:
        if self._restarted:
            return  # A checkpoint's last message belongs to a network that is no more.
        self._sent = True
        with self._guard():
            targets = list(self.graph.targets(self.rank, exchange.round))
            self._delivery.send(exchange, envelope, targets if self._intact else [], ())

    def _receive(self, exchange: Exchange, senders: Sequence[int]) -> Received:
        """A missing message is no error: the step does without it, and the members change."""
        envelopes = {}
        for sender in senders if self._intact else ():
            with contextlib.suppress(Undelivered):
                envelopes[sender] = self._delivery.receive(exchange, sender)
        self._missed |= len(envelopes) < len(senders)
        return envelopes, {}

    def relay(self, reduction: Reduction) -> None:
        with self._guard():
            if reduction.compares:
                with contextlib.suppress(Undelivered):
                    self._make_equal(reduction)
            while (total := self._sum(reduction)) is not None:
                if reduction.settles(total):
                    reduction.apply(total)
                    self._given_to, self._summed = None, self._attendee.last
                    try:
                        return reduction.conclude(total.format.mark_in(total.data))
                    except DivergenceError as error:
                        raise self._named(error) from None
        reduction.rewind()
        self._rewound = True

    def _sum(self, reduction: Reduction) -> Sum | None:
        """One trip to the coordinator and back. None if no member may use it."""
        upload = self._upload_of(reduction) if self._intact and self.graph.size > 1 else None
        if upload is not None:
            upload.advance()
        self._upload, chunks = None, len(upload.streams) if upload else 0
        value = [*self.scorekeeper.own, self._outcome()], *reduction.digests
        verdict = self._meet(Occasion.STEP, "step()", value, self._intact, chunks)
        if verdict is None:
            return None
        for site, (_, *digests) in zip(verdict.members, verdict.values, strict=True):
            other = self.members[self._sites.index(site)]
            require_agreement(self.name, reduction.digests, other, Digests(*digests))
        if not verdict.ok:
            return None
        if upload is None:
            return reduction.add(reduction.format.whole, ())
        return upload.total(verdict.total or ())

    def relay_early(
        self, reduction: Reduction, finished_from: int, before_adding: Callable[[], object]
    ) -> None:
        last = self._attendee.last
        if self._intact and last is not None and not last.change and self.graph.size > 1:
            with self._guard():
                # The last chunk holds the header, which only the step completes.
                self._upload_of(reduction).advance(max(finished_from, 1), before_adding)

    def _upload_of(self, reduction: Reduction) -> Upload:
        if self._upload is None:
            self._upload = Upload(reduction, self._masks, self._attendee.upload)
            self._given_to = self._given_to or self._sites
        return self._upload

    # Errors.

    def _label(self, rank: int) -> str:
        """A rank means little to people when it changes."""
        return self.members[rank]

    def _named(self, error: PeerError) -> PeerError:
        assert error.rank is not None
        text = str(error).replace(f"client {error.rank}", self.members[error.rank], 1)
        return type(error)(text, self._sites[error.rank])

    def _stop(self, error: BaseException) -> None:
        diverged = isinstance(error, DivergenceError)
        # Neither would be cured by this site's return.
        if (diverged or isinstance(error, ValueError)) and self._attendee.last is not None:
            self._attendee.stop(str(error), diverged)
        self.uplink.close(None if isinstance(error, RunFinished) else error)
