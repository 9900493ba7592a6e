"""A trained model, ready for new images. Importing this needs only torch."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastkl import checks, data, extras
from fastkl.data import Images
from fastkl.data.imageset import as_floats
from fastkl.federated import Alignment
from fastkl.training import streaming
from fastkl.training.card import NO_SITE, ModelCard

FEWEST_TO_ALIGN = 20
"""With fewer, a map would follow what the images show, and not the site's scanner."""
_LUMA = 0.299, 0.587, 0.114


class Prediction(NamedTuple):
    """What a model makes of one image file.

    Attributes:
        file: The file's path below the folder that was given.
        label: The predicted class's name, or None from a segmentation model. Findings are joined
            by `|`, and it is empty if there are none.
        probabilities: One for each of the predictor's `classes`, or None from a segmentation model.
        mask: Each pixel's class number, as uint8 at the image's own `[H, W]`, or None from a
            classifier.
    """

    file: str
    label: str | None
    probabilities: Tensor | None
    mask: Tensor | None


class Predictor(nn.Module):
    """A trained network together with its preprocessing and its class names.

    `load_model` makes one. It is a module in evaluation mode, so `.to("cuda")` moves it.

    Args:
        card: What was saved with the weights.
        network: The trained network, which takes normalised inputs.
        alignments: With FedAlign or FedRDN, each training site's map.
        alignment: The map for the site at which it is used.

    Attributes:
        classes: The classes' names, in the order of their numbers.
        thresholds: Each class's, if validation images chose them. A finding is predicted above its
            own, or else above 0.5. Of classes that exclude each other, the prediction is the one
            whose probability is the largest multiple of its threshold, or else the most probable.
        reader: How files become pixels. Pass it to `fastkl.data.load`, with `classes`.
        network: The trained network.
        sites: The training sites that have an alignment. Most methods have none.
    """

    _mean: Tensor
    _std: Tensor

    def __init__(
        self,
        card: ModelCard,
        network: nn.Module,
        alignments: Mapping[str, Alignment],
        alignment: Alignment | None = None,
    ) -> None:
        super().__init__()
        self.card, self.network, self.alignment = card, network, alignment
        self.classes, self.reader = list(card.task.classes), card.reader
        self.thresholds = list(card.task.thresholds)
        self.sites = [site for site in alignments if site != NO_SITE]
        self._alignments = dict(alignments)
        device = next(network.parameters()).device
        for name, values in vars(card.task.normalisation).items():
            self.register_buffer(f"_{name}", torch.tensor(values).view(-1, 1, 1), persistent=False)
        self.to(device).eval()

    @property
    def needs_alignment(self) -> bool:
        """Whether `at_site` or `aligned_to` must come before any prediction."""
        return bool(self._alignments) and self.alignment is None

    def forward(self, images: Tensor) -> Tensor:
        """Gives the logits for images as `fastkl.data.load` gives them.

        Args:
            images: `[N, C, H, W]`, as floats in [0, 1] or as uint8. Do not normalise them. They
                are resized, and made grey or coloured, as the training images were.

        Returns:
            `[N, classes]`, or `[N, classes, H, W]` for masks. A model for masks of one class has
                one logit for each pixel, which is positive inside the mask.

        Raises:
            ValueError: If the images have another shape, or the model needs a site's alignment.
        """
        if self.needs_alignment:
            site = f"the site, one of {checks.abridged(self.sites)}, or " if self.sites else ""
            raise ValueError(
                f"a {self.card.method} model needs its site's alignment. Give {site}images to "
                "align to"
            )
        inputs = self._inputs(images)
        logits = self.network(inputs if self.alignment is None else self.alignment(inputs))
        return _resized(logits, images.shape[2:]) if self.card.task.has_masks else logits

    @torch.no_grad()
    def probabilities(self, images: Tensor) -> Tensor:
        """Gives each class's probability. Those of findings need not add up to 1.

        Args:
            images: As for `forward`.

        Returns:
            `[N, classes]`, or `[N, classes, H, W]` for masks, whose first class is the background.
        """
        return self.card.task.probabilities(self(images))

    @torch.no_grad()
    def predict(self, path: str | os.PathLike[str]) -> Iterator[Prediction]:
        """Reads image files as the training files were read, and predicts each.

        Args:
            path: An image file, or a folder that is searched with all its subfolders.

        Yields:
            A prediction for each image, in the order of their names.

        Raises:
            FileNotFoundError: If there are no images.
            ValueError: If a file can't be read. The message names it.
        """
        images, task = data.load_unlabelled(path, self.reader), self.card.task
        outputs = (each for pixels, _ in streaming.in_order(images) for each in self(pixels))
        for name, file, logits in zip(images.names, images.paths, outputs, strict=True):
            if task.has_masks:
                logits = _resized(logits[None], self.reader.original_size(file)[::-1])
                yield Prediction(name, None, None, task.predict(logits)[0, 0].byte().cpu())
            else:
                found, chosen = task.probabilities(logits[None])[0], task.predict(logits[None])[0]
                numbers = (chosen.nonzero() if task.has_findings else chosen).flatten().tolist()
                label = "|".join(self.classes[number] for number in numbers)
                yield Prediction(name, label, found.cpu(), None)

    def at_site(self, site: str) -> "Predictor":
        """Gives the model as one of its training sites used it.

        Args:
            site: One of `sites`.

        Returns:
            A predictor with that site's alignment, which shares this one's network.

        Raises:
            ValueError: If the model has no alignment for that site.
        """
        self._require_alignments()
        if not self.sites:
            raise ValueError(
                "a coordinator's model has no site's alignment: give images to align to"
            )
        alignment = self._alignments[checks.choice("site", site, tuple(self.sites))]
        return Predictor(self.card, self.network, self._alignments, alignment)

    def aligned_to(self, images: str | os.PathLike[str] | Images | Tensor) -> "Predictor":
        """Gives a FedAlign or FedRDN model for a new site, from that site's unlabelled images.

        Args:
            images: At least 20 that are typical of the site: a folder, what `fastkl.data.load`
                returns, or a tensor as for `forward`.

        Returns:
            A predictor with a newly fitted alignment, which shares this one's network.

        Raises:
            ValueError: If there are too few images, or the model's method does not align.
        """
        from fastkl.training.saved_model import fit_alignment

        self._require_alignments()
        source = images
        if not isinstance(source, Tensor | Images):
            source = data.load_unlabelled(source, self.reader)
        if len(source) < FEWEST_TO_ALIGN:
            site = f", or name one of its own sites: {checks.abridged(self.sites)}"
            raise ValueError(
                f"a {self.card.method} model needs {FEWEST_TO_ALIGN} images to align to a new "
                f"site, and has {len(source)}. Give more to align to{site if self.sites else ''}"
            )
        target = next(iter(self._alignments.values())).target
        alignment = fit_alignment(self.card, _NormalisedBatches(source, self._inputs), target)
        return Predictor(self.card, self.network, self._alignments, alignment)

    def _require_alignments(self) -> None:
        if not self._alignments:
            raise ValueError(f"a {self.card.method} model has no alignment: it suits every site")

    def _inputs(self, images: Tensor) -> Tensor:
        if images.dim() != 4 or images.shape[1] not in (1, 3):
            raise ValueError(f"images must be [N, 1 or 3, H, W], not {list(images.shape)}")
        images = as_floats(images.to(self._mean.device))
        if not torch.compiler.is_compiling() and ((images < -0.01) | (images > 1.01)).any():
            warnings.warn("pixels lie outside [0, 1]: the model normalises them", stacklevel=2)
        channels, *size = self.reader.shape
        if images.shape[1] > channels:
            images = (images * images.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        images = _resized(images, size).expand(-1, channels, -1, -1)
        return (images - self._mean) / self._std


class _NormalisedBatches:
    """A model's inputs, in a form that can be read more than once."""

    def __init__(self, images: Images | Tensor, normalise: Callable[[Tensor], Tensor]) -> None:
        self._images, self._normalise = images, normalise

    def __iter__(self) -> Iterator[Tensor]:
        if isinstance(self._images, Tensor):
            return map(self._normalise, self._images.split(64))
        return (self._normalise(pixels) for pixels, _ in streaming.in_order(self._images))


def _resized(images: Tensor, size: "list[int] | tuple[int, ...]") -> Tensor:
    if tuple(images.shape[2:]) == tuple(size):
        return images
    shrinks = size[0] * size[1] <= images.shape[2] * images.shape[3]
    return F.interpolate(images, tuple(size), mode="area" if shrinks else "bilinear")


def load_model(
    run: str | os.PathLike[str],
    *,
    site: str | None = None,
    model: str | Callable[[tuple[int, ...], int], nn.Module] | None = None,
) -> Predictor:
    """Loads a finished run's model, with its preprocessing and its class names.

    It downloads nothing, and needs the `recipes` extra.

    Args:
        run: A finished run's folder, or its `model.safetensors`.
        site: For a FedAlign or FedRDN model, the training site at which it is used. For a new
            site, call `aligned_to` on the result.
        model: If the network was your own, its function or its `"module:function"`. A run's files
            never decide what is imported.

    Returns:
        The model, on the CPU.

    Raises:
        FileNotFoundError: If there is no finished run.
        ValueError: If the run diverged, a file is damaged, `site` is unknown, or `model` is needed
            or does not fit the weights.
    """
    with extras.needing("recipes"):
        from fastkl.training import saved_model

    predictor = Predictor(*saved_model.read(Path(run).expanduser(), model))
    return predictor if site is None else predictor.at_site(site)
