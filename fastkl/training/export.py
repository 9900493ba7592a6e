"""A predictor as an ONNX file, which is checked against torch before it is saved."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from fastkl.storage import files
from fastkl.training import card
from fastkl.training.predictor import Predictor

TOLERANCE = 1e-3
"""On a probability."""


class _Exported(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.predictor(images)
        return logits, self.predictor.card.task.probabilities(logits)


def to_onnx(predictor: Predictor, file: Path) -> float:
    """Returns the largest difference from torch's probabilities, on random images."""
    if file.suffix.lower() != ".onnx":
        raise ValueError(f"{file} must end in .onnx")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}. In a clone, pip install '.[onnx]'") from None
    images = torch.rand(3, *predictor.reader.shape, generator=torch.Generator().manual_seed(0))
    expected = predictor.probabilities(images)
    content = _serialised(predictor, images[:2])
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = torch.from_numpy(session.run(["probabilities"], {"images": images.numpy()})[0])
    difference = float((found - expected).abs().max())
    if not difference <= TOLERANCE:
        raise ValueError(f"the ONNX model's probabilities differ from torch's by {difference:.2g}")
    files.write(file, content)
    return difference


def _serialised(predictor: Predictor, example: Tensor) -> bytes:
    try:
        with _quietly():
            program = torch.onnx.export(
                _Exported(predictor).eval(),
                (example,),
                input_names=["images"],
                output_names=["logits", "probabilities"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"torch can't export this network to ONNX: {cause}") from error
    assert program is not None
    # The exporter notes each node's source code, with the paths of this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props.update(
        {"classes": json.dumps(predictor.classes), card.KEY: predictor.card.notes()[card.KEY]}
    )
    if predictor.thresholds:
        program.model.metadata_props["thresholds"] = json.dumps(predictor.thresholds)
    return bytes(program.model_proto.SerializeToString())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's warnings are about its own workings, and the result is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
