"""The interface of a trained model, and its evaluation on cached features."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from trident.backbones.spec import BackboneSpec
from trident.config.run import RunConfig
from trident.device import get_default_device
from trident.evaluation.metrics import Candidates, Evaluation, evaluate_scores, get_chunk_size
from trident.features.batches import iter_batches
from trident.features.training_data import SplitFeatures, Vocabulary

IMAGE_TOWER_KEY = "image_tower"  # in a scorer's metadata: the `Backbone` that it tuned, as JSON


class PairScorer(Protocol):
    """A `Scorer` or an ensemble of them."""

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor: ...


class Scorer(ABC):
    """A trained model. Its tensors and its arguments are on `get_default_device()`."""

    config: RunConfig  # including any values that validation selected

    @property
    @abstractmethod
    def embedding_dim(self) -> int:
        """The number of columns that `embed_images` returns."""

    @abstractmethod
    def get_feature_names(self, backbone: BackboneSpec) -> list[str]:
        """Return the cached features that `embed_images` takes, in order."""

    @abstractmethod
    def embed_images(self, *features: Tensor) -> Tensor:
        """Return all that `score_pairs` needs of each image: float32, images × embedding_dim."""

    @abstractmethod
    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        """Return images × pairs scores for `pairs`, which holds attribute and object ids.

        A score must not depend on the other images or pairs, since both are scored in chunks.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]: ...

    def get_metadata(self) -> dict[str, str]:
        """Return any strings that the family's `load_scorer` needs besides the tensors."""
        return {}

    @torch.no_grad()
    def embed_split(self, split: SplitFeatures, backbone: BackboneSpec) -> Tensor:
        names = self.get_feature_names(backbone)
        batches = iter_batches(split, list(dict.fromkeys(names)), get_default_device())
        return torch.cat([self.embed_images(*(batch[name] for name in names)) for batch in batches])


def build_candidates(
    vocabulary: Vocabulary, seen_pairs: Tensor, split: SplitFeatures, open_world: bool
) -> Candidates:
    """Return the pairs to rank: the seen pairs and those of `split`, or every combination."""
    is_seen = torch.zeros(len(vocabulary.attributes), len(vocabulary.objects), dtype=torch.bool)
    is_seen[seen_pairs.unbind(1)] = True
    is_ranked = torch.ones_like(is_seen) if open_world else is_seen.clone()
    is_ranked[torch.cat([split.pairs, split.labels]).unbind(1)] = True
    columns = is_ranked.flatten().cumsum(0).view_as(is_ranked) - 1
    return Candidates(is_ranked.nonzero(), is_seen[is_ranked], columns[split.labels.unbind(1)])


@torch.no_grad()
def iter_score_chunks(model: PairScorer, embeddings: Tensor, pairs: Tensor) -> Iterator[Tensor]:
    """Score a few images at a time, because the open world's full matrix takes gigabytes."""
    device = get_default_device()
    pairs = pairs.to(device)
    for chunk in embeddings.to(device).split(get_chunk_size(len(pairs), device)):
        yield model.score_pairs(chunk, pairs)


def evaluate_model(
    model: PairScorer, embeddings: Tensor, candidates: Candidates, top_k: int
) -> Evaluation:
    chunks = iter_score_chunks(model, embeddings, candidates.pairs)
    return evaluate_scores(chunks, candidates, top_k)


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
