"""The server over a network, where sites come and go between rounds."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from fastkl.comm.peer import DivergenceError, PeerError
from fastkl.federated import replies
from fastkl.federated.attendance import COUNTED, UNRECORDED
from fastkl.federated.frozen import SentTensors
from fastkl.federated.message_sizes import require_sendable
from fastkl.federated.screening import FAULTS
from fastkl.federated.server import WITHOUT_MASKS, Server
from fastkl.network.channel import NetworkChannel
from fastkl.network.roster import POLL, Roster

LONGEST_FAREWELL = 60.0
"""Seconds for which a finished run waits to give its model to the sites that are away."""


class Coordinator(Server):
    """Trains while a quorum is present. Whoever connects is greeted, and given the run's state."""

    _channel: NetworkChannel
    _title = "the coordinator"
    # What is trained changes in mid-run, and the server's holds.
    _not_compared = *Server._not_compared, "trained parameters"

    def __init__(self, *arguments: Any, timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        linger = min(timeout, LONGEST_FAREWELL)
        self._roster = Roster(lambda: self._channel.member, linger, size=len(self._everyone))
        self._sizes = [0] * len(self._everyone)
        """0 for a site that has never come."""
        self._sent = SentTensors()
        self._finished = False

    def evaluate(self) -> dict[int, Any]:
        found = self._reach("evaluate", self._roster.told) if self._finished else super().evaluate()
        return {site: reply[0] for site, reply in sorted(found.items()) if reply}

    @contextlib.contextmanager
    def _ending_for_all(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            self._channel.end_run(error)
            raise

    def _first_hellos(self, saved_sizes: list[int]) -> dict[int, Any]:
        if len(saved_sizes) > len(self._sizes):
            raise ValueError(
                f"the run in {self._state.folder} has {len(saved_sizes)} sites, but this network "
                f"has {len(self._sizes)}"
            )
        saved = saved_sizes + [0] * (len(self._sizes) - len(saved_sizes))
        self._sizes, hellos = list(saved), dict[int, Any]()
        while not self._is_over() and not self._is_enough(list(hellos)):
            self._show_pause(len(hellos))
            arrived = self._channel.admit(POLL)
            # A site that leaves before the start may come back with other data.
            for site in self._channel.lost.union(arrived):
                hellos.pop(site, None)
                self._sizes[site] = saved[site]
            hellos |= self._greet(arrived)
        self._state.set_sizes(self._sizes)
        return dict(sorted(hellos.items()))

    def _greet(self, sites: list[int]) -> dict[int, Any]:
        """The hellos of those of the sites that belong in this run."""
        hellos = {}
        with contextlib.suppress(PeerError):
            for site, hello in self._call("hello", sites):
                try:
                    self._require_agreement(self._roster.names[site], hello)
                    self._require_same_data(site, hello)
                except (TypeError, ValueError) as error:
                    self._channel.drop(site, str(error), final=True)
                else:
                    hellos[site], self._sizes[site] = hello, hello["size"]
        return hellos

    def _require_same_data(self, site: int, hello: dict[str, Any]) -> None:
        name, size = self._roster.names[site], hello["size"]
        if (before := self._sizes[site]) not in (0, size):
            raise ValueError(f"{name}'s size is {size}, but it began the run with {before}")
        if self._channels and size and hello["channels"] != self._channels:
            raise ValueError(
                f"{name}'s inputs have {hello['channels']} channels, but the others' have "
                f"{self._channels}"
            )

    def _welcome(self, wait: float) -> list[int]:
        """Brings the sites that have connected up to date. Returns those that are now present."""
        if not (hellos := self._greet(self._channel.admit(wait))):
            return []
        if tuple(self._sizes) != self._state.sizes:
            self._state.set_sizes(self._sizes)
            self._save()
            self._publish_attendance()
        plan = self._state.plan
        self._start_clients(hellos, None if plan == self._first_plan else plan)
        return [site for site in hellos if site not in self._channel.lost]

    def _committed(self) -> dict[str, Any]:
        state = super()._committed()
        return {**state, "model": self._sent.abridged(state["model"], self._state.trainer.params)}

    def _start_clients(self, *arguments: Any) -> None:
        self._sent.note_start(self._state.model.state_dict(), self._state.trainer.params)
        with contextlib.suppress(PeerError):
            super()._start_clients(*arguments)

    def _prepare_round(self) -> None:
        self._welcome(0)
        while not self._has_enough():
            self._show_pause(len(self._present()))
            self._welcome(POLL)
        self._channel.set_round(self._state.round + 1)

    def _has_enough(self) -> bool:
        return self._is_enough(self._present())

    def _is_enough(self, present: list[int]) -> bool:
        holders = sum(self._sizes[site] > 0 for site in present)
        cohort = max(1, round(self._settings.participation * sum(map(bool, self._sizes))))
        if min(holders, cohort) >= (fewest := self._mode.fewest_clients):
            return len(present) >= self._roster.quorum
        if len(present) >= len(self._roster.eligible):
            with self._ending_for_all():
                raise ValueError(
                    f"a round needs {fewest} sites with data, but with all present it would have "
                    f"{min(holders, cohort)}{WITHOUT_MASKS * self._settings.secure}"
                )
        return False

    def _show_pause(self, present: int) -> None:
        needed = max(self._roster.quorum, self._mode.fewest_clients)
        note = f"waiting for sites: {present} of the {needed} needed"
        self._channel.set_round(self._state.round, note)

    def _follow_model(self) -> None:
        state, largest = self._state, self._channel.member.largest_message
        if [param.requires_grad for param in state.model.parameters()] != state.plan.trained:
            require_sendable(state.model, state.method, self._settings.secure, largest)
        super()._follow_model()

    def _outcomes(self, summed: list[int]) -> dict[int, str]:
        outcomes = super()._outcomes(summed)
        for site, fault in self._faults.items():
            if fault not in self._attendance.of(site):
                name, round = self._roster.names[site], self._state.round
                message = f"{name}'s update in round {round} is {FAULTS[fault]}, and counts as zero"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return outcomes

    def _late(self) -> set[int]:
        return self._channel.take_late()

    def _finish(self) -> None:
        records = (self._state.attendance or {}).values()
        trained = any(own[COUNTED] or UNRECORDED in own for own in records)
        if records and self._state.round and not trained:
            raise DivergenceError("nothing was trained, since every update counted as zero")
        self._channel.set_round(self._state.round, "handing out the final model")
        roster = self._roster
        roster.told, self._finished = set(self._reach("finish", roster.eligible)), True
        if missing := roster.named(roster.untold):
            warnings.warn(
                f"the run is over, but {', '.join(missing)} may lack the final model: start the "
                "coordinator again together with them",
                stacklevel=4,
            )
        self._channel.set_round(self._state.round, "finished")

    def _reach(self, request: str, sites: set[int]) -> dict[int, Any]:
        """After the last round: calls these sites, and waits a while for those that are away."""
        roster, found = self._roster, self._broadcast(request)
        for wait in roster.lingering(lambda: (sites & roster.eligible) - found.keys()):
            back = self._welcome(wait)
            for each in dict.fromkeys(("finish", request)):
                answered = self._broadcast(each, back)
            found.update(answered)
        return found

    def _call(self, request: str, clients: Iterable[int], /, **arguments: Any) -> Iterator[Any]:
        if request != "finish" or (records := self._state.attendance) is None:
            return super()._call(request, clients, **arguments)
        own = {
            site: {"attendance": records[site], "epochs": self._state.epochs} for site in clients
        }
        return self._call_each(request, own)

    def _call_each(self, request: str, arguments: dict[int, dict[str, Any]]) -> Iterator[Any]:
        """A site whose reply makes no sense is refused, and the run goes on without it."""
        check, failure = replies.Check(request, arguments, self._state, self._mode), None
        for site, reply in super()._call_each(request, arguments):
            name = self._roster.names[site]
            if not check.passes(site, reply):
                reason = f"{name}'s reply to {request!r} is malformed"
            elif check.forgets_spending(site, reply):
                reason = f"{name}'s privacy ledger holds less than it has reported before"
            else:
                yield site, reply
                continue
            self._channel.drop(site, reason, final=True)
            failure = PeerError(reason, site)
        if failure is not None:
            raise failure
