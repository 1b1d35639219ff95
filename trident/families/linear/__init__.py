"""The linear probe: logistic regressions for the attribute and the object on frozen features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trident.backbones.spec import CLS, EMBEDDING, BackboneSpec
from trident.config.options import option
from trident.config.run import RunConfig
from trident.families.base import Family
from trident.features.requirements import FeatureRequirements

if TYPE_CHECKING:
    from trident.families.linear.model import LinearScorer, LinearTrainer

DEPTHS = (0.25, 0.5, 1.0)


@dataclass(frozen=True, kw_only=True)
class LinearConfig(RunConfig):
    probe_depth: float | None = option(
        None, "the depth of the mean patch; validation selects it if unset", low=0, high=1
    )
    inverse_penalty: float | None = option(
        None, "scikit-learn's C; validation selects it if unset", low=1e-9
    )

    @property
    def depths(self) -> tuple[float, ...]:
        return DEPTHS if self.probe_depth is None else (self.probe_depth,)


def get_feature_names(backbone: BackboneSpec, depth: float) -> list[str]:
    """Return the names of the image's global feature and of its mean patch at `depth`."""
    global_name = EMBEDDING if backbone.has_text_tower else CLS
    return [global_name, backbone.get_patch_feature_name(depth, grid=1)]


class LinearProbe(Family):
    name = "linear"
    label = "Linear probe"
    config_class = LinearConfig
    training_version = 3

    def get_requirements(self, config: LinearConfig, backbone: BackboneSpec) -> FeatureRequirements:
        names = (name for depth in config.depths for name in get_feature_names(backbone, depth))
        return FeatureRequirements(frozenset(names))

    def create_trainer(self, data: Any, config: LinearConfig) -> "LinearTrainer":
        from trident.families.linear.model import LinearTrainer

        return LinearTrainer(data, config)

    def load_scorer(
        self, config: LinearConfig, state: dict[str, Any], metadata: Mapping[str, str]
    ) -> "LinearScorer":
        from trident.families.linear.model import LinearScorer

        return LinearScorer(config, **state)
