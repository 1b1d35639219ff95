"""Describing and loading timm's ViTs: its `VisionTransformer` and `Eva` classes.

A network has a `trunk`, the timm model, and a `head`, as in open_clip's wrapper of timm.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from trident.backbones.architectures import Architecture, PatchPositions
from trident.backbones.hub import PinnedModel, load_state_dict, load_weights, use_optional_library
from trident.errors import InputError

_RESIZE_METHODS = {"center": "crop", "squash": "stretch", "border": "pad"}


def read_fields(model: PinnedModel) -> dict[str, Any]:
    """Return the fields of the `Backbone` of `model`, without reading its weights."""
    with use_optional_library(model):
        from timm.data import resolve_model_data_config

        with torch.device("meta"):
            trunk = _create_trunk(model)
        dimensions = get_dimension_fields(model, trunk)
        data_config = resolve_model_data_config(trunk)
        image_size = get_square_side(model, data_config["input_size"][1:])
        return dimensions | {
            "tower": "",
            "image_size": image_size,
            "resize": _RESIZE_METHODS[data_config["crop_mode"]],
            "crop_ratio": max(math.floor(image_size / data_config["crop_pct"]) / image_size, 1.0),
            "resample": int(Image.Resampling[data_config["interpolation"].upper()]),
            "mean": tuple(data_config["mean"]),
            "std": tuple(data_config["std"]),
        }


def load_network(model: PinnedModel, image_size: int) -> tuple[nn.Module, Architecture]:
    with use_optional_library(model):
        trunk = _create_trunk(model)
    load_weights(model, trunk, load_state_dict(model, ""))
    return nn.ModuleDict({"trunk": trunk, "head": nn.Identity()}), configure_trunk(
        trunk, image_size
    )


def _create_trunk(model: PinnedModel) -> Any:
    import timm

    return timm.create_model(f"local-dir:{model.download_files(['config.json'])}", num_classes=0)


def get_dimension_fields(model: PinnedModel, trunk: Any) -> dict[str, Any]:
    """Return the dimensions of `trunk`, or raise an InputError if it is not a supported ViT."""
    from timm.layers import PatchEmbed
    from timm.models import Eva, VisionTransformer

    if not isinstance(trunk, VisionTransformer | Eva):
        raise create_non_vit_error(model, type(trunk).__name__)
    if not isinstance(trunk.patch_embed, PatchEmbed) or trunk.in_chans != 3:
        raise create_non_vit_error(model, "ViT with a convolutional stem or without RGB input")
    if not trunk.global_pool:
        raise InputError(f"{model.name} has global_pool='', so it produces no image embedding.")
    return {
        "width": trunk.embed_dim,
        "layers": len(trunk.blocks),
        "patch_size": get_square_side(model, trunk.patch_embed.patch_size),
        "prefix_token_count": trunk.num_prefix_tokens,
    }


def create_non_vit_error(model: PinnedModel, description: str) -> InputError:
    return InputError(
        f"{model.name} is a {description}. A backbone must be a plain vision transformer, "
        "such as timm/vit_small_patch14_reg4_dinov2.lvd142m."
    )


def get_square_side(model: PinnedModel, size: tuple[int, int]) -> int:
    if size[0] != size[1]:
        raise InputError(f"{model.name} has an image or patch size of {size}. It must be square.")
    return size[0]


def configure_trunk(trunk: Any, image_size: int) -> Architecture:
    """Resample the position embeddings of `trunk` for `image_size`, and return how to run it."""
    from timm.models.eva import Eva, EvaAttention

    trunk.set_input_size((image_size, image_size))
    for module in trunk.modules():
        if isinstance(module, EvaAttention):
            module.qkv_bias_separate = True  # otherwise it bypasses `qkv`, and any adapter on it
    architecture = _EVA if isinstance(trunk, Eva) else _VIT
    return replace(architecture, has_cls=trunk.cls_token is not None)


def _embed_vit(network: Any, pixels: Tensor) -> Tensor:
    trunk = network.trunk
    return trunk.norm_pre(trunk._pos_embed(trunk.patch_embed(pixels)))


def _embed_eva(network: Any, pixels: Tensor) -> Tensor:
    trunk = network.trunk
    tokens, _ = trunk._pos_embed(trunk.patch_embed(pixels))
    return trunk.norm_pre(tokens)


def _get_eva_arguments(network: Any, index: int, positions: PatchPositions) -> tuple[Any, ...]:
    trunk = network.trunk
    if trunk.rope is None:
        return (None,)
    rotary = trunk.rope.get_embed(shape=(positions.grid_size, positions.grid_size))
    return (positions.select_rows(rotary[index] if trunk.rope_mixed else rotary),)


def _pool_trunk(network: Any, hidden_state: Tensor) -> Tensor:
    return network.head(network.trunk.forward_head(network.trunk.norm(hidden_state)))


_VIT = Architecture(_embed_vit, "trunk.blocks", _pool_trunk)
_EVA = Architecture(_embed_eva, "trunk.blocks", _pool_trunk, block_arguments=_get_eva_arguments)
