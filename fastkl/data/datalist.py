"""A folder's samples, listed and split once. Its fingerprint and its images come from that list."""

import hashlib
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fastkl.checks import abridged
from fastkl.data import identity, memory, splitting
from fastkl.data.imageset import Images
from fastkl.data.options import LoadOptions
from fastkl.data.reader import ImageReader
from fastkl.data.samples import Sample, Splits, joined
from fastkl.data.streaming import ImageStream
from fastkl.data.targets import Target
from fastkl.data.volumes.reader import VolumeReader
from fastkl.data.volumes.stream import VolumeStream

logger = logging.getLogger(__name__)

_ANONYMISED = "If anonymising gave patients one id, give labels.csv a patient column"


@dataclass(frozen=True)
class Datalist:
    root: Path
    target: Target
    splits: Splits = field(compare=False)
    site: str
    """If given, the root is this one site's folder, and is split as it would be among others."""
    released: bool = False
    """Whether it is split as release 0.2.0 did, which looked into no file."""
    copies: Sequence[set[str]] = field(default=(), compare=False)
    """The files of each image that is there more than once."""

    def akin(self, names: set[str]) -> set[str]:
        """The names of those samples, of their groups' other samples, and of their copies."""
        samples = joined(self.splits)
        groups = {sample.group for sample in samples if sample.name in names} - {""}
        files = self._with_copies(sample for sample in samples if sample.name in names)
        return {s.name for s in samples if s.image in files or s.group in groups}

    def fingerprint(self, samples: int | None, validation: bool) -> str:
        """Run folders hold it, so what it digests must not change."""
        digest, splits = hashlib.sha256(), self.splits
        if self.site:  # It is the folder's own, under whatever name its site has joined.
            nameless = (
                sample._replace(site="", patient=sample.patient.removeprefix(f"{self.site}/"))
                for sample in joined(splits)
            )
            splits = splitting.split(nameless)
        for split, members in splits.items():
            for sample in members:
                digest.update(ascii((split, sample.name, sample.label, sample.patient)).encode())
                digest.update(sample.findings.encode())
        for sample in joined(splitting.used(splits, samples, validation, False, self.released)):
            digest.update(identity.excerpt(self.root / sample.image))
            if sample.mask:
                digest.update((self.root / sample.mask).read_bytes())
        return digest.hexdigest()

    def read(self, wanted: Sequence[str], options: LoadOptions) -> list[Images]:
        """All splits decide the classes and the reader, so that they agree."""
        if "train" in wanted and not self.splits["train"]:
            raise ValueError(
                f"{self.root} has no training images: every row's split is a test split"
            )
        as_one = "all" in wanted
        used = splitting.used(
            self.splits, options.samples, options.validation, as_one, self.released
        )
        if not as_one:
            self._check_groups()
            used = self._without_trained_copies(used)
        classes = self.target.classes(self.splits, used, options)
        reader = options.adapt(self.target.reader(self.root, used, options))
        classes = classes or self.target.names_of(self.root, used, reader)
        streams = [self._stream(used[split], reader, classes) for split in wanted]
        if isinstance(reader, VolumeReader):
            return list(streams)
        count, size = sum(map(len, streams)), sum(stream.nbytes for stream in streams)
        streamed = size > memory.total() / 4 if options.stream == "auto" else options.stream
        if not streamed:
            memory.require_room(size, count, reader)
        verb = "streaming" if streamed else "reading"
        logger.info("%s %d images as %d×%d", verb, count, reader.width, reader.height)
        sets: list[Images] = [stream if streamed else stream.in_memory() for stream in streams]
        if "train" in wanted and used["train"]:
            self.target.check(sets[wanted.index("train")], self.root, used["train"])
        return sets

    def _check_groups(self) -> None:
        trained = {sample.group for sample in self.splits["train"]} - {""}
        if both := [sample.name for sample in self.splits["test"] if sample.group in trained]:
            raise ValueError(
                f"{self.root}: the test images {abridged(both, 3)} have the DICOM PatientID or "
                f"study of training images. Put each patient on one side. {_ANONYMISED}"
            )
        by_site = defaultdict(list)
        for sample in joined(self.splits):
            by_site[sample.site].append(sample.group)
        for site, groups in by_site.items():
            if len(groups) * splitting.TEST_SHARE >= 1 and groups[0] and len({*groups}) == 1:
                warnings.warn(
                    f"all the images of {site or self.root} are one patient's, or copies of one, "
                    f"so none is held out. {_ANONYMISED}",
                    stacklevel=2,
                )

    def _without_trained_copies(self, used: Splits) -> Splits:
        """A copy can be on the other side if the split was given, or if it is another site's."""
        trained, kept = self._with_copies(used["train"]), {"train": used["train"]}
        for split in [name for name in used if name != "train"]:
            kept[split] = [sample for sample in used[split] if sample.image not in trained]
            if copies := [sample.name for sample in used[split] if sample.image in trained]:
                warnings.warn(
                    f"{abridged(copies, 3)} are copies of training images, and are not scored",
                    stacklevel=2,
                )
        return kept

    def _with_copies(self, samples: Iterable[Sample]) -> set[str]:
        files = {sample.image for sample in samples}
        return files.union(*(same for same in self.copies if not same.isdisjoint(files)))

    def _stream(
        self, samples: list[Sample], reader: ImageReader, classes: list[str]
    ) -> ImageStream:
        sites = sorted({sample.site for sample in joined(self.splits)} - {""})
        patients, groups = [s.patient for s in samples], [s.group for s in samples]
        kind: type[ImageStream] = VolumeStream if isinstance(reader, VolumeReader) else ImageStream
        return kind(
            root=self.root,
            files=samples,
            class_numbers=self.target.labels(samples, classes),
            reader=reader,
            names=[sample.name for sample in samples],
            classes=classes,
            sites=torch.tensor([sites.index(s.site) for s in samples]).long() if sites else None,
            site_names=sites,
            patients=patients if any(patients) else None,
            groups=groups if any(groups) else None,
        )
