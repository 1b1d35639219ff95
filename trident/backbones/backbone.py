"""A backbone's description, read without its weights."""

from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from trident.backbones import open_clip_checkpoint, timm_checkpoint
from trident.backbones.architectures import (
    ARCHITECTURES,
    IMAGE_TOWER_PREFIXES,
    TEXT_ARCHITECTURES,
    get_vision_config,
)
from trident.backbones.hub import PinnedModel, load_config, use_transformers
from trident.backbones.spec import BackboneSpec
from trident.errors import InputError
from trident.files import (
    CACHE_FORMAT,
    compute_content_key,
    get_cache_directory,
    read_versioned_json,
    write_versioned_json,
)

# The modules that read checkpoints in formats other than transformers', keyed by library.
CHECKPOINT_READERS = {"timm": timm_checkpoint, "open_clip": open_clip_checkpoint}


@dataclass(frozen=True)
class Backbone:
    """Everything that determines a backbone's features.

    Exported models store these fields by name and extract features from the stored values. The
    default of a new field must therefore reproduce the features of models that lack it.
    """

    model: PinnedModel
    tower: str  # the prefix of the ViT's tensors in the checkpoint
    width: int  # the hidden size
    layers: int  # the number of transformer blocks
    patch_size: int
    image_size: int
    mean: tuple[float, ...]  # per channel; also the padding colour
    std: tuple[float, ...]
    resample: int  # a Pillow resampling filter
    connector_width: int = 0  # the connector's output size; 0 without a connector
    connector_activation: str = ""
    resize: str = "pad"  # "pad", "stretch" or "crop"
    shared_width: int = 0  # the size of the shared image-text space; 0 without a text tower

    # A non-default value of any of these is part of the cache key: see `_OPTIONAL_KEY_FIELDS`.
    feature_layer: int = -2  # the hidden state at depth 1, as a negative index
    pixel_divisor: float = 255.0  # the inverse of the image processor's `rescale_factor`
    normalize: bool = True  # whether `mean` and `std` are applied
    crop_ratio: float = 1.0  # the size before the centre crop, divided by `image_size`
    projection_dim: int = 0  # the output size of `visual_projection`, without a text tower
    text_tower_missing: bool = False  # the config has a text tower, and the checkpoint does not
    library: str = "transformers"  # or a key of `CHECKPOINT_READERS`
    prefix_token_count: int = 0  # not in the key: only `tokens-N` features depend on it

    @property
    def spec(self) -> BackboneSpec:
        return BackboneSpec(
            hidden_size=self.width,
            layer_count=self.layers,
            grid_size=self.image_size // self.patch_size,
            embedding_dim=self.shared_width or self.projection_dim or self.width,
            has_text_tower=bool(self.shared_width),
            has_connector=bool(self.connector_width),
            feature_layer=self.feature_layer,
            prefix_token_count=self.prefix_token_count,
        )

    @property
    def key(self) -> str:
        """The cache key of this backbone's features."""
        return compute_content_key(self.model.revision, self.image_size, *self._list_options())

    def __str__(self) -> str:
        """Return the identifier stored in provenance."""
        return ", ".join([str(self.model), f"{self.image_size} px", *self._list_options()])

    def _list_options(self) -> list[str]:
        """Omit default values, so that the keys of existing caches stay valid."""
        options = [] if self.resize == "pad" else [self.resize]
        return options + [
            f"{field.name}={getattr(self, field.name)}"
            for field in fields(self)
            if field.name in _OPTIONAL_KEY_FIELDS and getattr(self, field.name) != field.default
        ]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict`, after a round trip through JSON."""
        converted: dict[str, Any] = {name: tuple(stored[name]) for name in ("mean", "std")}
        converted["model"] = PinnedModel(**stored["model"])
        return cls(**stored | converted)


_OPTIONAL_KEY_FIELDS = {
    *("feature_layer", "pixel_divisor", "normalize", "crop_ratio"),
    *("projection_dim", "text_tower_missing", "library"),
}


def describe_backbone(
    model: PinnedModel, image_size: int | None = None, resize: str = "own", *, exact: bool = True
) -> Backbone:
    """Return the description of `model`, with `image_size` and `resize` overriding its own.

    An `image_size` that is not a multiple of the patch size raises an InputError if `exact`, and
    is otherwise rounded to the nearest multiple.
    """
    backbone = _load_cached_description(model)
    if resize != "own":
        backbone = replace(backbone, resize=resize, crop_ratio=1.0)
    if image_size is None or image_size == backbone.image_size:
        return backbone
    patch_size = backbone.patch_size
    if exact and (remainder := image_size % patch_size):
        raise InputError(
            f"image_size must be a multiple of {patch_size}, the patch size of "
            f"{model.name}, not {image_size}. Try {image_size - remainder + patch_size}."
        )
    return replace(backbone, image_size=max(round(image_size / patch_size), 1) * patch_size)


def _load_cached_description(model: PinnedModel) -> Backbone:
    """The cache spares later commands the import of transformers."""
    key = compute_content_key(model.name, model.revision, [*Backbone.__dataclass_fields__])
    path = get_cache_directory() / "backbones" / f"{key}.json"
    with suppress(InputError, KeyError, TypeError):  # rebuild a missing or corrupt entry
        return Backbone.from_dict(read_versioned_json(path, CACHE_FORMAT))
    backbone = _read_description(model)
    write_versioned_json(path, asdict(backbone), CACHE_FORMAT)
    return backbone


def _read_description(model: PinnedModel) -> Backbone:
    if reader := CHECKPOINT_READERS.get(library := model.detect_library()):
        return Backbone(model=model, library=library, **reader.read_fields(model))
    config = load_config(model)
    vision_config = get_vision_config(config)
    if vision_config.model_type not in ARCHITECTURES:
        raise InputError(
            f"{model.name} is a {vision_config.model_type!r} model. "
            "A backbone must be LLaVA, CLIP, DINOv2, DINOv3 or SigLIP, "
            "or a vision transformer in timm's or open_clip's format."
        )
    is_llava = config.model_type == "llava"
    architecture = ARCHITECTURES[vision_config.model_type]
    resize = "pad" if is_llava else architecture.resize
    return Backbone(
        model=model,
        tower=IMAGE_TOWER_PREFIXES.get(config.model_type, ""),
        width=vision_config.hidden_size,
        layers=vision_config.num_hidden_layers,
        patch_size=vision_config.patch_size,
        prefix_token_count=architecture.has_cls + getattr(vision_config, "num_register_tokens", 0),
        **_read_preprocessing_fields(model, architecture.processor_class, resize),
        **(_get_connector_fields(model, config) if is_llava else _get_projection_fields(config)),
    )


def _read_preprocessing_fields(
    model: PinnedModel, class_name: str, resize: str | None
) -> dict[str, Any]:
    """Read the image processor's settings. A `resize` method overrides its geometry."""
    with use_transformers(model) as transformers:
        directory = model.download_files(
            ["config.json", "preprocessor_config.json", "processor_config.json"]
        )
        processor = getattr(transformers, class_name).from_pretrained(
            directory, trust_remote_code=False
        )

    def get_side_length(size: Any) -> int | None:
        return (size.get("height") or size.get("shortest_edge")) if size else None

    def get_channel_values(value: Any, default: float) -> tuple[float, ...]:
        return tuple(np.broadcast_to(default if value is None else value, 3).tolist())

    resized_side = get_side_length(processor.size)
    has_crop = getattr(processor, "do_center_crop", False)
    if not (image_size := get_side_length(processor.crop_size) if has_crop else resized_side):
        raise InputError(f"The image processor of {model.name} sets no height or shortest_edge.")
    crop_ratio = 1.0
    if resize is None:
        resize = "stretch" if processor.size and processor.size.get("height") else "crop"
        crop_ratio = max((resized_side or image_size) / image_size, 1.0)
    rescale_factor = processor.rescale_factor if processor.do_rescale else 1.0
    return {
        "image_size": image_size,
        "resize": resize,
        "crop_ratio": crop_ratio,
        "resample": int(processor.resample),
        "pixel_divisor": float(f"{1 / rescale_factor:.6g}"),  # JSON holds 1/255 only approximately
        "normalize": bool(processor.do_normalize),
        "mean": get_channel_values(processor.image_mean, default=0.0),
        "std": get_channel_values(processor.image_std, default=1.0),
    }


def _get_projection_fields(config: Any) -> dict[str, Any]:
    # The saved class tells which submodules a checkpoint has. Its weights may not be downloaded.
    saved_class = (config.architectures or [""])[0]
    is_image_only = "VisionModel" in saved_class or saved_class.endswith("ForImageClassification")
    text_architecture = TEXT_ARCHITECTURES.get(config.model_type)
    if text_architecture and not is_image_only:
        if text_architecture.has_projections:
            return {"shared_width": config.projection_dim}
        return {"shared_width": config.vision_config.hidden_size}
    return {
        "projection_dim": config.projection_dim if saved_class.endswith("WithProjection") else 0,
        "text_tower_missing": text_architecture is not None,
    }


def _get_connector_fields(model: PinnedModel, config: Any) -> dict[str, Any]:
    activation, feature_layer = config.projector_hidden_act, config.vision_feature_layer
    state_count = config.vision_config.num_hidden_layers + 1
    if activation not in ("gelu", "relu"):
        raise InputError(
            f"{model.name} has projector_hidden_act={activation!r}. It must be 'gelu' or 'relu'."
        )
    if feature_layer not in range(-state_count, state_count):
        raise InputError(
            f"{model.name} has vision_feature_layer={feature_layer}. "
            f"It must be a single index from {-state_count} to {state_count - 1}."
        )
    return {
        "connector_width": config.text_config.hidden_size,
        "connector_activation": activation,
        "feature_layer": feature_layer % state_count - state_count,
    }
