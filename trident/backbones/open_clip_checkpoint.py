"""Describing and loading open_clip's dual encoders, one tower at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trident.backbones import timm_checkpoint
from trident.backbones.architectures import Architecture
from trident.backbones.hub import (
    OPEN_CLIP_CONFIG_FILE,
    TOKENIZER_FILES,
    PinnedModel,
    load_config,
    load_state_dict,
    load_weights,
    pin_model,
    read_config_json,
    use_optional_library,
)

_IMAGE_TOWER_PREFIX = "visual."
_RESIZE_METHODS = {"shortest": "crop", "squash": "stretch", "longest": "pad"}


def read_fields(model: PinnedModel) -> dict[str, Any]:
    """Return the fields of the `Backbone` of `model`, without reading its weights."""
    config = read_config_json(model, OPEN_CLIP_CONFIG_FILE)
    with use_optional_library(model):
        from open_clip.transform import PreprocessCfg, merge_preprocess_dict

        with torch.device("meta"):
            network = _create_image_tower(config["model_cfg"])
        dimensions = _get_dimension_fields(model, network)
        preprocessing = merge_preprocess_dict(PreprocessCfg(), config.get("preprocess_cfg"))
        is_captioner = "multimodal_cfg" in config["model_cfg"]  # its text tower is not supported
        is_bilinear = preprocessing["interpolation"] == "bilinear"
        return dimensions | {
            "tower": _IMAGE_TOWER_PREFIX,
            "projection_dim" if is_captioner else "shared_width": config["model_cfg"]["embed_dim"],
            "image_size": timm_checkpoint.get_square_side(model, network.image_size),
            "resize": _RESIZE_METHODS[preprocessing["resize_mode"]],
            "resample": int(Image.Resampling.BILINEAR if is_bilinear else Image.Resampling.BICUBIC),
            "mean": tuple(np.broadcast_to(preprocessing["mean"], 3).tolist()),
            "std": tuple(np.broadcast_to(preprocessing["std"], 3).tolist()),
        }


def load_network(model: PinnedModel, image_size: int) -> tuple[nn.Module, Architecture]:
    config = read_config_json(model, OPEN_CLIP_CONFIG_FILE)["model_cfg"]
    with use_optional_library(model):
        from open_clip.model import resize_pos_embed

        network = _create_image_tower(config, image_size=image_size)
        tensors = load_state_dict(model, _IMAGE_TOWER_PREFIX)
        tensors = {_IMAGE_TOWER_PREFIX + name: tensor for name, tensor in tensors.items()}
        parent = nn.ModuleDict({"visual": network})
        resize_pos_embed(tensors, parent)  # has no effect on a timm trunk
    load_weights(model, parent, tensors)
    if hasattr(network, "trunk"):
        return network, timm_checkpoint.configure_trunk(network.trunk, image_size)
    return network, _VIT


def load_text_tower(model: PinnedModel) -> tuple[Callable[[list[str]], Tensor], nn.Module]:
    """Return the tokenizer, and the frozen network from token ids to the shared space."""
    config = read_config_json(model, OPEN_CLIP_CONFIG_FILE)["model_cfg"]
    with use_optional_library(model):
        from open_clip.model import _build_text_tower

        text_config = config["text_cfg"] | {"hf_model_pretrained": False}
        if name := text_config.get("hf_model_name"):
            # open_clip would offer to run that repository's code. `load_config` rejects it.
            load_config(encoder := pin_model(name))
            text_config["hf_model_name"] = str(encoder.download_files(["config.json"]))
        network = _build_text_tower(config["embed_dim"], text_config, config.get("quick_gelu"))
        tokenizer = _load_tokenizer(model, text_config)
    # open_clip's CLIP class keeps these tensors at the top level.
    load_weights(model, network, load_state_dict(model, "text.") or load_state_dict(model, ""))
    return tokenizer, network


def _load_tokenizer(model: PinnedModel, text_config: dict[str, Any]) -> Any:
    from open_clip import get_tokenizer
    from open_clip.tokenizer import DEFAULT_CONTEXT_LENGTH, HFTokenizer

    if not text_config.get("hf_tokenizer_name"):
        return get_tokenizer(f"local-dir:{model.download_files([OPEN_CLIP_CONFIG_FILE])}")
    # `get_tokenizer` discards trust_remote_code=False, so transformers would prompt for it.
    return HFTokenizer(
        str(model.download_files(TOKENIZER_FILES)),
        context_length=text_config.get("context_length", DEFAULT_CONTEXT_LENGTH),
        tokenizer_mode=text_config.get("tokenizer_mode"),
        **text_config.get("tokenizer_kwargs", {}) | {"trust_remote_code": False},
    )


def _create_image_tower(config: dict[str, Any], **overrides: Any) -> Any:
    from open_clip.model import _build_vision_tower

    vision_config = config["vision_cfg"] | {"timm_model_pretrained": False} | overrides
    return _build_vision_tower(config["embed_dim"], vision_config, config.get("quick_gelu"))


def _get_dimension_fields(model: PinnedModel, network: Any) -> dict[str, Any]:
    from open_clip.transformer import VisionTransformer

    if hasattr(network, "trunk"):
        return timm_checkpoint.get_dimension_fields(model, network.trunk)
    if not isinstance(network, VisionTransformer):
        raise timm_checkpoint.create_non_vit_error(model, type(network).__name__)
    return {
        "width": network.transformer.width,
        "layers": len(network.transformer.resblocks),
        "patch_size": timm_checkpoint.get_square_side(model, network.patch_size),
        "prefix_token_count": 1,
    }


def _embed_vit(network: Any, pixels: Tensor) -> Tensor:
    return network._embeds(pixels)


def _pool_vit(network: Any, hidden_state: Tensor) -> Tensor:
    pooled, _ = network._pool(hidden_state)
    return pooled if network.proj is None else pooled @ network.proj


_VIT = Architecture(_embed_vit, "transformer.resblocks", _pool_vit)
