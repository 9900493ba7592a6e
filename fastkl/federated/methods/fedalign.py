"""FedAlign."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastkl import checks
from fastkl.federated.alignment import Alignment, Moments, by_class, labels, release
from fastkl.federated.alignment.by_class import ClassTargets, SiteClasses
from fastkl.federated.alignment.maps import ORDERS, Order
from fastkl.federated.methods.statistics import StatisticsMethod, StatsContext
from fastkl.federated.protection import PaperPrivacy, Protection

_ALTERNATIONS = 8
"""Between the classes' common moments and the clients' maps."""
_BOTH = 1 / math.sqrt(3)
"""Makes a channel's Chebyshev means and class sums, together, no longer than the sums alone."""
_ADDED = {"added": True}


@dataclass(frozen=True)
class FedAlign(StatisticsMethod):
    """FedAvg in which each client first maps its inputs to moments that all clients share.

    Each client fits an `Alignment` before the first round, and applies it in training and at test.
    It maps images, and floating-point features, whose dimension 1 it takes for the channels. Other
    inputs, such as token ids, are left as they are, with a warning.

    Args:
        order: Which moments are matched; see `Alignment.fit`.
        rho: The share of a client's samples that is set aside for statistics, and not trained on.
            By default all samples serve for both.
        target: The moments to align to: public `Moments`, or "released" for the average of the
            clients' own. The default is "released", except under `Privacy("client", ...)`, where
            it is the moments of a uniform distribution over `value_range`.
        value_range: Public bounds on the inputs. Under privacy, inputs are clamped to them when
            statistics are computed.
        label_aware: Keeps common moments for each class, and gives each client the target that its
            own mix of classes implies, so that what its classes explain is not erased. `target` is
            then that of a site with the pooled mix. False is the paper's method. By default it is
            on if each target is one integer, the model gives two or more logits for a sample, and
            classes × channels is at most 10,000. True also takes a weight for each class, and
            floats for a single logit. A resumed run goes on as it began, and a subclass must ask.
        classes: The number of classes, which turns `label_aware` on. By default it is read from the
            width of the model's output.
        paper_rho: The paper's ρ: the share of the samples for statistics that is really measured.
            It takes nothing from training.
        resplit: As in the paper, every round draws the samples for statistics anew, and fits the
            maps again. `Privacy` refuses it, since it pays for the statistics once.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        >>> from fastkl.federated import FedAlign, Federation
        >>> datasets = [
        ...     torch.utils.data.TensorDataset(torch.rand(20, 1) + shift, torch.zeros(20, 1))
        ...     for shift in (0, 5)
        ... ]
        >>> loss = torch.nn.functional.mse_loss
        >>> run = Federation(torch.nn.Linear(1, 1), loss, datasets, FedAlign(order=2), rounds=1)
        >>> _ = list(run.run())
        >>> means = [run.model_for(k)[0](datasets[k].tensors[0]).mean() for k in range(2)]
        >>> torch.allclose(*means)
        True
    """

    order: Order = 4
    _: KW_ONLY
    rho: float | None = None
    target: Moments | Literal["released"] | None = None
    value_range: tuple[float, float] = (0.0, 1.0)
    label_aware: bool | None = field(default=None, metadata={**_ADDED, "earlier": False})
    classes: int | None = field(default=None, metadata=_ADDED)
    paper_rho: float = field(default=1.0, metadata=_ADDED)
    resplit: bool = field(default=False, metadata=_ADDED)

    def __post_init__(self) -> None:
        checks.choice("order", self.order, ORDERS)
        if self.rho is not None:
            checks.fraction("rho", self.rho)
        if not isinstance(self.target, Moments):
            checks.choice("target, unless it is a Moments,", self.target, ("released", None))
        if len(self.value_range) != 2 or not 0 < self._width < math.inf:
            raise ValueError(f"value_range must be a finite (low, high), not {self.value_range}")
        checks.choice("label_aware", self.label_aware, (True, False, None))
        # A subclass's hooks, and the releases that it declares, may be those of the paper's method.
        if self.label_aware is None and (self.classes is not None or type(self) is not FedAlign):
            object.__setattr__(self, "label_aware", self.classes is not None)
        checks.choice("resplit", self.resplit, (True, False))
        checks.fraction("paper_rho", self.paper_rho, one=True)
        if self.classes is not None:
            checks.integer("classes", self.classes, 2)
            if not self.label_aware:
                raise ValueError("classes does nothing without label_aware")
        if self.resplit and self.rho is None and self.paper_rho == 1:
            raise ValueError(
                "resplit does nothing while all samples are measured: give a rho or a paper_rho"
            )

    def part_sizes(self, size: int) -> tuple[int, int]:
        """Divides a client's samples, as `rho` and `paper_rho` say.

        Args:
            size: How many it has.

        Returns:
            How many are measured, and how many are trained on.
        """
        held, trained = super().part_sizes(size)
        return min(held, max(1, round(self.paper_rho * held))), trained

    def passes(self, privacy: Protection | None) -> int:
        """Counts the averages that the server takes before the first round.

        Args:
            privacy: The run's setting.

        Returns:
            One, and with `label_aware` eight more, except at client level.
        """
        return 1 + _ALTERNATIONS if self.label_aware and not _hides_clients(privacy) else 1

    def count_classes(self, model: nn.Module, inputs: Tensor, targets: Any) -> int | None:
        """Finds the number of classes for `label_aware`.

        Args:
            model: The global model, which is run once on zeros unless `classes` is given.
            inputs: A batch, of which only the shape and the dtype are used.
            targets: Its targets, likewise.

        Returns:
            The number, or None without `label_aware`.

        Raises:
            ValueError: If the targets or the model's outputs are not a classifier's.
        """
        if not self.label_aware:
            return None
        labels.check_form(targets, None)
        classes = self.classes or labels.count_classes(model, inputs)
        labels.check_form(targets, classes)
        return classes

    def client_statistics(self, context: StatsContext) -> Tensor | None:
        """Measures the client's moments, and with `label_aware` those of its classes.

        Args:
            context: Gives the client's images, or bounded means of them.

        Returns:
            The moments as a vector, or at client level the Chebyshev means that stand for them,
                unless the target is public. The classes' sums go beside them at client level, and
                otherwise in the later passes. None if there is nothing to send.
        """
        privacy = context.privacy
        if context.previous is not None:
            targets = ClassTargets.read(context.previous)
            return self._site_classes(context).sums(targets, self.order, privacy is not None)
        own = None if self._public_target(privacy) is not None else self._own_statistics(context)
        if not (self.label_aware and _hides_clients(privacy)):
            return None if own is None else own.flatten()
        sums = self._site_classes(context).bounded_sums()
        return sums if own is None else torch.cat([own.T, sums]) * _BOTH

    def statistics_bound(self, channels: int) -> float:
        """Bounds what a client sends at client level.

        Args:
            channels: The number of channels of the inputs.

        Returns:
            The largest norm that it can have: 2√channels, or with `label_aware` √(2·channels).
        """
        return math.sqrt(2 * channels) if self.label_aware else release.CHEBYSHEV.bound(channels)

    def aggregate_statistics(self, mean: Tensor | None, privacy: Protection | None) -> Tensor:
        """Chooses the target.

        Args:
            mean: The average of `client_statistics`, or None if the target is public.
            privacy: The run's setting.

        Returns:
            The target's moments, as `Moments.stacked` gives them. With `label_aware`, any further
                rows say how each class differs from them.
        """
        target = self._public_target(privacy)
        if self.label_aware and _hides_clients(privacy):
            assert mean is not None
            if target is None:
                mean = mean / _BOTH
                target, mean = release.moments_from(mean[:4].T, self.value_range), mean[4:]
            return by_class.from_bounded_sums(target, mean).stacked()
        if target is not None:
            return target.stacked()
        assert mean is not None
        if _hides_clients(privacy):
            return release.moments_from(mean.view(-1, 4), self.value_range).stacked()
        return mean.view(4, -1)

    def refine_statistics(
        self, previous: Tensor, mean: Tensor, privacy: Protection | None
    ) -> Tensor:
        """Updates each class's common moments.

        Args:
            previous: The last pass's result.
            mean: The average of the classes' sums, after each client's map.
            privacy: The run's setting.

        Returns:
            The target's moments, and then four rows for each class.
        """
        return ClassTargets.read(previous).refined(mean).stacked()

    def fit(self, context: StatsContext, statistics: Tensor) -> Alignment:
        """Fits the client's map. At record level it is fitted to a noised histogram.

        Args:
            context: Gives the client's images, or bounded means of them.
            statistics: What the server made of the last pass.

        Returns:
            The map. Its `target` is the pooled one, whatever this client's classes are.
        """
        if not self.label_aware:
            return self._map_to(context, Moments(*statistics))
        targets, privacy = ClassTargets.read(statistics), context.privacy
        pooled = targets.pooled
        target = targets.target(self._site_classes(context).shares, privacy is not None)
        if _hides_clients(privacy):
            target = Moments(target.mean, target.variance, pooled.skewness, pooled.kurtosis)
        alignment = self._map_to(context, target)
        noised = privacy is not None and not _hides_clients(privacy)
        if noised and not isinstance(self.target, Moments):
            by_class.shrink(alignment, *self._histograms(context), self.value_range)
        alignment.target_moments.copy_(pooled.stacked())
        return alignment

    def releases(self, privacy: Protection) -> list[str]:
        """Declares the upload and the statistics.

        Args:
            privacy: Any setting.

        Returns:
            "upload", then "chebyshev" unless the target is public, then "histogram" at record and
                patient level. With `label_aware` the statistics are "histogram" and "class
                histogram", or at client level "class sums".
        """
        if self.label_aware and _hides_clients(privacy):
            return ["upload", "class sums"]
        if self.label_aware:
            return ["upload", release.HISTOGRAM.name, release.CLASS_HISTOGRAM.name]
        names = ["upload"]
        if self._public_target(privacy) is None:
            names.append(release.CHEBYSHEV.name)
        if not _hides_clients(privacy):
            names.append(release.HISTOGRAM.name)
        return names

    def _own_statistics(self, context: StatsContext) -> Tensor:
        if context.privacy is None:
            return Moments.of(context.images).stacked()
        if self.label_aware and not _hides_clients(context.privacy):
            return Moments.of_distribution(*self._distribution(context)).stacked()
        chebyshev = context.bounded_mean(release.CHEBYSHEV, self.value_range)
        if _hides_clients(context.privacy):
            return chebyshev
        return release.moments_from(chebyshev, self.value_range).stacked()

    def _map_to(self, context: StatsContext, target: Moments) -> Alignment:
        if context.privacy is None or _hides_clients(context.privacy):
            return Alignment.fit(context.images, target, self.order)
        # A map fitted on exact data would let one record move every other's gradient.
        return Alignment.fit_distribution(*self._distribution(context), target, self.order)

    def _distribution(self, context: StatsContext) -> tuple[Tensor, Tensor]:
        histogram = context.bounded_mean(release.HISTOGRAM, self.value_range)
        return release.distribution_from(histogram, self.value_range)

    def _site_classes(self, context: StatsContext) -> SiteClasses:
        assert context.classes is not None
        if context.privacy is None or _hides_clients(context.privacy):
            if "classes" not in context.scratch:
                context.scratch["classes"] = SiteClasses.measured(context.images, context.classes)
            return context.scratch["classes"]
        sites = sum(size > 0 for size in context.sizes)
        return SiteClasses.noised(*self._histograms(context), sites)

    def _histograms(self, context: StatsContext) -> tuple[Tensor, Tensor]:
        """Of all the client's values, and by class."""
        statistic = release.CLASS_HISTOGRAM._replace(classes=context.classes)
        return (
            context.bounded_mean(release.HISTOGRAM, self.value_range),
            context.bounded_mean(statistic, self.value_range),
        )

    @property
    def _width(self) -> float:
        return self.value_range[1] - self.value_range[0]

    def _public_target(self, privacy: Protection | None) -> Moments | None:
        if isinstance(self.target, Moments):
            return self.target
        if self.target or not _hides_clients(privacy):
            return None
        if isinstance(privacy, PaperPrivacy):
            return None
        return Moments(*torch.tensor([sum(self.value_range) / 2, self._width**2 / 12, 0, 1.8]))


def _hides_clients(privacy: Protection | None) -> bool:
    """Whether a client works on its exact data, and all that it sends is clipped and noised."""
    return privacy is not None and privacy.unit == "client"
