"""Source text of small plugins, and the options of a sweep that takes seconds."""

from pathlib import Path

from tests.features.photos import write_photos
from tests.tiny_models import save_tiny_sources

EXAMPLES = Path(__file__).parents[2] / "examples"

PLUGIN = """
from dataclasses import dataclass

import torch
from torch import nn

from trident import plugin


@dataclass(frozen=True, kw_only=True)
class MineConfig(plugin.GradientConfig):
    lr: float = 0.02
    scale: float = 2.0


class MineModel(plugin.PairModel):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.offset = context.attribute_count
        self.head = nn.Linear(context.backbone.embedding_dim, self.offset + context.object_count)

    def embed_images(self, features):
        return self.head(features[plugin.EMBEDDING]) * self.config.scale

    def score_pairs(self, embeddings, pairs):
        return embeddings[:, pairs[:, 0]] + embeddings[:, self.offset + pairs[:, 1]]

    def compute_loss(self, batch):
        scores = self.score_pairs(self.embed_images(batch.features), self.seen_pairs)
        return nn.functional.cross_entropy(scores, batch.pair_indices)


class Mine(plugin.GradientFamily):
    name = "mine"
    config_class = MineConfig
    model_class = MineModel
    search_space = {"scale": {"low": 1.0, "high": 4.0}}
    ablations = {"unscaled": {"scale": 1.0}}
"""


def write_plugin(path, *replacements, prefix=""):
    """Write PLUGIN with each (old, new) replacement, after `prefix`."""
    source = PLUGIN
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(prefix + source)
    return path


def write_sweep_inputs(directory):
    """Return `run_sweep`'s options for tiny data and a tiny backbone."""
    options = save_tiny_sources(directory) | {"dataset": str(write_photos(directory / "photos"))}
    return options | {"trials": 2, "epochs": 2, "confirm_top": 1, "confirm_seeds": 2, "parallel": 1}
