"""Saves a model's predictions, and replaces no file but an earlier prediction."""

import codecs
from collections import Counter
from pathlib import Path, PurePosixPath

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from fastkl import data
from fastkl.storage import files
from fastkl.training.csv_text import as_csv, as_path
from fastkl.training.predictor import Predictor

_COLUMNS = "file", "prediction"
_MARK = "Software", "fastkl predict"


def require_replaceable(out: Path, start: str, content: str) -> None:
    """It must be absent, empty, or begin as this command's own output does."""
    held = out.read_bytes().removeprefix(codecs.BOM_UTF8) if out.exists() else b""
    if held and not held.startswith(start.encode()):
        raise FileExistsError(f"{out} holds something other than {content}: give another --out")


def write_table(predictor: Predictor, images: Path, out: Path) -> int:
    """A row for each image. Returns their number."""
    if out.is_dir():
        raise ValueError(f"{out} is a folder, and a classifier's predictions are one CSV file")
    require_replaceable(out, ",".join(_COLUMNS), "predictions")
    classes = [f"{name} probability" if name in _COLUMNS else name for name in predictor.classes]
    rows = [
        [as_path(each.file), each.label, *each.probabilities.tolist()]
        for each in predictor.predict(images)
        if each.probabilities is not None
    ]
    text = as_csv([[*_COLUMNS, *classes], *rows])
    # Excel needs the mark to read accents, and other programs are better off without it.
    files.write(out, text.encode("ascii" if text.isascii() else "utf-8-sig"))
    return len(rows)


def write_masks(predictor: Predictor, images: Path, out: Path) -> int:
    """A PNG for each image, at its size and under its name. Returns their number."""
    if out.is_file() or out.suffix.lower() == ".csv":
        raise ValueError(f"this model predicts masks, so --out must be a folder, and not {out}")
    if out.resolve().is_relative_to(images.resolve()):
        raise ValueError(f"{out} is in {images}, where masks would be taken for images")
    places = _mask_files(list(data.load_unlabelled(images, predictor.reader).names), out)
    for file in filter(Path.exists, places):
        with Image.open(file) as earlier:
            if earlier.info.get(_MARK[0]) != _MARK[1]:
                raise FileExistsError(f"{file} is not an earlier prediction: give another --out")
    mark = PngInfo()
    mark.add_text(*_MARK)
    for file, prediction in zip(places, predictor.predict(images), strict=True):
        assert prediction.mask is not None
        with files.replacing(file, f"{file.name}.partial") as stream:
            predictor.reader.mask_image(prediction.mask).save(stream, "PNG", pnginfo=mark)
    return len(places)


def _mask_files(names: list[str], out: Path) -> list[Path]:
    """A name keeps its ending if that is a number, as in a DICOM UID, or tells two images apart."""
    paths = list(map(PurePosixPath, names))
    stems = [str(path if path.suffix[1:].isdigit() else path.with_suffix("")) for path in paths]
    uses = Counter(stem.casefold() for stem in stems)
    pairs = zip(names, stems, strict=True)
    return [out / f"{stem if uses[stem.casefold()] == 1 else name}.png" for name, stem in pairs]
