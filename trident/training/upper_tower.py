"""The top blocks of a backbone's image tower, as a module that a family can tune."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trident.device import enable_mixed_precision, get_compute_dtype, get_default_device
from trident.features.batches import DEFAULT_BATCH_SIZE
from trident.training.token_merging import merge_patches

if TYPE_CHECKING:
    from trident.backbones.backbone import Backbone

# What one block saves for each value of its input. benchmarks/tower.py counts 41 for SigLIP 2.
_ACTIVATION_BYTES_PER_VALUE = 64


class UpperTower(nn.Module):
    """Maps the cached hidden state `first_block` to the pooled embedding.

    All parameters start frozen: unfreeze some, or add adapters. `state_dict` omits the frozen
    ones, so checkpoints and stored models hold only what was trained.
    """

    def __init__(self, backbone: "Backbone", first_block: int) -> None:
        # Imported on demand, so that families with frozen features need no hub client.
        from trident.backbones.image_tower import ImageTower

        super().__init__()
        self.spec, self.first_block = backbone.spec, first_block
        with torch.random.fork_rng(devices=[]):  # loading must not shift the model's seed
            self.tower = ImageTower(backbone)
        for index in range(first_block):  # frees their weights, and keeps the other indices
            self.tower.blocks[index] = nn.Identity()
        self.register_state_dict_post_hook(_drop_frozen_tensors)
        self.register_load_state_dict_pre_hook(_restore_frozen_tensors)

    def cast_frozen_layers(self) -> None:
        """Store the blocks' frozen linear layers in the compute dtype, to spare a cast per step."""
        for layer in self.tower.blocks.modules():
            if isinstance(layer, nn.Linear) and not any(
                p.requires_grad for p in layer.parameters()
            ):
                layer.to(get_compute_dtype(get_default_device()))

    def estimate_activation_bytes(self, batch_size: int) -> int:
        """Return the larger of a training step's activations and a validation batch's."""
        spec = self.spec
        block_passes = max(batch_size * (spec.layer_count - self.first_block), DEFAULT_BATCH_SIZE)
        return block_passes * _ACTIVATION_BYTES_PER_VALUE * spec.token_count * spec.hidden_size

    def train(self, mode: bool = True) -> "UpperTower":
        """Keep the checkpoint's dropout, stochastic depth and position jitter disabled."""
        return super().train(False)

    def forward(self, hidden: Tensor, token_fraction: float = 1.0) -> Tensor:
        """Map (images, token_count, hidden_size) to float32 (images, embedding_dim).

        With `token_fraction` below 1, each image's similar patches are merged until that fraction
        of them remains, before the block that `BackboneSpec.get_merge_block` returns.
        """
        patch_indices, merge_block = None, self.spec.get_merge_block(self.first_block)
        with enable_mixed_precision(hidden.device):
            for index in range(self.first_block, self.spec.layer_count):
                if index == merge_block and token_fraction < 1:
                    hidden, patch_indices = self._merge_patches(hidden, token_fraction)
                hidden = self.tower.run_block(index, hidden, patch_indices)
            return self.tower.pool_tokens(hidden).float()

    def _merge_patches(self, hidden: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
        prefix, patches = hidden.tensor_split([self.spec.prefix_token_count], 1)
        patches, indices = merge_patches(patches, max(round(fraction * patches.shape[1]), 1))
        return torch.cat([prefix, patches], 1), indices


def _get_frozen_tensors(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return {prefix + name: tensor for name, tensor in parameters if not tensor.requires_grad}


def _drop_frozen_tensors(module: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in _get_frozen_tensors(module, prefix):
        del state[name]


def _restore_frozen_tensors(
    module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    state.update(_get_frozen_tensors(module, prefix))
