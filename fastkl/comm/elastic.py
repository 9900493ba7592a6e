"""What an optimizer and a peer need of each other when the network's members can change."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from fastkl.comm.process_peer import ProcessPeer


class Replica(Protocol):
    """An optimizer, as its peer sees it at a change of members."""

    @property
    def steps(self) -> int: ...

    @property
    def relays(self) -> bool:
        """Whether a step's gradient changes no weight until its round ends."""

    @property
    def overflows(self) -> bool:
        """Whether the present step leaves its gradient out, as a GradScaler asks."""

    def run_config(self) -> dict[str, Any]:
        """What a site must have in common with those that it joins."""

    def check_objects(self, objects: Mapping[str, Any]) -> None:
        """Warns if a site could not return with only these copied beside the optimizer."""

    def own_objects(self) -> dict[str, Any]:
        """What is copied like `catch_up`'s objects, without being named there."""

    def snapshot(self) -> dict[str, Any]:
        """What a site that joins needs. The tensors are not copies."""

    def adopt(self, snapshot: Mapping[str, Any], objects: Mapping[str, Any]) -> bool:
        """Takes another site's snapshot. `objects` are copied from that site next.

        Returns whether the weights have changed, in which case the gradients are now zero.
        """

    def follow_members(self, drops_gradients: bool) -> None:
        """Goes on with the peer's new graph, rank and sample counts.

        With `drops_gradients`, the next sum gets neither its round's gradients nor a carried error.
        """


class ElasticPeer(ProcessPeer):
    """A peer whose `graph`, `rank` and `sample_counts` describe those present, and so change.

    Attributes:
        site: This site's number in the study, which never changes.
        network_id: The same at all the network's sites, and at no other's.
        replica: The optimizer that this peer serves.
        scorekeeper: Knows who has counted in the steps so far. A checkpoint holds its `state_dict`.
    """

    site: int
    network_id: str
    replica: Replica | None = None
    scorekeeper: Any

    @abstractmethod
    def catch_up(self, **objects: Any) -> int:
        """Waits for the other sites, and copies the training state from them if they are ahead.

        Call it once, between building the optimizer and the first step. The optimizer's
        parameters, state and hyperparameters are always copied. `Checkpoints.resume` calls it.

        Args:
            **objects: What else to copy, now and whenever this site returns: the model for its
                buffers, a scheduler, or anything else with `state_dict` and `load_state_dict`.
                Every site must give the same names, and may be asked to send their states.

        Returns:
            The number of steps that the run has taken, as in `optimizer.steps`.

        Raises:
            TypeError: An object has no such methods, or its state holds more than tensors and
                plain values.
            ValueError: The other sites train something else.
            RuntimeError: There is no optimizer yet, or a step or collective call came first.
            PeerError: The run has ended, or the coordinator can't be reached.
        """

    @abstractmethod
    def start_step(self) -> None:
        """Makes any change of members that is due. The optimizer calls it before each step."""

    @abstractmethod
    def should_commit(self) -> bool:
        """Says whether the step counts. The optimizer calls it after each one.

        Returns:
            False if no site has applied the step, and each is as it was before. All take it again.
        """
