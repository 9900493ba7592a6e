"""In how many rounds each client's update counted, and why it did not in the others."""

from collections import Counter
from collections.abc import Mapping

from fastkl.federated.methods import FedSGD
from fastkl.federated.screening import FAULTS
from fastkl.federated.state import RunState

COUNTED = "counted"
UNRECORDED = "unrecorded"
"""The rounds of a run that release 0.2.0 began."""
OUTCOMES = {COUNTED, "absent", "late", "not_called", "out_of_budget", *FAULTS, UNRECORDED}


class Attendance:
    """The server's, saved with each round. Every client's numbers add up to the rounds done."""

    def __init__(self, clients: int) -> None:
        self._counts = [Counter[str]() for _ in range(clients)]

    def add(self, outcomes: Mapping[int, str]) -> None:
        for client, outcome in outcomes.items():
            self._counts[client][outcome] += 1

    def of(self, client: int) -> dict[str, int]:
        return {COUNTED: 0, **+self._counts[client]}

    def epochs(self, state: RunState) -> float | None:
        """The passes that counted, over the data of all the clients that have ever come."""
        if any(own[UNRECORDED] for own in self._counts):
            return None
        method, sizes = state.settings.method, state.sizes
        each = method.sampling_rate if isinstance(method, FedSGD) else state.settings.local_epochs
        samples = sum(size * own[COUNTED] for size, own in zip(sizes, self._counts, strict=True))
        return each * samples / sum(sizes)

    def state_dict(self) -> list[dict[str, int]]:
        return [dict(own) for own in self._counts]

    def load_state_dict(self, saved: list[dict[str, int]] | None, rounds: int) -> None:
        """A site that was added since has been absent so far."""
        missed = {UNRECORDED if saved is None else "absent": rounds}
        known = dict(enumerate(saved or ()))
        self._counts = [Counter(known.get(client, missed)) for client in range(len(self._counts))]
