"""Tracing a model from pixels to probabilities, and converting the trace to ONNX."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from trident.errors import InputError
from trident.inference.calibration import build_pair_set, compute_offsets
from trident.inference.loading import LoadedModel

OPSET_VERSION = 20


class PredictionGraph(nn.Module):
    """All of `predict` after resizing. It takes one uint8 batch for each backbone."""

    def __init__(self, model: LoadedModel, open_world: bool | None) -> None:
        super().__init__()
        metadata, backbones = model.metadata, list(model.backbones.values())
        self.model, self.calibration = model, metadata.get_calibration(open_world)
        # Backbones by input name
        self.inputs = {f"pixels_{i + 1}" if i else "pixels": b for i, b in enumerate(backbones)}
        # Encoders and scorers are not modules, and tracing must know their parameters.
        owners = [*map(model.get_encoder, backbones), *(m.scorer for m in model.ensemble.members)]
        self.parts = nn.ModuleList(
            part for owner in owners for part in vars(owner).values() if isinstance(part, nn.Module)
        )
        self.pair_set = build_pair_set(
            metadata.vocabulary, metadata.seen_pairs, metadata.unseen_pairs, None
        )
        self.offsets = compute_offsets(self.pair_set, self.calibration)
        if open_world is False:
            self.offsets[~self.pair_set.listed] = -math.inf
        self.requires_grad_(False).eval()

    def forward(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        model, calibration = self.model, self.calibration
        pixels = dict(zip(model.backbones, inputs, strict=True))
        embeddings, in_distribution, _ = model.embed_features(
            # Not in bfloat16, for which onnxruntime has almost no CPU kernels.
            lambda encoder, names: [
                encoder.compute_features(pixels[encoder.backbone.key], names, torch.float32)
            ]
        )
        scores = model.ensemble.score_pairs(embeddings, self.pair_set.pairs) + self.offsets
        shape = len(model.metadata.attributes), len(model.metadata.objects)

        def compute_probabilities(temperature: float) -> Tensor:
            return (scores / temperature).softmax(1).unflatten(1, shape)

        outputs = {"scores": scores.unflatten(1, shape)}
        if calibration.temperature:
            attribute_temperature, object_temperature = calibration.get_word_temperatures()
            outputs = {
                "probabilities": compute_probabilities(calibration.temperature),
                "attribute_probabilities": compute_probabilities(attribute_temperature).sum(2),
                "object_probabilities": compute_probabilities(object_temperature).sum(1),
                **outputs,
            }
        return outputs | ({"familiar": in_distribution} if model.metadata.familiarity else {})

    def create_sample_inputs(self, batch_size: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        shapes = ((batch_size, b.image_size, b.image_size, 3) for b in self.inputs.values())
        return [torch.randint(256, s, generator=generator, dtype=torch.uint8) for s in shapes]


def convert_graph(graph: PredictionGraph, output_names: Sequence[str]) -> onnx_ir.Model:
    """Return `graph` in ONNX, with a dynamic batch size and each distinct weight stored once."""
    arguments = (graph.create_sample_inputs(2),)  # tracing treats a size of 1 as a constant
    shapes = ([{0: torch.export.Dim("batch")}] * len(graph.inputs),)
    try:
        with _silence_exporter():
            # Traced here, because torch.onnx.export would retry with a fixed batch size.
            traced = torch.export.export(graph, arguments, dynamic_shapes=shapes)
            program = torch.onnx.export(
                traced,
                input_names=list(graph.inputs),
                output_names=output_names,
                dynamic_shapes=shapes,
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except Exception as error:  # Tracing runs a plugin's code.
        raise build_conversion_error(graph, _describe_root_cause(error)) from error
    assert program
    passes.ClearMetadataAndDocStringPass()(program.model)  # stack traces, with local paths
    passes.DeduplicateHashedInitializersPass()(program.model)  # a tuned tower's frozen blocks
    return program.model


def build_conversion_error(graph: PredictionGraph, cause: str) -> InputError:
    families = ", ".join(dict.fromkeys(member.family for member in graph.model.metadata.members))
    message = f"Cannot convert this model ({families}) to ONNX: {cause}"
    if graph.model.metadata.plugins:
        message += (
            "\nA plugin's embed_images and score_pairs must use only torch operations that ONNX "
            "has, must not branch on a tensor's values, and must read the batch size as "
            "x.shape[0], not len(x)."
        )
    return InputError(message)


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Its warnings are about torch's internals, and its errors are raised as well as logged."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
