"""Low-rank adapters (LoRA) in the top blocks of the image tower, under a prototype head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trident.backbones.spec import EMBEDDING, BackboneSpec
from trident.config.options import option
from trident.config.run import GradientConfig
from trident.families.base import GradientFamily
from trident.features.requirements import FeatureRequirements

if TYPE_CHECKING:
    from trident.training.pair_model import PairModelScorer, PairModelTrainer

MIN_PATCH_COUNT = 49  # a smaller grid has little redundancy to merge


@dataclass(frozen=True, kw_only=True)
class LoraConfig(GradientConfig):
    lr: float = 3e-4  # of the adapters
    weight_decay: float = 0.01
    batch_size: int = 8
    average_epochs: float = 1.0
    epochs: int = 3
    patience: int = 0
    tuned_blocks: int = option(
        4, "the number of top blocks that get adapters", low=1, high=100, search="list"
    )
    adapter_rank: int = option(16, "the rank of each adapter", low=1, high=1024)
    token_fraction: float = option(
        0.25,
        f"training merges an image's patches down to this fraction, or to {MIN_PATCH_COUNT}",
        low=0.01,
        high=1,
    )
    loss_temperature: float = option(
        4.0, "divides the logits while the adapters train", low=0.01, high=1000
    )
    prior_scale: float = option(100.0, "multiplies the cosines with the prompts", low=0, high=1e4)
    head_epochs: int = option(
        10, "epochs of the head on frozen embeddings, before the adapters", low=0, high=10_000
    )
    head_lr: float = option(1e-3, "the head's learning rate, for a batch of 128", low=0, high=1e6)
    weight_words: float = option(
        0.0, "the weight of the attribute and object losses", low=0, high=100
    )

    def get_first_block(self, backbone: BackboneSpec) -> int:
        return max(backbone.layer_count - self.tuned_blocks, 0)

    def get_token_feature_name(self, backbone: BackboneSpec) -> str:
        return backbone.get_token_feature_name(self.get_first_block(backbone))

    def get_token_fraction(self, backbone: BackboneSpec) -> float:
        return min(max(self.token_fraction, MIN_PATCH_COUNT / backbone.grid_size**2), 1)


class Lora(GradientFamily):
    name = "lora"
    label = "LoRA"
    config_class = LoraConfig
    model_class = None  # a subclass of `LoraModel`, or None for that class, which imports torch
    search_space = {
        "tuned_blocks": [4, 12],  # each value is another cached hidden state
        "adapter_rank": [8, 16, 32, 64],
        "lr": {"low": 1e-4, "high": 2e-3, "log": True},
        "head_lr": {"low": 1e-4, "high": 5e-3, "log": True},
        "weight_words": {"low": 0.0, "high": 1.0},
        "loss_temperature": {"low": 1.0, "high": 10.0, "log": True},
        "token_fraction": [0.25, 0.5, 1.0],
    }
    portfolio = ({"tuned_blocks": 12},)  # depth matters most where the frozen features are weak
    ablations = {"no-adapters": {"lr": 0.0}, "no-head-fit": {"head_epochs": 0}}
    requires_gpu_by_default = True

    def prefers_backbone(self, backbone: BackboneSpec) -> bool:
        """The head starts from the prompts, and each other backbone would be a large cache."""
        return backbone.has_text_tower

    def get_requirements(self, config: LoraConfig, backbone: BackboneSpec) -> FeatureRequirements:
        return FeatureRequirements(
            frozenset([EMBEDDING, config.get_token_feature_name(backbone)]),
            prompt_embeddings=backbone.has_text_tower,
            image_tower=True,
        )

    def estimate_run_flops(
        self,
        config: LoraConfig,
        backbone: BackboneSpec,
        train_image_count: int,
        val_image_count: int,
    ) -> float:
        first_block, width = config.get_first_block(backbone), backbone.hidden_size
        merge_block = backbone.get_merge_block(first_block)

        def count_block_flops(token_fraction: float) -> float:
            tokens = backbone.prefix_token_count + token_fraction * backbone.grid_size**2
            # A block has 12 × width² weights; the second term is attention.
            return tokens * (24 * width**2 + 4 * tokens * width)

        def count_forward_flops(token_fraction: float) -> float:
            merged_flops = (backbone.layer_count - merge_block) * count_block_flops(token_fraction)
            return (merge_block - first_block) * count_block_flops(1) + merged_flops

        # Frozen weights have no gradient, so a backward pass costs about one forward pass.
        token_fraction = config.get_token_fraction(backbone)
        train_flops = 2 * train_image_count * count_forward_flops(token_fraction)
        return config.epochs * (train_flops + val_image_count * count_forward_flops(1))

    def create_trainer(self, data: Any, config: LoraConfig) -> "PairModelTrainer":
        from trident.training.pair_model import PairModelTrainer

        # The frozen embedding only initialises the head, so it is not an input of the model.
        feature_names = [config.get_token_feature_name(data.backbone_spec)]
        return PairModelTrainer(data, config, self._get_model_class(), feature_names)

    def load_scorer(
        self, config: LoraConfig, state: dict[str, Any], metadata: Mapping[str, str]
    ) -> "PairModelScorer":
        from trident.training.pair_model import PairModelScorer

        return PairModelScorer.from_state_dict(self._get_model_class(), config, state, metadata)

    def _get_model_class(self) -> Any:
        from trident.families.lora.model import LoraModel

        return self.model_class or LoraModel
