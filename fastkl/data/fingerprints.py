"""Tells whether data has changed, without decoding it."""

import hashlib
import os
import warnings
from pathlib import Path

from fastkl.data import listing, loading, standard

_BLOCK = 1 << 14
_BLOCKS = 4


def fingerprint(
    name_or_layout: loading.Source,
    root: str | os.PathLike[str],
    *,
    samples: int | None = None,
    validation: bool = False,
) -> str:
    """Digests a data set, so that a saved result can be matched with it later.

    It covers each image's name, class, site, patient, split and length, all of each mask, and
    64 KB spread over each image. So it misses an edit to a larger file that keeps its length and
    those parts. Copying or moving the folder changes nothing.

    Args:
        name_or_layout: As for `load`.
        root: The folder.
        samples: As for `load`. Only those files are opened.
        validation: Whether the samples are drawn after a validation split is held out of train.

    Returns:
        A SHA-256 digest in hexadecimal.
    """
    digest = hashlib.sha256()
    layout, folder = loading.locate(name_or_layout, root)
    if layout is None:
        images = standard.published(name_or_layout, folder, "all")
        for tensor in (images.pixels, images.targets):
            digest.update(tensor.numpy().data)
        return digest.hexdigest()
    with warnings.catch_warnings(action="ignore"):  # Loading gives them.
        listed = listing.of_layout(layout, folder)
    for split, entries in listed.items():
        for entry in entries:
            digest.update(ascii((split, entry.name, entry.label, entry.patient)).encode())
    for entries in listing.chosen(listed, samples, validation).values():
        for entry in entries:
            digest.update(_excerpt(folder / entry.image))
            if entry.mask:
                digest.update((folder / entry.mask).read_bytes())
    return digest.hexdigest()


def _excerpt(path: Path) -> bytes:
    with open(path, "rb") as file:
        length = os.fstat(file.fileno()).st_size
        if length <= _BLOCK * _BLOCKS:
            return b"%d:%b" % (length, file.read())
        starts = ((length - _BLOCK) * block // (_BLOCKS - 1) for block in range(_BLOCKS))
        return b"%d:%b" % (length, b"".join(os.pread(file.fileno(), _BLOCK, at) for at in starts))
