"""TRIDENT's settings, their presets for each dataset, and its search space."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trident.backbones.spec import CLS, EMBEDDING, REFERENCE_DEPTH, BackboneSpec
from trident.config.options import option
from trident.config.run import GradientConfig
from trident.errors import InputError
from trident.families.base import Preset


@dataclass(frozen=True, kw_only=True)
class TridentConfig(GradientConfig):
    """The defaults are the paper's settings for C-GQA."""

    # The optimiser
    lr: float = 2e-4
    weight_decay: float = 5e-5
    batch_size: int = 128  # triplets
    average_epochs: float = 0.0
    epochs: int = 50
    patience: int = 0
    lr_words: float = option(1.5e-6, "the word embeddings' learning rate", low=0, high=1)

    # The model
    local_features: int = option(4, "p, the number of local features (FAA modules)", low=1, high=64)
    global_features: int = option(2, "q, the number of global features (masks)", low=1, high=64)
    temperature: float = option(0.05, "δ, which divides the cosines", low=1e-3, high=10)
    channel_dropout: float = option(0.3, "dropout on the channels of Z", low=0, high=0.9)
    word_dropout: float = option(0.05, "dropout on the word embeddings", low=0, high=0.9)

    # The loss
    smoothing: float = option(0.03, "α, the label smoothing factor", low=0, high=1)
    weight_comp: float = option(1.0, "γ_comp, the composition loss's weight", low=0, high=100)
    weight_ortho: float = option(0.1, "γ_ortho, the orthogonality loss's weight", low=0, high=100)
    weight_pri: float = option(0.25, "γ_pri, the primitive losses' weight", low=0, high=100)

    # Extensions of the paper's method
    standardize_words: bool = option(False, "standardise word embeddings over the vocabulary")
    whiten_words: bool = option(False, "decorrelate word embeddings over the vocabulary")
    normalize_features: bool = option(False, "batch-normalise the image embedder's input")
    patch_depth: float = option(
        REFERENCE_DEPTH,
        "relative depth of the ViT layer that gives the patches; 1 is the paper's",
        low=0,
        high=1,
        search="list",
    )
    patch_grid: int = option(
        0,
        "average-pool the patches to at most this many per side; 0 keeps all",
        low=0,
        high=99,
        search="list",
    )
    patch_positions: bool = option(False, "add a learned position embedding to Z")
    pooled_cls: bool = option(False, "use the backbone's pooled embedding as cls", search="list")
    text_prior: bool = option(False, "add a two-tower backbone's zero-shot scores", search="list")

    # Ablations
    no_faa: bool = option(False, "ablation: one local feature, the plain mean of Z")
    no_masks: bool = option(False, "ablation: one global feature, cls itself")
    no_word_expanding: bool = option(False, "ablation: separate attribute and object classes")
    no_smoothing: bool = option(False, "ablation: no auxiliary attributes, so no LLM is needed")
    no_disentangling: bool = option(False, "ablation: no primitive losses")
    no_ortho: bool = option(False, "ablation: no orthogonality loss")
    no_patches: bool = option(False, "ablation: global features only")
    no_cls: bool = option(False, "ablation: local features only")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_patches and self.no_cls:
            raise InputError("no_patches with no_cls leaves no image feature. Remove one of them.")

    @property
    def uses_auxiliary(self) -> bool:
        return not (self.no_smoothing or self.no_disentangling)

    def get_inactive_settings(self) -> set[str]:
        return {
            name for flag, names in ABLATION_FLAGS.items() if getattr(self, flag) for name in names
        }

    def get_input_names(self, has_text_prior: bool) -> list[str]:
        """Return the image fields of a `TripletBatch` that the model reads."""
        inputs = {
            "cls": not self.no_cls,
            "patches": not self.no_patches,
            "embedding": has_text_prior,
        }
        return [name for name, is_read in inputs.items() if is_read]

    def get_feature_names(self, backbone: BackboneSpec, has_text_prior: bool) -> dict[str, str]:
        """Return the cached feature that fills each of those fields."""
        feature_names = {
            "cls": EMBEDDING if self.pooled_cls else CLS,
            "patches": backbone.get_patch_feature_name(self.patch_depth, self.patch_grid),
            "embedding": EMBEDDING,
        }
        return {name: feature_names[name] for name in self.get_input_names(has_text_prior)}


