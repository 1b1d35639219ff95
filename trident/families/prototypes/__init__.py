"""A two-tower model's text embeddings, plus a learned residual for each attribute and object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trident.backbones.spec import EMBEDDING, BackboneSpec
from trident.config.options import option
from trident.config.run import RunConfig
from trident.families.base import Family
from trident.features.requirements import FeatureRequirements

if TYPE_CHECKING:
    from trident.families.prototypes.model import PrototypeScorer, PrototypeTrainer


@dataclass(frozen=True, kw_only=True)
class PrototypeConfig(RunConfig):
    residual_epochs: int = option(30, "training epochs; 0 is zero-shot", low=0, high=10_000)
    residual_lr: float = option(1e-3, "Adam's learning rate", low=0, high=1e6)
    logit_scale: float = option(50.0, "multiplies the cosines in the loss", low=1e-3, high=1e4)

    @property
    def max_epochs(self) -> int:
        return self.residual_epochs + 1

    def get_inactive_settings(self) -> set[str]:
        return set() if self.residual_epochs else {"residual_lr", "logit_scale"}


class TextPrototypes(Family):
    name = "prototypes"
    label = "Text prototypes"
    config_class = PrototypeConfig
    references = {"zero-shot": {"residual_epochs": 0}}
    backbone_requirement = "a backbone with a text tower, such as CLIP or SigLIP"

    def supports_backbone(self, backbone: BackboneSpec) -> bool:
        return backbone.has_text_tower

    def get_requirements(
        self, config: PrototypeConfig, backbone: BackboneSpec
    ) -> FeatureRequirements:
        return FeatureRequirements(frozenset([EMBEDDING]), prompt_embeddings=True)

    def create_trainer(self, data: Any, config: PrototypeConfig) -> "PrototypeTrainer":
        from trident.families.prototypes.model import PrototypeTrainer

        return PrototypeTrainer(data, config)

    def load_scorer(
        self, config: PrototypeConfig, state: dict[str, Any], metadata: Mapping[str, str]
    ) -> "PrototypeScorer":
        from trident.families.prototypes.model import PrototypeScorer
        from trident.features.pair_table import PairTable

        return PrototypeScorer(config, PairTable.from_state_dict(state))
