"""A closed-form Gaussian for each pair, whose mean is its attribute's plus its object's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trident.backbones.spec import EMBEDDING, BackboneSpec
from trident.config.options import option
from trident.config.run import RunConfig
from trident.families.base import Family, Preset
from trident.features.requirements import FeatureRequirements

if TYPE_CHECKING:
    from trident.families.gaussian.model import GaussianScorer, GaussianTrainer

# The patch features, as (depth, grid size), that each level adds to the levels before it.
_LEVELS: dict[str, list[tuple[float, int]]] = {
    "embedding": [],
    "pooled": [(0.25, 1), (0.5, 1), (1.0, 1)],
    "grid": [(0.25, 4), (0.5, 4), (1.0, 4), (0.5, 8), (1.0, 8)],
}


@dataclass(frozen=True, kw_only=True)
class GaussianConfig(RunConfig):
    views: str = option("grid", "the finest level of image features to try", choices=tuple(_LEVELS))
    shrinkage: float | None = option(
        None, "of the covariance; if unset, validation selects it and the level", low=1e-6, high=1
    )

    @property
    def levels(self) -> list[str]:
        return list(_LEVELS)[: list(_LEVELS).index(self.views) + 1]

    def get_feature_names(self, backbone: BackboneSpec) -> list[str]:
        grids = (grid for level in self.levels for grid in _LEVELS[level])
        patch_names = (backbone.get_patch_feature_name(depth, size) for depth, size in grids)
        return list(dict.fromkeys([EMBEDDING, *patch_names]))


class Gaussian(Family):
    name = "gaussian"
    label = "Gaussian head"
    config_class = GaussianConfig

    def get_preset(self, benchmark: str | None, for_search: bool) -> Preset:
        """At a benchmark's size, the grids would add tens of gigabytes of features."""
        return Preset({"views": "pooled"} if benchmark else {})

    def get_requirements(
        self, config: GaussianConfig, backbone: BackboneSpec
    ) -> FeatureRequirements:
        return FeatureRequirements(frozenset(config.get_feature_names(backbone)))

    def create_trainer(self, data: Any, config: GaussianConfig) -> "GaussianTrainer":
        from trident.families.gaussian.model import GaussianTrainer

        return GaussianTrainer(data, config)

    def load_scorer(
        self, config: GaussianConfig, state: dict[str, Any], metadata: Mapping[str, str]
    ) -> "GaussianScorer":
        from trident.families.gaussian.model import GaussianScorer
        from trident.features.pair_table import PairTable

        pair_means = PairTable.from_state_dict(state)
        return GaussianScorer(config, state["mean"], state["weights"], pair_means)
