"""A data set by its name, or a folder by its layout."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

import torch

from fastkl import checks
from fastkl.data import identity, listing, splitting, standard, survey, targets, walking
from fastkl.data.columns import USUAL, Columns
from fastkl.data.datalist import Datalist
from fastkl.data.imageset import Images, ImageSet
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader
from fastkl.data.samples import Sample
from fastkl.data.streaming import ImageStream
from fastkl.data.volumes import stream as volumes
from fastkl.data.volumes.reader import VolumeReader

LAYOUTS = *targets.names(), "sites"
SOURCES = *standard.NAMES, *LAYOUTS
Source = Datalist | standard.Published
_Root = str | os.PathLike[str]


@overload
def load(
    name_or_layout: str, root: _Root, split: str, *, stream: Literal[False] = False, **options: Any
) -> ImageSet: ...
@overload
def load(
    name_or_layout: str, root: _Root, split: str, *, stream: bool | Literal["auto"], **options: Any
) -> Images: ...
def load(  # type: ignore[misc]
    name_or_layout: str,
    root: str | os.PathLike[str],
    split: Literal["train", "test", "all"],
    *,
    size: int | None = None,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    window: tuple[float, float] | None = None,
    mask_values: Sequence[int | str] | None = None,
    ignore: int | str | None = None,
    samples: int | None = None,
    stream: bool | Literal["auto"] = False,
    reader: ImageReader | None = None,
    labels: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
) -> Images:
    """Reads a standard data set, or a folder of your own images.

    It needs the `recipes` extra.

    Args:
        name_or_layout: The name of a data set that is kept in `root`: `"cifar10"`, `"cifar100"`,
            `"mnist"` and `"fashion-mnist"` are downloaded if they are absent, and `"kvasir-seg"`
            is not. Or the layout of `root` itself: `"classes"` has a folder for each class
            or `labels.csv` beside `images`, `"masks"` has the folders `images` and `masks`,
            `"volumes"` has CT or MR in those, and `"sites"` has a folder for each site in one of
            these layouts. Volumes always stream, and an item is a whole case: `[C, X, Y, Z]`.
        root: The folder.
        split: `"train"`, `"test"`, or `"all"` for both. Unless folders or `labels.csv` give the
            split, a fifth of each class is for testing, chosen by the patients' or files' names.
            A patient's images stay on one side, and so do copies of an image.
        size: The side of the square that images are resized to, up to 8192. By default they keep
            their size if all have the same one of at most 512×512 pixels, or become 224×224.
        channels: 1 for grey or 3 for RGB. By default the images are grey if every file is.
        classes: The classes' names in the order of their numbers, so that sites which lack some
            number them alike. Case does not matter. For masks, the background comes first.
        window: The values of CT and other deep images, such as 16-bit PNG, that become 0 and 1.
            By default it is the range of the training images, widened to a bit depth.
        mask_values: For each class, the value that marks it in a mask: a grey value or a
            palette's index, or a colour as `"#rrggbb"`. By default they are found from the masks.
        ignore: The value that marks a mask's pixels without a class. They get the number 255.
        samples: The most images to take from each split. The others are not decoded.
        stream: Whether to leave the images on disk and read each when it is needed. `"auto"` does
            so if they would take over a quarter of the memory. torchvision's files never stream.
        reader: The `reader` of another set, to read these files in exactly the same way. It
            stands for `size`, `channels`, `window`, `mask_values` and `ignore`.
        labels: The findings, of which an image may have several. Each is a column of the table,
            or a name in its lists, such as `"Edema|Mass"`. By default, all in such lists.
        columns: The table's own headers, as in `{"file": "Path", "patient": "MRN"}`. The other
            keys are `"label"`, `"split"`, and in place of a file `"study"` or `"series"`.

    Returns:
        That split's images and targets: an `ImageSet`, or an `ImageStream` if they are streamed.

    Raises:
        FileNotFoundError: If the folder lacks that layout, an image has no mask or a mask no
            image, or a data set can't be downloaded.
        ValueError: If an argument is unknown, a file can't be used, or the images would take over
            half of the memory. The message names the file.

    Examples:
        >>> import pathlib, tempfile
        >>> from PIL import Image
        >>> with tempfile.TemporaryDirectory() as root:
        ...     for name in ("cat", "dog"):
        ...         pathlib.Path(root, name).mkdir()
        ...         for number in range(5):
        ...             Image.new("RGB", (40, 30)).save(f"{root}/{name}/{number}.png")
        ...     images = fastkl.data.load("classes", root, "train", size=16)
        >>> images.classes, images.pixels.shape
        (['cat', 'dog'], torch.Size([8, 3, 16, 16]))
    """
    options = LoadOptions(
        size, channels, classes, window, mask_values, ignore, samples, stream, reader
    )
    checks.choice("split", split, ("train", "test", "all"))
    return find(name_or_layout, root, columns=Columns.of(labels, columns)).read([split], options)[0]


def load_splits(
    source: str, root: _Root, splits: Sequence[str], size: int | None = None
) -> list[ImageSet]:
    """Like `load`, for a training in memory: it lists once, and refuses data of one class."""
    found = find(source, root).read(splits, LoadOptions(size, strict=True))
    return [images.in_memory() for images in found]


def fingerprint(
    name_or_layout: str,
    root: str | os.PathLike[str],
    *,
    samples: int | None = None,
    validation: bool = False,
    labels: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
) -> str:
    """Digests a data set, so that a saved result can be matched with it later.

    It covers each image's name, class, site, patient, split and length, all of each mask, and
    64 KB spread over each image. So it misses an edit to a larger file that keeps its length and
    those parts. Copying or moving the folder changes nothing.

    Args:
        name_or_layout: As for `load`.
        root: The folder.
        samples: As for `load`. Only those files' contents are covered.
        validation: Whether the samples are drawn after a validation split is held out of train.
        labels: As for `load`.
        columns: As for `load`.

    Returns:
        A SHA-256 digest in hexadecimal.
    """
    with warnings.catch_warnings(action="ignore"):  # Loading gives them.
        found = find(name_or_layout, root, columns=Columns.of(labels, columns))
        return found.fingerprint(samples, validation)


def list_images(path: str | os.PathLike[str]) -> list[Path]:
    """Finds the images in a folder and the folders below it.

    Args:
        path: A folder, or one image.

    Returns:
        The files, in the same order on every system.

    Raises:
        FileNotFoundError: If there are none.
    """
    root, names = _unlabelled(path)
    return [root / name for name in names]


def load_unlabelled(path: str | os.PathLike[str], reader: ImageReader) -> ImageStream:
    """Opens images that have no targets, to make predictions for them.

    Args:
        path: A folder, which is searched as by `list_images`, or one image.
        reader: The `reader` of the images that the model was trained on.

    Returns:
        A stream whose labels are all -1.

    Raises:
        FileNotFoundError: If there are no images.
        ValueError: If a file can't be used.
    """
    if isinstance(reader, VolumeReader):
        return volumes.unlabelled(Path(path).expanduser().absolute(), reader)
    root, names = _unlabelled(path)
    samples = list(map(Sample, names))
    return ImageStream(
        root=root,
        files=samples,
        class_numbers=torch.full((len(samples),), -1),
        reader=survey.reader(root, {"all": samples}, LoadOptions(reader=reader)),
        names=[sample.name for sample in samples],
    )


def _unlabelled(path: str | os.PathLike[str]) -> tuple[Path, list[str]]:
    root = Path(path).expanduser().absolute()
    if walking.is_image(str(root)):
        return root.parent, [root.name]
    if not (names := list(walking.images(root, root)) if root.is_dir() else []):
        raise FileNotFoundError(f"found no images in {path}")
    return root, names


def locate(source: str, root: _Root) -> tuple[str | None, Path]:
    """The layout of the data and its folder. torchvision's own files have no layout."""
    checks.choice("the data", source, SOURCES)
    folder = Path(root).expanduser()
    if source == "kvasir-seg":
        return "masks", standard.kvasir_folder(folder)
    if source in LAYOUTS:
        return source, folder
    places = walking.subfolder(folder, source), folder
    found = [place for place in places if place and walking.subfolder(place, "train")]
    return ("classes", found[0]) if found else (None, folder)


def find(
    source: str,
    root: _Root,
    site: str = "",
    released: bool = False,
    *,
    columns: Columns = USUAL,
    select: bool = False,
) -> Source:
    """Lists and splits the data. With `released`, as for a run that release 0.2.0 began."""
    layout, folder = locate(source, root)
    if columns and source not in LAYOUTS:
        raise ValueError(f"labels and columns are for a table of your own, and not for {source}")
    if layout is None:
        return standard.Published(source, folder.absolute())
    columns = replace(columns, released=released)
    target, samples = listing.samples(layout, folder, site, columns, select)
    copies: list[set[str]] = []
    # A published split stands whatever copies it has, and release 0.2.0 looked into no file.
    if (source in LAYOUTS or layout == "masks") and not released:
        samples, copies = identity.identified(folder.absolute(), samples)
    splits = splitting.split(samples, site, released)
    return Datalist(folder.absolute(), target, splits, site, released, copies)
