"""The directory that `trident export` writes: the graph, its manifest and predict.py."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_protocol_members

import numpy as np
import onnx_ir
from torch import Tensor

from trident import errors
from trident.data import diagnostics, images
from trident.device import force_cpu_float32
from trident.errors import InputError
from trident.files import write_text, write_versioned_json
from trident.inference import prediction
from trident.inference.loading import LoadedModel
from trident.inference.metadata import check_writable
from trident.inference.onnx import predict
from trident.inference.onnx.graph import PredictionGraph, build_conversion_error, convert_graph

SCRIPT_FILE_NAME = "predict.py"
_WEIGHTS_FILE_NAME = f"{predict.GRAPH_FILE_NAME}.data"  # separate, as protobuf's limit is 2 GB
_STAGING_PREFIX = ".trident-partial-"
_SCRIPT_MODULES = errors, diagnostics, images, prediction, predict  # each after its imports
_PACKAGE_IMPORT = re.compile(r"^from trident\S* import (\([^)]*\)|.*)\n", re.MULTILINE)
_CHECK_BATCH_SIZE = 3  # not the size that was traced
_SCORE_TOLERANCE = 0.01  # as a fraction of the range of the scores


def export_onnx(
    model_directory: Path,
    output_directory: Path,
    backbone_directories: Sequence[Path] = (),
    open_world: bool | None = None,
) -> list[Path]:
    """Write the model in `model_directory` to a new or empty directory, and return the files."""
    check_writable(output_directory)
    if any(not path.name.startswith(_STAGING_PREFIX) for path in output_directory.glob("*")):
        raise InputError(f"{output_directory} is not empty. Delete it, or pass another --out.")
    with force_cpu_float32():
        graph = PredictionGraph(LoadedModel(model_directory, backbone_directories), open_world)
        inputs = graph.create_sample_inputs(_CHECK_BATCH_SIZE)
        expected = graph(inputs)
        onnx_model = convert_graph(graph, list(expected))
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=_STAGING_PREFIX, dir=output_directory) as name:
        graph_path = Path(name, predict.GRAPH_FILE_NAME)
        onnx_ir.save(onnx_model, graph_path, external_data=_WEIGHTS_FILE_NAME)
        _check_scores(graph, graph_path, inputs, expected)
        _write_manifest(Path(name, predict.MANIFEST_FILE_NAME), graph, open_world)
        write_text(Path(name, SCRIPT_FILE_NAME), build_script())
        return [path.rename(output_directory / path.name) for path in sorted(Path(name).iterdir())]


def build_script() -> str:
    """Return predict.py as one file: its module, after those that it imports from this package."""
    sources = (_PACKAGE_IMPORT.sub("", inspect.getsource(module)) for module in _SCRIPT_MODULES)
    docstring = f'"""{predict.__doc__}"""\n'
    return "\n\n".join([docstring, *(source.removeprefix(docstring) for source in sources)])


def _write_manifest(path: Path, graph: PredictionGraph, open_world: bool | None) -> None:
    metadata, resize_fields = graph.model.metadata, get_protocol_members(images.ResizeSettings)
    content = {
        "inputs": {
            name: {field: getattr(backbone, field) for field in sorted(resize_fields)}
            for name, backbone in graph.inputs.items()
        },
        "open_world": open_world,
        "calibration": asdict(graph.calibration),
        "attributes": metadata.attributes,
        "objects": metadata.objects,
        "seen_pairs": metadata.seen_pairs,
    }
    write_versioned_json(path, content, predict.MANIFEST_FORMAT)


def _check_scores(
    graph: PredictionGraph, path: Path, inputs: Sequence[Tensor], expected: Mapping[str, Tensor]
) -> None:
    """Raise InputError unless onnxruntime runs the graph at `path`, and agrees with torch."""
    feed = {name: pixels.numpy() for name, pixels in zip(graph.inputs, inputs, strict=True)}
    try:
        [scores] = predict.create_session(path).run(["scores"], feed)
    except Exception as error:  # onnxruntime's exceptions have no other common base class.
        raise build_conversion_error(graph, str(error)) from error
    expected_scores = expected["scores"].numpy()
    tolerance = _SCORE_TOLERANCE * np.ptp(expected_scores[np.isfinite(expected_scores)])
    if not np.allclose(scores, expected_scores, atol=tolerance):
        raise build_conversion_error(graph, "onnxruntime's scores differ from torch's.")
