"""A backbone's image tower as a module whose stem, blocks and pooling run separately."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trident.backbones.architectures import (
    ARCHITECTURES,
    TEXT_ARCHITECTURES,
    Architecture,
    PatchPositions,
    get_vision_config,
)
from trident.backbones.backbone import CHECKPOINT_READERS, Backbone
from trident.backbones.cpu_kernels import substitute_slow_kernels
from trident.backbones.hub import load_config, load_projection, load_submodule


class ImageTower(nn.Module):
    """Frozen, in float32 and on the CPU. Hidden state N is the input of `blocks[N]`."""

    network: nn.Module
    architecture: Architecture
    projection: Tensor | None

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, projection = backbone, None
        if reader := CHECKPOINT_READERS.get(backbone.library):
            self.network, self.architecture = reader.load_network(
                backbone.model, backbone.image_size
            )
        else:
            self.network, self.architecture, projection = _load_with_transformers(backbone)
        self.register_buffer("projection", projection, persistent=False)
        self.requires_grad_(False).eval()

    @property
    def blocks(self) -> nn.ModuleList | nn.Sequential:
        blocks = self.network.get_submodule(self.architecture.blocks)
        assert isinstance(blocks, nn.ModuleList | nn.Sequential)
        return blocks

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Map uint8 (batch, image_size, image_size, 3) to hidden state 0."""
        backbone = self.backbone
        pixels = pixels / backbone.pixel_divisor
        if backbone.normalize:
            pixels = (pixels - pixels.new_tensor(backbone.mean)) / pixels.new_tensor(backbone.std)
        return self.architecture.stem(self.network, pixels.permute(0, 3, 1, 2)).float()

    def run_block(self, index: int, hidden: Tensor, patch_indices: Tensor | None = None) -> Tensor:
        """Map hidden state `index` to the next. Both are (batch, tokens, hidden_size).

        If `hidden` has only some of the patches, `patch_indices` (batch, patches) gives their
        indices in the grid, which a tower with rotary position embeddings needs.
        """
        positions = PatchPositions(self.backbone.spec.grid_size, patch_indices)
        arguments = self.architecture.block_arguments(self.network, index, positions)
        with substitute_slow_kernels(hidden.device):
            return self.blocks[index](hidden, *arguments)

    def pool_tokens(self, hidden: Tensor) -> Tensor:
        """Map the last hidden state to the `embedding` feature."""
        embedding = self.architecture.pool(self.network, hidden)
        return (
            embedding if self.projection is None else functional.linear(embedding, self.projection)
        )


def _load_with_transformers(backbone: Backbone) -> tuple[nn.Module, Architecture, Tensor | None]:
    """Return the network, its architecture, and any projection of its pooled output."""
    config = load_config(backbone.model)
    vision_config = get_vision_config(config)
    network = load_submodule(backbone.model, backbone.tower, vision_config, torch.float32)
    has_projection = backbone.projection_dim or (
        backbone.shared_width and TEXT_ARCHITECTURES[config.model_type].has_projections
    )
    projection = load_projection(backbone.model, "visual_projection.") if has_projection else None
    return network, ARCHITECTURES[vision_config.model_type], projection
