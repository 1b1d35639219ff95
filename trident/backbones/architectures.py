"""How to run each supported type of vision transformer (ViT) block by block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class PatchPositions(NamedTuple):
    """The patches that a hidden state contains."""

    grid_size: int
    indices: Tensor | None  # (batch, patches), into the flattened grid; None for the whole grid

    def select_rows(self, rotary: Tensor) -> Tensor:
        """Make `rotary`, ([heads,] grid_size², dim), broadcast to (batch, heads, patches, dim)."""
        if self.indices is None:
            return rotary
        return rotary.reshape(-1, *rotary.shape[-2:])[:, self.indices].transpose(0, 1)


def _get_empty_mask(network: Any, index: int, positions: PatchPositions) -> tuple[Any, ...]:
    return (None,)


@dataclass(frozen=True)
class Architecture:
    """The stem, blocks and pooling of one type of ViT."""

    stem: Callable[[Any, Tensor], Tensor]  # (network, pixels) to hidden state 0; patches come last
    blocks: str  # the path of the list of transformer blocks
    pool: Callable[[Any, Tensor], Tensor]  # (network, last hidden state) to the pooled output
    resize: str | None = None  # "pad", "stretch" or "crop"; None follows the image processor
    has_cls: bool = True  # whether token 0 is a CLS token
    # (network, block index, positions) to the block's arguments after the hidden state
    block_arguments: Callable[[Any, int, PatchPositions], tuple[Any, ...]] = _get_empty_mask
    processor_class: str = "AutoImageProcessor"  # reads the image processor's settings


def _embed_dino(network: Any, pixels: Tensor) -> Tensor:
    return network.embeddings(pixels)


def _pool_dinov2(network: Any, hidden_state: Tensor) -> Tensor:
    return network.layernorm(hidden_state[:, 0])


def _pool_dinov3(network: Any, hidden_state: Tensor) -> Tensor:
    return network.norm(hidden_state[:, 0])


def _get_dinov3_arguments(network: Any, index: int, positions: PatchPositions) -> tuple[Any, ...]:
    side = positions.grid_size * network.config.patch_size
    pixels = torch.empty(0, 3, side, side, device=network.device)  # only its size is read
    return None, tuple(map(positions.select_rows, network.rotary_emb(pixels)))


def _embed_clip(network: Any, pixels: Tensor) -> Tensor:
    return network.pre_layrnorm(network.embeddings(pixels, interpolate_pos_encoding=True))


def _pool_clip(network: Any, hidden_state: Tensor) -> Tensor:
    return network.post_layernorm(hidden_state[:, 0])


def _embed_siglip(network: Any, pixels: Tensor) -> Tensor:
    return network.embeddings(pixels, interpolate_pos_encoding=True)


def _pool_siglip(network: Any, hidden_state: Tensor) -> Tensor:
    normalized = network.post_layernorm(hidden_state)
    if not network.use_head:
        return normalized.mean(1)
    # Use a sequence-first memory layout. Otherwise torch copies the head's weights for every token.
    return network.head(normalized.transpose(0, 1).contiguous().transpose(0, 1))


_DINOV2 = Architecture(_embed_dino, "encoder.layer", _pool_dinov2, resize="stretch")

# Keyed by the `model_type` of the ViT's config in transformers. To add a backbone, add an entry.
ARCHITECTURES = {
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "dinov3_vit": Architecture(
        _embed_dino,
        "model.layer",
        _pool_dinov3,
        block_arguments=_get_dinov3_arguments,
        processor_class="ViTImageProcessorPil",  # DINOv3's own class needs torchvision
    ),
    "clip_vision_model": Architecture(_embed_clip, "encoder.layers", _pool_clip),
    "siglip_vision_model": Architecture(
        _embed_siglip, "encoder.layers", _pool_siglip, has_cls=False
    ),
}

# The prefix of the ViT's tensors, keyed by the `model_type` of a multimodal checkpoint.
IMAGE_TOWER_PREFIXES = {
    "llava": "vision_tower.",
    "clip": "vision_model.",
    "siglip": "vision_model.",
}


def get_vision_config(config: Any) -> Any:
    return config.vision_config if config.model_type in IMAGE_TOWER_PREFIXES else config


@dataclass(frozen=True)
class TextArchitecture:
    """How to load and run the text tower of a dual encoder."""

    model_class: str  # a class name in transformers
    tokenizer_class: str
    pad_to_max_length: bool  # and use no attention mask
    has_projections: bool  # `visual_projection` and `text_projection`, into the shared space


# Keyed by the checkpoint's `model_type`.
TEXT_ARCHITECTURES = {
    "clip": TextArchitecture("CLIPTextModel", "AutoTokenizer", False, has_projections=True),
    # Also fixed-resolution SigLIP 2. SiglipTokenizer needs sentencepiece, so read tokenizer.json.
    "siglip": TextArchitecture(
        "SiglipTextModel", "PreTrainedTokenizerFast", True, has_projections=False
    ),
}
