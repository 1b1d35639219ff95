"""The base class of a plugin's model, and the trainer and scorer that adapt it."""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from trident.backbones.spec import BackboneSpec
from trident.config.run import GradientConfig
from trident.device import get_default_device
from trident.errors import RunError
from trident.features.batches import iter_batches
from trident.features.pair_table import PairTable
from trident.features.training_data import TrainingData
from trident.training.gradient import (
    GradientTrainer,
    TrainableModel,
    derive_seed,
    seed_initialization,
)
from trident.training.scorer import IMAGE_TOWER_KEY, Scorer, add_prefix, select_prefix
from trident.training.upper_tower import UpperTower

if TYPE_CHECKING:
    from trident.backbones.backbone import Backbone


@dataclass(frozen=True)
class ModelContext:
    """What a model's constructor may know of the data. It is saved with the model."""

    backbone: BackboneSpec
    attribute_count: int
    object_count: int
    seen_pairs: Tensor  # pairs × 2: attribute id, object id
    # The others are None unless the family's `FeatureRequirements` ask for them.
    attribute_vectors: Tensor | None = None  # attribute_count × word vector size
    object_vectors: Tensor | None = None  # object_count × word vector size
    prompt_embeddings: PairTable | None = None  # from the backbone's text tower
    image_tower: "Backbone | None" = None  # for `load_upper_tower`

    def load_upper_tower(self, first_block: int) -> UpperTower:
        """Return a new copy of the tower's blocks from `first_block` up, and of its pooling."""
        if self.image_tower is None:
            raise RunError("load_upper_tower needs FeatureRequirements(image_tower=True).")
        return UpperTower(self.image_tower, first_block)

    @classmethod
    def from_data(cls, data: TrainingData) -> Self:
        vocabulary = data.vocabulary
        tensors = {"seen_pairs": data.train.pairs}
        if data.word_vectors_path:
            vectors = torch.from_numpy(np.load(data.word_vectors_path))
            tensors["attribute_vectors"] = vectors[
                vocabulary.get_word_indices(vocabulary.attributes)
            ]
            tensors["object_vectors"] = vectors[vocabulary.get_word_indices(vocabulary.objects)]
        if data.prompt_embeddings_path:
            tensors |= add_prefix("prompts.", load_file(data.prompt_embeddings_path))
        sizes = len(vocabulary.attributes), len(vocabulary.objects)
        return cls.from_state_dict(tensors, data.backbone_spec, *sizes, data.image_tower)

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Tensor],
        backbone: BackboneSpec,
        attribute_count: int,
        object_count: int,
        image_tower: "Backbone | None" = None,
    ) -> Self:
        state = {name: tensor.cpu() for name, tensor in state.items()}
        prompts = select_prefix("prompts.", state)
        return cls(
            backbone,
            attribute_count,
            object_count,
            state["seen_pairs"],
            state.get("attribute_vectors"),
            state.get("object_vectors"),
            PairTable.from_state_dict(prompts) if prompts else None,
            image_tower,
        )

    def state_dict(self) -> dict[str, Tensor]:
        prompts = self.prompt_embeddings.state_dict() if self.prompt_embeddings else {}
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return tensors | add_prefix("prompts.", prompts)


class Batch(NamedTuple):
    features: dict[str, Tensor]  # float32, by feature name; the first dimension is the image
    attributes: Tensor  # each image's attribute id
    objects: Tensor  # each image's object id
    pair_indices: Tensor  # each image's row in `seen_pairs`


