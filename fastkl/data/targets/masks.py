"""A mask for each image, under the same name in a folder beside the images."""

import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from fastkl.checks import abridged
from fastkl.data import mask_survey, table, walking
from fastkl.data.imageset import Images
from fastkl.data.mask_values import Mask
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader
from fastkl.data.samples import Sample, Splits, are_one_sites, joined
from fastkl.data.targets import Target, volumes
from fastkl.data.walking import subfolder


class Masks(Target):
    def is_in(self, folder: Path) -> bool:
        return subfolder(folder, "masks") is not None and not volumes.TARGET.is_in(folder)

    def samples(self, root: Path, folder: Path, site: str) -> list[Sample]:
        if volumes.TARGET.is_in(folder):
            raise ValueError(f"{folder} has NIfTI masks, so its layout is volumes")
        place = subfolder(folder, "images")
        images, masks = _by_stem(root, place), _by_stem(root, subfolder(folder, "masks"))
        if not (place and images):
            raise FileNotFoundError(
                f"found no images in {folder / 'images'}: put them there, and masks with the same "
                f"names in {folder / 'masks'}"
            )
        for have, lack, missing in ((images, masks, "mask"), (masks, images, "image")):
            if unpaired := [str(root / file) for key, file in have.items() if key not in lack]:
                raise FileNotFoundError(f"there is no {missing} named like {abridged(unpaired)}")
        found = [Sample(file, mask=masks[key], site=site) for key, file in images.items()]
        return (
            table.applied(found, root, place, False, self.columns) if table.beside(place) else found
        )

    def reader(self, root: Path, used: Splits, options: LoadOptions) -> ImageReader:
        reader = super().reader(root, used, options)
        if options.reader or reader.mask_values:
            return reader
        count = len(options.classes) if options.classes else None
        values, ignore = mask_survey.infer(root, joined(used), count, reader.ignore)
        return replace(reader, mask_values=values, ignore=ignore)

    def check(self, train: Images, root: Path, samples: list[Sample]) -> None:
        example = samples[0]
        if not any(mask.any() for mask in train._masks()):
            fault = f"every mask is empty, {root / example.mask} among them"
            opened = (Mask(root / sample.mask) for sample in samples)
            if not are_one_sites(samples) or any(m.lossy and m.brightness.any() for m in opened):
                raise ValueError(f"{fault}. A JPEG mask must be bright where it marks something")
            warnings.warn(
                f"{fault}. If something is there but was not outlined, the model is taught that "
                "it is background",
                stacklevel=2,
            )
        if not train.reader or train.reader.mask_values:
            return
        corners = [mask[0, [0, 0, -1, -1], [0, -1, 0, -1]] for mask in islice(train._masks(), 20)]
        if torch.stack(corners).float().mean() > 0.9:
            warnings.warn(
                f"masks such as {root / example.mask} are bright in their corners, and what is "
                "bright is taken for the object. For dark objects, give mask_values=[255, 0]",
                stacklevel=2,
            )


TARGET = Masks()


def _by_stem(root: Path, folder: Path | None) -> dict[str, str]:
    files: dict[str, str] = {}
    if folder:
        start = len(walking.prefix(folder, root))
        for file in walking.images(folder, root):
            first = files.setdefault(walking.text(walking.stem(file[start:])), file)
            if first != file:
                raise ValueError(
                    f"{root / first} and {root / file} share a name, so pairing is ambiguous"
                )
    return files