# Each ablation flag, with the settings that it leaves without effect.
ABLATION_FLAGS = {
    "no_faa": ("local_features",),
    "no_masks": ("global_features",),
    "no_word_expanding": (),
    "no_smoothing": ("smoothing",),
    "no_disentangling": ("smoothing", "weight_pri"),
    "no_ortho": ("weight_ortho",),
    "no_patches": (
        "local_features",
        "channel_dropout",
        "patch_depth",
        "patch_grid",
        "patch_positions",
    ),
    "no_cls": ("global_features", "pooled_cls"),
}
ABLATION_DESCRIPTIONS = {
    "no-faa": "without feature adaptive aggregation: the patches are averaged",
    "no-masks": "without condition masks: one global feature",
    "no-word-expanding": "attributes and objects are classified separately, not among all words",
    "no-smoothing": "without label smoothing over auxiliary attributes",
    "no-disentangling": "without the attribute and object losses",
    "no-ortho": "without the orthogonality loss",
    "no-patches": "without patch tokens: global features only",
    "no-cls": "without the whole-image token: local features only",
}

SEARCH_SPACE: dict[str, Any] = {
    "smoothing": {"low": 0.0, "high": 0.3},
    "global_features": {"low": 1, "high": 8},
    "local_features": {"low": 2, "high": 16},
    "weight_comp": {"low": 0.25, "high": 2.0, "log": True},
    "weight_ortho": {"low": 0.01, "high": 1.0, "log": True},
    "weight_pri": {"low": 0.05, "high": 2.0, "log": True},
    "lr": {"low": 1e-4, "high": 5e-3, "log": True},
    "temperature": {"low": 0.03, "high": 0.4, "log": True},
    "standardize_words": [False, True],
    "whiten_words": [False, True],
    "normalize_features": [False, True],
    "patch_depth": [0.25, 0.5, 1.0],
}

# Selected by benchmarks/portfolio.py. Each has other values of the paper's six hyperparameters.
PORTFOLIO: tuple[dict[str, Any], ...] = (
    {
        "patch_depth": 0.5,
        "lr": 3e-3,
        "temperature": 0.3,
        "smoothing": 0.15,
        "local_features": 8,
        "global_features": 1,
        "weight_comp": 0.5,
        "weight_pri": 1.0,
        "weight_ortho": 0.02,
    },
    {
        "patch_depth": 1.0,
        "lr": 1e-3,
        "temperature": 0.12,
        "smoothing": 0.2,
        "local_features": 2,
        "global_features": 3,
        "weight_comp": 1.5,
        "weight_pri": 0.1,
        "weight_ortho": 0.03,
    },
    {
        "patch_depth": 1.0,
        "lr": 1e-3,
        "temperature": 0.06,
        "whiten_words": False,
        "smoothing": 0.0,
        "local_features": 3,
        "global_features": 4,
        "weight_comp": 1.2,
        "weight_pri": 0.15,
        "weight_ortho": 0.05,
    },
    {
        "patch_depth": 0.25,
        "lr": 2e-3,
        "temperature": 0.2,
        "smoothing": 0.1,
        "local_features": 6,
        "global_features": 1,
        "weight_comp": 0.7,
        "weight_pri": 0.5,
        "weight_ortho": 0.03,
    },
)

# Where the paper's settings differ from C-GQA's. The paper has no result on UT-Zappos.
_PAPER_SETTINGS: dict[str | None, dict[str, Any]] = {
    "mit-states": {"global_features": 6, "local_features": 12, "smoothing": 0.09},
    "vaw-czsl": {"global_features": 4, "local_features": 8},
    None: {"patch_grid": 8},  # other data; a grid of 4 loses the information in position
}
# Every search starts from the settings that validated best on both real datasets.
_TUNED_DEFAULTS = {
    "standardize_words": True,
    "whiten_words": True,
    "normalize_features": True,
    "patch_depth": 0.5,
    "patch_positions": True,
    "pooled_cls": True,
    "text_prior": True,
    "temperature": 0.2,
    "channel_dropout": 0.1,
    "lr": 1e-3,
    "batch_size": 48,
    "average_epochs": 1.5,
    "patience": 2,
}
_BENCHMARK_SEARCH_DEFAULTS = _TUNED_DEFAULTS | {"patch_grid": 12}  # a quarter of LLaVA's patches


def build_preset(
    declared: Preset, config_class: type[TridentConfig], benchmark: str | None, for_search: bool
) -> Preset:
    """Adapt `declared` to the dataset. A default that a subclass changed is kept."""
    base_config, config = TridentConfig(), config_class()

    def drop_overridden(overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in overrides.items() if getattr(config, k) == getattr(base_config, k)}

    paper = drop_overridden(_PAPER_SETTINGS.get(benchmark, {}))
    benchmark_defaults = _BENCHMARK_SEARCH_DEFAULTS if for_search else {}
    defaults = benchmark_defaults if benchmark else _TUNED_DEFAULTS
    return replace(
        declared,
        defaults=paper | drop_overridden(defaults),
        references={name: paper | {**values} for name, values in declared.references.items()},
        defers_references=benchmark is None,  # a benchmark's published result is the point
        compares_backbones=True,
    )