class PairModel(TrainableModel):
    """Subclass it, and define `embed_images`, `score_pairs` and `compute_loss`.

    It is constructed on the CPU and then moved, so keep tensors in parameters or buffers.
    """

    seen_pairs: Tensor

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config)
        self.register_buffer("seen_pairs", context.seen_pairs, persistent=False)

    def initialize_from_data(self, data: TrainingData) -> None:
        """Set weights that depend on `data.train`. Called before training, on the device."""

    def embed_images(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return all that `score_pairs` needs of each image, as images × any width."""
        raise NotImplementedError(f"{type(self).__name__} must define embed_images.")

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        """Return images × pairs scores for `pairs`, which holds attribute and object ids."""
        raise NotImplementedError(f"{type(self).__name__} must define score_pairs.")


def build_model(
    model_class: type[PairModel], config: GradientConfig, context: ModelContext
) -> PairModel:
    with seed_initialization(config.seed):
        # Copied, because a model may wrap the context's tensors in parameters and train them.
        return model_class(config, deepcopy(context)).to(get_default_device())


@dataclass
class PairModelScorer(Scorer):
    config: GradientConfig
    model: PairModel  # in evaluation mode
    context: ModelContext
    feature_names: list[str]

    @classmethod
    def from_state_dict(
        cls,
        model_class: type[PairModel],
        config: GradientConfig,
        state: Mapping[str, Tensor],
        metadata: Mapping[str, str],
    ) -> Self:
        backbone = BackboneSpec(**json.loads(metadata["backbone"]))
        image_tower = None
        if IMAGE_TOWER_KEY in metadata:
            from trident.backbones.backbone import Backbone

            image_tower = Backbone.from_dict(json.loads(metadata[IMAGE_TOWER_KEY]))
        attribute_count, object_count = json.loads(metadata["word_counts"])
        context = ModelContext.from_state_dict(
            select_prefix("context.", state), backbone, attribute_count, object_count, image_tower
        )
        model = build_model(model_class, config, context)
        model.load_state_dict(select_prefix("model.", state))
        return cls(config, model.eval(), context, json.loads(metadata["feature_names"]))

    @cached_property
    def embedding_dim(self) -> int:
        shapes = map(self.context.backbone.get_feature_shape, self.feature_names)
        features = (torch.ones(1, *shape, device=get_default_device()) for shape in shapes)
        return self.embed_images(*features).shape[1]

    def get_feature_names(self, backbone: BackboneSpec) -> list[str]:
        return self.feature_names

    @torch.no_grad()
    def embed_images(self, *features: Tensor) -> Tensor:
        by_name = zip(self.feature_names, features, strict=True)
        embeddings = self.model.embed_images({name: tensor.float() for name, tensor in by_name})
        if embeddings.ndim != 2 or embeddings.shape[0] != features[0].shape[0]:
            raise RunError(
                f"embed_images must return {len(features[0])} rows in 2 dimensions, "
                f"not the shape {tuple(embeddings.shape)}."
            )
        return embeddings.float()

    @torch.no_grad()
    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        scores = self.model.score_pairs(embeddings, pairs)
        if scores.shape != (expected := (embeddings.shape[0], len(pairs))):
            raise RunError(
                f"score_pairs must return the shape {expected}, not {tuple(scores.shape)}."
            )
        if not torch.compiler.is_exporting() and scores.isnan().any():
            raise RunError("score_pairs returned NaN, which cannot be ranked.")
        return scores.float()

    def state_dict(self) -> dict[str, Tensor]:
        context_state = add_prefix("context.", self.context.state_dict())
        return context_state | add_prefix("model.", self.model.state_dict())

    def get_metadata(self) -> dict[str, str]:
        tower = self.context.image_tower
        return ({IMAGE_TOWER_KEY: json.dumps(asdict(tower))} if tower else {}) | {
            "backbone": json.dumps(asdict(self.context.backbone)),
            "word_counts": json.dumps([self.context.attribute_count, self.context.object_count]),
            "feature_names": json.dumps(self.feature_names),
        }


class PairModelTrainer(GradientTrainer[GradientConfig, PairModel]):
    def __init__(
        self,
        data: TrainingData,
        config: GradientConfig,
        model_class: type[PairModel],
        feature_names: list[str],
    ) -> None:
        self._context = ModelContext.from_data(data)
        model = build_model(model_class, config, self._context)
        with seed_initialization(config.seed):
            model.initialize_from_data(data)
        super().__init__(data, config, model, feature_names)
        self._targets = torch.stack([*data.train.labels.T, data.train.get_pair_indices()])

    def iter_batches(self, epoch: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(derive_seed(self.config.seed, f"order {epoch}"))
        order = torch.randperm(len(self.data.train), generator=generator)
        targets = self._targets[:, order].to(self.device).tensor_split(self.steps_per_epoch, dim=1)
        batch_indices = order.tensor_split(self.steps_per_epoch)
        batches = iter_batches(self.data.train, self.feature_names, self.device, batch_indices)
        for features, batch_targets in zip(batches, targets, strict=True):
            yield Batch({name: tensor.float() for name, tensor in features.items()}, *batch_targets)

    def create_scorer(self, model: PairModel) -> Scorer:
        return PairModelScorer(self.config, model, self._context, self.feature_names)

    def load_scorer(self, state: dict[str, Tensor], metadata: Mapping[str, str]) -> Scorer:
        return PairModelScorer.from_state_dict(type(self.model), self.config, state, metadata)
