"""Random training data with the sizes of the real datasets."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from trident.backbones.spec import BackboneSpec
from trident.data.dataset import AUXILIARY_PER_PAIR
from trident.families.registry import get_family
from trident.families.trident.config import TridentConfig
from trident.features.pair_table import PairTable
from trident.features.training_data import (
    ConnectorFile,
    FeatureLocation,
    SplitFeatures,
    TrainingData,
    Vocabulary,
)
from trident.presets.resolve import resolve_config

_MAX_RANDOM_VALUES = 2**27  # per feature file


@dataclass(frozen=True)
class DatasetShape:
    preset: str
    attribute_count: int
    object_count: int
    auxiliary_count: int
    seen_pair_count: int
    unseen_pair_count: int  # in validation
    train_image_count: int
    val_image_count: int
    patch_count: int = 576
    hidden_size: int = 1024
    connector_dim: int | None = 4096
    word_dim: int = 4096
    layer_count: int = 24

    @property
    def config(self) -> TridentConfig:
        """The paper's settings for this dataset."""
        return resolve_config({"dataset": self.preset}).searches["trident"].references["paper"]

    @property
    def backbone(self) -> BackboneSpec:
        """It has a text tower, so that every family supports it."""
        sizes = self.hidden_size, self.layer_count, math.isqrt(self.patch_count), self.hidden_size
        return BackboneSpec(*sizes, has_text_tower=True, has_connector=bool(self.connector_dim))


_SMALL_MODELS = {"hidden_size": 384, "connector_dim": None, "word_dim": 576, "layer_count": 12}
# The auxiliary counts are estimates, as are VAW-CZSL's pair and image counts.
SHAPES = {
    "cgqa": DatasetShape("cgqa", 413, 674, 1013, 5592, 1252, 26_920, 7280),
    "mit-states": DatasetShape("mit-states", 115, 245, 600, 1262, 300, 30_338, 10_420),
    "vaw-czsl": DatasetShape("vaw-czsl", 440, 541, 1300, 11_175, 2322, 72_203, 9524),
    "fashion": DatasetShape("cgqa", 10, 14, 60, 69, 14, 2212, 1030, 64, **_SMALL_MODELS),
    "toy": DatasetShape("cgqa", 5, 6, 4, 18, 6, 180, 96, 4, 64, 32, 16, 3),  # for smoke tests
}


def create_random_data(
    directory: Path,
    shape: DatasetShape,
    train_image_count: int,
    val_image_count: int,
    feature_names: Collection[str] = (),
) -> TrainingData:
    """Write random inputs to `directory`. `feature_names` defaults to those that TRIDENT reads."""
    backbone = shape.backbone
    if not feature_names:
        requirements = get_family("trident").get_requirements(shape.config, backbone)
        feature_names = requirements.image_features
    torch.manual_seed(0)
    vocabulary = Vocabulary(
        tuple(f"attribute {index}" for index in range(shape.attribute_count)),
        tuple(f"object {index}" for index in range(shape.object_count)),
        tuple(f"auxiliary {index}" for index in range(shape.auxiliary_count)),
    )
    np.save(directory / "words.npy", torch.randn(len(vocabulary.words), shape.word_dim).numpy())
    pair_ids = torch.randperm(shape.attribute_count * shape.object_count)
    pairs = torch.stack([pair_ids // shape.object_count, pair_ids % shape.object_count], 1)
    seen_pairs = pairs[: shape.seen_pair_count]
    val_pairs = pairs[: shape.seen_pair_count + shape.unseen_pair_count]
    auxiliary_ids = torch.randint(shape.auxiliary_count, (len(seen_pairs), AUXILIARY_PER_PAIR))

    class_counts = shape.attribute_count, shape.object_count
    prompts = PairTable(*(torch.randn(count, shape.hidden_size) for count in class_counts))
    save_file(prompts.state_dict(), directory / "prompts.safetensors")

    def create_split(split_name: str, pairs: torch.Tensor, image_count: int) -> SplitFeatures:
        locations = {
            name: _write_features(
                directory / f"{split_name}-{name}.npy",
                image_count,
                backbone.get_feature_shape(name),
            )
            for name in sorted(feature_names)
        }
        labels = pairs[torch.linspace(0, len(pairs) - 1, image_count).long()]
        return SplitFeatures(locations, labels, pairs)

    return TrainingData(
        vocabulary,
        backbone,
        create_split("train", seen_pairs, train_image_count),
        create_split("val", val_pairs, val_image_count),
        directory / "words.npy",
        auxiliary_ids + sum(class_counts),
        _write_connector(directory / "connector.safetensors", shape),
        directory / "prompts.safetensors",
    )


def _write_features(path: Path, image_count: int, shape: tuple[int, ...]) -> FeatureLocation:
    """A large file repeats one random block, because sampling 40 GB would take minutes."""
    rows = np.lib.format.open_memmap(path, "w+", np.int16, (image_count, *shape))
    block_size = min(image_count, _MAX_RANDOM_VALUES // math.prod(shape))
    block = torch.randn(block_size, *shape, dtype=torch.bfloat16).view(torch.int16).numpy()
    for start in range(0, image_count, block_size):
        rows[start : start + block_size] = block[: image_count - start]
    rows.flush()
    return FeatureLocation((path,), torch.arange(image_count))


def _write_connector(path: Path, shape: DatasetShape) -> ConnectorFile | None:
    if not (dim := shape.connector_dim):
        return None
    layers = {"fc1": torch.nn.Linear(shape.hidden_size, dim), "fc2": torch.nn.Linear(dim, dim)}
    save_file(torch.nn.ModuleDict(layers).state_dict(), path)
    return ConnectorFile(path, "gelu")
