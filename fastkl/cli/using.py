"""The commands that use a trained model."""

from pathlib import Path
from typing import Annotated

import typer

from fastkl.cli import tables
from fastkl.cli.messages import as_messages
from fastkl.data.loading import LAYOUTS
from fastkl.storage import files
from fastkl.training import external, predictions
from fastkl.training.config import known, parse
from fastkl.training.evaluation import Comparison, Evaluation
from fastkl.training.export import to_onnx
from fastkl.training.folder import MODEL, RunFolder, as_json
from fastkl.training.job import choose_device
from fastkl.training.predictor import Predictor, load_model

Run = Annotated[Path, typer.Argument(help="A run's folder, or its model.safetensors.")]
OwnModel = Annotated[
    str | None, typer.Option(help="If the network was your own, its module:function.")
]
Site = Annotated[
    str | None, typer.Option(help="With FedAlign or FedRDN, the training site that this is.")
]
AlignTo = Annotated[
    Path | None, typer.Option(help="With FedAlign or FedRDN, a new site's unlabelled images.")
]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]


def predict(
    run: Run,
    images: Annotated[Path, typer.Argument(help="An image, or a folder of them.")],
    out: Annotated[
        Path | None,
        typer.Option(help="A CSV file, or for masks a folder: predictions.csv or predictions."),
    ] = None,
    site: Site = None,
    align_to: AlignTo = None,
    model: OwnModel = None,
    device: Device = "auto",
) -> None:
    """Predict each image's class, or its mask."""
    with as_messages():
        predictor = _load(run, model, site, align_to, device)
        if predictor.needs_alignment:
            predictor = predictor.aligned_to(images)
            typer.echo("Aligned the model to these images, as a new site. See --site.")
        if predictor.card.task.has_masks:
            count = predictions.write_masks(predictor, images, out := out or Path("predictions"))
        else:
            out = out or Path("predictions.csv")
            count = predictions.write_table(predictor, images, out)
        typer.echo(f"Saved {out}, with {count} prediction{'s' * (count != 1)}")


def evaluate(
    run: Run,
    root: Annotated[
        Path | None, typer.Option(help="Labelled images. By default, the run's own test images.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="root's layout: classes, masks or sites.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(help='The headers of root\'s table, as in "file=Path".')
    ] = None,
    split: Annotated[str, typer.Option(help="Which of root's images: all or test.")] = "all",
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Save every score, by site, as JSON.")
    ] = None,
    site: Site = None,
    align_to: AlignTo = None,
    model: OwnModel = None,
    device: Device = "auto",
) -> None:
    """Score a model by site and by class, with intervals."""
    with as_messages():
        folder = RunFolder(run.parent if run.name == MODEL else run)
        if out is not None and out.suffix.lower() != ".json":
            raise ValueError(f"{out} must end in .json")
        if out is not None:
            predictions.require_replaceable(out, '{"images": ', "scores")
        if root is None and (data or columns or site or align_to):
            raise ValueError(
                "--data, --columns, --site and --align-to are for the images in --root"
            )
        saved = None if root else Evaluation.of_run(folder)
        if saved and folder.read("result.json")["diverged"]:
            raise ValueError(f"the training of {run} diverged, so its scores mean nothing")
        if saved:
            evaluation = saved
        else:
            predictor = _load(run, model, site, align_to, device)
            if root is None:
                evaluation = external.evaluate_again(predictor, folder)
            else:
                layout, split = data and known(data, LAYOUTS), known(split, ("all", "test"))
                headers = parse({"data": "classes", "columns": columns}, "--columns").columns
                root = root.expanduser()
                evaluation = external.evaluate(predictor, folder, root, layout, split, headers)
        tables.show_scores(evaluation, by_site=True)
        if saved:
            tables.show_comparison(Comparison(folder, saved))
        if out is not None:
            files.write(out, f"{as_json(evaluation.as_json())}\n".encode())
            typer.echo(f"Saved {out}")


def export(
    run: Run,
    file: Annotated[Path, typer.Argument(dir_okay=False, help="Such as model.onnx.")],
    site: Site = None,
    align_to: AlignTo = None,
    model: OwnModel = None,
) -> None:
    """Save a model as ONNX, with its normalisation and class names."""
    with as_messages():
        predictor = _load(run, model, site, align_to, "cpu")
        difference = to_onnx(predictor, file)
        shape = ", ".join(map(str, predictor.reader.shape))
        typer.echo(f"It takes float32 images in [0, 1], as [N, {shape}].")
        if window := predictor.reader.window:
            typer.echo(f"In a deep image, {window[0]:g} becomes 0 and {window[1]:g} becomes 1.")
        if predictor.reader.deep:
            typer.echo("DICOM other than CT and PET is scaled by each file's own window or depth.")
        typer.echo(f"On random images, its probabilities are within {difference:.1e} of torch's.")
        typer.echo(f"Saved {file}")


def _load(
    run: Path, model: str | None, site: str | None, align_to: Path | None, device: str
) -> Predictor:
    if site is not None and align_to is not None:
        raise ValueError("give --site for a training site or --align-to for a new one, not both")
    place = choose_device(known(device, ("auto", "cpu", "cuda")))
    predictor = load_model(run, site=site, model=model).to(place)
    return predictor if align_to is None else predictor.aligned_to(align_to)
