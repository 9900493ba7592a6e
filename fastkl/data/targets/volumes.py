"""A mask for each volume, in images and masks, or in the Decathlon's imagesTr and labelsTr."""

import re
from pathlib import Path

from fastkl.checks import abridged
from fastkl.data import table, walking
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader
from fastkl.data.samples import Sample, Splits, joined
from fastkl.data.targets import Target
from fastkl.data.volumes import cases, nifti, survey
from fastkl.data.walking import subfolder

_PATIENT = re.compile(r"(sub-[a-z0-9]+|patient\d+)[-_]")
"""How BIDS and ACDC begin the names of one person's scans."""


class Volumes(Target):
    def is_in(self, folder: Path) -> bool:
        masks = _folders(folder)[1]
        return bool(masks and any(map(nifti.is_nifti, walking.children(masks))))

    def samples(self, root: Path, folder: Path, site: str) -> list[Sample]:
        place, beside = _folders(folder)
        images, masks = (cases.listed(each) if each else {} for each in (place, beside))
        if not (place and images and masks):
            raise FileNotFoundError(
                f"{folder} needs NIfTI files or folders of DICOM slices in images, and NIfTI masks "
                "with the same names in masks. They may be called imagesTr and labelsTr. For a "
                "folder of sites, the layout is sites"
            )
        if faults := [
            f"no {missing} named like {abridged(unpaired)}"
            for have, lack, missing in ((images, masks, "mask"), (masks, images, "image"))
            if (unpaired := [path.name for name, path in have.items() if name not in lack])
        ]:
            raise FileNotFoundError(f"{folder} has {', and '.join(faults)}")
        found = [
            Sample(str(path.relative_to(root)), mask=str(masks[name].relative_to(root)), site=site)
            for name, path in images.items()
        ]
        if table.beside(place):
            found = table.applied(found, root, place, labelled=False, columns=self.columns)
        return list(map(_with_named_patient, found)) if self.columns.guesses_patients else found

    def names_of(self, root: Path, used: Splits, reader: ImageReader) -> list[str]:
        stated = survey.described(root, joined(used)).classes
        return [stated.get(int(value), str(value)) for value in reader.mask_values]

    def reader(self, root: Path, used: Splits, options: LoadOptions) -> ImageReader:
        return survey.reader(root, used, options)


TARGET = Volumes()


def _folders(folder: Path) -> tuple[Path | None, Path | None]:
    return subfolder(folder, "imagestr", "images"), subfolder(folder, *walking.MASK_FOLDERS)


def _with_named_patient(sample: Sample) -> Sample:
    if sample.patient or not (found := _PATIENT.match(Path(sample.name).name.casefold())):
        return sample
    return sample._replace(patient=f"{sample.site}/{found[1]}" if sample.site else found[1])
