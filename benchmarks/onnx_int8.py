"""What int8 would cost an ONNX export: its validation AUC, against `trident evaluate`'s.

    python benchmarks/onnx_int8.py MODEL ONNX_DIR [--block-size N]

The tower's matrix products become MatMulNBits, whose weights and activations have a scale for each
block of channels. That confines the error from a ViT's few very large channels.
"""

import argparse
import os
import shutil
import time
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnx_ir
import torch

from trident.evaluation.metrics import evaluate_scores
from trident.inference.calibration import build_label_candidates
from trident.inference.loading import LoadedModel
from trident.inference.metadata import resolve_model_directory
from trident.inference.onnx.predict import GRAPH_FILE_NAME, MANIFEST_FILE_NAME, OnnxRecognizer
from trident.inference.scoring import load_evaluation_split


def write_int8_copy(source: Path, destination: Path, block_size: int) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    proto = onnx.load(source / GRAPH_FILE_NAME)
    head_nodes = [
        node.name
        for node in onnx_ir.from_proto(proto).graph
        if node.op_type == "MatMul" and len(node.inputs[0].shape or ()) != 3
    ]
    quantizer = MatMulNBitsQuantizer(
        proto, 8, block_size, is_symmetric=True, accuracy_level=4, nodes_to_exclude=head_nodes
    )
    quantizer.process()
    quantized = onnx_ir.from_proto(quantizer.model.model)
    onnx_ir.save(quantized, destination / GRAPH_FILE_NAME, external_data="weights")
    shutil.copy(source / MANIFEST_FILE_NAME, destination)


def print_aucs(model: LoadedModel, onnx_directory: Path, block_size: int) -> None:
    metadata, split = model.metadata, load_evaluation_split(model, None, "val", None)[0]
    candidates = build_label_candidates(
        metadata.vocabulary, metadata.seen_pairs, split.pairs, False, split.labels
    )
    with TemporaryDirectory() as name:
        write_int8_copy(onnx_directory, Path(name), block_size)
        recognizer, start = OnnxRecognizer(Path(name)), time.process_time()
        grids = np.concatenate(
            [recognizer.run_graph(b)["scores"] for b in batched(split.images, 8)]
        )
    print(f"int8: {1000 * (time.process_time() - start) / len(grids):.1f} CPU ms per image")
    # The graph's scores include the bias, which the exact AUC does not depend on.
    for label, scores in {
        "model": model.ensemble.score_pairs(model.embed_split(split), candidates.pairs),
        "int8": torch.from_numpy(grids)[:, *candidates.pairs.T],
    }.items():
        print(f"{label}: AUC {evaluate_scores([scores], candidates, 1).metrics['exact_auc']:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=resolve_model_directory)
    parser.add_argument("onnx_directory", type=Path)
    parser.add_argument("--block-size", type=int, default=64)
    args = parser.parse_args()
    print_aucs(LoadedModel(args.model), args.onnx_directory, args.block_size)
