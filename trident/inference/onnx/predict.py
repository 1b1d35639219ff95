"""Predict the attribute-object pairs in images, with the ONNX graph in this file's directory.

    pip install onnxruntime numpy pillow
    python predict.py photo.jpg more-photos/ --top-k 3 --json

`trident export` wrote this file. Its entry point, `main`, is at the end.
"""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from itertools import batched
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from trident.data.images import decode_pixels, read_image_bytes
from trident.errors import InputError
from trident.inference.prediction import (
    DEFAULT_TOP_K,
    Prediction,
    check_top_k,
    expand_directories,
    report_predictions,
)

GRAPH_FILE_NAME = "model.onnx"
MANIFEST_FILE_NAME = "manifest.json"
MANIFEST_FORMAT = 1
_BATCH_SIZE = 8
_SCRIPT_DIRECTORY = Path(__file__).resolve().parent


def create_session(graph_path: Path) -> Any:
    """Return an onnxruntime session on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # onnxruntime ignores this variable, and would start a thread for each of the host's cores.
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
    return onnxruntime.InferenceSession(graph_path, options, ["CPUExecutionProvider"])


class OnnxRecognizer:
    def __init__(self, directory: Path = _SCRIPT_DIRECTORY) -> None:
        try:
            self.manifest = json.loads((directory / MANIFEST_FILE_NAME).read_bytes())
            if (version := self.manifest["format"]) != MANIFEST_FORMAT:
                raise ValueError(f"format {version}, and this script reads {MANIFEST_FORMAT}")
            self.session = create_session(directory / GRAPH_FILE_NAME)
        except ImportError:
            raise InputError("This script needs onnxruntime: pip install onnxruntime") from None
        except Exception as error:  # onnxruntime's exceptions have no other common base class.
            raise InputError(
                f"Cannot load the model in {directory} ({error}). Copy all of its files again."
            ) from None
        self._seen_pairs = set(map(tuple, self.manifest["seen_pairs"]))

    def run_graph(self, paths: Sequence[Path]) -> dict[str, np.ndarray]:
        """Return the graph's outputs by name, for one batch of image files."""
        inputs = {
            name: np.stack(
                [decode_pixels(read_image_bytes(p), p, SimpleNamespace(**settings)) for p in paths]
            )
            for name, settings in self.manifest["inputs"].items()
        }
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, inputs), strict=True))

    def iter_predictions(
        self, paths: Sequence[Path], top_k: int = DEFAULT_TOP_K
    ) -> Iterator[list[Prediction]]:
        """Yield the `top_k` best pairs of each image file."""
        for batch in batched(paths, _BATCH_SIZE):
            outputs = self.run_graph(batch)
            for index in range(len(batch)):
                yield self._rank_pairs({name: rows[index] for name, rows in outputs.items()}, top_k)

    def _rank_pairs(self, outputs: Mapping[str, np.ndarray], top_k: int) -> list[Prediction]:
        scores = outputs["scores"].ravel()
        count = min(top_k, int(np.isfinite(scores).sum()))  # the closed world excludes some pairs
        columns = np.argpartition(-scores, count - 1)[:count]
        probabilities, predictions = outputs.get("probabilities"), []
        for column in sorted(columns, key=lambda column: -scores[column]):
            attribute_id, object_id = divmod(column, len(self.manifest["objects"]))
            pair = self.manifest["attributes"][attribute_id], self.manifest["objects"][object_id]
            predictions.append(
                Prediction(
                    *pair,
                    score=scores.item(column),
                    seen=pair in self._seen_pairs,
                    probability=None if probabilities is None else probabilities.item(column),
                    familiar=outputs["familiar"].item() if "familiar" in outputs else None,
                )
            )
        return predictions


def main() -> int:
    parser = argparse.ArgumentParser(description="Predict the attribute-object pairs in images.")
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="image", help="files or directories"
    )
    parser.add_argument(
        "--top-k", type=int, default=DEFAULT_TOP_K, metavar="K", help="pairs to show [%(default)s]"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        check_top_k(args.top_k)
        images, skipped = expand_directories(args.images)
        predictions = OnnxRecognizer().iter_predictions(images, args.top_k)
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            result = report_predictions(images, predictions, skipped)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if args.json:
        print(json.dumps(result, default=str))
    return 0


if __name__ == "__main__":
    sys.exit(main())
