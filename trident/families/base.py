"""What a family declares. This module does not import torch, so that `--help` is fast."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from trident.backbones.spec import EMBEDDING, BackboneSpec
from trident.config.run import GradientConfig, RunConfig
from trident.features.requirements import FeatureRequirements

if TYPE_CHECKING:
    from torch import Tensor

    from trident.features.training_data import TrainingData
    from trident.training.scorer import Scorer
    from trident.training.trainer import Trainer

Overrides = Mapping[str, Any]  # values by setting name


@dataclass(frozen=True)
class Preset:
    """A family's configurations for one dataset, as overrides of its config class's defaults."""

    defaults: Overrides = field(default_factory=dict)  # where the search starts
    references: Mapping[str, Overrides] = field(default_factory=dict)
    search_space: Mapping[str, Any] = field(default_factory=dict)
    portfolio: Sequence[Overrides] = ()
    defers_references: bool = False  # run each on one seed after the export, and not as a trial
    compares_backbones: bool = False  # search beyond the backbone that the family prefers


class Family(ABC):
    """A method: its config, how it is tuned, and how to train and load it."""

    name: ClassVar[str]  # as in --family and --set NAME.SETTING=VALUE
    label: ClassVar[str]  # in tables; `name` if unset
    config_class: ClassVar[type[RunConfig]] = RunConfig
    # `{setting: [value, ...] or {"low": ..., "high": ..., "log": ...}}`. A family without a space
    # is a baseline: it runs once on each backbone.
    search_space: ClassVar[Mapping[str, Any]] = {}
    # Strong and diverse values of the searched settings, tried after the default config.
    portfolio: ClassVar[Sequence[Overrides]] = ()
    # Named configs that every result shows, such as the settings of a paper.
    references: ClassVar[Mapping[str, Overrides]] = {}
    # Named variants of the best config, each of which removes one component.
    ablations: ClassVar[Mapping[str, Overrides]] = {}
    # What `trident sensitivity` varies by default; the searched settings if empty.
    sensitivity_settings: ClassVar[Sequence[str]] = ()
    # Applied if the dataset has no auxiliary attributes.
    no_auxiliary_overrides: ClassVar[Overrides] = {}
    backbone_requirement: ClassVar[str] = "another backbone"  # for `supports_backbone`'s error
    is_seeded: ClassVar[bool] = False  # whether another seed gives another model
    # Whether a sweep on a CPU leaves this built-in family out, unless --family names it.
    requires_gpu_by_default: ClassVar[bool] = False
    # Raise it when the same config and seed would train differently, so that old runs are redone.
    training_version: ClassVar[int] = 2

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and "label" not in vars(cls):
            cls.label = cls.name

    @property
    def is_searched(self) -> bool:
        return bool(self.search_space)

    def get_preset(self, benchmark: str | None, for_search: bool) -> Preset:
        """Return the preset for a `benchmark`, such as "cgqa", or for other data if it is None.

        `for_search` is False for `trident train`, and for an ablation without a sweep.
        """
        return Preset({}, self.references, self.search_space, self.portfolio)

    def describe_ablations(self) -> dict[str, str]:
        """Return each variant's overrides in words, from the settings' help texts."""
        specs = self.config_class.get_specs()
        return {
            variant: "; ".join(
                f"{name} = {value}" + f" ({specs[name].help})" * bool(specs[name].help)
                for name, value in overrides.items()
            )
            for variant, overrides in self.ablations.items()
        }

    def supports_backbone(self, backbone: BackboneSpec) -> bool:
        return True

    def prefers_backbone(self, backbone: BackboneSpec) -> bool:
        """Return whether to search on `backbone` even if the baselines score higher on another."""
        return False

    def get_requirements(self, config: Any, backbone: BackboneSpec) -> FeatureRequirements:
        """Return the frozen inputs that a run with `config` reads. Only those are extracted."""
        return FeatureRequirements(frozenset([EMBEDDING]))

    def estimate_run_flops(
        self, config: Any, backbone: BackboneSpec, train_image_count: int, val_image_count: int
    ) -> float | None:
        """Return the floating-point operations of one run from cached features, if known."""
        return None

    @abstractmethod
    def create_trainer(self, data: "TrainingData", config: Any) -> "Trainer[Any]": ...

    @abstractmethod
    def load_scorer(
        self, config: Any, state: dict[str, "Tensor"], metadata: Mapping[str, str]
    ) -> "Scorer":
        """Rebuild the scorer whose `state_dict` and `get_metadata` returned these values."""


class GradientFamily(Family):
    """A family whose `model_class`, a `PairModel`, is trained by the shared loop."""

    model_class: ClassVar[Any]
    config_class: ClassVar[type[RunConfig]] = GradientConfig
    search_space: ClassVar[Mapping[str, Any]] = {
        "lr": {"low": 1e-4, "high": 1e-2, "log": True},
        "weight_decay": {"low": 1e-6, "high": 1e-3, "log": True},
    }
    is_seeded = True

    @property
    def is_searched(self) -> bool:
        """Even without a space, its seeds need confirming."""
        return True

    def create_trainer(self, data: "TrainingData", config: Any) -> "Trainer[Any]":
        from trident.training.pair_model import PairModelTrainer

        feature_names = sorted(self.get_requirements(config, data.backbone_spec).image_features)
        return PairModelTrainer(data, config, self.model_class, feature_names)

    def load_scorer(
        self, config: Any, state: dict[str, "Tensor"], metadata: Mapping[str, str]
    ) -> "Scorer":
        from trident.training.pair_model import PairModelScorer

        return PairModelScorer.from_state_dict(self.model_class, config, state, metadata)
