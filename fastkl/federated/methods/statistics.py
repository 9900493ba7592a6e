"""The base class of methods that gather statistics of the inputs before they train."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from fastkl.federated.alignment import Alignment
from fastkl.federated.alignment.inputs import Images
from fastkl.federated.alignment.kinds import InputKind
from fastkl.federated.alignment.release import Statistic
from fastkl.federated.methods.base import Method
from fastkl.federated.protection import Protection


@dataclass(frozen=True)
class StatsContext:
    """What a method knows at one client when it computes statistics or fits its map."""

    client: int
    sizes: tuple[int, ...]
    privacy: Protection | None
    bounded_mean: Callable[[Statistic, tuple[float, float]], Tensor]
    """A declared statistic's mean, over inputs clamped to a range. It is computed once in a run.
    At record level it is charged for, and noised, before the method sees it."""
    _images: Images | None
    previous: Tensor | None = None
    """What the server made of the last pass of statistics, or None in the first pass."""
    classes: int | None = None
    """The result of the method's `count_classes`."""
    scratch: dict[str, Any] = field(default_factory=dict)
    """Spares reading the data again in later passes and in `fit`. It is never saved or sent."""

    @property
    def images(self) -> Images:
        """The client's exact inputs and their labels, which record-level privacy withholds."""
        if self._images is None:
            raise ValueError("at record level, a method reads the inputs only through bounded_mean")
        return self._images


class StatisticsMethod(Method, abc.ABC):
    """A method that maps each client's inputs, with the help of statistics from all of them.

    Before the first round the server averages `client_statistics`, and sends every client the
    result of `aggregate_statistics`, to which the client `fit`s its map. A method with several
    `passes` gets further averages in between, which `refine_statistics` takes in.
    """

    rho: float | None = None
    """The share of a client's samples that is set aside for statistics."""
    resplit: bool = False
    """Whether every round draws the two parts of the samples anew, and gathers statistics again."""
    _input_kinds: ClassVar[tuple[InputKind, ...]] = "images", "features"
    """What it maps. Other inputs reach the model as they are, and no statistics are gathered."""

    def part_sizes(self, size: int) -> tuple[int, int]:
        """Divides a client's samples.

        Args:
            size: How many it has.

        Returns:
            How many serve for statistics, and how many for training. The two parts overlap only
                if they must.
        """
        if self.rho is None or size < 2:
            return size, size
        held = min(size - 1, max(1, round(self.rho * size)))
        return held, size - held

    def passes(self, privacy: Protection | None) -> int:
        """Says how often the server averages `client_statistics` before the clients `fit`.

        Args:
            privacy: The run's setting. Client-level privacy pays for one pass only.

        Returns:
            The number of passes.
        """
        return 1

    def count_classes(self, model: nn.Module, inputs: Tensor, targets: Any) -> int | None:
        """Finds the number of classes from public facts, before anything is charged.

        Args:
            model: The global model.
            inputs: A batch, of which only the shape and the dtype may be used.
            targets: Its targets, likewise.

        Returns:
            The number, or None if the method does not read labels.
        """
        return None

    @abc.abstractmethod
    def client_statistics(self, context: StatsContext) -> Tensor | None:
        """What the server is to average, weighted by the clients' sizes. None sends nothing."""

    def statistics_bound(self, channels: int) -> float:
        """Gives the norm to which `client_statistics` is clipped under client-level privacy.

        Args:
            channels: The number of channels of the inputs.

        Returns:
            The bound.

        Raises:
            NotImplementedError: If the method has no private statistics.
        """
        raise NotImplementedError(f"{type(self).__name__} does not bound its statistics")

    @abc.abstractmethod
    def aggregate_statistics(self, mean: Tensor | None, privacy: Protection | None) -> Tensor:
        """What the server sends back to the clients."""

    def refine_statistics(
        self, previous: Tensor, mean: Tensor, privacy: Protection | None
    ) -> Tensor:
        """Takes the place of `aggregate_statistics` in each pass after the first.

        Args:
            previous: The last pass's result.
            mean: This pass's average of `client_statistics`.
            privacy: The run's setting.

        Returns:
            What the server sends back to the clients.

        Raises:
            NotImplementedError: If the method has only one pass.
        """
        raise NotImplementedError(f"{type(self).__name__} does not refine its statistics")

    @abc.abstractmethod
    def fit(self, context: StatsContext, statistics: Tensor) -> Alignment:
        """The client's map of its inputs."""

    def training_inputs(self, inputs: Any, alignment: Alignment, statistics: Tensor) -> Any:
        """Maps a training batch. Under record-level privacy it must treat each sample alone.

        Args:
            inputs: The batch's inputs.
            alignment: The client's map.
            statistics: The result of `aggregate_statistics`.

        Returns:
            What the model is given.
        """
        return alignment(inputs)
