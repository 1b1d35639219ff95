"""Loading the conformance fixtures: TRIDENT's expected losses, gradients and metrics."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from trident.families.trident.config import TridentConfig
from trident.families.trident.model import TridentModel, TripletBatch, WordEmbeddingTable
from trident.families.trident.visual import Connector
from trident.training.scorer import select_prefix

FIXTURES = Path(__file__).parent / "fixtures" / "conformance"
STEP_FILES = sorted(FIXTURES.glob("step-*"))
METRIC_FILES = sorted(FIXTURES.glob("metrics-*"))
NO_DROPOUT = {"channel_dropout": 0, "word_dropout": 0}


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def get_fixture_key(parameter_name):
    """Return the fixtures' name for a parameter, which omits its parent modules."""
    for prefix in ("visual.", "local.", "global_.", "disentangler."):
        parameter_name = parameter_name.removeprefix(prefix)
    return parameter_name


def load_step_fixture(path, dtype=torch.float64, device="cpu"):
    """Return a `TridentModel` with the fixture's initial weights, its batch, and all tensors."""
    tensors, settings = load_file(path), read_metadata(path)
    weights, inputs = select_prefix("weight.", tensors), select_prefix("input.", tensors)
    config = TridentConfig.from_dict(settings | NO_DROPOUT)
    attribute_count, object_count = int(settings["attributes"]), int(settings["objects"])

    seen_pairs = inputs["seen_pairs"] - torch.tensor([0, attribute_count])
    auxiliary_rows = torch.full((len(seen_pairs), 3), attribute_count + object_count)
    auxiliary_rows[inputs["pair"]] = inputs["aux"]
    assert torch.equal(auxiliary_rows[inputs["pair"]], inputs["aux"])
    rows = torch.arange(attribute_count + object_count).split([attribute_count, object_count])
    table = WordEmbeddingTable(weights["words"], *rows, seen_pairs, auxiliary_rows)

    connector = Connector(select_prefix("connector.", weights), "gelu")
    model = TridentModel(inputs["cls"].shape[-1], connector, table, config)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[get_fixture_key(name)])
    tokens = inputs["cls"].flatten(0, 1), inputs["patches"].flatten(0, 1)
    fields = *tokens, inputs["pair"], inputs["has_partner"]
    return model.to(device, dtype), TripletBatch(*(field.to(device) for field in fields)), tensors
