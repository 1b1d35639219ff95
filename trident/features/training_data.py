"""The inputs of one training run. Features stay on disk, so these objects are small to pickle."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from trident.backbones.spec import BackboneSpec
from trident.data.dataset import Pair

if TYPE_CHECKING:
    from trident.backbones.backbone import Backbone


@dataclass(frozen=True)
class Vocabulary:
    """The words of a dataset. An attribute's or object's id is its index in its tuple."""

    attributes: tuple[str, ...]
    objects: tuple[str, ...]
    auxiliary: tuple[str, ...] = ()  # LLM-generated adjectives

    @cached_property
    def words(self) -> tuple[str, ...]:
        """The distinct words: attributes, then objects, then auxiliary attributes."""
        return tuple(dict.fromkeys(self.attributes + self.objects + self.auxiliary))

    def get_word_indices(self, words: Sequence[str]) -> Tensor:
        """Return the index in `self.words` of each of `words`: int64, (len(words),)."""
        indices = {word: index for index, word in enumerate(self.words)}
        return torch.tensor([indices[word] for word in words], dtype=torch.int64)

    def encode_pairs(self, pairs: Sequence[Pair]) -> Tensor:
        """Return the attribute id and the object id of each pair: int64, (len(pairs), 2)."""
        attribute_ids = {word: index for index, word in enumerate(self.attributes)}
        object_ids = {word: index for index, word in enumerate(self.objects)}
        ids = [(attribute_ids[attribute], object_ids[obj]) for attribute, obj in pairs]
        return torch.tensor(ids, dtype=torch.int64).view(-1, 2)


@dataclass(frozen=True)
class FeatureLocation:
    """Where one feature of a sequence of images is stored in the cache."""

    files: tuple[Path, ...]  # each can be read by `open_feature_file`
    row_indices: Tensor  # (image_count,): each image's row in the concatenation of `files`


@dataclass(frozen=True)
class SplitFeatures:
    """The cached features and the labels of one split. Read it with `batches.iter_batches`."""

    features: Mapping[str, FeatureLocation]  # by feature name, as defined in `backbones.spec`
    labels: Tensor  # (image_count, 2): attribute id and object id
    pairs: Tensor  # (pair_count, 2): the pairs that the split lists

    def __len__(self) -> int:
        return len(self.labels)

    def get_pair_indices(self) -> Tensor:
        """Return the index in `pairs` of each image's label: int64, (image_count,)."""
        indices = {tuple(pair): index for index, pair in enumerate(self.pairs.tolist())}
        return torch.tensor([indices[tuple(label)] for label in self.labels.tolist()])


@dataclass(frozen=True)
class ConnectorFile:
    """The backbone's frozen two-layer projector into its language model.

    The safetensors file at `path` holds `fc1.weight` (connector_dim, hidden_size), `fc2.weight`
    (connector_dim, connector_dim), and `fc1.bias` and `fc2.bias` (connector_dim,), in float32.
    """

    path: Path
    activation: str  # "gelu" or "relu"


@dataclass(frozen=True)
class TrainingData:
    """Everything that a run may read. It holds no label or row index of the test split.

    An optional input is None unless the run's `FeatureRequirements` request it.
    """

    vocabulary: Vocabulary
    backbone_spec: BackboneSpec
    train: SplitFeatures  # `train.pairs` are the seen pairs
    val: SplitFeatures | None  # None in a refit, which trains on every image
    word_vectors_path: Path | None = None  # .npy, float32, (len(vocabulary.words), word_dim)
    # (len(train.pairs), 3): indices in `vocabulary.words`. None if no pair has any.
    auxiliary_word_indices: Tensor | None = None
    connector: ConnectorFile | None = None  # None if the backbone has no connector
    prompt_embeddings_path: Path | None = None  # safetensors: a `PairTable.state_dict()`
    image_tower: "Backbone | None" = None  # each worker loads its weights


def open_feature_file(path: Path) -> Tensor:
    """Memory-map a feature file as a read-only bfloat16 tensor, (row_count, *feature_shape).

    The file is a .npy array of int16, because NumPy has no bfloat16. Processes share its pages.
    """
    # The kernel rejects a writable private mapping that is larger than physical memory.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(np.load(path, mmap_mode="r")).view(torch.bfloat16)
