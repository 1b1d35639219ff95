"""A cosine classifier in the manner of CompCos (Mancini et al., CVPR 2021).

trident sweep --dataset demo --family trident examples/compcos.py --ablate
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from trident import plugin


@dataclass(frozen=True, kw_only=True)
class CompCosConfig(plugin.GradientConfig):
    depth: float = plugin.option(0.25, "ViT depth of the mean patch", low=0, high=1, search="list")
    width: int = plugin.option(512, "size of the shared embedding space", low=1)
    temperature: float = plugin.option(0.05, "divides the cosines in the loss", low=1e-3)
    dropout: float = plugin.option(0.3, "dropout in the image MLP", low=0, high=0.9)
    image_mlp: bool = plugin.option(True, "embed images with two layers instead of one")
    train_words: bool = plugin.option(True, "fine-tune the word vectors")


class CompCosModel(plugin.PairModel):
    def __init__(self, config: CompCosConfig, context: plugin.ModelContext) -> None:
        super().__init__(config, context)
        width, inputs = config.width, context.backbone.embedding_dim + context.backbone.hidden_size
        self.image_embedder = nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, width))
        if config.image_mlp:
            layers = nn.LayerNorm(width), nn.ReLU(), nn.Dropout(config.dropout)
            self.image_embedder.extend([*layers, nn.Linear(width, width)])
        words = torch.cat([context.attribute_vectors, context.object_vectors])
        # Standardised, because a language model's raw vectors are nearly parallel.
        words = (words - words.mean(0)) / words.std(0).clamp_min(1e-6)
        self.words = nn.Parameter(words, requires_grad=config.train_words)
        self.word_counts = [context.attribute_count, context.object_count]
        self.attribute_projection = nn.Linear(words.shape[1], width)
        self.object_projection = nn.Linear(words.shape[1], width, bias=False)

    def embed_images(self, features: Mapping[str, Tensor]) -> Tensor:
        inputs = torch.cat([feature.flatten(1) for feature in features.values()], 1)
        return functional.normalize(self.image_embedder(inputs).float(), dim=-1)

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        # A linear layer on [attribute, object] is a sum, so each word is projected only once.
        attributes, objects = self.words.split(self.word_counts)
        vectors = self.attribute_projection(attributes), self.object_projection(objects)
        return plugin.PairTable(*map(Tensor.float, vectors)).compute_cosines(embeddings, pairs)

    def compute_loss(self, batch: plugin.Batch) -> Tensor:
        cosines = self.score_pairs(self.embed_images(batch.features), self.seen_pairs)
        return functional.cross_entropy(cosines / self.config.temperature, batch.pair_indices)


class CompCos(plugin.GradientFamily):
    name = "compcos"
    label = "CompCos"
    config_class = CompCosConfig
    model_class = CompCosModel
    search_space = {
        "lr": {"low": 1e-4, "high": 1e-2, "log": True},
        "temperature": {"low": 0.02, "high": 0.4, "log": True},
        "dropout": {"low": 0.0, "high": 0.6},
        "depth": [0.25, 0.5, 1.0],
        "width": [256, 512, 1024],
    }
    ablations = {"no-mlp": {"image_mlp": False}, "frozen-words": {"train_words": False}}

    def get_requirements(
        self, config: CompCosConfig, backbone: plugin.BackboneSpec
    ) -> plugin.FeatureRequirements:
        # Early layers keep the colour and texture that the pooled embedding discards.
        names = [plugin.EMBEDDING, backbone.get_patch_feature_name(config.depth, grid=1)]
        return plugin.FeatureRequirements(frozenset(names), word_vectors=True)
