"""TRIDENT (Yan et al., IJCAI 2025). Its equations are in this package, under the paper's names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from trident.backbones.spec import BackboneSpec
from trident.families.base import GradientFamily, Preset
from trident.families.trident.config import (
    ABLATION_DESCRIPTIONS,
    ABLATION_FLAGS,
    PORTFOLIO,
    SEARCH_SPACE,
    TridentConfig,
    build_preset,
)
from trident.features.requirements import FeatureRequirements

if TYPE_CHECKING:
    from trident.families.trident.model import TridentScorer
    from trident.families.trident.trainer import TridentTrainer


class Trident(GradientFamily):
    name = "trident"
    label = "TRIDENT"
    config_class: ClassVar[type[TridentConfig]] = TridentConfig
    model_class = None  # a subclass of `TridentModel`, or None for that class, which imports torch
    search_space = SEARCH_SPACE
    portfolio = PORTFOLIO
    references = {"paper": {}}
    ablations = {flag.replace("_", "-"): {flag: True} for flag in ABLATION_FLAGS}
    sensitivity_settings = (
        *("smoothing", "global_features", "local_features"),
        *("weight_comp", "weight_ortho", "weight_pri"),
    )
    no_auxiliary_overrides = {"no_smoothing": True}

    def get_preset(self, benchmark: str | None, for_search: bool) -> Preset:
        preset = super().get_preset(benchmark, for_search)
        return build_preset(preset, self.config_class, benchmark, for_search)

    def describe_ablations(self) -> dict[str, str]:
        return super().describe_ablations() | ABLATION_DESCRIPTIONS

    def prefers_backbone(self, backbone: BackboneSpec) -> bool:
        """The paper's backbone, LLaVA, has a connector."""
        return backbone.has_connector

    def get_requirements(
        self, config: TridentConfig, backbone: BackboneSpec
    ) -> FeatureRequirements:
        has_text_prior = config.text_prior and backbone.has_text_tower
        return FeatureRequirements(
            frozenset(config.get_feature_names(backbone, has_text_prior).values()),
            prompt_embeddings=has_text_prior,
            word_vectors=True,
            auxiliary_attributes=config.uses_auxiliary,
            connector=backbone.has_connector and not config.no_patches,
        )

    def create_trainer(self, data: Any, config: TridentConfig) -> "TridentTrainer":
        from trident.families.trident.model import TridentModel
        from trident.families.trident.trainer import TridentTrainer

        return TridentTrainer(data, config, self.model_class or TridentModel)

    def load_scorer(
        self, config: TridentConfig, state: dict[str, Any], metadata: Mapping[str, str]
    ) -> "TridentScorer":
        from trident.families.trident.model import TridentScorer

        return TridentScorer.from_state_dict(config, state, metadata)
