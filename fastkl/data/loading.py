"""A data set by its name, or a folder by its layout."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, overload

from fastkl import checks, extras
from fastkl.data import listing, standard, walking
from fastkl.data.imageset import Images, ImageSet
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader
from fastkl.data.streaming import ImageStream

Source = Literal[
    "cifar10", "cifar100", "mnist", "fashion-mnist", "kvasir-seg", "classes", "masks", "sites"
]
LAYOUTS = "classes", "masks", "sites"
SOURCES = get_args(Source)


@overload
def load(
    name_or_layout: Source,
    root: str | os.PathLike[str],
    split: Literal["train", "test", "all"],
    *,
    stream: Literal[False] = False,
    **options: Any,
) -> ImageSet: ...
@overload
def load(
    name_or_layout: Source,
    root: str | os.PathLike[str],
    split: Literal["train", "test", "all"],
    *,
    stream: bool | Literal["auto"],
    **options: Any,
) -> Images: ...
def load(  # type: ignore[misc]
    name_or_layout: Source,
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
) -> Images:
    """Reads a standard data set, or a folder of your own images.

    It needs the `recipes` extra.

    Args:
        name_or_layout: The name of a data set that is kept in `root`: `"cifar10"`, `"cifar100"`,
            `"mnist"` and `"fashion-mnist"` are downloaded if they are absent, and `"kvasir-seg"`
            is not. Or the layout of `root` itself: `"classes"` has a folder for each class
            or `labels.csv` beside `images`, `"masks"` has the folders `images` and `masks`, and
            `"sites"` has a folder for each site in either of those layouts.
        root: The folder.
        split: `"train"`, `"test"`, or `"all"` for both. Unless folders or `labels.csv` give the
            split, a fifth of each class is for testing, chosen by the patients' or files' names.
        size: The side of the square that images are resized to, up to 8192. By default they keep
            their size if all have the same one of at most 512×512 pixels, or become 224×224.
        channels: 1 for grey or 3 for RGB. By default the images are grey if every file is.
        classes: The classes' names in the order of their numbers, so that sites which lack some
            number them alike. Case does not matter. For masks, the background comes first.
        window: The values of deep images, such as DICOM and 16-bit files, that become 0 and 1.
            By default it is the range of the training images, widened to a bit depth.
        mask_values: For each class, the value that marks it in a mask: a grey value or a
            palette's index, or a colour as `"#rrggbb"`. By default they are found from the masks.
        ignore: The value that marks a mask's pixels without a class. They get the number 255.
        samples: The most images to take from each split. The others are not read.
        stream: Whether to leave the images on disk and read each when it is needed. `"auto"` does
            so if they would take over a quarter of the memory. torchvision's files never stream.
        reader: The `reader` of another set, to read these files in exactly the same way. It
            stands for `size`, `channels`, `window`, `mask_values` and `ignore`.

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
    return _load(name_or_layout, root, [split], options)[0]


@overload
def load_splits(
    source: str, root: str | os.PathLike[str], splits: Sequence[str], size: int | None = None
) -> list[ImageSet]: ...
@overload
def load_splits(
    source: str,
    root: str | os.PathLike[str],
    splits: Sequence[str],
    size: int | None = None,
    **options: Any,
) -> list[Images]: ...
def load_splits(
    source: str,
    root: str | os.PathLike[str],
    splits: Sequence[str],
    size: int | None = None,
    **options: Any,
) -> list[Any]:
    """Like `load`, for a training: it lists the folder once, and refuses data of one class.

    With `validation=True`, "test" is a fifth of the training split, and "train" is the rest.
    """
    return _load(source, root, splits, LoadOptions(size, strict=True, **options))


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
    with extras.needing("recipes"):
        from fastkl.data import folders

    root, names = _unlabelled(path)
    return folders.unlabelled(root, [listing.ImageFile(name) for name in names], reader)


def _unlabelled(path: str | os.PathLike[str]) -> tuple[Path, list[str]]:
    root = Path(path).expanduser().absolute()
    if walking.is_image(str(root)):
        return root.parent, [root.name]
    if not (names := list(walking.images(root)) if root.is_dir() else []):
        raise FileNotFoundError(f"found no images in {path}")
    return root, names


def locate(source: str, root: str | os.PathLike[str]) -> tuple[str | None, Path]:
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


def _load(
    source: str, root: str | os.PathLike[str], splits: Sequence[str], options: LoadOptions
) -> list[Images]:
    with extras.needing("recipes"):
        from fastkl.data import folders

    for split in splits:
        checks.choice("split", split, ("train", "test", "all"))
    layout, folder = locate(source, root)
    if layout is None:
        return [standard.from_torchvision(source, folder, split, options) for split in splits]
    listed = listing.of_layout(layout, folder, options.site)
    return folders.read(folder.absolute(), listed, splits, options)
